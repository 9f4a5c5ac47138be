import sys
from pathlib import Path
from typing import Annotated

import typer

from samebits.cli._common import Json, Model, Revision, Threads, print_json, printable, say
from samebits.data.texts import read_texts
from samebits.tasks.generator import Generator


def _shown(piece: str) -> str:
    """On a terminal, escapes the control characters in generated text, but not tabs or newlines."""
    if not sys.stdout.isatty():
        return piece
    return "".join(c if c in "\n\t" or c.isprintable() else printable(c) for c in piece)


def generate(
    model: Model,
    prompt: Annotated[
        str | None, typer.Argument(metavar="PROMPT", help="The text to continue.")
    ] = None,
    chat: Annotated[
        bool | None,
        typer.Option(
            "--chat/--raw",
            help="Whether the prompt is a user's message. By default, if the model has a chat "
            "template.",
        ),
    ] = None,
    system: Annotated[str | None, typer.Option(help="A system message, for a chat.")] = None,
    max_tokens: Annotated[int, typer.Option(min=0, help="The most tokens to write.")] = 64,
    stop: Annotated[
        list[str] | None, typer.Option(help="Stops before this text; may be repeated.")
    ] = None,
    temperature: Annotated[float, typer.Option(min=0, help="0 takes the likeliest token.")] = 0,
    top_k: Annotated[int | None, typer.Option(min=1, help="Samples from this many tokens.")] = None,
    top_p: Annotated[float, typer.Option(help="Samples from this share of the probability.")] = 1,
    seed: Annotated[int, typer.Option(min=0, help="The same seed gives the same text.")] = 0,
    perplexity: Annotated[
        Path | None, typer.Option(help="Prints the perplexity of this file, in place of a text.")
    ] = None,
    threads: Threads = None,
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Write text with a language model, or measure its perplexity."""
    if (prompt is None) == (perplexity is None):
        raise typer.BadParameter("give either a PROMPT or --perplexity")
    generator = Generator(model, threads=threads, revision=revision)
    if perplexity is not None:
        value = generator.perplexity("\n".join(read_texts(perplexity, None)))
        print_json({"perplexity": value}) if as_json else say(f"perplexity {value:.4f}")
        return
    is_chat = chat if chat is not None else generator.has_chat_template or system is not None
    if system is not None and not is_chat:
        raise typer.BadParameter("--system is for a chat, and --raw is given")
    roles = (("system", system), ("user", prompt))
    messages = [{"role": role, "content": text} for role, text in roles if text is not None]
    pieces = generator.stream(
        messages if is_chat else prompt or "",
        max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        stop=stop or (),
    )
    if as_json:
        print_json({"text": "".join(pieces)})
        return
    for piece in pieces:
        print(_shown(piece), end="", flush=True)
    print()

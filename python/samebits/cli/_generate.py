import sys
from pathlib import Path

from typer import Argument, BadParameter, Option

from samebits.cli._options import Json, Model, Revision, Threads
from samebits.cli._output import print_json, printable, say
from samebits.data.texts import read_texts
from samebits.tasks.generator import Generator


def _shown(piece: str) -> str:
    """On a terminal, escapes the control characters in generated text, but not tabs or newlines."""
    if not sys.stdout.isatty():
        return piece
    return "".join(c if c in "\n\t" or c.isprintable() else printable(c) for c in piece)


def generate(
    model: Model,
    prompt: str | None = Argument(None, metavar="PROMPT", help="The text to continue."),
    chat: bool | None = Option(
        None,
        "--chat/--raw",
        help="Whether the prompt is a user's message. By default, if the model has a chat "
        "template.",
    ),
    system: str | None = Option(None, help="A system message, for a chat."),
    max_tokens: int = Option(64, min=0, help="The most tokens to write."),
    stop: list[str] | None = Option(None, help="Stops before this text; may be repeated."),
    temperature: float = Option(0, min=0, help="0 takes the likeliest token."),
    top_k: int | None = Option(None, min=1, help="Samples from this many tokens."),
    top_p: float = Option(1, help="Samples from this share of the probability."),
    seed: int = Option(0, min=0, help="The same seed gives the same text."),
    perplexity: Path | None = Option(
        None, help="Prints the perplexity of this file, in place of a text."
    ),
    threads: Threads = None,
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Write text with a language model, or measure its perplexity."""
    if (prompt is None) == (perplexity is None):
        raise BadParameter("give either a PROMPT or --perplexity")
    generator = Generator(model, threads=threads, revision=revision)
    if perplexity is not None:
        value = generator.perplexity("\n".join(read_texts(perplexity, None)))
        print_json({"perplexity": value}) if as_json else say(f"perplexity {value:.4f}")
        return
    is_chat = chat if chat is not None else generator.has_chat_template or system is not None
    if system is not None and not is_chat:
        raise BadParameter("--system is for a chat, and --raw is given")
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

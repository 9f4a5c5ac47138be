import json
import sys
from pathlib import Path
from typing import Any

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


def _variables(text: str) -> dict[str, Any]:
    try:
        variables = json.loads(text)
    except (ValueError, RecursionError):
        variables = None
    if not isinstance(variables, dict):
        raise BadParameter(
            f"--template-variables is {text!r}; it must be a JSON object, such as "
            """'{"enable_thinking": false}'"""
        )
    return variables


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
    template_variables: str = Option(
        "{}",
        metavar="JSON",
        show_default=False,
        help="""Values for the chat template, such as '{"enable_thinking": false}'.""",
    ),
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
    variables = _variables(template_variables)
    generator = Generator(model, threads=threads, revision=revision)
    if perplexity is not None:
        value = generator.perplexity("\n".join(read_texts(perplexity, None)))
        print_json({"perplexity": value}) if as_json else say(f"perplexity {value:.4f}")
        return
    needs_chat = system is not None or bool(variables)
    is_chat = chat if chat is not None else generator.has_chat_template or needs_chat
    if needs_chat and not is_chat:
        option = "--template-variables" if variables else "--system"
        raise BadParameter(f"{option} is for a chat, and --raw is given")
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
        template_variables=variables,
    )
    if as_json:
        print_json({"text": "".join(pieces)})
        return
    for piece in pieces:
        print(_shown(piece), end="", flush=True)
    print()

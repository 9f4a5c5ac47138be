"""A chat in the terminal, and the printing of generated text."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, replace

from samebits._base.errors import InvalidValueError, log
from samebits.cli._output import printable
from samebits.tasks.generator import Generator
from samebits.tasks.prompt_encoder import Prompt
from samebits.tasks.reply_options import ReplyOptions

_HINT = "Type a message. /clear starts again, and /exit or Ctrl-D ends the chat."


def _shown(piece: str) -> str:
    """On a terminal, escapes the control characters in generated text, but not tabs or newlines."""
    if not sys.stdout.isatty():
        return piece
    return "".join(c if c in "\n\t" or c.isprintable() else printable(c) for c in piece)


def print_pieces(pieces: Iterable[str]) -> str:
    text = ""
    for piece in pieces:
        print(_shown(piece), end="", flush=True)
        text += piece
    print()
    return text


def _messages() -> Iterator[str]:
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        with suppress(ImportError):
            import readline  # noqa: F401 (it gives input() editing and a history)
        print(_HINT, file=sys.stderr)
    with suppress(EOFError):
        while (line := input("> " if is_terminal else "")).strip() != "/exit":
            if line.strip():
                yield line.removesuffix("\r")


def _without_limit(generator: Generator, options: ReplyOptions, asked: Prompt) -> ReplyOptions:
    most = generator.context_length
    if generator._engine.longest_sequence < most:
        most = generator._replier(options)(asked).room()
    return replace(options, max_tokens=most)


def hold_chat(
    generator: Generator, start: list[dict[str, str]], options: ReplyOptions, has_limit: bool
) -> None:
    """Each line of standard input is a message. The cache keeps the turns before it."""
    history = start
    for line in _messages():
        if line.strip() == "/clear":
            history = start
            continue
        asked = [*history, {"role": "user", "content": line}]
        try:
            own = options if has_limit else _without_limit(generator, options, asked)
            text = print_pieces(generator.stream(asked, **asdict(own)))
        except InvalidValueError as error:
            if not sys.stdin.isatty():
                raise
            log.warning("%s; this message is dropped, and /clear starts again", error)
            continue
        history = [*asked, {"role": "assistant", "content": text}]

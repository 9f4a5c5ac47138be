"""From generated tokens to text, in pieces that are never taken back."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

# Enough earlier tokens for a tokenizer to tell whether the next starts a word.
_CONTEXT_TOKENS = 4
_BROKEN = "\ufffd"


def decoded(tokenizer: Any, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
    """Yields text as tokens come. A character that spans tokens is held until it is whole."""
    window = list(prompt[-_CONTEXT_TOKENS:])
    settled = len(window)
    piece = ""
    for token in tokens:
        window.append(token)
        piece = tokenizer.decode(window)[len(tokenizer.decode(window[:settled])) :]
        if piece and not piece.endswith(_BROKEN):
            yield piece
            window, piece = window[settled:], ""
            settled = len(window)
    if piece:
        yield piece


def until(stops: Sequence[str], pieces: Iterable[str]) -> Iterator[str]:
    """Ends before the first stop text. What may be the start of a stop text is held back."""
    held = ""
    for piece in pieces:
        held += piece
        if found := [held.index(stop) for stop in stops if stop in held]:
            held = held[: min(found)]
            break
        starts = (at for at in range(len(held)) if any(s.startswith(held[at:]) for s in stops))
        if safe := next(starts, len(held)):
            yield held[:safe]
            held = held[safe:]
    if held:
        yield held

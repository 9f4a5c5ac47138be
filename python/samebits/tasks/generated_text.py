"""From generated tokens to text, in pieces that are never taken back.

The pieces add up to what the tokenizer makes of all the tokens at once. tokenizers' DecodeStream
cannot promise that: one bad byte turns a whole run of byte tokens into U+FFFD, earlier ones too.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from samebits.data.tokenizer.failures import library_failures

_BROKEN = "\ufffd"
_BYTE_TOKEN = re.compile("<0x[0-9A-Fa-f]{2}>")


class _Character(NamedTuple):
    text: str
    is_special: bool  # it spells a special token: it can match a stop text, but is never shown


_Text = list[_Character]


def _shown(text: _Text) -> str:
    return "".join(character.text for character in text if not character.is_special)


def _whole_stops(text: str, stops: Sequence[str]) -> Iterator[int]:
    return (text.index(stop) for stop in stops if stop in text)


def _begun_stops(text: str, stops: Sequence[str]) -> Iterator[int]:
    for stop in stops:
        near_end = range(max(len(text) - len(stop), 0), len(text))
        yield from (at for at in near_end if stop.startswith(text[at:]))


def _length_before(
    find: Callable[[str, Sequence[str]], Iterator[int]], text: _Text, stops: Sequence[str]
) -> int:
    """Where `find` first finds something, with or without the special tokens; else the length."""
    shown = [at for at, character in enumerate(text) if not character.is_special]
    with_specials = find("".join(character.text for character in text), stops)
    without = (shown[at] for at in find(_shown(text), stops))
    return min(chain(with_specials, without), default=len(text))


class Detokenizer:
    """Decodes what follows a prompt, without its special tokens."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        self._special = {index: token.content for index, token in added.items() if token.special}

    def _decode(self, tokens: list[int]) -> str:
        with library_failures("decode tokens with the model's tokenizer"):
            return str(self._tokenizer.decode(tokens))

    def _ends_bytes(self, token: int) -> bool:
        """Whether a run of byte tokens ends here. The decoder skips special and unknown ids."""
        name = self._tokenizer.id_to_token(token)
        return not (name is None or token in self._special or _BYTE_TOKEN.fullmatch(name))

    def _context(self, prompt: Sequence[int]) -> list[int]:
        """A token to decode before the new ones, since a decoder drops a text's first space.

        It is whole characters and no byte token, so the new tokens cannot change its text.
        """
        if all(token in self._special for token in prompt):
            return []
        for token in chain(reversed(prompt), range(self._tokenizer.get_vocab_size())):
            if self._ends_bytes(token) and _BROKEN not in self._decode([token]):
                return [token]
        return []

    def _drafts(self, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[tuple[_Text, bool]]:
        """After each token: the text since the last final draft, and whether this one is final."""
        context, pending = self._context(prompt), []
        specials: list[tuple[int, str]] = []  # each one's place in the draft, and its spelling
        for token in tokens:
            pending.append(token)
            text = self._decode(context + pending)[len(self._decode(context)) :]
            # The text gets shorter when broken bytes join into a character.
            specials = [(min(at, len(text)), spelling) for at, spelling in specials]
            if token in self._special:
                specials.append((len(text), self._special[token]))
            draft = [_Character(character, False) for character in text]
            for at, spelling in reversed(specials):
                draft[at:at] = [_Character(character, True) for character in spelling]
            is_whole = self._ends_bytes(token) and not text.endswith(_BROKEN)
            is_final = is_whole or (pending == [token] and token in self._special)
            yield draft, is_final
            if is_final:
                context, pending, specials = pending if is_whole else context, [], []

    def stream(
        self, prompt: Sequence[int], tokens: Iterable[int], stops: Sequence[str]
    ) -> Iterator[str]:
        """Yields text as tokens come, and ends before the first stop text.

        Text is held back while its bytes are incomplete, or while it may begin a stop text.
        """
        held: _Text = []
        text: _Text = []
        for draft, is_final in self._drafts(prompt, tokens):
            text = held + draft
            may_be_partial = bool(draft) and draft[-1].text == _BROKEN
            if not may_be_partial and _length_before(_whole_stops, text, stops) < len(text):
                break
            if is_final:
                safe = _length_before(_begun_stops, text, stops)
                if piece := _shown(text[:safe]):
                    yield piece
                text = held = text[safe:]
        if piece := _shown(text[: _length_before(_whole_stops, text, stops)]):
            yield piece

"""From generated tokens to text, in pieces that are never taken back.

The pieces add up to what the tokenizer makes of all the tokens at once. tokenizers' DecodeStream
cannot promise that: one bad byte turns a whole run of byte tokens into U+FFFD, earlier ones too.
"""

import re
from collections.abc import Callable, Iterator, Sequence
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
        self.special = {index: token.content for index, token in added.items() if token.special}

    def decode(self, tokens: list[int]) -> str:
        with library_failures("decode tokens with the model's tokenizer"):
            return str(self._tokenizer.decode(tokens))

    def ends_bytes(self, token: int) -> bool:
        """Whether a run of byte tokens ends here. The decoder skips special and unknown ids."""
        name = self._tokenizer.id_to_token(token)
        return not (name is None or token in self.special or _BYTE_TOKEN.fullmatch(name))

    def context(self, prompt: Sequence[int]) -> list[int]:
        """A token to decode before the new ones, since a decoder drops a text's first space.

        It is whole characters and no byte token, so the new tokens cannot change its text.
        """
        if all(token in self.special for token in prompt):
            return []
        for token in chain(reversed(prompt), range(self._tokenizer.get_vocab_size())):
            if self.ends_bytes(token) and _BROKEN not in self.decode([token]):
                return [token]
        return []

    def spell(self, tokens: Sequence[int]) -> str:
        """With the special tokens."""
        with library_failures("decode tokens with the model's tokenizer"):
            return str(self._tokenizer.decode(list(tokens), skip_special_tokens=False))


class TextStream:
    """The text of one reply, which ends before the first stop text.

    Text is held back while its bytes are incomplete, or while it may begin a stop text.
    """

    def __init__(self, source: Detokenizer, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self._source, self._stops = source, stops
        self._context = source.context(prompt)
        # The tokens since the last final draft, and each special one's place and spelling.
        self._pending: list[int] = []
        self._specials: list[tuple[int, str]] = []
        self._held: _Text = []
        self._text: _Text = []
        self.is_stopped = False

    def _draft(self, token: int) -> tuple[_Text, bool]:
        """The text since the last final draft, and whether this one is final."""
        source, context, pending = self._source, self._context, self._pending
        pending.append(token)
        text = source.decode(context + pending)[len(source.decode(context)) :]
        # The text gets shorter when broken bytes join into a character.
        self._specials = [(min(at, len(text)), spelling) for at, spelling in self._specials]
        if token in source.special:
            self._specials.append((len(text), source.special[token]))
        draft = [_Character(character, False) for character in text]
        for at, spelling in reversed(self._specials):
            draft[at:at] = [_Character(character, True) for character in spelling]
        is_whole = source.ends_bytes(token) and not text.endswith(_BROKEN)
        is_final = is_whole or (pending == [token] and token in source.special)
        if is_final:
            self._context, self._pending, self._specials = pending if is_whole else context, [], []
        return draft, is_final

    def push(self, token: int) -> str:
        """Returns the text that this token settles. Push none after `is_stopped`."""
        draft, is_final = self._draft(token)
        self._text = text = self._held + draft
        may_be_partial = bool(draft) and draft[-1].text == _BROKEN
        if not may_be_partial and _length_before(_whole_stops, text, self._stops) < len(text):
            self.is_stopped = True
            return self.flush()
        if not is_final:
            return ""
        safe = _length_before(_begun_stops, text, self._stops)
        self._text = self._held = text[safe:]
        return _shown(text[:safe])

    def flush(self) -> str:
        """What was held back, once no more tokens will come."""
        text, self._text = self._text, []
        return _shown(text[: _length_before(_whole_stops, text, self._stops)])

"""Tokenizes a text of any length in short calls, with the ids that one call would give.

The library needs over 100 bytes for each character of a text, and Ctrl-C cannot stop it. So a long
text is read through a window. The tokens near the window's end may change with what follows, and
are held back. The window is then shortened to a text that gives the same held tokens.
"""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import cached_property
from itertools import chain, islice, pairwise
from threading import Thread
from typing import Any

from samebits.data.tokenizer.failures import library_failures

# A window grows by this many characters at first, and by twice as many each time, up to the most.
_FIRST_STEP, _LARGEST_STEP = 2**12, 2**15
# How many tokens are held back, and how many characters of context surround a cut.
_MARGIN = 128
# A call on more characters than this could take a second.
_LONGEST_CALL = 2**18
_SPACES = re.compile(r"\s*")
# These ids stand for the two texts while the special tokens are put around them.
_STAND_INS = (2**32 - 1, 2**32 - 2)


def _encode_aside(tokenizer: Any, text: str) -> Any:
    """Waits where Ctrl-C can reach. Unlike encode, encode_batch releases the interpreter's lock."""
    result: Future[Any] = Future()

    def work() -> None:
        try:
            result.set_result(tokenizer.encode_batch([text], add_special_tokens=False)[0])
        except BaseException as error:
            result.set_exception(error)

    Thread(target=work, daemon=True).start()
    return result.result()


class PiecewiseTokenizer:
    """Wraps what load_tokenizer gives. Only with_special adds special tokens."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._kind = type(tokenizer.model).__name__
        self._templates = {count: self._template(count) for count in (1, 2)}

    def _template(self, count: int) -> list[tuple[int, int]]:
        from tokenizers import Tokenizer, models

        probe = Tokenizer(models.WordLevel(dict(zip("AB", _STAND_INS, strict=True)), "A"))
        probe.post_processor = self._tokenizer.post_processor
        with library_failures("add the tokenizer's special tokens"):
            joined = probe.encode(*"AB"[:count])
        return list(zip(joined.ids, joined.type_ids, strict=True))

    def special_count(self, texts: int) -> int:
        """How many special tokens one text gets, or a pair."""
        return sum(token not in _STAND_INS for token, _ in self._templates[texts])

    def with_special(self, *texts: Sequence[int]) -> tuple[list[int], list[int]]:
        """The ids of a text or a pair with the special tokens around them, and their type ids."""
        ids: list[int] = []
        type_ids: list[int] = []
        for token, type_id in self._templates[len(texts)]:
            part = texts[_STAND_INS.index(token)] if token in _STAND_INS else [token]
            ids += part
            type_ids += [type_id] * len(part)
        return ids, type_ids

    def ids(self, text: str) -> Iterator[int]:
        return chain.from_iterable(self.pieces(text))

    def first(self, text: str, count: int) -> list[int]:
        """The first `count` ids, or all if there are fewer."""
        return list(islice(self.ids(text), count))

    def last(self, text: str, count: int) -> list[int]:
        """The last `count` ids, or all if there are fewer."""
        size = 2 * _FIRST_STEP
        while size < len(text):
            tail = text[-size:]
            if (skipped := self._first_seam(tail[:_FIRST_STEP])) is not None:
                found = deque(islice(self.ids(tail), skipped, None), count)
                if len(found) == count:
                    return list(found)
            size *= 4
        return list(deque(self.ids(text), count))

    def pieces(self, text: str) -> Iterator[list[int]]:
        """The text's ids, a list at a time. The text is read only as far as they are taken."""
        window, given = "", 0  # the window's first `given` tokens were yielded already
        end, step, word = 0, _FIRST_STEP, 0
        while (size := max(step, len(window))) < len(text) - end:
            window += text[end : end + size]
            end, step = end + size, min(2 * step, _LARGEST_STEP)
            # What follows a run of spaces can change all of the run: <mask> may swallow it.
            word = _SPACES.match(text, max(word, end)).end()  # type: ignore[union-attr]
            ahead = text[max(end, word - _MARGIN) : word + _MARGIN]
            encoding = self._encode(window + ahead)
            ids = encoding.ids
            settled = self._settled(encoding, window, given)
            yield ids[given:settled]
            window, encoding = self._drop_start(window, ahead, encoding, settled)
            given = len(encoding) - (len(ids) - settled)
            window = self._squeeze(window, ahead, encoding)
        yield self._encode(window + text[end:]).ids[given:]

    def _encode(self, text: str) -> Any:
        with library_failures("tokenize a text with the model's tokenizer"):
            if len(text) > _LONGEST_CALL:
                return _encode_aside(self._tokenizer, text)
            return self._tokenizer.encode(text, add_special_tokens=False)

    @cached_property
    def _vocabulary(self) -> str:
        return "\n".join(self._tokenizer.get_vocab(with_added_tokens=False))

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self._vocabulary.split("\n")))

    def _seams(self, encoding: Any, places: Iterable[int]) -> Iterator[int]:
        """The places between tokens that no token could span: each side is tokenized by itself."""
        words, tokens = encoding.word_ids, encoding.tokens
        for place in places:
            pair = tokens[place - 1][-1:] + tokens[place][:1]
            if words[place - 1] != words[place] or (
                self._kind in ("BPE", "Unigram") and pair not in self._vocabulary
            ):
                yield place

    def _first_seam(self, excerpt: str) -> int | None:
        """How many of an excerpt's tokens may differ because the text before it is missing."""
        encoding = self._encode(excerpt)
        offsets = encoding.offsets
        for place in self._seams(encoding, range(_MARGIN, len(offsets) - _MARGIN)[:_MARGIN]):
            around = excerpt[offsets[place][0] - 1 :][:2]
            # Runs of these are split by where they start.
            if not around.isspace() and not around.isnumeric():
                return place
        return None

    def _settled(self, encoding: Any, window: str, given: int) -> int:
        """How many tokens cannot change with the text after the window."""
        inside = len(encoding)
        while inside and encoding.token_to_chars(inside - 1)[1] > len(window):
            inside -= 1
        latest = max(inside - _MARGIN, given)
        if self._kind == "BPE":  # it merges neighbours, so a change does not reach far
            return latest
        seam = next(self._seams(encoding, range(latest, given, -1)[:_MARGIN]), given)
        if seam == given < latest and self._kind == "Unigram" and len(window) <= _LARGEST_STEP:
            # The best split continues the best split of the text up to one of the last characters.
            # Those agree in random letters. In "aaaa" they do not, and the window has to grow.
            ends = range(len(window), 0, -1)[: self._longest_token]
            start = encoding.ids[:latest]
            if all(self._encode(window[:end]).ids[:latest] == start for end in ends):
                return latest
        return seam

    def _drop_start(self, window: str, ahead: str, encoding: Any, settled: int) -> tuple[str, Any]:
        """Drops most of the settled tokens' text. Also gives the shorter window's encoding."""
        if settled > _MARGIN:
            wanted = encoding.ids[settled - _MARGIN // 2 :]
            first = encoding.token_to_chars(settled - _MARGIN)[0]
            # In a run such as "aaaa", only some starts give the same tokens.
            for start in range(first, encoding.token_to_chars(settled - _MARGIN // 2)[0])[:_MARGIN]:
                shorter = self._encode(window[start:] + ahead)
                if shorter.ids[-len(wanted) :] == wanted:
                    return window[start:], shorter
                if len(window) - start > _LARGEST_STEP:  # another try would cost too much
                    break
        return window, encoding

    def _squeeze(self, window: str, ahead: str, encoding: Any) -> str:
        """Shortens the long stretches that give one token or none, such as an unknown word."""
        if len(window) < _FIRST_STEP:
            return window
        edges = {0, len(window), *(min(edge, len(window)) for edge in chain(*encoding.offsets))}
        stretches = [window[start:end] for start, end in pairwise(sorted(edges))]
        # One of each character stays, since a single space among dropped ones would part two words.
        shorter = "".join(
            part[:_MARGIN] + "".join(dict.fromkeys(part)) + part[-_MARGIN:]
            if len(part) > 4 * _MARGIN
            else part
            for part in stretches
        )
        is_same = len(shorter) < len(window) and self._encode(shorter + ahead).ids == encoding.ids
        return shorter if is_same else window

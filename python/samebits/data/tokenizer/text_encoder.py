"""From texts to an encoder's inputs: cut to its length, in batches, and padded."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, zip_longest
from typing import Any, NamedTuple

import numpy as np

from samebits._base.arrays import Array
from samebits._base.errors import InvalidValueError, ModelError, log
from samebits.data.tokenizer.loading import LoadedTokenizer
from samebits.data.tokenizer.piecewise import PiecewiseTokenizer
from samebits.data.tokenizer.settings import Settings
from samebits.models.config import Config
from samebits.models.model import Model
from samebits.models.modules import sentence_config
from samebits.runtime.session import Port

# Texts are sorted by length within chunks of this many, which bounds the tokens held at once.
_CHUNK_TEXTS = 4096
# Enough rows to keep a thread's products efficient, and few enough to stay in its cache.
_BATCH_TOKENS_PER_THREAD = 512
_TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
# These families number positions from the padding id plus one, so two are never used.
_OFFSET_POSITIONS = {"roberta", "xlm-roberta", "camembert", "mpnet"}
# transformers writes 1e30 for a tokenizer with no limit.
_NO_LIMIT = 10**9


class Tokens(NamedTuple):
    ids: list[int]
    type_ids: list[int]
    was_truncated: bool


def _size(value: Any) -> int | None:
    return int(value) if isinstance(value, int | float) and 0 < value < _NO_LIMIT else None


def _stated_length(config: Config, key: str) -> int | None:
    return _size(config.typed(key, (int, float), "a number of tokens"))


def _fixed_size(inputs: Sequence[Port], axis: int) -> int | None:
    sizes = (_size(port.shape[axis]) for port in inputs if port.shape and len(port.shape) == 2)
    return next((size for size in sizes if size), None)


class TextEncoder:
    """Tokenizes, batches and pads texts. It starts no threads, so any limit on threads holds."""

    def __init__(self, model: Model, inputs: Sequence[Port], max_length: int | None) -> None:
        self._names = names = [port.name for port in inputs]
        if "input_ids" not in names or not set(names) <= set(_TEXT_INPUTS):
            raise ModelError(
                f"'{model.path}' takes {', '.join(names)}; a text encoder takes input_ids, and may "
                f"take {', '.join(_TEXT_INPUTS[1:])}"
            )
        loaded = LoadedTokenizer(model)
        self._tokenizer = PiecewiseTokenizer(loaded.core)
        self._special_ids = {loaded.core.token_to_id(t.content) for t in loaded.special_tokens}
        self._keeps_end = loaded.truncation_side == "left"
        given = loaded.settings.holding("model_input_names").texts("model_input_names")
        self._gives_types = not given or "token_type_ids" in given
        self.takes_mask = "attention_mask" in self._names
        self.fixed_batch = _fixed_size(inputs, 0)
        self._fixed_length = _fixed_size(inputs, 1)
        config = model.config()
        self._pad_id = _size(config.get("pad_token_id")) or 0
        self._first_position = 2 if config.text("model_type") in _OFFSET_POSITIONS else 0
        self.max_length = self._choose_length(model, loaded.settings, max_length)
        self._messages = None
        if "message" in (settings := sentence_config(model.config)).section("modality_config"):
            from samebits.data.message_encoder import MessageEncoder  # which imports this package

            self._messages = MessageEncoder(model, settings, self._tokenizer)
        if self.max_length is None:
            log.warning("the model states no length, so texts are not cut (--max-length cuts them)")

    def _choose_length(self, model: Model, settings: Settings, asked: int | None) -> int | None:
        positions = _stated_length(model.config(), "max_position_embeddings")
        limits = [self._fixed_length, positions and positions - self._first_position]
        longest = min((limit for limit in limits if limit), default=_NO_LIMIT)
        shortest = self._tokenizer.special_count(1) + 1
        if asked is not None and not shortest <= asked <= longest:
            raise InvalidValueError(
                f"max_length is {asked}; for this model it must be from {shortest} to {longest}"
            )
        config = settings.holding("model_max_length")
        configured = (
            asked
            or _stated_length(settings.overrides, "model_max_length")
            or _stated_length(sentence_config(model.config), "max_seq_length")
            or _stated_length(
                config, "model_max_length" if "model_max_length" in config else "max_len"
            )
        )
        length = min(configured or longest, longest)
        if length < shortest:
            raise ModelError(
                f"the model's files limit a text to {length} tokens, and its tokenizer adds "
                f"{shortest - 1} special ones to each"
            )
        return _size(length)

    def tokenize(self, *texts: str, prompt: str = "") -> Tokens:
        """One text, or a pair. If a pair is too long, its longer text is cut."""
        if self._messages:
            most = self.max_length or _NO_LIMIT
            ids, was_truncated = self._messages.ids(prompt, texts, most, self._keeps_end)
            return Tokens(ids, [0] * len(ids), was_truncated)
        texts = (prompt + texts[0], *texts[1:])
        special = self._tokenizer.special_count(len(texts))
        room = (self.max_length or _NO_LIMIT) - special
        if room < len(texts):
            raise InvalidValueError(
                f"max_length is {self.max_length}; a pair needs at least {special + 2}"
            )
        read = self._tokenizer.last if self._keeps_end else self._tokenizer.first
        parts = [read(text, room + 1) for text in texts]
        was_truncated = sum(map(len, parts)) > room
        if was_truncated:
            shares = self._shares(texts, parts, room) if len(texts) == 2 else [room]
            parts = [
                part[len(part) - share :] if self._keeps_end else part[:share]
                for part, share in zip(parts, shares, strict=True)
            ]
        ids, type_ids = self._tokenizer.with_special(*parts)
        return Tokens(ids, type_ids if self._gives_types else [0] * len(ids), was_truncated)

    def trial(self, text: str) -> tuple[str, ...]:
        """An input that a scoring model takes: a template for pairs may print no single text."""
        return (text, text) if self._messages else (text,)

    def _shares(self, texts: Sequence[str], parts: Sequence[list[int]], room: int) -> list[int]:
        """The shorter text keeps up to half of the room, rounded down, and the other the rest."""
        first, second = map(len, parts)
        is_first_longer = first > second
        if room % 2 and first == second > room:  # the odd token depends on their whole lengths
            both = zip_longest(*map(self._tokenizer.ids, texts))
            is_first_longer = next((b is None for a, b in both if a is None or b is None), False)
        share = min(first, second, room // 2)
        return [room - share, share] if is_first_longer else [share, room - share]

    def prefix_length(self, prompt: str) -> int:
        """How many tokens a prompt takes at the start of a text, special ones included."""
        if self._messages:  # sentence-transformers pools a system message too
            return 0
        ids = self.tokenize(prompt).ids
        added = self._tokenizer.with_special([-1])[0][-1]
        return len(ids) - (bool(ids) and (ids[-1] in self._special_ids or ids[-1] == added))

    def batches(
        self, texts: Iterable[Tokens], threads: int, most: int | None = None
    ) -> Iterator[tuple[list[int], list[Tokens]]]:
        """Yields each batch's positions among the texts, and its texts: at most `most`."""
        numbered = enumerate(texts)
        while chunk := dict(islice(numbered, _CHUNK_TEXTS)):
            for rows in self._plan_batches(chunk, _BATCH_TOKENS_PER_THREAD * threads, most):
                yield rows, [chunk[row] for row in rows]

    def _plan_batches(
        self, chunk: dict[int, Tokens], budget: int, most: int | None
    ) -> Iterator[list[int]]:
        """A batch has at most `budget` tokens with its padding. The longest texts go first."""
        rows: list[int] = []
        for row in sorted(chunk, key=lambda row: -len(chunk[row].ids)):
            if rows:
                length = len(chunk[rows[0]].ids)
                room = self.fixed_batch or budget // max(length, 1)
                must_match = not self.takes_mask and len(chunk[row].ids) != length
                if len(rows) >= min(room, most or room) or must_match:
                    yield rows
                    rows = []
            rows.append(row)
        yield rows

    def note_truncated(self, count: int, total: int) -> None:
        if count:
            log.warning("%d of %d texts were cut to %d tokens", count, total, self.max_length)

    def pad(self, batch: Sequence[Tokens]) -> tuple[dict[str, Array], Array]:
        """The model's inputs, padded on the right, and the mask of real tokens."""
        length = self._fixed_length or max(1, *(len(tokens.ids) for tokens in batch))
        shape = (self.fixed_batch or len(batch), length)
        ids = np.full(shape, self._pad_id, np.int64)
        type_ids = np.zeros(shape, np.int64)
        mask = np.zeros(shape, np.int64)
        for row, tokens in enumerate(batch):
            count = len(tokens.ids)
            if count < length and not self.takes_mask:
                raise ModelError(
                    f"the model takes {length} tokens and no attention_mask, so padding would "
                    f"change the result for a text of {count}; export it with a mask"
                )
            ids[row, :count] = tokens.ids
            type_ids[row, :count] = tokens.type_ids
            mask[row, :count] = 1
        positions = np.broadcast_to(np.arange(length) + self._first_position, shape)
        arrays = dict(zip(_TEXT_INPUTS, (ids, mask, type_ids, positions), strict=True))
        return {name: arrays[name] for name in self._names}, mask

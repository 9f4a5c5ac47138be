"""From texts to a model's inputs."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from samebits._base.arrays import Array
from samebits._base.errors import InvalidValueError, ModelError, log
from samebits.models.model import Model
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


def _fixed_size(inputs: Sequence[Port], axis: int) -> int | None:
    sizes = (_size(port.shape[axis]) for port in inputs if port.shape and len(port.shape) == 2)
    return next((size for size in sizes if size), None)


def load_tokenizer(model: Model) -> Any:
    from tokenizers import Tokenizer

    path = model.folder / "tokenizer.json"
    if not path.is_file():
        raise ModelError(
            f"there is no tokenizer.json beside '{model.path}'; quantize into a folder (an output "
            "that does not end in .onnx) to keep the tokenizer with the model"
        )
    text = model.text(path.name)
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise ModelError(f"cannot read '{path}': {error}") from None
    # What tokenizer.json stores is whatever its last user happened to set.
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


class TextEncoder:
    """Tokenizes, batches and pads texts. It starts no threads, so any limit on threads holds."""

    def __init__(self, model: Model, inputs: Sequence[Port], max_length: int | None) -> None:
        self._names = names = [port.name for port in inputs]
        if "input_ids" not in names or not set(names) <= set(_TEXT_INPUTS):
            raise ModelError(
                f"'{model.path}' takes {', '.join(names)}; a text encoder takes input_ids, and may "
                f"take {', '.join(_TEXT_INPUTS[1:])}"
            )
        self._tokenizer = load_tokenizer(model)
        self.takes_mask = "attention_mask" in self._names
        self.fixed_batch = _fixed_size(inputs, 0)
        self._fixed_length = _fixed_size(inputs, 1)
        config = model.config()
        self._pad_id = _size(config.get("pad_token_id")) or 0
        self._first_position = 2 if config.get("model_type") in _OFFSET_POSITIONS else 0
        self._lowercase = bool(model.config("sentence_bert_config.json").get("do_lower_case"))
        self.max_length = self._choose_length(model, max_length)
        self._shortest_pair = self._tokenizer.num_special_tokens_to_add(True) + 2
        if self.max_length is not None:
            is_left = model.config("tokenizer_config.json").get("truncation_side") == "left"
            side = "left" if is_left else "right"
            self._tokenizer.enable_truncation(self.max_length, direction=side)
        else:
            log.warning("the model states no length, so texts are not cut (--max-length cuts them)")

    def _choose_length(self, model: Model, asked: int | None) -> int | None:
        positions = _size(model.config().get("max_position_embeddings"))
        limits = [self._fixed_length, positions and positions - self._first_position]
        longest = min((limit for limit in limits if limit), default=_NO_LIMIT)
        shortest = self._tokenizer.num_special_tokens_to_add(False) + 1
        if asked is not None and not shortest <= asked <= longest:
            raise InvalidValueError(
                f"max_length is {asked}; for this model it must be from {shortest} to {longest}"
            )
        configured = (
            asked
            or _size(model.config("sentence_bert_config.json").get("max_seq_length"))
            or _size(model.config("tokenizer_config.json").get("model_max_length"))
        )
        return _size(min(configured or longest, longest))

    def tokenize(self, *texts: str) -> Tokens:
        """One text, or a pair. If a pair is too long, its longer text is cut."""
        if len(texts) == 2 and (self.max_length or _NO_LIMIT) < self._shortest_pair:
            raise InvalidValueError(
                f"max_length is {self.max_length}; a pair needs at least {self._shortest_pair}"
            )
        encoding = self._tokenizer.encode(*(t.lower() if self._lowercase else t for t in texts))
        return Tokens(encoding.ids, encoding.type_ids, bool(encoding.overflowing))

    def prefix_length(self, prompt: str) -> int:
        """How many tokens a prompt takes at the start of a text, special ones included."""
        special = self._tokenizer.encode(prompt).special_tokens_mask
        return len(special) - (special[-1] if special else 0)

    def batches(
        self, texts: Iterable[Tokens], threads: int
    ) -> Iterator[tuple[list[int], list[Tokens]]]:
        """Yields each batch's positions among the texts, and its texts."""
        numbered = enumerate(texts)
        while chunk := dict(islice(numbered, _CHUNK_TEXTS)):
            for rows in self._plan_batches(chunk, _BATCH_TOKENS_PER_THREAD * threads):
                yield rows, [chunk[row] for row in rows]

    def _plan_batches(self, chunk: dict[int, Tokens], budget: int) -> Iterator[list[int]]:
        """A batch has at most `budget` tokens with its padding. The longest texts go first."""
        rows: list[int] = []
        for row in sorted(chunk, key=lambda row: -len(chunk[row].ids)):
            if rows:
                length = len(chunk[rows[0]].ids)
                room = self.fixed_batch or budget // max(length, 1)
                must_match = not self.takes_mask and len(chunk[row].ids) != length
                if len(rows) >= room or must_match:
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

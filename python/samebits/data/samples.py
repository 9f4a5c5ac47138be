"""Streams the user's data as small batches of a model's inputs, to calibrate or compare on."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from samebits._base.array_files import StoredArray, open_arrays
from samebits._base.arrays import Array, PathArgument, as_array, as_floats, as_path, as_text
from samebits._base.errors import FileError, InvalidTypeError, InvalidValueError, check_type, log
from samebits._base.files import reading
from samebits.data.decoder_inputs import takes_cache, windows_of
from samebits.data.images import ImageEncoder, has_image_suffix, images_in, takes_images
from samebits.data.spread import Spread
from samebits.data.texts import stream_texts
from samebits.data.tokenizer import TextEncoder
from samebits.models.model import Model
from samebits.runtime.session import Port

Feeds = Mapping[str, Any]
Data = PathArgument | Iterable[Feeds] | Iterable[str | Sequence[str]]
_Item = TypeVar("_Item")
_Source = Array | StoredArray
_Texts = tuple[str, ...]  # one text, or a pair

# The batch size if the model does not fix one. Many graphs declare a free size but work only for 1.
_BATCH = 1
# Samples are spread over no more than this much of the data's start.
_SPREAD_CHARACTERS = 8 << 20
_SPREAD_BYTES = 512 << 20
# This many characters make a window of tokens or more.
_PASSAGE = 4096


def batched(
    items: Iterable[_Item], size: int, *limits: tuple[Callable[[_Item], int], int]
) -> Iterator[list[_Item]]:
    """Lists of `size` items, or fewer once their costs reach a limit, which is (cost, most).

    No item is read before its list is asked for.
    """
    iterator = iter(items)
    for first in iterator:
        batch, left = [], [most for _, most in limits]
        for item in chain([first], islice(iterator, size - 1)):
            batch.append(item)
            left = [room - cost(item) for room, (cost, _) in zip(left, limits, strict=True)]
            if any(room <= 0 for room in left):
                break
        yield batch


def _needs(inputs: Sequence[Port]) -> str:
    def shape(port: Port) -> str:
        sizes = ("any" if size is None else str(size) for size in port.shape or ())
        return "" if port.shape is None else f" [{', '.join(sizes)}]"

    return "the model takes " + ", ".join(f"'{p.name}' as {p.dtype}{shape(p)}" for p in inputs)


def _match_names(
    arrays: Mapping[str, _Item], inputs: Sequence[Port], where: str
) -> dict[str, _Item]:
    if len(arrays) == len(inputs) == 1:
        return {inputs[0].name: next(iter(arrays.values()))}
    if missing := [repr(port.name) for port in inputs if port.name not in arrays]:
        held = ", ".join(map(repr, arrays)) or "nothing"
        raise InvalidValueError(
            f"{missing[0]} is missing from {where}, which has {held}; {_needs(inputs)}"
        )
    return {port.name: arrays[port.name] for port in inputs}


def _check_array(array: _Source, port: Port, where: str) -> None:
    """Checks the array's kind of number, and every axis but the first, against the input."""
    kinds = "f" if "float" in port.dtype else "iub"
    fits = port.shape is None or (
        len(array.shape) == len(port.shape)
        and all(
            not isinstance(wanted, int) or size == wanted
            for size, wanted in zip(array.shape[1:], port.shape[1:], strict=True)
        )
    )
    if not fits or array.dtype.kind not in kinds:
        raise (InvalidTypeError if fits else InvalidValueError)(
            f"{where} has '{port.name}' as {array.dtype} {list(array.shape)}; {_needs([port])}"
            + ("" if fits else ", with any number of samples along the first axis")
        )


def _has_samples_first(inputs: Sequence[Port]) -> bool:
    """False if a later axis is named as the batch, or has the name of some input's first axis."""
    shapes = [port.shape for port in inputs if port.shape]
    later = {size for shape in shapes for size in shape[1:] if isinstance(size, str)}
    return not any("batch" in name.lower() or any(s[0] == name for s in shapes) for name in later)


def _plan_split(
    arrays: Mapping[str, _Source], inputs: Sequence[Port], where: str
) -> tuple[list[str], int | None]:
    """The inputs that hold a row for each sample, and the batch size if the model fixes it."""
    declared = {
        port.name: port.shape[0] if port.shape else None
        for port in inputs
        if arrays[port.name].shape
    }
    lengths = {name: arrays[name].shape[0] for name in declared}
    split = [name for name in declared if declared[name] != lengths[name]]
    fixed = {size for name in split if isinstance(size := declared[name], int)}
    is_even = len({lengths[name] for name in split}) == 1
    if is_even and len(fixed) <= 1 and 0 not in fixed and _has_samples_first(inputs):
        return split, min(fixed, default=None)
    named = {(declared[name], lengths[name]) for name in split if declared[name]}
    if fixed or len(named) > len(dict(named)):
        counts = ", ".join(f"{lengths[name]} in '{name}'" for name in split)
        raise InvalidValueError(
            f"{where} has numbers of samples that do not fit ({counts}); {_needs(inputs)}"
        )
    return [], None


def _pieces(array: _Source, rows: int) -> Iterator[Array]:
    if isinstance(array, StoredArray):
        return array.batches(rows)
    return (array[start : start + rows] for start in range(0, len(array), rows))


def _split(arrays: Mapping[str, _Source], inputs: Sequence[Port], where: str) -> Iterator[Feeds]:
    for port in inputs:
        _check_array(arrays[port.name], port, where)
    split, fixed = _plan_split(arrays, inputs, where)
    shared = {
        name: array.whole() if isinstance(array, StoredArray) else array
        for name, array in arrays.items()
        if name not in split
    }
    streams = [_pieces(arrays[name], fixed or _BATCH) for name in split]
    for pieces in zip(*streams, strict=True) if split else [()]:
        filled = (piece[np.arange(fixed or len(piece)) % len(piece)] for piece in pieces)
        feeds = shared | dict(zip(split, filled, strict=True))
        yield {
            port.name: feeds[port.name].astype(port.dtype, copy=False)
            if port.dtype.startswith("float")
            else feeds[port.name]
            for port in inputs
        }


def _from_array_file(path: Path, inputs: Sequence[Port]) -> Iterator[Feeds]:
    with open_arrays(path) as stored:
        arrays = _match_names(stored, inputs, f"'{path}'")
        if len(stored) > len(arrays):
            unused = ", ".join(repr(name) for name in stored if name not in arrays)
            log.warning("the model does not take %s of '%s'", unused, path)
        yield from _split(arrays, inputs, f"'{path}'")


def _from_feeds(items: Iterable[Any], inputs: Sequence[Port]) -> Iterator[Feeds]:
    wanted = f"{{input name: array}}, and {_needs(inputs)}"
    for index, item in enumerate(items):
        where = f"data[{index}]"
        check_type(where, item, Mapping, wanted)
        values = _match_names(item, inputs, where)
        arrays = {}
        for port in inputs:
            convert = as_floats if "float" in port.dtype else as_array
            arrays[port.name] = convert(values[port.name], f"{where}['{port.name}']")
        yield from _split(arrays, inputs, where)


def as_texts(item: Any, name: str) -> _Texts:
    """One text, or the two of a pair."""
    if isinstance(item, str):
        return (as_text(item, name),)
    shape = (len(item),) if isinstance(item, tuple | list) else getattr(item, "shape", None)
    if shape != (2,):
        raise InvalidTypeError(
            f"{name} is {type(item).__name__}; it must be a text, or a pair of two texts"
        )
    return tuple(as_text(text, f"{name}[{index}]") for index, text in enumerate(item))


def _texts_in(path: Path, column: str | None, pair_column: str | None) -> Iterator[_Texts]:
    columns = [column] if pair_column is None else [column, pair_column]
    return zip(*(stream_texts(path, name) for name in columns), strict=True)


def _single(texts: _Texts) -> str:
    if len(texts) > 1:
        raise InvalidValueError("data has pairs of texts, but a language model takes single texts")
    return texts[0]


def _characters(texts: Iterable[str]) -> int:
    return sum(len(text) + 1 for text in texts)


def _passages(texts: Iterable[str]) -> Iterator[list[str]]:
    """Groups short texts and cuts long ones, so that each group fills a window of tokens."""
    pieces = (
        text[start : start + _PASSAGE]
        for text in texts
        for start in range(0, len(text) or 1, _PASSAGE)
    )
    return batched(pieces, _PASSAGE, (lambda piece: len(piece) + 1, _PASSAGE))


def bytes_in(batch: Feeds) -> int:
    return sum(array.nbytes for array in batch.values())


class _Reader:
    """Each kind of data is read by a function, which a Spread calls twice."""

    def __init__(self, model: Model, inputs: Sequence[Port], spread: Spread | None) -> None:
        self._model, self._inputs, self._spread = model, inputs, spread
        self._takes_texts = any(port.name == "input_ids" for port in inputs)

    def _arrays(self, read: Callable[[], Iterator[Feeds]]) -> Iterator[Feeds]:
        return self._spread.take(read, bytes_in, _SPREAD_BYTES) if self._spread else read()

    def _windows(self, read: Callable[[], Iterator[str]]) -> Iterator[Feeds]:
        if self._spread is None:
            return windows_of(read(), self._model, self._inputs)
        passages = self._spread.take(lambda: _passages(read()), _characters, _SPREAD_CHARACTERS)
        windows = list(windows_of(chain.from_iterable(passages), self._model, self._inputs))
        return self._spread.take(lambda: windows)

    def _texts(self, read: Callable[[], Iterator[_Texts]]) -> Iterator[Feeds]:
        """A batch holds one text where the model allows it, so that nothing is padded."""
        if takes_cache(self._inputs):
            yield from self._windows(lambda: map(_single, read()))
            return
        encoder = TextEncoder(self._model, self._inputs, None)
        size = encoder.fixed_batch or 1
        batches = (
            self._spread.take(
                lambda: batched(read(), size),
                lambda batch: sum(map(_characters, batch)),
                _SPREAD_CHARACTERS,
            )
            if self._spread
            else batched(read(), size)
        )
        for batch in batches:
            tokens = [encoder.tokenize(*texts) for texts in batch]
            yield encoder.pad([tokens[row % len(tokens)] for row in range(size)])[0]

    def _images(self, path: Path) -> Iterator[Feeds]:
        encoder = ImageEncoder(self._model, self._inputs[0])
        batches = list(batched(images_in(path), encoder.fixed_batch or _BATCH))
        for batch in self._spread.take(lambda: batches) if self._spread else batches:
            yield encoder.stack([encoder.prepare(image, f"'{image}'") for image in batch])

    def from_path(self, path: Path, column: str | None, pair_column: str | None) -> Iterator[Feeds]:
        if str(path) != "-" and not os.path.exists(path):  # noqa: PTH110 (as in open_model)
            raise FileError.cannot("read", path, "No such file or directory")
        inputs, are_images = self._inputs, path.is_dir() or has_image_suffix(path)
        if path.suffix.lower() in (".npz", ".npy") and not path.is_dir():
            return self._arrays(lambda: _from_array_file(path, inputs))
        if are_images and takes_images(inputs):
            return self._images(path)
        if self._takes_texts and not are_images:
            return self._texts(lambda: _texts_in(path, column, pair_column))
        kind = "a folder" if path.is_dir() else "an image" if are_images else "taken for texts"
        other = "a file of texts or " * self._takes_texts
        other += "a folder of images or " * takes_images(inputs)
        raise InvalidValueError(
            f"the data '{path}' is {kind}, but {_needs(inputs)}; give {other}an .npz file with "
            "an array for each input"
        )

    def from_iterable(self, data: Any) -> Iterator[Feeds]:
        if isinstance(data, Mapping | bytes) or not np.iterable(data):
            raise InvalidTypeError(
                f"data is {type(data).__name__}; "
                f"it must be a path, or an iterable of {{input name: array}}"
            )
        rest = iter(data)
        first = list(islice(rest, 1))
        items = data if can_reread(data) else chain(first, rest)
        if self._takes_texts and first and isinstance(first[0], str | tuple | list | np.ndarray):
            return self._texts(
                lambda: (as_texts(item, f"data[{index}]") for index, item in enumerate(items))
            )
        return self._arrays(lambda: _from_feeds(items, self._inputs))


def can_reread(data: Data) -> bool:
    """False for a generator or a pipe."""
    if isinstance(data, str | os.PathLike):
        path = as_path(data, "data")
        with reading(path):
            return str(path) != "-" and (path.is_dir() or path.is_file())
    return isinstance(data, Collection)


def read_samples(
    data: Data,
    model: Model,
    inputs: list[Port],
    column: str | None,
    pair_column: str | None = None,
    spread: Spread | None = None,
) -> Iterator[Feeds]:
    """Yields at least one batch, in a fixed order, and holds one at a time.

    Samples lie along the first axis. Where the model fixes its batch size, a batch that falls
    short is filled by repeating its samples. A `spread` takes only some of the batches, from data
    that can be read twice.
    """
    reader = _Reader(model, inputs, spread)
    is_path = isinstance(data, str | os.PathLike)
    if pair_column is not None and (column is None or not (is_path and can_reread(data))):
        raise InvalidValueError(
            f"pair_column is {pair_column!r}; it needs column (--column), and data that is a "
            "regular file"
        )
    if is_path:
        batches = reader.from_path(as_path(data, "data"), column, pair_column)
    else:
        batches = reader.from_iterable(data)
    is_empty = True
    for feeds in batches:
        is_empty = False
        model.check_unchanged()  # data can be slow to come
        yield feeds
    if is_empty:
        raise InvalidValueError(
            f"data is empty; it needs at least one sample, and {_needs(inputs)}"
        )

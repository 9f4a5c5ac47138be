"""Streams the user's data as small batches of a model's inputs, to calibrate or compare on."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from samebits._base.array_files import StoredArray, open_arrays
from samebits._base.arrays import Array, PathArgument, as_array, as_floats, as_path, as_text
from samebits._base.errors import FileError, InvalidTypeError, InvalidValueError, check_type, log
from samebits.data.decoder_inputs import takes_cache, windows_of
from samebits.data.images import ImageEncoder, has_image_suffix, images_in, takes_images
from samebits.data.texts import stream_texts
from samebits.data.tokenizer import TextEncoder
from samebits.models.model import Model
from samebits.runtime.session import Port

Feeds = Mapping[str, Any]
Data = PathArgument | Iterable[Feeds] | Iterable[str]
_Item = TypeVar("_Item")
_Source = Array | StoredArray

# The batch size if the model does not fix one. Many graphs declare a free size but work only for 1.
_BATCH = 1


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


def _from_texts(texts: Iterable[str], model: Model, inputs: Sequence[Port]) -> Iterator[Feeds]:
    """A batch holds one text where the model allows it, so that nothing is padded."""
    if takes_cache(inputs):
        yield from windows_of(texts, model, inputs)
        return
    encoder = TextEncoder(model, inputs, None)
    size = encoder.fixed_batch or 1
    for batch in batched(map(encoder.tokenize, texts), size):
        yield encoder.pad([batch[row % len(batch)] for row in range(size)])[0]


def _from_path(
    path: Path, model: Model, inputs: Sequence[Port], column: str | None
) -> Iterator[Feeds]:
    if str(path) != "-" and not os.path.exists(path):  # noqa: PTH110 (as in open_model)
        raise FileError.cannot("read", path, "No such file or directory")
    are_images = path.is_dir() or has_image_suffix(path)
    takes_texts = any(port.name == "input_ids" for port in inputs)
    if path.suffix.lower() in (".npz", ".npy") and not path.is_dir():
        yield from _from_array_file(path, inputs)
    elif are_images and takes_images(inputs):
        encoder = ImageEncoder(model, inputs[0])
        prepared = (encoder.prepare(image, f"'{image}'") for image in images_in(path))
        yield from map(encoder.stack, batched(prepared, encoder.fixed_batch or _BATCH))
    elif takes_texts and not are_images:
        yield from _from_texts(stream_texts(path, column), model, inputs)
    else:
        kind = "a folder" if path.is_dir() else "an image" if are_images else "taken for texts"
        other = "a file of texts or " * takes_texts
        other += "a folder of images or " * takes_images(inputs)
        raise InvalidValueError(
            f"the data '{path}' is {kind}, but {_needs(inputs)}; give {other}an .npz file with "
            "an array for each input"
        )


def _from_iterable(data: Any, model: Model, inputs: Sequence[Port]) -> Iterator[Feeds]:
    if isinstance(data, Mapping | bytes) or not np.iterable(data):
        raise InvalidTypeError(
            f"data is {type(data).__name__}; "
            f"it must be a path, or an iterable of {{input name: array}}"
        )
    rest = iter(data)
    first = list(islice(rest, 1))
    items = chain(first, rest)
    if first and isinstance(first[0], str) and any(port.name == "input_ids" for port in inputs):
        texts = (as_text(text, f"data[{index}]") for index, text in enumerate(items))
        return _from_texts(texts, model, inputs)
    return _from_feeds(items, inputs)


def read_samples(
    data: Data, model: Model, inputs: list[Port], column: str | None
) -> Iterator[Feeds]:
    """Yields at least one batch, in a fixed order, and holds one at a time.

    Samples lie along the first axis. Where the model fixes its batch size, a batch that falls
    short is filled by repeating its samples.
    """
    if isinstance(data, str | os.PathLike):
        batches = _from_path(as_path(data, "data"), model, inputs, column)
    else:
        batches = _from_iterable(data, model, inputs)
    is_empty = True
    for feeds in batches:
        is_empty = False
        model.check_unchanged()  # data can be slow to come
        yield feeds
    if is_empty:
        raise InvalidValueError(
            f"data is empty; it needs at least one sample, and {_needs(inputs)}"
        )

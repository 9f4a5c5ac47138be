"""Saves and loads quantized tensors, observers and arrays, as safetensors."""

from collections.abc import Mapping
from typing import Any

from samebits import _core
from samebits._base.arrays import Array, PathArgument, as_array, as_path, as_text
from samebits._base.errors import InvalidTypeError
from samebits.tensor.observer import Observer
from samebits.tensor.qtensor import QTensor


def _unwrapped(name: str, item: Any) -> Array | _core.QTensor | _core.Observer:
    if isinstance(item, QTensor):
        return item._core
    return item._snapshot() if isinstance(item, Observer) else as_array(item, f"the item '{name}'")


def _wrapped(item: object) -> Any:
    if isinstance(item, _core.QTensor):
        return QTensor(item)
    return Observer.__new__(Observer)._adopt(item) if isinstance(item, _core.Observer) else item


def save(items: Mapping[str, Any], path: PathArgument) -> None:
    """Writes named QTensors, Observers and arrays to one file. A failure leaves the old file."""
    if not isinstance(items, Mapping):
        raise InvalidTypeError(
            f"items is {type(items).__name__}; it must map names to items, as {{'weight': q}} does"
        )
    named = {as_text(name, "a name"): _unwrapped(name, item) for name, item in items.items()}
    _core.save_items(named, as_path(path, "path"))


def load(path: PathArgument) -> dict[str, Any]:
    """Reads what `save` wrote. Any other safetensors file gives arrays."""
    return {name: _wrapped(item) for name, item in _core.load_items(as_path(path, "path")).items()}

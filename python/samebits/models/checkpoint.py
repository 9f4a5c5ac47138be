"""Reads a checkpoint's safetensors files by mapping them, so that no weight is copied."""

from pathlib import Path

import numpy as np

from samebits import _core
from samebits._base.errors import InvalidValueError, ModelError, log
from samebits._base.files import reading
from samebits.hub.layout import FileStamp, file_stamp
from samebits.models.config import Config
from samebits.models.weight_files import weights_in

# Constants that some checkpoints store, and the head, which an embedder does not use.
_NOT_MISSED = ("rotary_emb.inv_freq", ".attn.bias", ".masked_bias", "lm_head.weight")
_COMPARED_ROWS = 256


def _stamps_in(folder: Path) -> dict[Path, FileStamp]:
    with reading(folder):
        return {path: file_stamp(path) for path in weights_in(folder.absolute())}


def _short_name(name: str) -> str:
    """A checkpoint that was saved without its head lacks these prefixes."""
    return name.partition(".")[2] if name.startswith(("model.", "transformer.")) else name


def _are_equal(a: _core.QTensor, b: _core.QTensor) -> bool:
    """Compares a few rows at a time, since a table may take gigabytes as float32."""
    if a.shape != b.shape or len(a.shape) != 2:
        return False
    for first in range(0, a.shape[0], _COMPARED_ROWS):
        count = min(_COMPARED_ROWS, a.shape[0] - first)
        if not np.array_equal(a.rows(first, count).dequantize(), b.rows(first, count).dequantize()):
            return False
    return True


class Weights:
    """A checkpoint's float tensors by name, in the types in which they are stored."""

    def __init__(self, tensors: dict[str, _core.QTensor | None]) -> None:
        self._tensors = {_short_name(name): tensor for name, tensor in tensors.items()}
        self.unused = {name for name in self._tensors if not name.endswith(_NOT_MISSED)}

    def __contains__(self, name: str) -> bool:
        return _short_name(name) in self._tensors

    def __getitem__(self, name: str) -> _core.QTensor:
        if (tensor := self._tensors.get(_short_name(name))) is None:
            raise InvalidValueError(f"it has no float tensor '{name}'")
        self.unused.discard(_short_name(name))
        return tensor

    def tie(self, name: str, other: str) -> bool:
        """Lets `name` stand for both tensors. False if both are stored, with different values."""
        if other not in self:
            return True
        if name not in self:
            self._tensors[_short_name(name)] = self[other]
            return True
        return _are_equal(self[name], self[other])


class Checkpoint:
    """The files as they were when they were opened, even if others are renamed into their place."""

    def __init__(self, folder: Path, config: Config) -> None:
        self.config = config
        self._has_noted = False
        self._stamps = _stamps_in(folder)
        self._files = {path: _core.MappedFile(path) for path in self._stamps}
        if _stamps_in(folder) != self._stamps:
            raise ModelError(f"'{folder}' changed while it was being opened; try again")
        self.stored_bytes = sum(stamp.size for stamp in self._stamps.values())

    def weights(self) -> Weights:
        """New views for each call: a view's pages leave memory when its last user drops it."""
        self.check_unchanged()
        shards = (file.float_tensors(path) for path, file in self._files.items())
        return Weights({name: tensor for shard in shards for name, tensor in shard.items()})

    def note_unused(self, weights: Weights) -> None:
        """Such tensors suggest that config.json describes another model."""
        if weights.unused and not self._has_noted:
            self._has_noted = True
            log.warning(
                "config.json has no use for %d of the checkpoint's tensors, such as %s",
                len(weights.unused),
                min(weights.unused),
            )

    def check_unchanged(self) -> None:
        """A file that is overwritten in place, as cp does it, changes under its mapping."""
        for path, then in self._stamps.items():
            now = file_stamp(path) if path.exists() else then
            if now.inode == then.inode and now != then:
                raise ModelError(f"'{path}' was overwritten while it was being read; try again")

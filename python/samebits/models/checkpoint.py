"""Reads a checkpoint's safetensors files by mapping them, so that no weight is copied."""

from pathlib import Path

from samebits import _core
from samebits._base.errors import InvalidValueError, ModelError
from samebits._base.files import reading
from samebits.hub.layout import FileStamp, file_stamp
from samebits.models.config import Config
from samebits.models.weight_files import weights_in


def _stamps_in(folder: Path) -> dict[Path, FileStamp]:
    with reading(folder):
        return {path: file_stamp(path) for path in weights_in(folder.absolute())}


def _short_name(name: str) -> str:
    """A checkpoint that was saved without its head lacks these prefixes."""
    return name.partition(".")[2] if name.startswith(("model.", "transformer.")) else name


class Weights:
    """A checkpoint's float tensors by name, in the types in which they are stored."""

    def __init__(self, tensors: dict[str, _core.QTensor | None]) -> None:
        self._tensors = {_short_name(name): tensor for name, tensor in tensors.items()}

    def __contains__(self, name: str) -> bool:
        return _short_name(name) in self._tensors

    def __getitem__(self, name: str) -> _core.QTensor:
        if (tensor := self._tensors.get(_short_name(name))) is None:
            raise InvalidValueError(f"it has no float tensor '{name}'")
        return tensor


class Checkpoint:
    """The files as they were when they were opened, even if others are renamed into their place."""

    def __init__(self, folder: Path, config: Config) -> None:
        self.config = config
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

    def check_unchanged(self) -> None:
        """A file that is overwritten in place, as cp does it, changes under its mapping."""
        for path, then in self._stamps.items():
            now = file_stamp(path) if path.exists() else then
            if now.inode == then.inode and now != then:
                raise ModelError(f"'{path}' was overwritten while it was being read; try again")

"""Reads a checkpoint's files by mapping them, so that no weight is copied."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path

from samebits import _core
from samebits._base.errors import InvalidValueError, ModelError, log
from samebits._base.files import reading
from samebits.hub.layout import FileStamp, file_stamp
from samebits.models.adapter import Adapter
from samebits.models.config import Config
from samebits.models.packed_weights import Tensors, unpacked_weights
from samebits.models.weight_files import weights_in
from samebits.models.weights import Weights


class Checkpoint(ABC):
    """The files as they were when they were opened, even if others are renamed into their place."""

    config: Config

    def __init__(self, place: Path, find_files: Callable[[], list[Path]]) -> None:
        def stamps() -> dict[Path, FileStamp]:
            with reading(place):
                return {path: file_stamp(path) for path in find_files()}

        self._has_noted = False
        self._stamps = stamps()
        self.files = {path: _core.MappedFile(path) for path in self._stamps}
        if stamps() != self._stamps:
            raise ModelError(f"'{place}' changed while it was being opened; try again")
        self.stored_bytes = sum(stamp.size for stamp in self._stamps.values())

    @property
    @abstractmethod
    def is_quantized(self) -> bool: ...

    @abstractmethod
    def weights(self) -> Weights:
        """New views for each call: a view's pages leave memory when its last user drops it."""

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


class SafetensorsCheckpoint(Checkpoint):
    def __init__(self, folder: Path, config: Config, adapter: Adapter | None) -> None:
        added = [adapter.weight_file] if adapter else []
        super().__init__(folder, lambda: [*weights_in(folder.absolute()), *added])
        self.config, self._adapter = config, adapter

    @property
    def is_quantized(self) -> bool:
        return bool(self.config.get("quantization_config"))

    def weights(self) -> Weights:
        self.check_unchanged()
        try:
            shards = {path: file.safetensors(path) for path, file in self.files.items()}
        except InvalidValueError as error:
            raise ModelError(str(error)) from None
        added: Tensors = shards.pop(self._adapter.weight_file) if self._adapter else {}
        tensors = {name: tensor for shard in shards.values() for name, tensor in shard.items()}
        weights = unpacked_weights(tensors, self.config)
        if self._adapter:
            self._adapter.merge(added, weights)
        return weights

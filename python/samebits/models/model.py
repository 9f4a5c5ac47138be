"""The record of a model's files, which resolve.py makes of what the user named."""

import glob
import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, overload

from samebits import _core
from samebits._base.errors import ModelError
from samebits._base.files import reading
from samebits._base.lines import decode
from samebits.hub.layout import (
    FIRST_COMPANIONS,
    FileStamp,
    companions_in,
    external_data_of,
    file_stamp,
    gather_companions,
)
from samebits.models.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Adapter
from samebits.models.architectures import DECODERS, build_graph
from samebits.models.checkpoint import Checkpoint, SafetensorsCheckpoint
from samebits.models.config import Config, read_json
from samebits.models.gguf.checkpoint import GgufCheckpoint, parts_of
from samebits.models.task import Head, Task, read_task
from samebits.models.weight_files import weights_in
from samebits.models.weights import Weights


@dataclass(frozen=True)
class Model:
    path: Path  # an ONNX or GGUF file, or a checkpoint's folder
    # Where the tokenizer and the configuration are, if there are any. A GGUF file is its own.
    folder: Path
    hub_name: str | None = None
    is_checkpoint: bool = False
    outer_folder: Path | None = None  # holds modules.json, if `folder` is one module's subfolder
    has_adapter: bool = False  # in `folder`, for the checkpoint at `path`

    @property
    def root(self) -> Path:
        """Where sentence-transformers' files are, other than the encoder's."""
        return self.outer_folder or self.folder

    @property
    def _is_gguf(self) -> bool:
        return self.is_checkpoint and not self.path.is_dir()

    @cached_property
    def checkpoint(self) -> Checkpoint:
        if self._is_gguf:
            return GgufCheckpoint(self.path)
        adapter = Adapter(self.folder) if self.has_adapter else None
        return SafetensorsCheckpoint(self.path, self.config(), adapter)

    @cached_property
    def _supplied(self) -> dict[str, bytes]:
        """The companions that are not files of `folder`: a GGUF's own, or a base model's."""
        if self._is_gguf and isinstance(self.checkpoint, GgufCheckpoint):
            return self.checkpoint.companions()
        return Adapter(self.folder).companions(self.path) if self.has_adapter else {}

    def companions(self) -> dict[Path, bytes]:
        """The files that a copy of the model needs beside its graph, by their names there."""
        with reading(self.folder):
            own = gather_companions(self.folder, self.root).items()
            files = {name: path.read_bytes() for name, path in own}
        return files | {Path(name): content for name, content in self._supplied.items()}

    def task(self) -> Task:
        """What a checkpoint's graph is for."""
        is_decoder = self.config().text("model_type") in DECODERS
        return read_task(is_decoder, self.root, self.config, self.has)

    def graph(self, for_generation: bool = False) -> _core.Graph:
        """A new graph for each call, whose weights point into the model's mapped files.

        A language model has its task in sentence-transformers, if any, unless `for_generation`.
        """
        if not self.is_checkpoint:
            return _core.Graph.read(self.path)
        generates = for_generation and self.config().text("model_type") in DECODERS
        return build_graph(self.checkpoint, Task(Head.LANGUAGE) if generates else self.task())[0]

    def used_weights(self) -> Weights:
        """A checkpoint's, which know those of them that its graph has."""
        return build_graph(self.checkpoint, self.task())[1]

    def check_unchanged(self) -> None:
        """Call this after reading a graph's weights, and before using what was made of them."""
        if self.is_checkpoint:
            self.checkpoint.check_unchanged()
            if self.config() != self.checkpoint.config:
                raise ModelError(f"'{self.folder}' changed while it was being read; try again")

    def has(self, name: str) -> bool:
        return name in self._supplied or (self.folder / name).is_file()

    def text(self, name: str) -> str:
        try:
            return decode(self._supplied.get(name) or (self.folder / name).read_bytes())
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read '{self.folder / name}': {error}") from None

    @overload
    def config(self, name: str = "config.json") -> Config: ...
    @overload
    def config(self, name: str, kind: type[list[Any]]) -> list[Any]: ...
    def config(self, name: str = "config.json", kind: type = dict) -> Any:
        """A JSON file of the folder; an empty one if there is no such file.

        An object is given as a Config, and a list (with `kind=list`) as it is.
        """
        content = read_json(self.folder / name, kind, self._supplied.get(name))
        return content if kind is list else Config(content, name)

    def _weight_files(self) -> tuple[Path, set[Path]]:
        """A folder, and the files relative to it."""
        if self._is_gguf:
            return self.path.parent, set(map(Path, parts_of(self.path.name)))
        if self.is_checkpoint:
            return self.path, {path.relative_to(self.path) for path in weights_in(self.path)}
        return self.path.parent, {Path(self.path.name), *external_data_of(self.path)}

    def _files(self) -> list[tuple[Path, set[Path]]]:
        """Every file that can change the model's results, by folder."""
        if self.has_adapter:
            own = {Path(ADAPTER_CONFIG), Path(ADAPTER_WEIGHTS), *companions_in(self.folder)}
            return [self._weight_files(), (self.folder, own), (self.path, companions_in(self.path))]
        paths = gather_companions(self.folder, self.root).values()
        return [self._weight_files(), (self.root, {path.relative_to(self.root) for path in paths})]

    def digest(self) -> str:
        return "".join(_hash(folder, names) for folder, names in self._files())

    def stamps(self) -> dict[Path, FileStamp]:
        """Of the files that digest() reads. While these stay the same, so does the digest."""
        paths = [folder / name for folder, names in self._files() for name in names]
        with reading(self.path):
            return {path: file_stamp(path) for path in paths}

    def first_digest(self) -> str:
        """What samebits 0.1.0 stored in an unfinished job. It misses some files."""
        folder, weights = self._weight_files()
        if not self.is_checkpoint:
            beside = folder.glob(f"{glob.escape(self.path.name)}[._]data*")
            weights = {Path(path.name) for path in (self.path, *beside)}
        found = (path for name in FIRST_COMPANIONS for path in self.folder.glob(name))
        companions = {path.relative_to(self.folder) for path in found}
        return _hash(folder, weights) + _hash(self.folder, companions)

    def absolute(self) -> "Model":
        """The same model, with no file open, for a process in any working folder."""
        outer = self.outer_folder and self.outer_folder.absolute()
        path, folder = self.path.absolute(), self.folder.absolute()
        return replace(self, path=path, folder=folder, outer_folder=outer)


class ModelFiles:
    """Pickles of samebits 0.1.0 hold this record, which open_model turns into a Model."""

    onnx: Path
    folder: Path


def _hash(folder: Path, names: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for name in sorted(names):
        with reading(folder / name), (folder / name).open("rb") as file:
            digest.update(os.fsencode(name) + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:32]

"""Resolves what the user named into a Model: an ONNX file, a folder or a Hugging Face name.

Each public entry point calls open_model once. All the code behind it takes the record.
"""

import glob
import hashlib
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, overload

from samebits import _core
from samebits._base.arrays import PathArgument, as_path, as_text
from samebits._base.errors import InvalidValueError, ModelError
from samebits._base.lines import decode
from samebits.hub.download import download_checkpoint, download_model, is_hub_name
from samebits.hub.layout import companions_in, configuration_folder, onnx_in, weights_in
from samebits.models.architectures import architecture_of, build_graph
from samebits.models.checkpoint import Checkpoint
from samebits.models.config import Config
from samebits.models.export import cached_export, check_exporter, export, local_key


@dataclass(frozen=True)
class Model:
    path: Path  # an ONNX file, or a checkpoint's folder
    folder: Path  # where the tokenizer and the configuration are, if there are any
    hub_name: str | None = None
    is_checkpoint: bool = False

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        return Checkpoint(self.path, self.config())

    def graph(self) -> _core.Graph:
        """A new graph for each call, whose weights point into the model's mapped files."""
        return build_graph(self._checkpoint) if self.is_checkpoint else _core.Graph.read(self.path)

    def check_unchanged(self) -> None:
        """Call this after reading a graph's weights, and before using what was made of them."""
        if self.is_checkpoint:
            self._checkpoint.check_unchanged()
            if self.config() != self._checkpoint.config:
                raise ModelError(f"'{self.folder}' changed while it was being read; try again")

    def text(self, name: str) -> str:
        try:
            return decode((self.folder / name).read_bytes())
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
        path = self.folder / name
        try:
            content = json.loads(path.read_bytes()) if path.is_file() else kind()
        except (OSError, ValueError, RecursionError) as error:
            raise ModelError(f"cannot read '{path}': {error}") from None
        if not isinstance(content, kind):
            raise ModelError(f"'{path}' must hold a JSON {'object' if kind is dict else 'list'}")
        return Config(content, name) if isinstance(content, dict) else content

    def digest(self) -> str:
        """Hashes all the model's files. Unfinished embedding jobs store it, so it cannot change."""
        beside = self.path.parent.glob(f"{glob.escape(self.path.name)}[._]data*")
        weights = weights_in(self.path) if self.is_checkpoint else [self.path, *beside]
        of_weights = _hash(weights[0].parent, (Path(path.name) for path in weights))
        return of_weights + _hash(self.folder, companions_in(self.folder))

    def absolute(self) -> "Model":
        """The same model, with no file open, for a process in any working folder."""
        return replace(self, path=self.path.absolute(), folder=self.folder.absolute())


class ModelFiles:
    """Pickles of samebits 0.1.0 hold this record, which open_model turns into a Model."""

    onnx: Path
    folder: Path


def _hash(folder: Path, names: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for name in sorted(names):
        with (folder / name).open("rb") as file:
            digest.update(os.fsencode(name) + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:32]


def _require_weights(source: Model, shown: str) -> None:
    if source.hub_name:
        download_checkpoint(source.hub_name, source.folder.name)
    if not weights_in(source.folder):
        raise ModelError(
            f"'{shown}' has no model.onnx, onnx/model.onnx or model.safetensors; pickled "
            "weights, such as pytorch_model.bin, can run code and are never read"
        )


def _from_checkpoint(source: Model, shown: str) -> Model:
    folder, config = source.folder, source.config()
    if not config:
        raise ModelError(
            f"'{shown}' has no model.onnx or onnx/model.onnx, and no config.json to export by"
        )
    if architecture_of(config):
        _require_weights(source, shown)
        return replace(source, is_checkpoint=True)
    hub_key = source.hub_name and f"{source.hub_name.replace('/', '--')}-{folder.name[:12]}"
    target = cached_export(hub_key or local_key(folder))
    if not (target / "model.onnx").is_file():
        check_exporter(shown, is_timm="architecture" in config)
        _require_weights(source, shown)
        export(folder, target, shown)
    return Model(target / "model.onnx", target, source.hub_name)


def _from_folder(folder: Path, shown: str, hub_name: str | None = None) -> Model:
    onnx = onnx_in(folder, shown)
    if onnx is None:
        return _from_checkpoint(Model(folder, folder, hub_name), shown)
    has_own_configuration = onnx.parent == folder and companions_in(folder)
    return Model(onnx, folder if has_own_configuration else configuration_folder(onnx), hub_name)


def open_model(model: PathArgument | Model, revision: str | None = None) -> Model:
    """Finds the files, and downloads or exports them if need be. A Model is returned as it is."""
    if isinstance(model, Model):
        return model
    if isinstance(model, ModelFiles):
        return Model(model.onnx, model.folder)
    path = as_path(model, "the model")
    revision = None if revision is None else as_text(revision, "revision")
    if not os.path.exists(path):  # noqa: PTH110 (Path's raises for a name that is too long)
        if not isinstance(model, str) or not is_hub_name(model):
            raise ModelError(f"there is no file or folder '{model}'")
        return _from_folder(download_model(model, revision), model, hub_name=model)
    if revision is not None:
        raise InvalidValueError(
            f"revision is '{revision}', but '{model}' is local; "
            "only a Hugging Face name has revisions"
        )
    if path.is_dir():
        return _from_folder(path, str(model))
    return Model(path, configuration_folder(path))

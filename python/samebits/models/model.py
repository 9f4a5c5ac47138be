"""Resolves what the user named into a Model: an ONNX file, a folder or a Hugging Face name.

Each public entry point calls open_model once. All the code behind it takes the record.
"""

import glob
import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, overload

from samebits import _core
from samebits._base.arrays import PathArgument, as_path, as_text
from samebits._base.errors import FileError, InvalidValueError, ModelError, log
from samebits._base.files import reading
from samebits._base.lines import decode
from samebits.hub.download import Snapshot
from samebits.hub.layout import (
    FIRST_COMPANIONS,
    VOCABULARIES,
    FileStamp,
    companions_in,
    configuration_folder,
    external_data_of,
    file_stamp,
    gather_companions,
    onnx_in,
)
from samebits.hub.names import choose_onnx, fetch_companions, fetch_onnx, split_hub_name
from samebits.models.architectures import architecture_of, build_graph
from samebits.models.checkpoint import Checkpoint
from samebits.models.config import Config, read_config, read_json
from samebits.models.export import add_companions, cached_export, check_exporter, export, local_key
from samebits.models.modules import encoder_folder, first_module, list_modules
from samebits.models.weight_files import weights_in

_UNSUPPORTED_KEYS = {
    "quantization_config": "the weights are quantized already; use the float model",
    "quantization": "the weights are quantized already; use the float model",
    "configuration_files": "samebits reads only config.json",
}


@dataclass(frozen=True)
class Model:
    path: Path  # an ONNX file, or a checkpoint's folder
    folder: Path  # where the tokenizer and the configuration are, if there are any
    hub_name: str | None = None
    is_checkpoint: bool = False
    outer_folder: Path | None = None  # holds modules.json, if `folder` is one module's subfolder

    @property
    def root(self) -> Path:
        """Where sentence-transformers' files are, other than the encoder's."""
        return self.outer_folder or self.folder

    def companions(self) -> dict[Path, Path]:
        """The files that a copy of the model needs beside its graph, by their names there."""
        return gather_companions(self.folder, self.root)

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        return Checkpoint(self.path, self.config())

    def graph(self, for_generation: bool = False) -> _core.Graph:
        """A new graph for each call, whose weights point into the model's mapped files.

        A language model that sentence-transformers pools is an embedder, unless `for_generation`.
        """
        if not self.is_checkpoint:
            return _core.Graph.read(self.path)
        generates = for_generation or all(x.kind != "Pooling" for x in list_modules(self.root))
        return build_graph(self._checkpoint, generates)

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
        if kind is list:
            return read_json(self.folder / name, list)
        return read_config(self.folder, name)

    def _weight_files(self) -> tuple[Path, set[Path]]:
        """A folder, and the files relative to it."""
        if self.is_checkpoint:
            return self.path, {path.relative_to(self.path) for path in weights_in(self.path)}
        return self.path.parent, {Path(self.path.name), *external_data_of(self.path)}

    def _companion_names(self) -> set[Path]:
        return {path.relative_to(self.root) for path in self.companions().values()}

    def digest(self) -> str:
        """Hashes every file that can change the model's results."""
        return _hash(*self._weight_files()) + _hash(self.root, self._companion_names())

    def stamps(self) -> dict[Path, FileStamp]:
        """Of the files that digest() reads. While these stay the same, so does the digest."""
        folder, weights = self._weight_files()
        paths = [*(folder / name for name in weights), *self.companions().values()]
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


def _require_weights(folder: Path, shown: str, snapshot: Snapshot | None) -> None:
    if not weights_in(folder, snapshot):
        raise ModelError(
            f"'{shown}' has no model.onnx, onnx/model.onnx or model.safetensors; pickled "
            "weights, such as pytorch_model.bin, can run code and are never read"
        )


def _refuse_adapter(folder: Path, shown: str, snapshot: Snapshot | None) -> None:
    """transformers applies an adapter on top of any weights that lie beside it."""
    name = "adapter_config.json"
    if (folder / name).is_file() or (snapshot and name in (snapshot.files or ())):
        raise ModelError(
            f"'{shown}' has an {name}, and samebits does not apply adapters; merge it into its "
            "base model with PEFT's merge_and_unload, and save the result in a new folder"
        )


def _exported(
    folder: Path, root: Path, shown: str, snapshot: Snapshot | None, is_timm: bool
) -> Path:
    hub_key = snapshot and f"{snapshot.repository.replace('/', '--')}-{snapshot.commit[:12]}"
    target = cached_export(hub_key or local_key(folder, root))
    if (target / "model.onnx").is_file():
        try:
            add_companions(folder, root, target)
        except FileError as error:  # a cache may be read-only
            log.warning("%s, so '%s' is used without that file", error, shown)
        return target
    check_exporter(shown, is_timm)
    _require_weights(folder, shown, snapshot)
    if snapshot:
        snapshot.fetch(VOCABULARIES)
    export(folder, root, target, shown)
    return target


def _from_checkpoint(
    folder: Path, root: Path, shown: str, snapshot: Snapshot | None = None
) -> Model:
    _refuse_adapter(folder, shown, snapshot)
    config, hub_name = read_config(folder, "config.json"), shown if snapshot else None
    if not config:
        if (first := first_module(root)).type and first.kind != "Transformer":
            raise ModelError(f"'{shown}' begins with the module {first.type}, which samebits lacks")
        raise ModelError(
            f"'{shown}' has no model.onnx or onnx/model.onnx, and no config.json to export by"
        )
    for key, instead in _UNSUPPORTED_KEYS.items():
        if config.get(key):
            raise config.wrong(key, f"absent: {instead}")
    if architecture_of(config):
        if any(name.startswith("AutoModel") for name in config.section("auto_map")):
            log.warning(
                "the auto_map of '%s' names code of its own, which is never run; the model is "
                "built as a plain %s, as transformers builds it without trust_remote_code",
                shown,
                config["model_type"],
            )
        _require_weights(folder, shown, snapshot)
        return Model(folder, folder, hub_name, is_checkpoint=True, outer_folder=root)
    target = _exported(folder, root, shown, snapshot, is_timm="architecture" in config)
    return Model(target / "model.onnx", target, hub_name)


def _from_onnx(onnx: Path, root: Path, hub_name: str | None = None) -> Model:
    folder = encoder_folder(root)
    return Model(onnx, folder, hub_name, outer_folder=None if folder == root else root)


def _from_folder(root: Path, shown: str) -> Model:
    folder = encoder_folder(root)
    onnx = onnx_in(root, shown) or onnx_in(folder, shown)
    if onnx is None:
        return _from_checkpoint(folder, root, shown)
    has_own_configuration = folder != root or (onnx.parent == root and companions_in(root))
    return _from_onnx(onnx, root if has_own_configuration else configuration_folder(onnx))


def _from_hub(snapshot: Snapshot, file: str | None) -> Model:
    root = snapshot.folder
    snapshot.fetch(["modules.json"], is_needed=False)
    if (inner := root / first_module(root).folder) != root:
        fetch_companions(snapshot, root)
        fetch_companions(snapshot, inner)
    folder = encoder_folder(root)
    if folder != root and file is None:
        snapshot = snapshot.inside(folder)
    chosen = choose_onnx(snapshot, file)
    if chosen is None:
        fetch_companions(snapshot, folder)
        return _from_checkpoint(folder, root, snapshot.shown, snapshot)
    onnx = fetch_onnx(snapshot, chosen)
    if folder == root:
        root = configuration_folder(onnx)
        fetch_companions(snapshot, root)
    return _from_onnx(onnx, root, snapshot.shown)


def open_model(model: PathArgument | Model, revision: str | None = None) -> Model:
    """Finds the files, and downloads or exports them if need be. A Model is returned as it is."""
    if isinstance(model, Model):
        return model
    if isinstance(model, ModelFiles):
        return Model(model.onnx, model.folder)
    path = as_path(model, "the model")
    revision = None if revision is None else as_text(revision, "revision")
    if not os.path.exists(path):  # noqa: PTH110 (Path's raises for a name that is too long)
        parts = split_hub_name(model) if isinstance(model, str) else None
        if parts is None:
            raise ModelError(f"there is no file or folder '{model}'")
        repository, file = parts
        return _from_hub(Snapshot(repository, revision, str(model)), file)
    if revision is not None:
        raise InvalidValueError(
            f"revision is '{revision}', but '{model}' is local; "
            "only a Hugging Face name has revisions"
        )
    if path.is_dir():
        return _from_folder(path, str(model))
    return _from_onnx(path, configuration_folder(path))

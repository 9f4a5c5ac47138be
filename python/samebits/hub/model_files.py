"""Finds a model's files, given an ONNX file, a folder or a Hugging Face name."""

import glob
import json
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samebits import _core
from samebits._base.arrays import PathArgument, as_path, as_text
from samebits._base.errors import InvalidValueError, ModelError
from samebits._base.lines import decode
from samebits.models.decoder_config import is_buildable, settings_of
from samebits.models.export import cached_export, check_exporter, content_key, export

_ONNX_NAMES = ("model.onnx", "onnx/model.onnx")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")

# Data only: no code, and nothing pickled, is ever fetched or copied.
_COMPANIONS = (
    "config.json",
    "config_sentence_transformers.json",
    "chat_template.jinja",
    "generation_config.json",
    "modules.json",
    "preprocessor_config.json",
    "sentence_bert_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.txt",
    "[0-9]*_*/config.json",
    "[0-9]*_Dense/model.safetensors",
)
# What an export needs besides. tokenizer.json is made from a vocabulary if it is missing.
_WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors")
VOCABULARIES = ("vocab.txt", "vocab.json", "merges.txt", "added_tokens.json", "*.model")


@dataclass(frozen=True)
class ModelFiles:
    onnx: Path
    folder: Path  # where the tokenizer and the configuration are, if there are any

    def text(self, name: str) -> str:
        try:
            return decode((self.folder / name).read_bytes())
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read '{self.folder / name}': {error}") from None

    def config(self, name: str, kind: type = dict) -> Any:
        """A JSON file of the folder; an empty `kind` if there is no such file."""
        path = self.folder / name
        if not path.is_file():
            return kind()
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise ModelError(f"cannot read '{path}': {error}") from None
        if not isinstance(content, kind):
            raise ModelError(f"'{path}' must hold a JSON {'object' if kind is dict else 'list'}")
        return content

    def digest(self) -> str:
        """Of the graph, the weights that are named after it, the tokenizer and configuration."""
        beside = self.onnx.parent.glob(f"{glob.escape(self.onnx.name)}[._]data*")
        graph = {Path(self.onnx.name), *(Path(path.name) for path in beside)}
        return content_key(self.onnx.parent, graph) + content_key(
            self.folder, companions_in(self.folder)
        )


def _matching(folder: Path, patterns: Iterable[str]) -> set[Path]:
    return {path.relative_to(folder) for name in patterns for path in folder.glob(name)}


def companions_in(folder: Path) -> set[Path]:
    """The tokenizer and configuration files, relative to the folder."""
    return _matching(folder, _COMPANIONS)


def weights_in(folder: Path) -> list[Path]:
    """The safetensors file of a PyTorch model, or else its shards."""
    return sorted(folder.glob(_WEIGHTS[0])) or sorted(folder.glob(_WEIGHTS[1]))


def _with_configuration(onnx: Path) -> ModelFiles:
    """A file in onnx/ has its configuration in the folder above, or beside it."""
    folder = onnx.absolute().parent
    if folder.name == "onnx":
        for name in ("tokenizer.json", "preprocessor_config.json", "config.json"):
            for candidate in (folder.parent, folder):
                if (candidate / name).is_file():
                    return ModelFiles(onnx, candidate)
    return ModelFiles(onnx, folder)


def _onnx_in(folder: Path, shown: str) -> ModelFiles | None:
    usual = [folder / name for name in _ONNX_NAMES if (folder / name).is_file()]
    found = usual[:1] or sorted([*folder.glob("*.onnx"), *folder.glob("onnx/*.onnx")])
    if len(found) > 1:
        names = ", ".join(str(path.relative_to(folder)) for path in found)
        raise ModelError(f"'{shown}' holds several ONNX files ({names}); name one of them")
    if not found:
        return None
    if found[0].parent == folder and companions_in(folder):
        return ModelFiles(found[0], folder)
    return _with_configuration(found[0])


def _exported(
    folder: Path, shown: str, key: str, fetch_weights: Callable[[], object]
) -> ModelFiles:
    target = cached_export(key)
    if not (target / "model.onnx").is_file():
        config = ModelFiles(folder, folder).config("config.json")
        if not config:
            raise ModelError(
                f"'{shown}' has no model.onnx or onnx/model.onnx, and no config.json to export by"
            )
        decoder = settings_of(config) if is_buildable(config) else None
        if decoder is None:
            check_exporter(shown, is_timm="architecture" in config)
        fetch_weights()
        if not weights_in(folder):
            raise ModelError(
                f"'{shown}' has no model.onnx, onnx/model.onnx or model.safetensors; pickled "
                "weights, such as pytorch_model.bin, can run code and are never read"
            )
        weights = weights_in(folder)
        export(
            folder,
            companions_in(folder),
            target,
            shown,
            None if decoder is None else lambda path: _core.build_decoder(decoder, weights, path),
        )
    return ModelFiles(target / "model.onnx", target)


def _in_folder(folder: Path, shown: str) -> ModelFiles:
    if files := _onnx_in(folder, shown):
        return files
    key = content_key(folder, _matching(folder, (*_COMPANIONS, *_WEIGHTS, *VOCABULARIES)))
    return _exported(folder, shown, key, lambda: None)


def _on_hub(name: str, revision: str | None) -> ModelFiles:
    beside = ("onnx/*.json", *(f"{onnx}[._]data*" for onnx in _ONNX_NAMES))
    folder = _download(name, revision, [*_COMPANIONS, *_ONNX_NAMES, *beside])
    commit = folder.name
    return _onnx_in(folder, name) or _exported(
        folder,
        name,
        f"{name.replace('/', '--')}-{commit[:12]}",
        lambda: _download(name, commit, [*_WEIGHTS, *VOCABULARIES]),
    )


def _download(name: str, revision: str | None, wanted: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=wanted))
    except errors.RevisionNotFoundError:
        problem = f"Hugging Face has no revision '{revision}' of it"
    except errors.GatedRepoError:
        problem = "on Hugging Face it is gated: accept its terms there and set HF_TOKEN"
    except errors.RepositoryNotFoundError:
        problem = "Hugging Face has no such model (for a private one, set HF_TOKEN)"
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        problem = f"Hugging Face cannot be reached or does not serve it ({cause})"
    raise ModelError(f"there is no file or folder '{name}', and {problem}")


def find_model(model: PathArgument | ModelFiles, revision: str | None = None) -> ModelFiles:
    if isinstance(model, ModelFiles):
        return model
    path = as_path(model, "the model")
    revision = None if revision is None else as_text(revision, "revision")
    if not os.path.exists(path):  # noqa: PTH110 (Path's raises for a name that is too long)
        if (
            not isinstance(model, str)
            or model.lower().endswith(".onnx")
            or not _HUB_NAME.fullmatch(model)
        ):
            raise ModelError(f"there is no file or folder '{model}'")
        return _on_hub(model, revision)
    if revision is not None:
        raise InvalidValueError(
            f"revision is '{revision}', but '{model}' is local; "
            "only a Hugging Face name has revisions"
        )
    return _in_folder(path, str(model)) if path.is_dir() else _with_configuration(path)

"""Finds a model's files, given an ONNX file, a folder or a Hugging Face name."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samebits._arrays import PathArgument, as_path, as_text
from samebits._errors import InvalidValueError, ModelError

_ONNX_NAMES = ("model.onnx", "onnx/model.onnx")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")

# Data only: no code, and nothing pickled, is ever fetched or copied.
_COMPANIONS = (
    "config.json",
    "config_sentence_transformers.json",
    "modules.json",
    "sentence_bert_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.txt",
    "[0-9]*_*/config.json",
    "[0-9]*_Dense/model.safetensors",
)


@dataclass(frozen=True)
class ModelFiles:
    onnx: Path
    folder: Path  # where the tokenizer and the configuration are, if there are any

    def config(self, name: str, kind: type = dict) -> Any:
        """A JSON file of the folder; an empty `kind` if there is no such file."""
        path = self.folder / name
        if not path.is_file():
            return kind()
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read '{path}': {error}") from None
        if not isinstance(content, kind):
            raise ModelError(f"'{path}' must hold a JSON {'object' if kind is dict else 'list'}")
        return content


def companions_in(folder: Path) -> set[Path]:
    """The tokenizer and configuration files, relative to the folder."""
    return {path.relative_to(folder) for name in _COMPANIONS for path in folder.glob(name)}


def _in_folder(folder: Path, shown: str) -> ModelFiles:
    for name in _ONNX_NAMES:
        if (folder / name).is_file():
            return ModelFiles(folder / name, folder)
    found = sorted([*folder.glob("*.onnx"), *folder.glob("onnx/*.onnx")])
    if len(found) == 1:
        return ModelFiles(found[0], folder)
    if found:
        names = ", ".join(str(path.relative_to(folder)) for path in found)
        raise ModelError(f"'{shown}' holds several ONNX files ({names}); name one of them")
    raise ModelError(
        f"'{shown}' has no model.onnx or onnx/model.onnx; export the model to ONNX first"
    )


def _download(name: str, revision: str | None) -> Path:
    from huggingface_hub import errors, snapshot_download

    wanted = [*_COMPANIONS, *_ONNX_NAMES, *(f"{onnx}[._]data*" for onnx in _ONNX_NAMES)]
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
        problem = (
            f"it is not cached, and Hugging Face cannot be reached or does not serve it ({cause})"
        )
    raise ModelError(f"'{name}' is not a file or folder here, and {problem}")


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
        return _in_folder(_download(model, revision), model)
    if revision is not None:
        raise InvalidValueError(
            f"revision is '{revision}', but '{model}' is local; "
            "only a Hugging Face name has revisions"
        )
    if path.is_dir():
        return _in_folder(path, str(model))
    folder = path.absolute().parent
    is_nested = folder.name == "onnx" and (folder.parent / "tokenizer.json").is_file()
    return ModelFiles(path, folder.parent if is_nested else folder)

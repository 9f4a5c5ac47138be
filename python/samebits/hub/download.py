"""Fetches a model's files from Hugging Face, into the cache of its client."""

import re
from pathlib import Path

from samebits._base.errors import ModelError
from samebits.hub.layout import COMPANIONS, ONNX_NAMES, VOCABULARIES, WEIGHTS

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def is_hub_name(name: str) -> bool:
    return not name.lower().endswith(".onnx") and _HUB_NAME.fullmatch(name) is not None


def download_model(name: str, revision: str | None) -> Path:
    """Fetches the configuration and any ONNX file. The folder is named after its commit."""
    beside = ("onnx/*.json", *(f"{onnx}[._]data*" for onnx in ONNX_NAMES))
    return _download(name, revision, [*COMPANIONS, *ONNX_NAMES, *beside])


def download_checkpoint(name: str, commit: str) -> None:
    """Adds the weights to the folder that download_model gave."""
    _download(name, commit, [*WEIGHTS, *VOCABULARIES])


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

"""What a Hugging Face name stands for: owner/name, or owner/name/path/to/file.onnx or .gguf."""

import glob
import os
import re
from pathlib import Path, PurePosixPath

from samebits._base.errors import ModelError
from samebits.hub.download import Snapshot
from samebits.hub.layout import (
    COMPANIONS,
    CONFIGURATION_MARKS,
    FIRST_COMPANIONS,
    ONNX_NAMES,
    external_data_of,
    first_parts,
)

_PART = r"\w[\w.-]*"
_REPOSITORY = re.compile(rf"{_PART}(/{_PART})?")
_FILE = re.compile(rf"({_PART}/{_PART})/((?:[^/.][^/]*/)*[^/]+)")
_MOST_LISTED = 8


def _is_model_file(name: str) -> bool:
    return name.lower().endswith((".onnx", ".gguf"))


def split_hub_name(name: str) -> tuple[str, str | None] | None:
    """The repository and any file in it. None if the name can only be a local path."""
    if not _is_model_file(name):
        return (name, None) if _REPOSITORY.fullmatch(name) else None
    match = _FILE.fullmatch(name)
    if match is None or os.path.exists(match[1]):  # noqa: PTH110 (Path's raises for a long name)
        return None
    return match[1], match[2]


def _choices(snapshot: Snapshot, names: list[str]) -> str:
    others = ", ".join(names[1:_MOST_LISTED])
    if len(names) > _MOST_LISTED:
        others += f" and {len(names) - _MOST_LISTED} more"
    kind = "an ONNX" if names[0].lower().endswith(".onnx") else "a GGUF"
    example = f"name {kind} file, as in '{snapshot.repository}/{names[0]}'"
    return f"{example} (the others: {others})" if others else example


def _known_files(snapshot: Snapshot, named: str | None) -> list[str]:
    """With no list of them, those that are on disk."""
    if snapshot.files is not None:
        return snapshot.files
    snapshot.fetch(["config.json", *([glob.escape(named)] if named else ONNX_NAMES)])
    return sorted(str(path.relative_to(snapshot.folder)) for path in snapshot.folder.rglob("*"))


def choose_file(snapshot: Snapshot, named: str | None) -> str | None:
    """The ONNX or GGUF file to run; None if the repository is to be read as a checkpoint."""
    files = _known_files(snapshot, named)
    found = [name for name in files if _is_model_file(name)]
    if named is not None and named not in found:
        place = "the cache" if snapshot.files is None else "Hugging Face"
        namesakes = [name for name in found if Path(name).name == Path(named).name]
        others = f"; {_choices(snapshot, namesakes or found)}" if found else ""
        raise ModelError(
            f"there is no file or folder '{snapshot.shown}', and {place} has no '{named}' in "
            f"'{snapshot.repository}'{others}"
        )
    if usual := named or next((name for name in ONNX_NAMES if name in found), None):
        return usual
    found = [name for name in found if name.lower().endswith(".onnx")] or first_parts(found)
    has_weights = any(name.endswith(".safetensors") and "/" not in name for name in files)
    if not found or (has_weights and {"config.json", "adapter_config.json"} & {*files}):
        return None
    if len(found) > 1 or snapshot.files is None:
        raise ModelError(
            f"'{snapshot.shown}' has no {' or '.join(ONNX_NAMES)}; {_choices(snapshot, found)}"
        )
    return found[0]


def _within(folder: PurePosixPath, patterns: tuple[str, ...]) -> list[str]:
    return [str(PurePosixPath(glob.escape(str(folder)), pattern)) for pattern in patterns]


def fetch_onnx(snapshot: Snapshot, name: str) -> Path:
    """Also fetches its external data, and the files that show where its configuration is."""
    path, folder = snapshot.folder / name, PurePosixPath(name).parent
    snapshot.fetch([glob.escape(name)])
    snapshot.fetch(_within(folder, tuple(glob.escape(str(x)) for x in external_data_of(path))))
    for place in (folder, folder.parent) if folder.name == "onnx" else (folder,):
        snapshot.fetch(_within(place, CONFIGURATION_MARKS))
    return path


def fetch_companions(snapshot: Snapshot, folder: Path) -> None:
    """A cache that samebits 0.1.0 filled lacks the later ones, and must still serve offline."""
    place = PurePosixPath(folder.relative_to(snapshot.folder))
    if folder == snapshot.folder:
        snapshot.fetch(FIRST_COMPANIONS)
    snapshot.fetch(_within(place, COMPANIONS), is_needed=False)

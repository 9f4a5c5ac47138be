"""Exports a model that has only PyTorch weights to ONNX, once, and keeps the result."""

import hashlib
import importlib.util
import logging
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from samebits._base.errors import ModelError
from samebits._base.files import staging_folder, sync
from samebits.hub.layout import COMPANIONS, VOCABULARIES, WEIGHTS, companions_in, matching

_log = logging.getLogger("samebits")

# Part of the cache's keys: raise it when exports must be made again.
_VERSION = 1
# The exporting process leaves its notes, or the reason why it failed, in this file.
MESSAGES = "messages.txt"


def cached_export(key: str) -> Path:
    """Where the export of a source belongs. It is complete if it has model.onnx."""
    from huggingface_hub import constants

    return Path(constants.HF_ASSETS_CACHE) / "samebits" / f"export-{_VERSION}" / key


def local_key(folder: Path) -> str:
    """Changes whenever a file of the checkpoint does, and is found without reading any of them."""
    digest = hashlib.sha256(os.fsencode(folder.resolve()))
    for name in sorted(matching(folder, (*COMPANIONS, *WEIGHTS, *VOCABULARIES))):
        status = (folder / name).stat()
        # A program can set a file's modification time back, but not its change time.
        stamp = (name.parts, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        digest.update(ascii(stamp).encode())
    return digest.hexdigest()[:32]


def check_exporter(shown: str, is_timm: bool) -> None:
    needed = ("torch", "onnx", "onnxscript", "timm" if is_timm else "transformers")
    if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
        raise ModelError(
            f"'{shown}' has no ONNX file, and exporting its PyTorch weights needs "
            f"{', '.join(missing)}: run pip install 'samebits[torch]'"
        )


def _run_exporter(source: Path, staged: Path, shown: str) -> None:
    """In a process of its own, so that the caller gets none of PyTorch's memory, state or noise."""
    done = subprocess.run(
        # -P keeps the working folder, which may be the model's, off the import path.
        [sys.executable, "-P", "-m", "samebits.torch._export_checkpoint", source, staged],
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    path = staged / MESSAGES
    messages = path.read_text("utf-8", "replace").splitlines() if path.is_file() else []
    path.unlink(missing_ok=True)
    if done.returncode != 0:
        ending = f"the exporter ended with status {done.returncode}"
        crash = done.stderr.strip().rpartition("\n")[2] if done.returncode > 0 else ""
        raise ModelError(
            f"cannot export '{shown}' to ONNX: {' '.join(messages) or crash or ending}"
        )
    for note in messages:
        _log.warning("%s", note)


def export(
    source: Path,
    target: Path,
    shown: str,
    build: Callable[[Path], None] | None = None,
) -> None:
    """`target` appears whole or not at all, however many processes export at once.

    `build` writes the ONNX file at the path that it is given; without it, PyTorch does.
    """
    _log.warning("exporting '%s' to ONNX; later runs use '%s'", shown, target)
    with staging_folder(target.parent) as scratch:
        staged = scratch / "export"
        staged.mkdir()
        for name in companions_in(source):
            (staged / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source / name, staged / name)
        if build is None:
            _run_exporter(source, staged, shown)
        else:
            build(staged / "model.onnx")
        for path in filter(Path.is_file, staged.rglob("*")):
            with path.open("rb") as file:
                sync(file)
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.exists() and not (target / "model.onnx").is_file():
            target.rename(scratch / "emptied")  # by a cleaner of old files, perhaps
        try:
            staged.rename(target)
        except OSError:
            if not (target / "model.onnx").is_file():
                raise

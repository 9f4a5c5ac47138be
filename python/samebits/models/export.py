"""Exports a model that has only PyTorch weights to ONNX, once, and keeps the result."""

import hashlib
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

from samebits._base.errors import ModelError, log
from samebits._base.files import FULL_DISK_ERRNOS, reading, replacing, staging_folder, sync
from samebits.hub.layout import VOCABULARIES, companions_in, file_stamp, gather_companions
from samebits.models.weight_files import weights_in

# Part of the cache's keys: raise it when exports must be made again.
_VERSION = 1
# The exporting process leaves its notes, or the reason why it failed, in this file. On a full
# disk it cannot, so its exit status is then the system's error number.
MESSAGES = "messages.txt"


def cached_export(key: str) -> Path:
    """The folder for a checkpoint's export. The export is complete if model.onnx is there."""
    from huggingface_hub import constants

    return Path(constants.HF_ASSETS_CACHE) / "samebits" / f"export-{_VERSION}" / key


def local_key(folder: Path, root: Path) -> str:
    """Changes whenever a file of the checkpoint does, and is found without reading any of them."""
    with reading(folder):
        weights = {path.relative_to(folder) for path in weights_in(folder)}
        paths = {name: folder / name for name in companions_in(folder, *VOCABULARIES) | weights}
        paths |= gather_companions(folder, root)
        stamps = [(str(folder.resolve() / n), *file_stamp(paths[n])) for n in sorted(paths)]
    return hashlib.sha256(ascii(stamps).encode()).hexdigest()[:32]


def check_exporter(shown: str, is_timm: bool, reason: str) -> None:
    needed = ("torch", "onnx", "onnxscript", "timm" if is_timm else "transformers")
    if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
        raise ModelError(
            f"'{shown}' has no ONNX file, and exporting its PyTorch weights needs "
            f"{', '.join(missing)}: run pip install 'samebits[torch]'"
            + f" ({reason})"
            * (not is_timm)
        )


def _run_exporter(source: Path, staged: Path, shown: str) -> None:
    """Uses a new process, so that the caller gets none of PyTorch's memory, state or output."""
    done = subprocess.run(
        # -P keeps the working folder, which may be the model's, off the import path.
        [sys.executable, "-P", "-m", "samebits.torch._export_checkpoint", source, staged],
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode in FULL_DISK_ERRNOS:
        raise OSError(done.returncode, os.strerror(done.returncode))
    path = staged / MESSAGES
    messages = path.read_text("utf-8", "replace").splitlines() if path.is_file() else []
    path.unlink(missing_ok=True)
    if done.returncode != 0:
        crash = done.stderr.strip().rpartition("\n")[2] if done.returncode > 0 else ""
        reason = " ".join(messages) or crash or f"the exporter ended with status {done.returncode}"
        raise ModelError(f"cannot export '{shown}' to ONNX: {reason}")
    for note in messages:
        log.warning("%s", note)


def add_companions(source: Path, root: Path, target: Path) -> None:
    """Copies those that `target` lacks. An earlier release's export has only those that it knew."""
    paths = gather_companions(source, root)
    for name in paths.keys() - companions_in(target):
        with replacing(target / name) as file:
            file.write(paths[name].read_bytes())


def export(source: Path, root: Path, target: Path, shown: str) -> None:
    """`target` appears whole or not at all, however many processes export at once."""
    key = local_key(source, root)
    log.warning("exporting '%s' to ONNX; later runs use '%s'", shown, target)
    with staging_folder(target.parent) as scratch:
        staged = scratch / "export"
        staged.mkdir()
        add_companions(source, root, staged)
        _run_exporter(source, staged, shown)
        if local_key(source, root) != key:
            raise ModelError(f"'{shown}' changed while it was being exported; try again")
        for path in filter(Path.is_file, staged.rglob("*")):
            with path.open("rb") as file:
                sync(file)
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.exists() and not (target / "model.onnx").is_file():
            target.rename(scratch / "emptied")  # a cache cleaner may have deleted its files
        try:
            staged.rename(target)
        except OSError:
            if not (target / "model.onnx").is_file():
                raise

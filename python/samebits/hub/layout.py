"""Which files of a folder make up a model, in the layout that Hugging Face's repositories use."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from samebits import _core
from samebits._base.errors import ModelError
from samebits._base.files import reading

GGUF_MAGIC = b"GGUF"
ONNX_NAMES = ("model.onnx", "onnx/model.onnx")
# Those that samebits 0.1.0 knew. Its unfinished jobs hold a digest of them, so this list is fixed.
FIRST_COMPANIONS = (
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
# The tokenizer and the configuration. They are data: no code or pickle is ever fetched or copied.
COMPANIONS = (
    *FIRST_COMPANIONS,
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "merges.txt",
    "processor_config.json",
    "sentence_*_config.json",
    "vocab.json",
)
# Those that describe what follows the encoder in a sentence-transformers model.
_PIPELINE = (
    "modules.json",
    "config_sentence_transformers.json",
    "[0-9]*_*/config.json",
    "[0-9]*_Dense/model.safetensors",
)
# The first of these that is found shows which folder holds a model's configuration.
CONFIGURATION_MARKS = ("tokenizer.json", "preprocessor_config.json", "config.json")
# An export makes tokenizer.json from these if the model has none.
VOCABULARIES = ("vocab.txt", "vocab.json", "merges.txt", "added_tokens.json", "*.model")


class FileStamp(NamedTuple):
    """Tells whether a file has changed, without reading it. Times are in nanoseconds."""

    inode: int
    size: int
    modified: int
    changed: int  # unlike `modified`, no program can set it back


def file_stamp(path: Path) -> FileStamp:
    status = path.stat()
    return FileStamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def companions_in(folder: Path, *others: str) -> set[Path]:
    """Also the files that match the `others` patterns. The paths are relative to the folder."""
    patterns = (*COMPANIONS, *others)
    return {path.relative_to(folder) for name in patterns for path in folder.glob(name)}


def gather_companions(folder: Path, root: Path) -> dict[Path, Path]:
    """The encoder's in `folder` and the other modules' in `root`, by their names in one folder."""
    found = {name: folder / name for name in companions_in(folder)}
    if root != folder:
        outer = (path for name in _PIPELINE for path in root.glob(name))
        found |= {path.relative_to(root): path for path in outer if path.parent != folder}
    return found


def external_data_of(onnx: Path) -> set[Path]:
    """The files that it names, relative to its folder. Reading it refuses any outside that."""
    named = (Path(os.path.normpath(os.fsdecode(x))) for x in _core.external_locations(onnx))
    return {path for path in named if not path.is_absolute() and ".." not in path.parts}


def onnx_in(folder: Path, shown: str) -> Path | None:
    """`shown` stands for the folder in messages."""
    usual = [folder / name for name in ONNX_NAMES if (folder / name).is_file()]
    found = usual[:1] or sorted([*folder.glob("*.onnx"), *folder.glob("onnx/*.onnx")])
    if len(found) > 1:
        names = ", ".join(str(path.relative_to(folder)) for path in found)
        raise ModelError(f"'{shown}' holds several ONNX files ({names}); name one of them")
    return found[0] if found else None


def is_gguf(path: Path) -> bool:
    """Some programs keep such a file under a name of their own."""
    if path.suffix.lower() in (".gguf", ".onnx") or not path.is_file():
        return path.suffix.lower() == ".gguf"
    with reading(path), path.open("rb") as file:
        return file.read(len(GGUF_MAGIC)) == GGUF_MAGIC


def first_parts(names: Iterable[str]) -> list[str]:
    """The GGUF files among these, without a model's later parts or its projector for images."""
    is_model = re.compile(
        r"(?!.*mmproj)(?!.*-(?!00001)\d{5}-of-\d{5}\.gguf).*\.gguf", re.IGNORECASE
    )
    return sorted(filter(is_model.fullmatch, names))


def gguf_in(folder: Path, shown: str) -> Path | None:
    """A folder's one GGUF file, unless it has a checkpoint too."""
    found = first_parts(path.name for path in folder.glob("*.gguf"))
    if not found or any(folder.glob("*.safetensors")):
        return None
    if len(found) > 1:
        raise ModelError(
            f"'{shown}' holds several GGUF files ({', '.join(found)}); name one of them"
        )
    return folder / found[0]


def configuration_folder(onnx: Path) -> Path:
    """An ONNX file's configuration is beside it, or above it if the file is in onnx/."""
    folder = onnx.absolute().parent
    if folder.name == "onnx":
        for name in CONFIGURATION_MARKS:
            for candidate in (folder.parent, folder):
                if (candidate / name).is_file():
                    return candidate
    return folder

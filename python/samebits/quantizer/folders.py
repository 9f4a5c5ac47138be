"""A quantized model's folder, which holds its tokenizer and its configuration too."""

from collections.abc import Set
from pathlib import Path

from samebits._base.errors import InvalidValueError
from samebits._base.files import publish, writing
from samebits.hub.layout import companions_in


def check_folder(folder: Path, companions: Set[Path]) -> None:
    """Raises an error unless a model with these companions can be written there."""
    with writing(folder):
        is_file = folder.exists() and not folder.is_dir()
    if is_file:
        raise InvalidValueError(
            f"the output '{folder}' is a file; name a folder, or a file that ends in .onnx"
        )
    if foreign := sorted(companions_in(folder) - companions):
        raise InvalidValueError(
            f"'{folder}' holds another model's {', '.join(map(str, foreign))}, which would be "
            "applied to this one; choose another folder, or remove that"
        )


def publish_folder(staged: Path, model: Path) -> None:
    """Moves the model last, so that the folder does not look complete before it is."""
    written = [path for path in staged.rglob("*") if path.is_file()]
    written.sort(key=lambda path: path == staged / model.name)
    publish({path: model.parent / path.relative_to(staged) for path in written})

"""Quantizes a model's file, and keeps its tokenizer and configuration with it."""

import shutil
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from samebits import _core
from samebits._accuracy import Feeds, measure_cosines
from samebits._arrays import PathArgument, as_path
from samebits._errors import InvalidValueError
from samebits._files import check_not_an_input, check_replaceable, publish, staging_folder
from samebits._model_files import ModelFiles, companions_in, find_model


@dataclass(frozen=True)
class Layer:
    name: str
    op: str
    shape: list[int]
    weights: str
    activations: str
    affine: bool  # whether a token's codes have a zero point of their own
    reason: str | None  # why the weight stays in float, if it does


@dataclass(frozen=True)
class Report:
    """What quantize_model did. The cosines to the float model are None unless it had data."""

    output: str
    input_bytes: int
    output_bytes: int
    cosine_mean: float | None
    cosine_min: float | None
    layers: list[Layer]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def _layer(name: str, op: str, shape: list[int], affine: bool, reason: str) -> Layer:
    if reason:
        return Layer(name, op, shape, "float", "float", False, reason)
    return Layer(name, op, shape, "int8", "dynamic" if op == "linear" else "float", affine, None)


def _companions_for(files: ModelFiles, folder: Path) -> set[Path]:
    if folder.exists() and not folder.is_dir():
        raise InvalidValueError(
            f"the output '{folder}' is a file; name a folder, or a file that ends in .onnx"
        )
    companions = companions_in(files.folder)
    if foreign := sorted(companions_in(folder) - companions):
        raise InvalidValueError(
            f"'{folder}' holds another model's {', '.join(map(str, foreign))}, which would be "
            "applied to this one; choose another folder, or remove that"
        )
    return companions


def quantize_model(
    source: PathArgument,
    output: PathArgument,
    weights: str = "int8",
    activations: str = "dynamic",
    data: PathArgument | Iterable[Feeds] | None = None,
    *,
    column: str | None = None,
    revision: str | None = None,
) -> Report:
    """Writes a standard ONNX file with int8 weights and a scale for each token at run time.

    An `output` that ends in .onnx is one file; any other is a folder that also gets the tokenizer
    and configuration. No data is needed. With `data` (an iterable of {input name: array}, an .npz
    file, or a file of texts with its `column`) the report gives the cosine to the float model.
    """
    for name, value, allowed in (
        ("weights", weights, "int8"),
        ("activations", activations, "dynamic"),
    ):
        if value != allowed:
            raise InvalidValueError(f"{name} is {value!r}; it must be {allowed!r}")
    target = as_path(output, "output")
    files = find_model(source, revision)
    is_file = target.suffix.lower() == ".onnx"
    model = target if is_file else target / "model.onnx"
    companions = set() if is_file else _companions_for(files, target)
    check_replaceable(model)
    check_not_an_input(model, files.onnx)

    with staging_folder(target) as staged:
        input_bytes, output_bytes, layers = _core.quantize_model(files.onnx, staged / model.name)
        cosines = (
            None if data is None else measure_cosines(files, staged / model.name, data, column)
        )
        for companion in companions:
            (staged / companion).parent.mkdir(exist_ok=True)
            shutil.copyfile(files.folder / companion, staged / companion)
        # The model goes last: until it is there, the folder does not look complete.
        written = [path for path in staged.rglob("*") if path.is_file()]
        for path in sorted(written, key=lambda path: path == staged / model.name):
            publish(path, model.parent / path.relative_to(staged))
    return Report(
        str(model),
        input_bytes,
        output_bytes,
        None if cosines is None else float(cosines.mean()),
        None if cosines is None else float(cosines.min()),
        [_layer(*layer) for layer in layers],
    )

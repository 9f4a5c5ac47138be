"""export: writes a trained or converted model as a quantized ONNX file, or as a model's folder."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from samebits._base.arrays import PathArgument, as_path
from samebits._base.errors import check_type
from samebits._base.files import check_replaceable
from samebits.torch._export_folder import export_folder, transformers_model_in
from samebits.torch._export_traced import export_traced
from samebits.training.exports import check_names, warn_unless_runnable


def export(
    model: nn.Module,
    example_inputs: Tensor | Sequence[Any] | Mapping[str, Any] | None,
    path: PathArgument,
    *,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    dynamic_shapes: Any = None,
    tokenizer: Any = None,
) -> None:
    """Writes a model from `quantize_module` or `convert` with the codes that it has in eval mode.

    A model of transformers becomes a folder for Generator, Embedder or Classifier if
    `example_inputs` is None, or if `path` is a folder or ends in a slash. The folder gets
    `tokenizer`, which may be an image processor, or else the one that the model was loaded with.

    Anything else becomes one ONNX file. The other keywords are those of `torch.onnx.export`. By
    default the first axis of each input is free, and so is the second of an integer input; outputs
    that the model names keep their names. A layer that a file cannot hold is refused.
    """
    check_type("model", model, nn.Module, "a torch.nn.Module")
    target, inner = as_path(path, "path"), transformers_model_in(model)
    names_folder = os.fspath(path).endswith("/") or os.path.isdir(target)  # noqa: PTH112
    if inner is not None and (example_inputs is None or names_folder):
        export_folder(inner, target, tokenizer)
        return
    wanted = "a tensor, or a tuple or dictionary of arguments, unless the model is transformers'"
    check_type("example_inputs", example_inputs, Tensor | tuple | list | Mapping, wanted)
    check_replaceable(target)
    names = {"input_names": input_names, "output_names": output_names}
    for keyword, given in names.items():
        check_names(keyword, given)
    export_traced(model, example_inputs, target, dynamic_shapes, **names)
    warn_unless_runnable(target)

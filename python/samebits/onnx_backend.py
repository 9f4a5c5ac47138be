"""The interface of onnx.backend, as onnx.backend.test.BackendTest expects of a module.

Models are onnx.ModelProto objects, so calling these functions needs the onnx package.
"""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from samebits._base.arrays import Array
from samebits._base.errors import InvalidValueError, ModelError, check_type, check_value
from samebits.runtime.session import Session

if TYPE_CHECKING:
    import onnx

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]

# Tensors from this size on go to a second file, since one holds at most 2 GB.
_EXTERNAL_BYTES = 1 << 20
# For a node of another domain, which the standard opset does not concern.
_ANY_OPSET = 21


def _by_name(inputs: Any, names: Sequence[str]) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    values = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(values) != len(names):
        raise InvalidValueError(
            f"{len(values)} inputs are given; the model takes {len(names)}: {', '.join(names)}"
        )
    return dict(zip(names, values, strict=True))


class _PreparedModel:
    def __init__(self, session: Session) -> None:
        from onnx import TensorProto, helper
        from onnx.backend.base import namedtupledict

        self._session = session
        self._input_names = [port.name for port in session.get_inputs()]
        outputs = session.get_outputs()
        self._results = namedtupledict("Outputs", [port.name for port in outputs])
        bfloat16 = helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16)
        self._dtypes = [bfloat16 if port.dtype == "bfloat16" else port.dtype for port in outputs]

    def run(self, inputs: Any, **options: Any) -> tuple[Array, ...]:
        """Takes a list in the model's order, a mapping by name, or the one input itself.

        The result can be indexed by position or by name.
        """
        results = self._session.run(None, _by_name(inputs, self._input_names))
        pairs = zip(results, self._dtypes, strict=True)
        return self._results(*(array.astype(dtype, copy=False) for array, dtype in pairs))


def _take_bfloat16_as_float32(graph: onnx.GraphProto) -> None:
    """A Session widens NumPy's bfloat16 arrays, so the graph narrows them again. Both are exact."""
    from onnx import TensorProto, helper

    weights = {tensor.name for tensor in graph.initializer}
    for port in graph.input:
        if port.type.tensor_type.elem_type != TensorProto.BFLOAT16 or port.name in weights:
            continue
        port.type.tensor_type.elem_type = TensorProto.FLOAT
        narrowed = f"{port.name} as bfloat16"
        for node in graph.node:
            node.input[:] = [narrowed if name == port.name else name for name in node.input]
        cast = helper.make_node("Cast", [port.name], [narrowed], to=TensorProto.BFLOAT16)
        graph.node.append(cast)


def supports_device(device: str) -> bool:
    return device in ("CPU", "CPU:0")


def prepare(model: onnx.ModelProto, device: str = "CPU", **options: Any) -> _PreparedModel:
    """Loads a model, or raises ModelError. `threads` and `backend` are those of Session.

    Other options are ignored, as ONNX's test runner passes its own.
    """
    import onnx

    check_type("model", model, onnx.ModelProto, "an onnx.ModelProto (Session takes files)")
    check_value("device", device, supports_device(device), "'CPU'")
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    _take_bfloat16_as_float32(copy.graph)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.onnx"
        onnx.save(copy, path, save_as_external_data=True, size_threshold=_EXTERNAL_BYTES)
        try:
            session = Session(path, options.get("threads"), backend=options.get("backend"))
        except ModelError as error:
            if not error.path:
                raise
            raise ModelError(f"cannot load the model: {error.reason}") from None
    return _PreparedModel(session)


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **options: Any) -> bool:
    """Whether `prepare` accepts the model, which it loads to find out."""
    if not supports_device(device):
        return False
    try:
        prepare(model, device, **options)
    except ModelError:
        return False
    return True


def run_model(
    model: onnx.ModelProto, inputs: Any, device: str = "CPU", **options: Any
) -> tuple[Array, ...]:
    return prepare(model, device, **options).run(inputs)


def run_node(
    node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **options: Any
) -> tuple[Array, ...]:
    """Runs one node on an array for each input that it names.

    `opset_version` defaults to the operator's latest. The outputs' types are inferred, so
    `outputs_info` is not needed.
    """
    from onnx import NodeProto, defs, helper

    check_type("node", node, NodeProto, "an onnx.NodeProto")
    given = _by_name(inputs, [name for name in node.input if name])
    feeds = {name: np.asarray(value) for name, value in given.items()}
    ports = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    latest = defs.get_schema(node.op_type).since_version if defs.has(node.op_type) else _ANY_OPSET
    model = helper.make_model(
        helper.make_graph([node], "node", ports, outputs),
        opset_imports=[helper.make_opsetid("", options.get("opset_version", latest))],
    )
    return run_model(model, feeds, device, **options)

"""Writes the table in docs/operators.md.

The names and oldest opsets come from the registry. The dtypes are found by asking: for each one
that ONNX allows an input, a model of one node is loaded, and the operator's own rules decide.
"""

import itertools
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
from onnx import TensorProto, helper
from onnxruntime.capi._pybind_state import get_all_operator_schema

import samebits as sb
from samebits import _core

PAGE = Path(__file__).resolve().parent.parent / "docs" / "operators.md"
MARK = "<!-- scripts/operator_table.py writes the rest -->\n"

# ONNX's codes for the element types that a tensor can have, the likeliest first.
DTYPES = {
    TensorProto.FLOAT: "float32",
    TensorProto.FLOAT16: "float16",
    TensorProto.BFLOAT16: "bfloat16",
    TensorProto.DOUBLE: "float64",
    **{
        TensorProto.DataType.Value(name.upper()): name
        for name in ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
    },
    TensorProto.BOOL: "bool",
}
# Without a shape only the dtype rule runs, but some operators cannot be read without one.
PROBE_SHAPES = (None, (1, 1, 1, 1), (1, 1), (1,))
# For the operators whose first inputs must be given, each with a shape of its own.
PROBE_INPUTS: dict[str, list[tuple[int, ...]]] = {
    "com.microsoft.Attention": [(1, 1, 3), (3, 3), (3,), (1,)],
    "com.microsoft.MultiHeadAttention": [(1, 1, 1), (1, 1, 1), (1, 1, 1), (3,), (1,)],
    "com.microsoft.GroupQueryAttention": [*[(1, 1, 1)] * 3, *[(1, 1, 1, 1)] * 2, (1,), ()],
    "com.microsoft.RotaryEmbedding": [(1, 1, 2), (1, 1), (1, 1), (1, 1)],
    ".Loop": [(), ()],
    ".RotaryEmbedding": [(1, 1, 1, 2), (1, 1), (1, 1), (1, 1)],
}
BRANCH = onnx.parser.parse_graph("g () => (float y) { y = Constant<value_float = 1.0>() }")
BODY = onnx.parser.parse_graph(
    "g (int64 i, bool c, float a, float b) => (bool c, float a, float b) {}"
)
# For the attributes that a node needs, where 1 will not do.
PROBE_ATTRIBUTES: dict[str, dict[str, Any]] = {
    "Constant": {"value_float": 1.0},
    "Einsum": {"equation": "ij->i"},
    "If": {"then_branch": BRANCH, "else_branch": BRANCH},
    "Loop": {"body": BODY},
    "MatMulNBits": {"K": 2, "N": 1, "block_size": 2},
    "QLinearSoftmax": {"opset": 13},
    "Scan": {"body": onnx.parser.parse_graph("g (float a, float b) => (float a) {}")},
}
LIMITS = {
    "BatchNormalization": "no `training_mode`",
    "com.microsoft.MatMulNBits": "4 or 8 bits, no `g_idx`; integer kernels at `accuracy_level` 4",
    "Dropout": "`training_mode` is absent or a constant false",
    **dict.fromkeys(["GRU", "LSTM", "RNN"], "the activations are Sigmoid, Tanh or Relu"),
    "Loop": "tensors only; it needs a count or a condition",
    "com.microsoft.Attention": "no `do_rotary` or shared cache; a mask has up to 3 axes",
    "com.microsoft.GroupQueryAttention": "see [its section](#groupqueryattention)",
    "com.microsoft.RotaryEmbedding": "no `is_packed_batching` or `scale`",
    "com.microsoft.MultiHeadAttention": "query, key and value have 3 axes; no shared cache",
    "Resize": "linear and cubic: float32, and numbers of up to 16 bits",
    **dict.fromkeys(["ScatterElements", "ScatterND"], "`reduction` is not `mean`"),
    "Upsample": "linear: as Resize",
}


@dataclass
class Row:
    name: str
    schema: Any
    opsets: range | None
    # For each of the schema's type variables that an input has: the codes of those that load.
    dtypes: dict[str, list[int]]


def variable_of(formal: Any) -> str:
    return str(formal.type_str if hasattr(formal, "type_str") else formal.typeStr)


def allowed_dtypes(schema: Any) -> dict[str, list[int]]:
    """What ONNX allows, and a tensor can hold, for each type that an input has."""
    choices = {rule.type_param_str: rule.allowed_type_strs for rule in schema.type_constraints}
    return {
        variable: [
            code
            for code in DTYPES
            if f"tensor({TensorProto.DataType.Name(code).lower()})"
            in choices.get(variable, [variable])
        ]
        for variable in map(variable_of, schema.inputs)
    }


def probe_model(
    schema: Any, opset: int, dtypes: dict[str, int], tried: str, shape: tuple[int, ...] | None
) -> onnx.ModelProto:
    """One node, with its required inputs, and the first of the type variable `tried`."""
    variables = [variable_of(formal) for formal in schema.inputs]
    first = variables.index(tried) if tried else None
    own_shapes = PROBE_INPUTS.get(f"{schema.domain}.{schema.name}", [])
    given = {first, *range(len(own_shapes))}
    codes = [
        dtypes[variables[index]] if formal.option.name != "Optional" or index in given else None
        for index, formal in enumerate(schema.inputs)
    ]
    if schema.name == "QLinearConcat":  # its further inputs come as codes, scale and zero point
        codes += [TensorProto.FLOAT, codes[-1]]
    elif codes and schema.inputs[-1].option.name == "Variadic" and schema.name != "Einsum":
        codes.append(codes[-1])
    names = ["" if code is None else f"x{index}" for index, code in enumerate(codes)]
    attributes: dict[str, Any] = {
        name: [1, 1] if attribute.type.name == "INTS" else 1
        for name, attribute in schema.attributes.items()
        if attribute.required
    } | PROBE_ATTRIBUTES.get(schema.name, {})

    outputs = [f"y{index}" for index in range(max(schema.min_output, 1))]
    node = helper.make_node(schema.name, names, outputs, domain=schema.domain, **attributes)
    graph = helper.make_graph(
        [node],
        "probe",
        [
            helper.make_tensor_value_info(name, code, own)
            for name, code, own in zip(
                names, codes, [*own_shapes, *[shape] * len(codes)], strict=False
            )
            if code is not None
        ],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])


def loads(model: onnx.ModelProto, path: Path) -> bool:
    path.write_bytes(model.SerializeToString())
    try:
        _core.Session(_core.Graph.read(path), 1, None)
    except sb.ModelError:
        return False
    return True


def accepted_dtypes(schema: Any, opset: int, path: Path) -> dict[str, list[int]]:
    """Finds one assignment that loads. Then varies one type: alone, or with all that can follow."""
    allowed = allowed_dtypes(schema)

    def works(dtypes: dict[str, int], tried: str = "") -> bool:
        models = (probe_model(schema, opset, dtypes, tried, shape) for shape in PROBE_SHAPES)
        return any(loads(model, path) for model in models)

    combinations = itertools.product(*allowed.values())
    base = next(filter(works, (dict(zip(allowed, c, strict=True)) for c in combinations)), None)
    if base is None:
        raise SystemExit(f"no probe of {schema.name} loads; see PROBE_ATTRIBUTES and PROBE_SHAPES")

    def accepts(variable: str, code: int) -> bool:
        together = {other: code for other in allowed if code in allowed[other]}
        return works(base | {variable: code}, variable) or works(base | together, variable)

    return {
        variable: [code for code in codes if accepts(variable, code)]
        for variable, codes in allowed.items()
    }


def rows() -> Iterator[Row]:
    versions: dict[str, list[Any]] = {}
    for schema in sorted(onnx.defs.get_all_schemas_with_history(), key=lambda s: s.since_version):
        if not schema.domain:
            versions.setdefault(schema.name, []).append(schema)
    foreign = {
        f"{schema.domain}.{schema.name}".lstrip("."): schema for schema in get_all_operator_schema()
    }
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "probe.onnx"
        for name, oldest, newest in _core.supported_operators():
            if name not in versions:
                yield Row(name, foreign[name], None, accepted_dtypes(foreign[name], newest, path))
                continue
            if versions[name][-1].deprecated:
                newest = versions[name].pop().since_version - 1
            schema = versions[name][-1]
            opsets = range(max(oldest, versions[name][0].since_version), newest + 1)
            yield Row(name, schema, opsets, accepted_dtypes(schema, newest, path))


def describe_dtypes(row: Row) -> str:
    allowed = allowed_dtypes(row.schema)
    # Inputs that ONNX gives one dtype are not worth a mention, unless they all are such.
    free = {variable: codes for variable, codes in row.dtypes.items() if len(allowed[variable]) > 1}
    parts = []
    for variable, codes in (free or row.dtypes).items():
        first = next(formal for formal in row.schema.inputs if variable_of(formal) == variable)
        label = f"`{first.name}`: " if len(free or row.dtypes) > 1 else ""
        missing = [code for code in allowed[variable] if code not in codes]
        if len(missing) >= len(codes) or len(codes) <= 2:
            parts.append(label + (", ".join(DTYPES[code] for code in codes) or "none"))
        else:
            but = f" but {', '.join(DTYPES[code] for code in missing)}" if missing else ""
            parts.append(f"{label}all{but}")
    return "; ".join(parts) or "all"


def render(table: list[Row]) -> str:
    lines = ["| operator | opsets | dtypes | limits |", "| --- | --- | --- | --- |"]
    for row in table:
        opsets = "" if row.opsets is None else f"{row.opsets[0]} to {row.opsets[-1]}"
        if row.opsets is not None and len(row.opsets) == 1:
            opsets = str(row.opsets[0])
        cells = [row.name, opsets, describe_dtypes(row), LIMITS.get(row.name, "")]
        lines.append(f"| {' | '.join(cells)} |".replace("  ", " "))
    introduction = PAGE.read_text().partition(MARK)[0]
    return f"{introduction}{MARK}\n" + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(list(rows())))

"""quantize_linear and dequantize_linear in graphs and in ONNX Runtime; QTensor as a pytree."""

import io

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
import torch
from torch.utils import _pytree as pytree

import samebits as sb
import samebits.jax as sbj
import samebits.torch as sbt
from support import build, peer_run
from training import normal, same_bytes

SCALES, ZEROS = np.float32([0.02, 0.1, 0.5]), np.int8([0, -3, 5])


def inputs(seed):
    x = normal(seed, 4, 3, 5)
    x[0, :, 0] = 1e3, -1e3, 1.25  # both ends, and a tie
    return x if seed else x / 2


def expected_for(x):
    model = build(
        """(float[N, 3, 5] x) => (int8[N, 3, 5] codes, float[N, 3, 5] y, uint8[N, 3, 5] all) {
            codes = QuantizeLinear<axis = 1>(x, s, z)
            y = DequantizeLinear<axis = 1>(codes, s, z)
            all = QuantizeLinear(x, one, middle)
        }""",
        **{"s": SCALES, "z": ZEROS, "one": np.float32(0.25), "middle": np.uint8(7)},
    )
    codes, y, whole = peer_run(model, {"x": x})
    return [codes, y, whole.clip(0, 15)]


class RoundTrip(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scales", torch.tensor(SCALES))
        self.register_buffer("zeros", torch.tensor(ZEROS))

    def forward(self, x):
        codes = sbt.quantize_linear(x, self.scales, self.zeros, torch.int8, axis=-2)
        y = sbt.dequantize_linear(codes, self.scales, self.zeros, -2)
        return codes, y, sbt.quantize_linear(x, 0.25, 7, "uint4")


def round_trip(x, scales=SCALES):
    codes = sbj.quantize_linear(x, scales, ZEROS, jnp.int8, axis=-2)
    return (
        codes,
        sbj.dequantize_linear(codes, scales, ZEROS, -2),
        sbj.quantize_linear(x, 0.25, 7, "uint4"),
    )


def reloaded(module):
    torch.jit.save(module, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


GRAPHS = {
    "eager": lambda model, x: model,
    "script": lambda model, x: reloaded(torch.jit.script(model)),
    "trace": lambda model, x: reloaded(torch.jit.trace(model, x)),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "compile": lambda model, x: torch.compile(model, fullgraph=True, backend="aot_eager"),
    "vmap": lambda model, x: torch.vmap(model),
}


@pytest.mark.parametrize("tool", GRAPHS)
def test_pytorchs_graphs_record_the_operators_and_check_the_scales(tool):
    graph = GRAPHS[tool](RoundTrip(), torch.tensor(inputs(0)))
    assert same_bytes(graph(torch.tensor(inputs(1))), expected_for(inputs(1)))
    if tool in ("script", "trace", "export"):
        text = str(getattr(graph, "inlined_graph", graph.graph)).replace("::", ".")
        assert "samebits.quantize_linear" in text and "samebits.dequantize_linear" in text
    if tool != "vmap":
        graph.scales[1] = 0
        with pytest.raises((sb.Error, RuntimeError), match="each scale must be positive"):
            graph(torch.tensor(inputs(1)))


def test_jaxs_transformations_keep_the_primitives_and_check_the_scales():
    x = inputs(1)
    for function in (round_trip, jax.jit(round_trip), jax.vmap(round_trip)):
        assert same_bytes(list(function(x)), expected_for(x))
    both = jax.jit(jax.vmap(round_trip, (None, 0)))(x, np.stack([2 * SCALES, SCALES]))
    assert same_bytes([y[1] for y in both], expected_for(x))
    names = [own.primitive.name for own in jax.make_jaxpr(round_trip)(x).eqns]
    assert [name for name in names if "linear" in name] == [
        "quantize_linear",
        "dequantize_linear",
        "quantize_linear",
    ]
    gradient = jax.grad(lambda scales: round_trip(x, scales)[1].sum())(SCALES)
    np.testing.assert_allclose(gradient, expected_for(x)[1].sum((0, 2)) / SCALES, 1e-5)
    with pytest.raises(jax.errors.JaxRuntimeError, match="each scale must be positive"):
        jax.block_until_ready(jax.jit(round_trip)(x, -SCALES))


@pytest.mark.parametrize("exporter", ["dynamo", "torchscript", "jax"])
@pytest.mark.filterwarnings("ignore")
def test_they_export_to_onnxs_operators(exporter, tmp_path):
    path, example = tmp_path / "model.onnx", torch.tensor(inputs(0))
    if exporter == "jax":
        from flax import nnx

        sbj.export(nnx.Sequential(round_trip), inputs(0), path, input_names=["x"])
    else:
        options = {"input_names": ["x"], "dynamo": exporter == "dynamo", "verbose": False}
        torch.onnx.export(RoundTrip().eval(), (example,), path, **options)
    kinds = [node.op_type for node in onnx.load(path).graph.node]
    assert (kinds.count("QuantizeLinear"), kinds.count("DequantizeLinear")) == (2, 1)
    for run in (
        lambda feeds: peer_run(path, feeds),
        lambda feeds: sb.Session(path).run(None, feeds),
    ):
        assert same_bytes(run({"x": inputs(1)}), expected_for(inputs(1)))


@pytest.mark.parametrize(("framework", "array"), [(sbt, torch.tensor), (sbj, jnp.asarray)])
def test_bad_arguments_are_refused_by_name(framework, array):
    x = array(inputs(0))
    for arguments, message in (
        ((x, 0.0, 0, "int8"), r"scale is \[0.0\]"),
        ((x, 1.0, 8, "int4"), "zero point from -8 to 7"),
        ((x, 1.0, 0.5, "int8"), "zero_point is .*float"),
        ((x, 1.0, 0, "nf4"), "dtype is 'nf4'"),
        ((x, array(SCALES), 0, "int8"), "one number, as axis is None"),
        ((x, array(SCALES), 0, "int8", 0), r"must be of shape \(4,\)"),
        ((x, 1.0, 0, "int8", 3), "axis is 3"),
        ((array(ZEROS), 1.0, 0, "int8"), "x is .*int8"),
    ):
        with pytest.raises(sb.Error, match=message):
            framework.quantize_linear(*arguments)
    with pytest.raises(sb.Error, match=r"codes is .*float32"):
        framework.dequantize_linear(x, 1.0, 0)


def test_the_eager_function_does_not_let_a_trace_freeze_it():
    with pytest.raises(sb.Error, match=r"samebits.torch.dequantize_linear"):
        torch.jit.trace(
            lambda x: torch.tensor(sb.dequantize_linear(x, 1.0, 0)), torch.tensor(ZEROS)
        )


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "uint4", "axis": 0, "tile_size": 24, "calibration": "minmax"},
        {"dtype": "int8", "axis": 1},
        {"dtype": "nvfp4"},
        {"dtype": "trellis3"},
    ],
    ids=lambda options: options["dtype"],
)
def test_a_qtensor_is_a_pytree_in_both_frameworks(options):
    q, other = (sb.quantize(normal(1, 100, 64) * x, **options) for x in (1, -1))
    values, same = jax.jit(lambda q: (q.dequantize(), q))(q)
    assert same_bytes(values, q.dequantize())
    assert jax.tree.structure(same) == jax.tree.structure(q) and len(jax.tree.leaves(q)) == 3
    x = normal(2, 3, 64)
    if options.get("axis") != 1:
        assert same_bytes(sb.linear(x, same), sb.linear(x, q))
    stacked = pytree.tree_map(lambda *xs: torch.stack(xs), q, other)
    assert same_bytes(torch.vmap(lambda q: q.dequantize())(stacked)[1], other.dequantize())

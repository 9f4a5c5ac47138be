"""Weights with more than two axes, and weights on the left of a product."""

import numpy as np
import pytest

import samebits as sb
from support import assert_matches_peer, assert_same_bytes, build, normal, operators, peer_run


def model_of(step, weight, x_axes, y_rank, **constants):
    y_axes = ", ".join("?" * y_rank)
    return build(f"(float[{x_axes}] x) => (float[{y_axes}] y) {{ {step} }}", w=weight, **constants)


def error_of(actual, expected):
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def run(path, x):
    return sb.Session(path).run(None, {"x": x})[0]


@pytest.mark.parametrize("is_left", [False, True])
@pytest.mark.parametrize(
    ("stack", "declared", "batches"),
    [
        ((), "n, ", [(2,)]),
        ((1,), "", [()]),
        ((1, 1), "n, ", [(2,)]),
        ((3,), "", [()]),
        ((3,), "n, 3, ", [(2, 3)]),
        ((3,), "n, ", [(1,), (3,)]),
        ((2, 3), "n, 2, 1, ", [(4, 2, 1)]),
        ((2, 1), "n, ", [(5,)]),
    ],
)
def test_each_matrix_of_a_stack_is_a_linear_layer(
    save, tmp_path, stack, declared, batches, is_left
):
    def turned(array):
        return np.ascontiguousarray(array.swapaxes(-1, -2)) if is_left else array

    weight, path = normal(*stack, 64, 24), tmp_path / "q.onnx"
    step, axes = ("y = MatMul(w, x)", "64, t") if is_left else ("y = MatMul(x, w)", "t, 64")
    rank = 2 + max(len(stack), len(batches[0]))
    report = sb.quantize_model(save(model_of(step, turned(weight), declared + axes, rank)), path)
    assert [layer.weights for layer in report.layers] == ["int8"] * int(np.prod(stack))
    for batch in batches:
        x, outer = normal(*batch, 5, 64), np.broadcast_shapes(batch, stack)
        session = assert_matches_peer(path, {"x": turned(x)})
        assert "Linear" in operators(session) and "MatMul" not in operators(session)
        y = turned(session.run(None, {"x": turned(x)})[0])
        assert y.shape == (*outer, 5, 24)
        for index in np.ndindex(outer):
            matrix = np.broadcast_to(weight, (*outer, 64, 24))[index]
            rows = np.broadcast_to(x, (*outer, 5, 64))[index]
            assert_same_bytes(y[index], sb.linear(rows, sb.quantize(matrix.T, axis=0)))


@pytest.mark.parametrize("operands", ["x, w", "w, x"])
def test_a_vector_meets_a_stack_on_either_side(save, tmp_path, operands):
    weight, x = normal(3, 32, 32), normal(32)
    model = model_of(f"y = MatMul({operands})", weight, "32", 2)
    sb.quantize_model(save(model), tmp_path / "q.onnx")
    assert_matches_peer(tmp_path / "q.onnx", {"x": x})
    assert error_of(run(tmp_path / "q.onnx", x), peer_run(model, {"x": x})[0]) < 0.02


@pytest.mark.parametrize(
    ("equation", "operands", "x_shape"),
    [
        ("bnd,hdk->bhnk", "x, w", (2, 5, 128)),
        ("hdk,bnd->bhnk", "w, x", (2, 5, 128)),
        ("bnhd,hdk->bnhk", "x, w", (2, 5, 4, 128)),
        ("hdk,bhnk->bnhd", "w, x", (2, 4, 5, 64)),
        ("bnhk,hdk->bnd", "x, w", (2, 5, 4, 64)),
    ],
)
def test_einsum_with_a_stack_is_quantized(save, tmp_path, equation, operands, x_shape):
    step = f'y = Einsum<equation = "{equation}">({operands})'
    axes, rank = ", ".join("abcd"[: len(x_shape)]), len(equation.partition(">")[2])
    model, x = model_of(step, normal(4, 128, 64), axes, rank), normal(*x_shape)
    report = sb.quantize_model(save(model), tmp_path / "q.onnx")
    assert report.output_bytes < 0.33 * report.input_bytes
    assert "MatMul" not in operators(assert_matches_peer(report.output, {"x": x}))
    y = run(report.output, x)
    assert error_of(y, peer_run(model, {"x": x})[0]) < 0.02
    assert_same_bytes(run(report.output, x[1:]), y[1:])


@pytest.mark.parametrize("operands", ["x, w", "w, x"])
@pytest.mark.parametrize(
    ("weights", "activations", "size", "error"),
    [
        ("int8", "static", 0.3, 0.03),
        ("int8", "float", 0.3, 0.01),
        ("int6", "dynamic", 0.27, 0.04),
        ("int4", "dynamic", 0.2, 0.15),
    ],
)
def test_a_stack_takes_every_precision(save, tmp_path, operands, weights, activations, size, error):
    model = model_of(f"y = MatMul({operands})", normal(3, 128, 128), "n, 3, 128, 128", 4)
    feeds = {"x": normal(2, 3, 128, 128)}
    report = sb.quantize_model(save(model), tmp_path / "q.onnx", weights, activations, [feeds])
    assert {(layer.weights, layer.activations) for layer in report.layers} == {
        (weights, activations)
    }
    assert report.output_bytes < size * report.input_bytes
    session = sb.Session(report.output)
    assert "MatMul" not in operators(session)
    (y,) = session.run(None, feeds)
    assert error_of(y, peer_run(model, feeds)[0]) < error
    assert error_of(peer_run(report.output, feeds, exact=True)[0], y) < 0.01
    assert_same_bytes(run(report.output, feeds["x"][1:]), y[1:])


def test_a_shared_stack_of_float16_is_stored_once_and_rules_name_its_matrices(save, tmp_path):
    step = "s = Cast<to = 1>(w) [first] a = MatMul(x, s) [second] y = MatMul(a, s)"
    model, x = model_of(step, np.float16(normal(2, 128, 128)), "2, n, 128", 3), normal(2, 3, 128)
    report = sb.quantize_model(save(model), tmp_path / "q.onnx", rules=sb.Rule(r".*\.1"))
    assert [(layer.name, layer.weights) for layer in report.layers] == [
        ("first.0", "int8"),
        ("first.1", "float"),
        ("second.0", "int8"),
        ("second.1", "float"),
    ]
    assert report.output_bytes < 0.85 * report.input_bytes
    assert_matches_peer(report.output, {"x": x}, 1e-3)
    assert error_of(run(report.output, x), peer_run(model, {"x": x})[0]) < 0.02


def test_a_weight_that_is_expanded_to_the_batch_is_quantized(save, tmp_path):
    step = """batch = Shape<end = 1>(x) sizes = Concat<axis = 0>(batch, rest)
        copies = Expand(w, sizes) y = MatMul(x, copies)"""
    weight, x = normal(1, 64, 24), normal(3, 5, 64)
    model = model_of(step, weight, "n, t, 64", 3, rest=np.array([64, 24]))
    sb.quantize_model(save(model), tmp_path / "q.onnx")
    assert_matches_peer(tmp_path / "q.onnx", {"x": x})
    assert_same_bytes(run(tmp_path / "q.onnx", x), sb.linear(x, sb.quantize(weight[0].T, axis=0)))


def test_experts_that_a_router_picks_are_a_table(save, tmp_path):
    text = "(int32[n, 2] ids) => (float[n, 2, 32, 128] y) { y = Gather(w, ids) }"
    weight, feeds = normal(8, 32, 128), {"ids": np.int32([[0, 7], [-1, -8]])}
    report = sb.quantize_model(save(build(text, w=weight)), tmp_path / "q.onnx")
    assert report.output_bytes < 0.28 * report.input_bytes
    rounded = sb.quantize(weight.reshape(-1, 128), axis=0).dequantize().reshape(weight.shape)
    session = assert_matches_peer(report.output, feeds, 0)
    assert_same_bytes(session.run(None, feeds)[0], rounded[feeds["ids"]])


@pytest.mark.parametrize("index", [8, -9, 2**59, -(2**63)])
def test_an_expert_that_does_not_exist_is_an_error(save, tmp_path, index):
    text = "(int64[n] ids) => (float[n, 32, 128] y) { y = Gather(w, ids) }"
    sb.quantize_model(save(build(text, w=normal(8, 32, 128))), tmp_path / "q.onnx")
    with pytest.raises(sb.Error, match="out of range"):
        sb.Session(tmp_path / "q.onnx").run(None, {"ids": np.int64([index])})


@pytest.mark.parametrize(
    ("step", "weight", "reason"),
    [
        ("MatMul(x, w)", normal(512, 16, 2), "fewer than 256 elements each"),
        ("MatMul(x, w)", normal(1025, 16, 16), "more than 1024 matrices"),
        ("MatMul(x, w)", np.full((1, 16, 1024), np.inf, np.float32), "NaN or infinity"),
        ("Mul(x, w)", normal(64, 16, 16), "not a matrix of a product"),
    ],
)
def test_a_stack_that_stays_in_float_is_named_with_its_reason(save, tmp_path, step, weight, reason):
    steps = f"[kept] a = {step} b = ReduceMax(a) c = MatMul(x, v) y = Add(b, c)"
    model = model_of(steps, weight, "1, 16", 3, v=normal(16, 16))
    kept, other = sb.quantize_model(save(model), tmp_path / "q.onnx").layers
    assert (kept.name, kept.weights, other.weights) == ("kept", "float", "int8")
    assert reason in kept.reason

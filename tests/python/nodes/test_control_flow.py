import numpy as np
import onnx
import pytest
import torch

import samebits as sb
from support import (
    assert_matches_peer,
    assert_same_bytes,
    build,
    cosine,
    normal,
    operators,
    peer_run,
)

# The weight w reaches both branches from outside, and through a node; v is one branch's own.
BRANCHES = """(float[n, 64] x, bool flag) => (float[n, 64] y) {
    t = Transpose(w)
    r = Relu(x)
    z = If(flag) <
        then_branch = one () => (float[] a) { p = MatMul(r, t) a = Tanh(p) },
        else_branch = two () => (float[] b) { q = MatMul(x, t) b = MatMul(q, v) }
    >
    y = Add(z, x)
}"""
# Doubles x until its sum passes a limit, with an If inside that reads the outermost graph.
DOUBLING = """(float[n] x, float limit, int64 count) => (float[n] last, float[k, n] all) {
    last, all = Loop(count, yes, x) <
        body = step (int64 i, bool go, float[n] v) => (bool on, float[n] next, float[n] shown) {
            next = Add(v, v)
            sum = ReduceSum<keepdims = 0>(next)
            on = Less(sum, limit)
            shown = If(on) <
                then_branch = one () => (float[n] a) { a = Sub(next, x) },
                else_branch = two () => (float[n] b) { b = Neg(v) }
            >
        }
    >
}"""


def test_weights_in_branches_are_quantized_and_stored_once(save, tmp_path):
    model = build(BRANCHES, w=normal(64, 64) / 8)
    (choice,) = (node for node in model.graph.node if node.op_type == "If")
    own = onnx.numpy_helper.from_array(normal(64, 64, seed=1) / 8, "v")
    choice.attribute[1].g.initializer.append(own)
    source, output = save(model), tmp_path / "q.onnx"
    report = sb.quantize_model(source, output)
    assert [layer.weights for layer in report.layers] == ["int8"] * 3
    onnx.checker.check_model(output, full_check=True)
    stored = [t.data_type for t in onnx.load(output).graph.initializer if t.dims == [64, 64]]
    assert stored == [onnx.TensorProto.INT8] * 2
    for flag in (True, False):
        feeds = {"x": normal(5, 64), "flag": np.array(flag)}
        expected = assert_matches_peer(source, feeds).run(None, feeds)[0]
        session = assert_matches_peer(output, feeds)
        assert cosine(session.run(None, feeds)[0], expected).min() > 0.999
    assert ["3 int8 Linear"] in [fused for _, _, _, fused, _ in session._core.nodes()]
    with pytest.raises(sb.ModelError, match="already quantized"):
        sb.quantize_model(output, tmp_path / "again.onnx")


@pytest.mark.parametrize(
    ("weights", "activations"),
    [("int8", "static"), ("int8", "float"), ("int4", "dynamic"), ("int4", "float")],
)
def test_branches_run_in_onnx_runtime_in_each_precision(save, tmp_path, weights, activations):
    source = save(build(BRANCHES, w=normal(64, 64) / 8, v=normal(64, 64, seed=1) / 8))
    data = [{"x": normal(20, 64), "flag": np.array(flag)} for flag in (True, False)]
    report = sb.quantize_model(source, tmp_path / "q.onnx", weights, activations, data)
    assert [layer.weights for layer in report.layers] == [weights] * 3
    for feeds in data:
        assert_matches_peer(report.output, feeds)


@pytest.mark.parametrize(("limit", "count"), [(100, 50), (100, 2), (0, 9)])
def test_a_loop_ends_by_its_count_or_its_condition(save, limit, count):
    feeds = {"x": np.float32([1, 2]), "limit": np.array(limit, "f"), "count": np.array(count)}
    session = assert_matches_peer(save(build(DOUBLING, yes=np.array(True))), feeds, 0)
    last, none = session.run(None, feeds | {"count": np.array(0)})
    assert last.tolist() == [1, 2] and len(none) == 0


def test_a_carried_value_may_grow_and_survives_quantizing(save, tmp_path):
    text = """(float[1, 16] x, int64 count) => (float[k, 16] y) {
        y = Loop(count, "", x) <
            body = step (int64 i, bool go, float[m, 16] v) => (bool go, float[j, 16] next) {
                p = MatMul(v, w)
                next = Concat<axis = 0>(v, p)
            }
        >
    }"""
    source, feeds = (
        save(build(text, w=normal(16, 16) / 4)),
        {"x": normal(1, 16), "count": np.array(3)},
    )
    assert assert_matches_peer(source, feeds).run(None, feeds)[0].shape == (8, 16)
    sb.quantize_model(source, tmp_path / "q.onnx")
    onnx.checker.check_model(tmp_path / "q.onnx", full_check=True)
    assert_same_bytes(
        sb.Session(tmp_path / "q.onnx").run(None, feeds)[0], peer_run(tmp_path / "q.onnx", feeds)[0]
    )


@pytest.mark.parametrize(("axis", "sizes"), [("n", [1, 3]), (1, [1]), (3, [3])])
def test_a_branch_need_not_fit_the_shapes_that_it_is_not_taken_for(save, axis, sizes):
    """PyTorch writes squeeze so."""
    text = f"""(float[2, {axis}] x) => (float[] y) {{
        size = Shape<start = 1>(x)
        is_one = Equal(size, one)
        z = If(is_one) <
            then_branch = yes () => (float[] a) {{ a = Squeeze(x, one) }},
            else_branch = no () => (float[] b) {{ b = Identity(x) }}
        >
        y = Neg(z)
    }}"""
    session = sb.Session(save(build(text, one=np.array([1]))))
    assert ("If" in operators(session)) == (axis == "n")
    for size in sizes:
        x = normal(2, size)
        assert_same_bytes(session.run(None, {"x": x})[0], -x.squeeze())


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = If(c) <then_branch = a () => (float[] p) { p = Neg(x) }>", "else_branch must be"),
        (
            """y = If(c) <then_branch = a () => (float[] p) { p = Det(x) },
                          else_branch = b () => (float[] q) { q = Hardmax(x) }>""",
            "does not have: Det, Hardmax",
        ),
        (
            """y = If(c) <then_branch = a () => (float[] p) { p = Neg(x) },
                          else_branch = b () => (bool[] q) { q = Not(c) }>""",
            "float32 in one branch and bool in the other",
        ),
        (
            """y = If(c) <then_branch = a () => (float[] p) { p = Neg(y) },
                          else_branch = b () => (float[] q) { q = Neg(x) }>""",
            "cycle",
        ),
        (
            """y = Loop("", "", x) <
                body = a (int64 i, bool g, float[] v) => (bool g, float[] v) {}>""",
            "would never end",
        ),
    ],
)
def test_a_bad_body_is_explained(save, body, message):
    with pytest.raises(sb.ModelError, match=message):
        sb.Session(save(build(f"(float[2, 2] x, bool c) => (float[] y) {{ {body} }}")))


def scan(settings):
    return f"""(float[64] start, float[a, b, 64] x, float[c, d] z)
            => (float[64] last, float[] all, float[] sums) {{
        shift = Neg(start)
        last, all, sums = Scan(start, x, z) <num_scan_inputs = 2{settings},
            body = step (float[64] h, float[m, 64] rows, float[k] more)
                    => (float[64] next, float[m, 64] shown, float sum) {{
                product = MatMul(rows, w)
                sum = ReduceSum<keepdims = 0>(more)
                mean = ReduceMean<keepdims = 0>(product, first)
                next = Add(h, mean)
                moved = Add(next, shift)
                shown = Mul(product, moved)
            }}
        >
    }}"""


@pytest.mark.parametrize(
    "settings",
    [
        "",
        ", scan_input_directions = [1, 0], scan_output_directions = [0, 1]",
        ", scan_input_axes = [1, -1], scan_output_axes = [1, -1]",
        ", scan_input_axes = [-2, 0], scan_input_directions = [1, 1], scan_output_axes = [-1, 0],"
        " scan_output_directions = [1, 0]",
    ],
)
def test_a_scan_runs_along_any_axis_in_either_direction_and_is_quantized(save, tmp_path, settings):
    source = save(build(scan(settings), w=normal(64, 64) / 8, first=np.int64([0])))
    feeds = {"start": normal(64), "x": normal(3, 3, 64), "z": normal(3, 3)}
    assert_matches_peer(source, feeds)
    report = sb.quantize_model(source, output := tmp_path / "q.onnx")
    assert [layer.weights for layer in report.layers] == ["int8"]
    onnx.checker.check_model(output, full_check=True)
    assert_matches_peer(output, feeds, 1e-3)


def test_a_scan_may_be_empty_and_its_inputs_must_be_equally_long(save):
    constants = {"w": normal(64, 64), "first": np.int64([0])}
    session, start = sb.Session(save(build(scan(""), **constants))), normal(64)
    last, shown, _ = session.run(None, {"start": start, "x": normal(0, 2, 64), "z": normal(0, 2)})
    assert_same_bytes(last, start)
    assert shown.shape == (0, 2, 64)
    for steps in (1, 4):
        with pytest.raises(sb.Error, match="index"):
            session.run(None, {"start": start, "x": normal(3, 2, 64), "z": normal(steps, 2)})
    with pytest.raises(sb.ModelError, match=r"scan_input_axes is \[1\]; it must be 2 numbers"):
        sb.Session(save(build(scan(", scan_input_axes = [1]"), **constants)))
    with pytest.raises(sb.ModelError, match="along axis 2, which it does not have"):
        sb.Session(save(build(scan(", scan_input_axes = [0, 2]"), **constants)))


def appending(join, position=""):
    return f"""(float[n, 3] x, int64 count) => (float[] y, float[] last, float[] stacked) {{
        none = SequenceEmpty()
        list, last, stacked = Loop(count, "", none, x) <
            body = step (int64 i, bool go, seq(float[n, 3]) before, float[n, 3] v)
                    => (bool on, seq(float[n, 3]) after, float[n, 3] next, float[n, 3] shown) {{
                on = Identity(go)
                next = Add(v, x)
                shown = Neg(v)
                after = SequenceInsert(before, next{position})
            }}
        >
        y = ConcatFromSequence<{join}>(list)
    }}"""


@pytest.mark.parametrize("join", ["0", "1", "-1", "0, new_axis = 1", "-1, new_axis = 1"])
def test_a_sequence_that_a_loop_appends_to_is_concatenated(save, join):
    feeds = {"x": normal(2, 3), "count": np.array(4)}
    assert_matches_peer(save(build(appending(f"axis = {join}"))), feeds, 0)


def test_any_other_sequence_is_refused(save):
    with pytest.raises(sb.ModelError, match=r"does not have: .*SequenceInsert"):
        sb.Session(save(build(appending("axis = 0", ", zero"), zero=np.int64(0))))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_pytorchs_embedding_bag_runs_and_is_quantized(tmp_path, mode):
    bags, source = torch.nn.EmbeddingBag(500, 64, mode=mode).eval(), tmp_path / "bags.onnx"
    inputs = torch.arange(20) * 7, torch.tensor([0, 5, 5, 12])
    torch.onnx.export(bags, inputs, source, verbose=False)
    feeds = {"input": inputs[0].numpy(), "offsets": inputs[1].numpy()}
    expected = bags(*inputs).detach().numpy()
    np.testing.assert_allclose(sb.Session(source).run(None, feeds)[0], expected, atol=1e-5)
    report = sb.quantize_model(source, output := tmp_path / "q.onnx")
    assert [layer.weights for layer in report.layers] == ["int8"]
    onnx.checker.check_model(output, full_check=True)
    np.testing.assert_allclose(
        assert_matches_peer(output, feeds).run(None, feeds)[0], expected, atol=0.1
    )

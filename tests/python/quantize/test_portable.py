"""Graphs whose plain spelling ONNX's checker or ONNX Runtime would refuse."""

import numpy as np
import onnx
import pytest

import samebits as sb
from support import assert_matches_peer, build, normal, with_a_layer


@pytest.fixture
def check(save, tmp_path):
    """The quantized file is valid, and gives the float one's results in both runtimes."""

    def check(text, feeds, opset=21, **constants):
        model, feeds = with_a_layer(build(text, opset, **constants), feeds)
        source = save(model)
        sb.quantize_model(source, tmp_path / "q.onnx")
        results = assert_matches_peer(tmp_path / "q.onnx", feeds).run(None, feeds)
        for ours, exact in zip(results[:-1], sb.Session(source).run(None, feeds), strict=False):
            np.testing.assert_array_equal(ours, exact, strict=True)

    return check


@pytest.mark.parametrize("second", ["unused", '""'])
def test_top_k_keeps_the_indices_that_nothing_reads(check, second):
    text = f"""(float[n, 9] x, bool c) => (float[n, 3] y, float[n, 3] z) {{
        y, {second} = TopK(x, k)
        z = If(c) <then_branch = a () => (float[] p) {{ p, more = TopK<largest = 0>(x, k) }},
                   else_branch = b () => (float[] q) {{ q = Neg(y) }}>
    }}"""
    check(text, {"x": normal(2, 9), "c": np.array(True)}, k=np.array([3]))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "uint32"])
def test_integers_that_onnx_runtime_has_no_kernel_for_are_widened(check, dtype):
    steps = {
        "clipped": "Clip(x, low, high)",
        "chosen": "Where(above, x, low)",
        "powers": "Pow(x, low)",
        "upper": "Trilu(x)",
        "padded": "Pad(x, pads, high)",
        "largest": "ReduceMax(x)",
    }
    ports = ", ".join(f"{dtype}[?, ?] {name}" for name in steps)
    text = f"""({dtype}[n, 4] x) => ({ports}, int64[?, ?] best, int64[?, ?] set, bool[?, ?] either)
    {{
        above = Greater(x, high) below = Less(x, low) either = Where(above, above, below)
        best = ArgMax(x) set = NonZero(x)
        {" ".join(f"{name} = {step}" for name, step in steps.items())}
    }}"""
    if "16" in dtype:  # ONNX has no ReduceMax of these
        text = text.replace("ReduceMax", "Identity")
    x = np.random.default_rng(0).integers(0, 11, (3, 4)).astype(dtype)
    bounds = {"low": np.array(2, dtype), "high": np.array(7, dtype)}
    check(text, {"x": x}, pads=np.array([0, 1, 1, 0]), **bounds)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16"])
def test_a_widened_power_still_saturates(check, dtype):
    text = f"({dtype}[3] x) => ({dtype}[3] y) {{ y = Pow(x, five) }}"
    x = np.array([2, 100, max(-100, np.iinfo(dtype).min)], dtype)
    check(text, {"x": x}, five=np.array(5, dtype))


def test_a_remainder_of_zero_keeps_the_divisors_sign(check):
    text = """(float[4, 1] x, float[2] d) => (float[4, 2] y, bool[4, 2] is_negative) {
        y = Mod(x, d) inverse = Reciprocal(y) is_negative = Less(inverse, zero)
    }"""
    check(text, {"x": np.float32([[4], [-4], [3], [-3]]), "d": np.float32([2, -2])}, zero=0.0)


@pytest.mark.parametrize("dtype", ["float16", "float", "double"])
def test_an_output_may_be_an_input_a_constant_or_another_output(check, dtype):
    text = f"""({dtype}[2] x, float[1] idle) => ({dtype}[2] x, {dtype}[2] k, {dtype}[2] y,
        {dtype}[2] y, {dtype}[2] again) {{ y = Add(x, k) again = Identity(y) }}"""
    x = np.array([1, 2], "float32" if dtype == "float" else dtype)
    check(text, {"x": x, "idle": normal(1)}, k=x * 3)


@pytest.mark.parametrize(
    "step",
    [
        "MaxPool<kernel_shape = [2, 3], strides = [3, 2], ceil_mode = 1>(x)",
        "AveragePool<kernel_shape = [2, 3], strides = [3, 2], pads = [0, 0, 1, 0], ceil_mode = 1,"
        " count_include_pad = 1>(x)",
        'MaxPool<kernel_shape = [3, 3], dilations = [2, 1], auto_pad = "SAME_LOWER">(x)',
        'Conv<dilations = [2, 3], auto_pad = "SAME_UPPER">(x, w)',
        'Conv<dilations = [2, 3], strides = [2, 1], auto_pad = "SAME_LOWER">(x, w)',
    ],
)
def test_windows_keep_their_sizes(check, step):
    text = f"""(float[n, 1, 6, 6] x, float[2, 1, 2, 2] w) => (float[?, ?, ?, ?] y, int64[4] s) {{
        y = {step} s = Shape(y)
    }}"""
    check(text, {"x": normal(2, 1, 6, 6), "w": normal(2, 1, 2, 2)}, 22)


def test_a_real_signal_gets_its_last_axis(check):
    """Kokoro has this form."""
    text = "(float[n, 32] x) => (float[n, ?, 2, 2] y) { y = STFT(x, step, window) }"
    check(text, {"x": normal(2, 32)}, step=np.array(4), window=normal(2))


@pytest.mark.parametrize(("axes", "scales"), [("", [1, 0.7]), ("<axes = [-1]>", [0.7])])
def test_a_size_that_only_float32_reaches_is_not_disputed(check, axes, scales):
    text = f"(float[2, 10] x) => (float[?, ?] y) {{ y = Resize{axes}(x, , scales) }}"
    check(text, {"x": normal(2, 10)}, scales=np.float32(scales))


def test_a_branch_that_is_never_taken_need_not_fit_the_shapes(check):
    text = """(float[2, 3] x) => (float[2, 3] y) {
        size = Size(x) is_full = Cast<to = 9>(size)
        y = If(is_full) <then_branch = a () => (float[] p) { p = Neg(x) },
                         else_branch = b () => (float[] q) { q = Squeeze(x, axes) }>
    }"""
    check(text, {"x": normal(2, 3)}, axes=np.array([1]))


def test_onnx_runtime_may_replace_an_if_around_a_recurrent_layer(save, tmp_path):
    """Silero VAD has this form."""
    text = """(float[t, n, 16] x) => (float[1, n, 16] y) {
        size = Shape<start = 2>(x) root = Cast<to = 1>(size) is_wide = Cast<to = 9>(root)
        y = If(is_wide) <
            then_branch = a () => (float[] p) { all, p = LSTM<hidden_size = 16>(x, w, r) },
            else_branch = b () => (float[] q) { q = ReduceMax(x, axes) }
        >
    }"""
    weights = {"w": normal(1, 64, 16), "r": normal(1, 64, 16, seed=1)}
    model = build(text, axes=np.array([0]), **weights)
    sb.quantize_model(save(model), tmp_path / "inlined.onnx")
    feeds = {"x": normal(3, 2, 16)}
    assert_matches_peer(tmp_path / "inlined.onnx", feeds, 0.02)

    # A user who fixes a free size lets ONNX Runtime decide a condition that samebits could not.
    model.graph.node[0].attribute[0].i = 1
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("end", 2))
    sb.quantize_model(save(model), tmp_path / "kept.onnx")
    fixed = onnx.load(tmp_path / "kept.onnx")
    fixed.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 2
    fixed.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 3
    assert_matches_peer(save(fixed), feeds, 0.02)

"""Weights stay in their stored format, and give the bytes of the float32 weights that they mean."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import samebits as sb
from support import DATA, assert_same_bytes, build, normal, peer_run

ROWS, COLUMNS = 37, 75
CODE_TYPES = [ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8]
# The attributes of a DequantizeLinear, and the shape of its scales.
LAYOUTS = {
    "one": ("", ()),
    "rows": ("<axis = 0>", (ROWS,)),
    "columns": ("<axis = 1>", (COLUMNS,)),
    "blocks down": ("<axis = 0, block_size = 16>", (3, COLUMNS)),
    "blocks across": ("<axis = 1, block_size = 32>", (ROWS, 3)),
}
# What reads the weight w, and the layouts whose scales each belong to one of its outputs.
READERS = {
    "product": ("y = MatMul(x, w)", {"one", "columns", "blocks down"}),
    "transposed": ("t = Transpose(w) y = MatMul(z, t)", {"one", "rows", "blocks across"}),
    "lookup": ("y = Gather(w, ids)", {"one", "rows", "blocks across"}),
    "other": ("y = Add(w, z)", set()),
}
INPUTS = f"float[3, {ROWS}] x, float[1, {COLUMNS}] z, int64[4] ids"
FEEDS = {"x": normal(3, ROWS), "z": normal(1, COLUMNS), "ids": np.array([0, 35, -1, 7])}


def model_of(nodes, **constants):
    return build(f"({INPUTS}) => (float[a, b] y) {{ {nodes} }}", **constants)


def formats_in(session):
    """Every precision and note that `samebits inspect` would show."""
    return " ".join(str(node) for node in session._core.nodes())


def random_codes(dtype, shape):
    limits = ml_dtypes.iinfo(dtype)
    return np.random.default_rng(1).integers(limits.min, limits.max + 1, shape).astype(dtype)


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", CODE_TYPES)
def test_codes_beside_float_activations_give_the_bytes_of_their_values(save, dtype, layout, reader):
    (attributes, shape), (nodes, stays_small) = LAYOUTS[layout], READERS[reader]
    stored = {
        "codes": random_codes(dtype, (ROWS, COLUMNS)),
        "scale": np.float32(np.random.default_rng(2).uniform(-1, 1, shape)),
        "zero": random_codes(dtype, shape),
    }
    dequantize = f"DequantizeLinear{attributes}(codes, scale, zero)"
    (values,) = peer_run(model_of(f"y = {dequantize}", **stored), FEEDS)

    session = sb.Session(save(model_of(f"w = {dequantize} {nodes}", **stored)))
    expected = sb.Session(save(model_of(nodes, w=values))).run(None, FEEDS)[0]
    assert_same_bytes(session.run(None, FEEDS)[0], expected)
    bits = f"int{ml_dtypes.iinfo(dtype).bits}"
    assert (bits in formats_in(session)) == (layout in stays_small)


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_weights_give_the_bytes_of_their_values(save, dtype, reader):
    nodes, stays_small = READERS[reader]
    halves = normal(ROWS, COLUMNS).astype(dtype)
    session = sb.Session(save(model_of(f"w = Cast<to = 1>(halves) {nodes}", halves=halves)))
    expected = sb.Session(save(model_of(nodes, w=np.float32(halves)))).run(None, FEEDS)[0]
    assert_same_bytes(session.run(None, FEEDS)[0], expected)
    assert (f"{np.dtype(dtype).name} weights" in formats_in(session)) == bool(stays_small)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_a_tied_table_is_looked_up_in_the_products_layout(save, dtype):
    table = normal(ROWS, COLUMNS).astype(dtype)
    tied = "w = Cast<to = 1>(table) h = Gather(w, ids) t = Transpose(w) y = MatMul(h, t)"
    rows = np.float32(table)[FEEDS["ids"]]
    (ours,) = sb.Session(save(model_of(tied, table=table))).run(None, FEEDS)
    assert_same_bytes(ours, sb.linear(rows, np.float32(table)))


def test_a_weight_can_also_be_an_output(save):
    halves = np.float16(normal(ROWS, COLUMNS))
    text = f"""({INPUTS}) => (float[a, b] y, float[c, d] w) {{
        w = Cast<to = 1>(halves)
        y = MatMul(x, w)
    }}"""
    y, w = sb.Session(save(build(text, halves=halves))).run(None, FEEDS)
    assert_same_bytes(w, np.float32(halves))
    assert_same_bytes(y, sb.linear(FEEDS["x"], w.T))


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("dtype", [np.float16, np.int8, ml_dtypes.int4])
def test_narrow_filters_give_the_bytes_of_their_values(save, dtype, op):
    def convolution(nodes, **constants):
        text = f"(float[2, 6, 9, 9] x) => (float[a, b, c, d] y) {{ {nodes} y = {op}(x, w) }}"
        return sb.Session(save(build(text, **constants)))

    if dtype == np.float16:
        halves = np.float16(normal(6, 6, 3, 3))
        session, values = convolution("w = Cast<to = 1>(halves)", halves=halves), np.float32(halves)
    else:
        codes, scale, axis = random_codes(dtype, (6, 6, 3, 3)), normal(6), int(op != "Conv")
        nodes = f"w = DequantizeLinear<axis = {axis}>(codes, scale)"
        session = convolution(nodes, codes=codes, scale=scale)
        values = np.float32(codes) * scale.reshape(-1, *[1] * (3 - axis))
    feeds = {"x": normal(2, 6, 9, 9)}
    assert_same_bytes(session.run(None, feeds)[0], convolution("", w=values).run(None, feeds)[0])
    assert f"{np.dtype(dtype).name} weights" in formats_in(session)


def test_a_weight_can_be_the_input_of_a_quantized_layer(save):
    def run(table):
        model = model_of(
            "y = samebits.DynamicLinear(table, codes, scale)",
            table=table,
            codes=random_codes(np.int8, (COLUMNS, 5)),
            scale=normal(5),
        )
        model.opset_import.append(onnx.helper.make_opsetid("samebits", 1))
        model.functions.extend(onnx.load(DATA / "encoder-int8-v1.onnx").functions)
        return sb.Session(save(model)).run(None, FEEDS)[0]

    halves = np.float16(normal(ROWS, COLUMNS))
    assert_same_bytes(run(halves), run(np.float32(halves)))


@pytest.mark.parametrize(
    "nodes", ["a = Add(w, x) b = MatMul(x, w)", "a = MatMul(x, w) b = Gather(w, ids)"]
)
def test_a_small_weight_is_not_confused_with_its_float_copy(save, nodes):
    def run(first, **constants):
        ports = "(float[4, 4] x, int64[4] ids) => (float[4, 4] y)"
        model = build(f"{ports} {{ {first} {nodes} y = Sum(a, b, w) }}", **constants)
        return sb.Session(save(model)).run(None, {"x": normal(4, 4), "ids": np.arange(4)})[0]

    codes, scale = random_codes(np.int8, (4, 4)), normal(4)
    stored = run("w = DequantizeLinear<axis = 0>(codes, scale)", codes=codes, scale=scale)
    assert_same_bytes(stored, run("", w=codes * scale[:, None]))


def test_equal_small_16_bit_weights_are_merged_as_float32_ones_are(save):
    def run(matrix):
        model = build(
            """(float[9, 4] x) => (float[9, 8] y) {
                w = Cast<to = 1>(stored) p = MatMul(x, w) q = Mul(p, gain)
                n = Abs(x) r = MatMul(n, w) y = Add(q, r)
            }""",
            stored=matrix,
            gain=normal(8),
        )
        return sb.Session(save(model)).run(None, {"x": normal(9, 4)})[0]

    halves = np.float16(normal(4, 8))
    assert_same_bytes(run(halves), run(np.float32(halves)))


def test_narrow_codes_can_have_a_zero_point_outside_their_range(save):
    codes = random_codes(ml_dtypes.int4, (ROWS, COLUMNS))
    nodes = "b = Cast<to = 3>(codes) w = DequantizeLinear(b, scale, zero) y = MatMul(x, w)"
    model = model_of(nodes, codes=codes, scale=np.float32(0.5), zero=np.int8(100))
    actual = sb.Session(save(model)).run(None, FEEDS)[0]
    plain = model_of("y = MatMul(x, w)", w=(codes.astype(np.float32) - 100) / 2)
    assert_same_bytes(actual, sb.Session(save(plain)).run(None, FEEDS)[0])

"""The formats whose codes are not evenly spaced, against their owners' values and exact sums."""

import pickle

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from qwix._src.core import numerics, qarray

import samebits as sb
from exact import tiled_product
from support import DATA, assert_same_bytes, normal

TRELLISES = ["trellis2", "trellis3", "trellis4", "trellis5"]
TABLES = ["nf4", "mxfp4", "mxfp8", "nvfp4", "e4m3", "e5m2"]
E2M1, E4M3, E5M2 = ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
f32 = np.float32


def spread(*shape):
    """Rows and blocks of very different sizes."""
    return normal(*shape) * np.exp(2 * normal(*shape, seed=1))


def rounded(x, kind):
    largest = float(ml_dtypes.finfo(kind).max)
    return np.clip(x, -largest, largest).astype(kind)


@pytest.mark.parametrize(("name", "kind"), [("e4m3", E4M3), ("e5m2", E5M2)])
def test_float8_has_the_codes_of_ml_dtypes(name, kind):
    x = spread(20, 300)
    q = sb.quantize(x, name, axis=0)
    scale = np.abs(x).max(1) / f32(ml_dtypes.finfo(kind).max)
    codes = rounded(x / scale[:, None], kind)
    assert_same_bytes(q.scale, scale)
    assert_same_bytes(q.int_repr(), codes.view(np.int8))
    assert_same_bytes(q.dequantize(), codes.astype(f32) * scale[:, None])


@pytest.mark.parametrize(("name", "kind", "top_exponent"), [("mxfp4", E2M1, 2), ("mxfp8", E4M3, 8)])
def test_mx_follows_the_specification(name, kind, top_exponent):
    x = spread(20, 96)
    x[0, :32] = np.arange(-16, 16) / 4  # with every tie of four bits
    blocks = x.reshape(20, 3, 32)
    scale = np.exp2(np.floor(np.log2(np.abs(blocks).max(2, keepdims=True))) - top_exponent)
    q = sb.quantize(x, name)
    assert (q.axis, q.tile_size) == (0, 32)
    assert_same_bytes(q.scale, scale[..., 0])
    assert_same_bytes(
        q.dequantize(), (rounded(blocks / scale, kind).astype(f32) * scale).reshape(x.shape)
    )


def test_nvfp4_has_float8_scales_under_one_for_the_tensor():
    x = normal(20, 96) * 1e-4
    blocks, whole = x.reshape(20, 6, 16), np.abs(x).max() / f32(6 * 448)
    scale = rounded(np.abs(blocks).max(2, keepdims=True) / f32(6) / whole, E4M3).astype(f32) * whole
    expected = rounded(blocks / scale, E2M1).astype(f32) * scale
    assert_same_bytes(sb.quantize(x, "nvfp4").dequantize(), expected.reshape(x.shape))


def test_nf4_equals_qwix():
    x = normal(20, 128)
    how = qarray.HowToQuantize(qtype="nf4", channelwise_axes=[0], tiled_axes={1: 64})
    theirs = qarray.quantize(jnp.asarray(x), how)
    ours = sb.quantize(x, "nf4", axis=0, tile_size=64)
    np.testing.assert_array_equal(ours.int_repr(), np.asarray(theirs.qvalue).astype(np.uint8))
    np.testing.assert_allclose(ours.dequantize(), qarray.dequantize(theirs), rtol=1e-6)
    values = np.asarray(numerics.get_nf4_buckets(), f32)
    assert_same_bytes(sb.quantize(values, "nf4").dequantize(), values)


# The errors of Lloyd and Max's quantizers, which are the best tables for a normal distribution.
@pytest.mark.parametrize(
    ("name", "best_table"), [*zip(TRELLISES, [0.1175, 0.03455, 0.0095, 0.0025], strict=True)]
)
def test_a_trellis_loses_less_than_any_table_of_its_bits(name, best_table):
    x = normal(1100, 256) * np.exp(normal(1100, 1))
    errors = np.square(sb.quantize(x, name).dequantize() - x).mean(1) / np.square(x).mean(1)
    assert errors.mean() < 0.8 * best_table


def test_a_trellis_decodes_as_the_docs_say():
    q = sb.quantize(normal(1200, 9), "trellis3")
    codes, rows = q.int_repr(), np.arange(1200)[:, None]
    sizes = np.array([1, 3, 6, 8, 12, 16, 22, 31])
    level = np.concatenate([-1 - sizes[::-1], sizes])[codes % 4 * 4 + codes // 4 * 2]
    parity = sum(np.roll(codes // 4, back, 0) * (rows % 1024 >= back) for back in (16, 48, 80)) % 2
    assert_same_bytes(
        q.dequantize(), np.where(parity, -1 - level, level).astype(f32) * q.scale[:, None]
    )


@pytest.mark.parametrize("name", [*TRELLISES, "mxfp4"])
def test_a_product_with_levels_is_exact_everywhere(machines, name):
    weight, x = normal(1130, 300), normal(67, 300)
    q = sb.quantize(weight, name)
    tile = q.tile_size or 300
    scales = np.repeat(q.scale.reshape(1130, -1), tile, 1)[:, :300] / (2 if name == "mxfp4" else 1)
    levels = np.rint(q.dequantize() / scales).astype(np.int64)
    expected = tiled_product(x, levels, scales, tile, "absmax")
    for _ in machines():
        assert_same_bytes(sb.quantize(weight, name).int_repr(), q.int_repr())
        layer = sb.Linear(q)
        for rows in (1, 2, 3, 67):
            assert_same_bytes(layer(x[:rows]), expected[:rows])


@pytest.mark.parametrize("name", ["nf4", "mxfp8", "nvfp4", "e4m3", "e5m2"])
def test_a_product_with_a_table_of_floats_is_that_with_its_values(machines, name):
    q, x = sb.quantize(spread(70, 200), name, axis=0), normal(9, 200)
    expected = sb.linear(x, q.dequantize())
    for _ in machines():
        for rows in (1, 9):
            assert_same_bytes(sb.linear(x[:rows], q), expected[:rows])


def test_a_trellis_takes_codes_with_a_zero_point():
    q, x = (
        sb.quantize(normal(100, 72), "trellis4"),
        sb.quantize(normal(5, 72) + 1, "uint8", calibration="minmax"),
    )
    np.testing.assert_allclose(sb.linear(x, q), x.dequantize() @ q.dequantize().T, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "bits"),
    [("mxfp4", 4.25), ("mxfp8", 8.25), ("nvfp4", 4.5), ("e5m2", 8), ("nf4", 4), ("trellis3", 3)],
)
def test_a_file_holds_a_format_at_its_own_width(tmp_path, name, bits):
    q = sb.quantize(normal(64, 1024), name, axis=0)
    sb.save({"w": q}, tmp_path / "q.safetensors")
    assert (tmp_path / "q.safetensors").stat().st_size < 64 * 1024 * bits / 8 + 1000
    for copy in (sb.load(tmp_path / "q.safetensors")["w"], pickle.loads(pickle.dumps(q))):
        assert copy.dtype == q.dtype
        assert_same_bytes(copy.dequantize(), q.dequantize())


def test_the_stored_file_of_each_format_keeps_its_values():
    items = sb.load(DATA / "tables-v1.safetensors")
    for name in TABLES + TRELLISES:
        assert_same_bytes(items[name].dequantize(), items[f"values of {name}"])


@pytest.mark.parametrize(
    ("name", "part", "code", "message"),
    [
        ("e4m3", "codes", 0x7F, "flat index 0 is 127, which float8_e4m3fn reserves"),
        ("e5m2", "codes", 0xFC, "flat index 0 is 252, which float8_e5m2 reserves"),
        ("mxfp4", "scale", 0xFF, r"scale\[0, 0\] is .*nan"),
        ("nvfp4", "scale", 0x81, r"scale\[0, 0\] is -.*not negative"),
        ("nvfp4", "tensor_scale", np.inf, "tensor_scale is inf"),
    ],
)
def test_a_reserved_code_is_refused(tmp_path, name, part, code, message):
    path = tmp_path / "q.safetensors"
    sb.save({"w": sb.quantize(normal(4, 64), name)}, path)
    tensors = safetensors.numpy.load_file(path)
    tensors[f"w.{part}"].flat[0] = code
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    safetensors.numpy.save_file(tensors, path, metadata)
    with pytest.raises(ValueError, match=message):
        sb.load(path)


@pytest.mark.parametrize("name", TABLES + TRELLISES)
def test_zeros_and_extreme_sizes_stay_finite(name):
    x = normal(40, 70)
    x[0], x[1], x[2], x[3, 5] = 0, x[1] * 1e-42, np.sign(x[2]) * 3.4e38, 1e4
    kept = sb.quantize(x, name, axis=0).dequantize()
    assert np.isfinite(kept).all() and np.abs(kept[:2]).max() < 1e-30
    assert sb.quantize(x[:0], name, axis=0).dequantize().shape == (0, 70)


def test_the_integer_operators_refuse_float8():
    q = sb.quantize(normal(2, 3, 4, 4), "e4m3")
    for call in (lambda: sb.add(q, q), lambda: sb.activation(q, "relu"), lambda: sb.max_pool(q, 2)):
        with pytest.raises(TypeError, match="is float8_e4m3fn; an integer operator takes"):
            call()


def test_rows_of_blocks_can_be_taken():
    q = sb.quantize(normal(9, 48), "nvfp4")
    assert_same_bytes(q[2:7, 16:].dequantize(), q.dequantize()[2:7, 16:].copy())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: sb.quantize(x, "mxfp4", 0, 64), "tile_size 64; it takes .* tile_size 32"),
        (lambda x: sb.quantize(x[None], "nvfp4"), "it takes a vector, or a matrix"),
        (lambda x: sb.quantize(x, "trellis3", 1), "one scale for each row"),
        (lambda x: sb.quantize(x, "trellis3", calibration="rms,3"), "chooses its own scales"),
        (lambda x: sb.quantize(x, "nf4", calibration="minmax"), "which is for integers"),
        (lambda x: sb.quantize(x, "trellis3")[1:], "depend on earlier rows"),
        (lambda x: sb.quantize(x, "trellis3").T, "depend on earlier rows"),
        (lambda x: sb.QtRule(act_qtype="trellis3"), "a trellis is for weights"),
    ],
)
def test_what_a_format_cannot_do_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(normal(8, 128))

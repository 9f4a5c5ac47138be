import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import samebits as sb
from strategies import RANGES, arrays, generators, layouts, spread
from support import assert_same_bytes, normal

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")
TORCH = {"uint8": torch.quint8, "int8": torch.qint8, "int32": torch.qint32}
NARROW = {"uint4": torch.quint4x2, "uint2": torch.quint2x4}


def assert_same_codes(ours, theirs):
    # Narrow codes are compared packed, which is how PyTorch gives them.
    assert_same_bytes(
        ours._core.storage() if ours.dtype in NARROW else ours.int_repr(), theirs.int_repr().numpy()
    )


def zero_points(rng, dtype, size=None):
    low, high = RANGES[dtype]
    return rng.integers(max(low, -999), min(high, 999) + 1, size)


@given(
    arrays(),
    generators,
    st.sampled_from(list(TORCH | NARROW)),
    st.sampled_from([1.0, 0.25, 0.0371, 0.003]),
)
def test_per_tensor_equals_pytorch(x, rng, dtype, scale):
    zero_point = int(zero_points(rng, dtype))
    ours = sb.quantize_per_tensor(x, scale, zero_point, dtype)
    theirs = torch.quantize_per_tensor(
        torch.from_numpy(x), scale, zero_point, (TORCH | NARROW)[dtype]
    )
    assert_same_codes(ours, theirs)
    assert_same_bytes(ours.dequantize(), theirs.dequantize().numpy())


@given(
    arrays(), generators, st.sampled_from(list(TORCH)), st.sampled_from([np.float32, np.float64])
)
def test_per_channel_equals_pytorch_to_1_ulp_where_float32_cannot_hold_a_scale(
    x, rng, dtype, scale_type
):
    axis = int(rng.integers(x.ndim))
    scales, zeros = (
        rng.uniform(0.01, 1, x.shape[axis]).astype(scale_type),
        zero_points(rng, dtype, x.shape[axis]),
    )
    ours = sb.quantize_per_channel(x, scales, zeros, axis - x.ndim, dtype)
    theirs = torch.quantize_per_channel(
        *map(torch.from_numpy, (x, scales, zeros)), axis, TORCH[dtype]
    )
    assert_same_codes(ours, theirs)
    np.testing.assert_array_max_ulp(
        ours.dequantize(), theirs.dequantize().numpy(), int(scale_type is np.float64)
    )


@given(arrays(), generators, st.sampled_from(["uint8", *NARROW]))
def test_float_zero_points_equal_pytorch(x, rng, dtype):
    scales = rng.choice([1, 0.3, 0.05], len(x)).astype(np.float32)
    zeros = rng.choice([1, 0.5, -2.25, 7.1], len(x)).astype(np.float32)
    ours = sb.quantize_per_channel(x, scales, zeros, 0, dtype)
    theirs = torch.quantize_per_channel(
        *map(torch.from_numpy, (x, scales, zeros)), 0, (TORCH | NARROW)[dtype]
    )
    assert_same_codes(ours, theirs)
    assert_same_bytes(ours.dequantize(), theirs.dequantize().numpy())


@given(
    arrays(), st.sampled_from(list(RANGES)), st.sampled_from(["absmax", "minmax,0.7"]), st.data()
)
def test_every_dtype_and_layout_follows_the_formulas(x, dtype, calibration, data):
    layout = data.draw(layouts(x.ndim))
    q = sb.quantize(x, dtype, calibration=calibration, **layout)
    scale, zero_point = spread(q, q.scale), spread(q, q.zero_point).astype(np.int64)
    codes = np.clip(
        np.rint(x * (np.float32(1) / scale)).astype(np.int64) + zero_point, *RANGES[dtype]
    )
    np.testing.assert_array_equal(q.int_repr(), codes)
    values = (codes - zero_point).astype(np.float32) * scale
    assert_same_bytes(q.dequantize(), values)
    assert_same_bytes(sb.fake_quantize(x, q.scale, q.zero_point, dtype, **layout), values)
    assert_same_bytes(sb.dequantize_linear(q.int_repr(), q.scale, q.zero_point, **layout), values)
    assert_same_bytes(
        sb.as_quantized_tensor(
            codes.tolist(), q.scale, q.zero_point, dtype=dtype, **layout
        ).int_repr(),
        q.int_repr(),
    )
    assert q.nbytes == -(-x.size * int(dtype.lstrip("uint")) // 8)


def test_large_tensors_have_the_same_bytes_on_every_backend_and_thread_count(machines):
    x = normal(37, 3, 1001)
    results = set()
    for _ in machines():
        tensors = [
            sb.quantize(x, dtype, axis, tile)
            for dtype in RANGES
            for axis, tile in ((None, None), (0, 32), (2, None))
        ]
        results.add(b"".join(q.int_repr().tobytes() + q.dequantize().tobytes() for q in tensors))
    assert len(results) == 1


def test_the_inverse_comes_first_and_pytorchs_faults_are_not_copied():
    assert sb.quantize_per_tensor([0.273939937], 0.00214854861, 0, "uint8").int_repr() == 128
    odd = [np.inf, -np.inf, np.nan, 1e30]
    assert sb.quantize_per_tensor(odd, 1, 200, "uint8").int_repr().tolist() == [255, 0, 200, 255]
    assert sb.quantize_per_tensor(odd, 1, -128, "int8").int_repr().tolist() == [
        127,
        -128,
        -128,
        127,
    ]
    assert sb.quantize_per_tensor(odd, 1, 5, "int32").int_repr().tolist() == [
        2**31 - 1,
        -(2**31),
        5,
        2**31 - 1,
    ]
    ties = [[0.5, 1.5, 2.5]]
    assert sb.quantize_per_channel(ties, [1], [1], 0, "uint8").int_repr().tolist() == [[1, 3, 3]]
    assert sb.quantize_per_channel(ties, [1], [1.0], 0, "uint8").int_repr().tolist() == [[2, 2, 4]]


@pytest.mark.parametrize(
    "scales",
    [
        [1, 2],
        (1.0, 2.0),
        [torch.tensor(1.0).bfloat16(), torch.tensor(2.0).bfloat16()],
        *(
            np.array([1, 2], dtype)
            for dtype in (np.float16, ml_dtypes.bfloat16, np.float64, np.uint8, np.int64)
        ),
        *(
            torch.tensor([1, 2], dtype=dtype)
            for dtype in (torch.float16, torch.bfloat16, torch.int32)
        ),
    ],
)
@pytest.mark.parametrize(
    "zeros", [[3, 4], np.array([3, 4], np.uint64), torch.tensor([3, 4], dtype=torch.int8)]
)
def test_parameters_come_in_any_real_type(scales, zeros):
    assert sb.quantize_per_channel([[8, 8]], scales, zeros, 1, "int8").int_repr().tolist() == [
        [11, 8]
    ]


def test_any_float_dtype_strides_and_size_work():
    x = normal(6, 10).astype(ml_dtypes.bfloat16).astype(np.float32)
    expected = sb.quantize(x.T[::-1].copy(), axis=1).int_repr()
    frozen = x.copy()
    frozen.flags.writeable = False
    for form in (frozen, x.astype(np.float64), x.astype(">f4"), x.astype(ml_dtypes.bfloat16)):
        assert_same_bytes(sb.quantize(form.T[::-1], axis=1).int_repr(), expected)
    assert_same_bytes(
        sb.quantize(torch.from_numpy(x).bfloat16().T, axis=1).int_repr(), expected[::-1]
    )
    for shape in ((), (0,), (0, 4), (3, 0)):
        assert sb.quantize(np.zeros(shape, np.float16), "int4").dequantize().shape == shape
    assert sb.quantize(np.zeros((3, 0)), axis=0, tile_size=4, calibration="mse").scale.shape == (
        3,
        0,
    )
    assert sb.quantize(np.zeros((3, 0)), axis=0, calibration="rms,2").scale.tolist() == [1, 1, 1]


X = normal(2, 3)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        *(
            (lambda s=scale: sb.quantize_per_tensor(X, s, 0, "int8"), ValueError, "scale is")
            for scale in (0, -1, np.nan, np.inf, 1e-60, 1e60)
        ),
        (
            lambda: sb.quantize_per_channel(X, [1, -1], [0, 0], 0, "int8"),
            ValueError,
            r"scale\[1\] is -1",
        ),
        (
            lambda: sb.quantize_per_tensor(X, 1, 16, "uint4"),
            ValueError,
            "zero_point is 16, outside uint4's range of 0 to 15",
        ),
        (
            lambda: sb.quantize_per_channel(X, [1, 1], [0, 0], 2, "int8"),
            ValueError,
            "axis 2 is out of range",
        ),
        (
            lambda: sb.quantize_per_channel(X, [1, 1], [0, 0], 1, "int8"),
            ValueError,
            r"scale has shape \[2\].*needs shape \[3\]",
        ),
        (lambda: sb.quantize(X, "int9"), ValueError, "dtype is 'int9'"),
        (lambda: sb.quantize(X, np.int8), TypeError, "must be a string"),
        (lambda: sb.quantize(X, tile_size=0), ValueError, "tile_size is 0"),
        (lambda: sb.quantize(X, axis=1, tile_size=2), ValueError, "tile_size splits"),
        (lambda: sb.quantize(np.ones(3, int)), TypeError, "x is int64"),
        (lambda: sb.quantize([[0, 1], [np.nan, 2]]), ValueError, r"x\[1, 0\] is NaN"),
        (lambda: sb.quantize(sb.quantize(X)), TypeError, "dequantize"),
        (lambda: sb.as_quantized_tensor([1, 8], 1, 0, dtype="int4"), ValueError, "index 1 is 8"),
        (lambda: sb.dequantize_linear(X, 1, 0), TypeError, "codes is float32"),
    ],
)
def test_bad_arguments_are_named(call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        call()
    assert isinstance(caught.value, sb.Error)

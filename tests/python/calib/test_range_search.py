import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import samebits as sb
from strategies import arrays
from support import assert_same_bytes, normal


@settings(max_examples=400)
@given(
    arrays(st.tuples(st.integers(2, 300)), (1e-7, 1e-3, 1, 300, 1e5)),
    st.sampled_from([1, 3, 50, 200, 333]),
    st.sampled_from([0, 0.05, 0.16, 0.3, 0.5, 0.9, 1]),
    st.sampled_from([1, 2, 4, 8]),
    st.integers(0, 9),
)
def test_the_search_equals_pytorch(x, n_bins, ratio, bit_width, left_out):
    arguments = (max(1, x.size - left_out), n_bins, ratio, bit_width)
    for ours, theirs in zip(
        sb.choose_qparams_optimized(x, *arguments),
        torch.choose_qparams_optimized(torch.from_numpy(x), *arguments),
        strict=True,
    ):
        assert_same_bytes(ours, theirs.numpy())


def test_the_rowwise_form_searches_each_row(machines):
    table = normal(300, 37)
    expected = np.array([sb.choose_qparams_optimized(row, 37, 200, 0.16, 4) for row in table])[
        ..., 0
    ].T
    for _ in machines():
        assert_same_bytes(
            np.array(sb.choose_qparams_rowwise(np.asfortranarray(table), 200, 0.16, 4)), expected
        )


def test_the_result_keeps_the_inputs_dtype():
    for dtype in (np.float16, ml_dtypes.bfloat16, np.float64):
        x = normal(50).astype(dtype)
        expected = sb.choose_qparams_optimized(x.astype(np.float32), 50, 200, 0.16, 4)
        assert_same_bytes(
            np.array(sb.choose_qparams_optimized(x, 50, 200, 0.16, 4)),
            np.array(expected).astype(dtype),
        )
    high, low = sb.choose_qparams_optimized(
        torch.from_numpy(normal(50)).bfloat16(), 50, 200, 0.16, 4
    )
    assert (high.dtype, low.shape) == (torch.bfloat16, (1,))


@pytest.mark.parametrize("values", [[1.0, 1.000001], [2.0, 2.0], [-3e38, 3e38], [0.0, 1e-45], []])
def test_nearly_constant_huge_and_empty_inputs_end(values):
    x = np.array(values, np.float32)
    assert sb.choose_qparams_optimized(x, x.size, 200, 0.16, 4) == (
        max(x, default=0),
        min(x, default=0),
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0, 200, 0.16, 4), "numel is 0"),
        ((5, 200, 0.16, 4), "numel is 5"),
        ((3, 0, 0.16, 4), "n_bins is 0"),
        ((3, 200, 1.5, 4), "ratio is 1.5"),
        ((3, 200, np.nan, 4), "ratio is nan"),
        ((3, 200, 0.16, 0), "bit_width is 0"),
        ((4, 200, 0.16, 4), r"x\[3\] is NaN"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        sb.choose_qparams_optimized([1, 2, 3, np.nan], *arguments)

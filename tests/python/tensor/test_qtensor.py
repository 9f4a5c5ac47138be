import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import samebits as sb
from strategies import RANGES, arrays, layouts
from support import assert_same_bytes, normal

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")


@st.composite
def qtensors(draw):
    x = draw(arrays())
    return sb.quantize(
        x, draw(st.sampled_from(list(RANGES))), calibration="minmax", **draw(layouts(x.ndim))
    )


@given(qtensors(), st.data())
def test_indexing_is_numpys_wherever_tiles_allow(q, data):
    key = tuple(data.draw(st.integers(-size, size - 1) | st.slices(size)) for size in q.shape)
    try:
        part = q[key]
    except ValueError as error:
        assert q.tile_size is not None and "whole tiles" in str(error)
    else:
        assert_same_bytes(part.dequantize(), np.asarray(q.dequantize()[key]))


@given(qtensors(), st.data())
def test_transposing_keeps_every_value(q, data):
    order = data.draw(st.permutations(range(q.ndim if q.tile_size is None else q.ndim - 1)))
    order += [-1] * (q.tile_size is not None)
    assert_same_bytes(q.transpose(order).dequantize(), q.dequantize().transpose(order))


def test_lists_masks_new_axes_and_whole_tiles():
    q = sb.quantize(normal(5, 21), "int4", axis=0, tile_size=8)
    for key in (
        [4, 0, 0],
        np.arange(5) % 2 == 0,
        (..., slice(8, None)),
        (None, 2),
        (slice(None), slice(0, 11)),
        [],
    ):
        assert_same_bytes(q[key].dequantize(), q.dequantize()[key])
    assert [row.shape for row in q] == [(21,)] * len(q)
    with pytest.raises(IndexError, match="index 5 is out of range"):
        q[5]
    with pytest.raises(ValueError, match="whole tiles of 8"):
        q[:, 4:]


def test_reshaping_works_where_the_channel_axis_and_the_tiles_stay():
    x = normal(2, 3, 4, 10)
    for layout, shape in (
        ({}, (-1,)),
        ({"axis": 2}, (6, 4, 2, 5)),
        ({"axis": 0, "tile_size": 4}, (2, -1, 10)),
    ):
        q = sb.quantize(x, "uint2", **layout)
        assert_same_bytes(q.reshape(*shape).dequantize(), q.dequantize().reshape(shape))
    with pytest.raises(ValueError, match="must stay an axis"):
        sb.quantize(x, axis=1).reshape(3, 2, 40)
    with pytest.raises(ValueError, match="split into tiles"):
        q.reshape(2, 120)
    with pytest.raises(ValueError, match="split into tiles"):
        q.transpose()
    with pytest.raises(ValueError, match="numbers of elements differ"):
        q.reshape(7, -1)


def test_it_shows_its_values_and_cannot_be_changed_through_its_arrays():
    q = sb.quantize_per_channel([[1, -2], [3, 4]], [0.5, 1], [0, 0], 0, "int8")
    q.int_repr()[:] = q.scale[:] = q.zero_point[:] = 7
    assert repr(q) == (
        "QTensor([[ 1., -2.],\n         [ 3.,  4.]],\n"
        "        shape=(2, 2), dtype='int8', axis=0, scale=[0.5, 1], zero_point=0)"
    )
    assert len(repr(sb.quantize(normal(500, 500), axis=0))) < 700


@pytest.mark.parametrize(
    "dtype", [torch.quint8, torch.qint8, torch.qint32, torch.quint4x2, torch.quint2x4]
)
def test_pytorchs_tensors_convert_both_ways(dtype):
    x = torch.from_numpy(normal(3, 7))
    scales = torch.tensor([0.5, 0.125, 0.25])
    tensors = [torch.quantize_per_tensor(x, 0.25, 1, dtype)]
    if dtype != torch.qint32:  # with float zero points, that crashes PyTorch
        tensors += [torch.quantize_per_channel(x, scales, torch.tensor([0.5, 1, 2]), 0, dtype)]
    if dtype not in (torch.quint4x2, torch.quint2x4):
        tensors += [
            tensors[0].T[1:],
            torch.quantize_per_channel(x.T, scales, torch.tensor([0, 1, 2]), 1, dtype),
        ]
    for tensor in tensors:
        q = sb.QTensor.from_torch(tensor)
        back = q.to_torch()
        assert_same_bytes(q.dequantize(), tensor.dequantize().numpy())
        assert (back.dtype, back.qscheme()) == (tensor.dtype, tensor.qscheme())
        assert torch.equal(back.dequantize(), tensor.dequantize())


def test_what_pytorch_cannot_hold_is_refused():
    with pytest.raises(TypeError, match="no quantized int4"):
        sb.quantize(normal(4), "int4").to_torch()
    with pytest.raises(ValueError, match="no tiled tensors"):
        sb.quantize(normal(4), tile_size=2).to_torch()
    with pytest.raises(TypeError, match="not quantized"):
        sb.QTensor.from_torch(torch.ones(3))

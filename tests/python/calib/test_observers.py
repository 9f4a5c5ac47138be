import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.ao.quantization import observer as torch_observers

import samebits as sb
from strategies import METHODS, arrays, generators, spread
from support import assert_same_bytes, normal

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")
batches = arrays(st.tuples(st.integers(1, 60), st.just(3), st.sampled_from([5, 70])))


def error_of(x, dtype, calibration, **layout):
    return np.square(
        sb.quantize(x, dtype, calibration=calibration, **layout).dequantize() - x, dtype=float
    ).mean()


@given(
    batches,
    generators,
    st.sampled_from(METHODS),
    st.sampled_from(["int4", "uint8"]),
    st.sampled_from([(None, None), (1, None), (-1, None), (1, 4)]),
)
def test_order_batch_sizes_and_merging_do_not_matter(x, rng, method, dtype, layout):
    observers = [sb.Observer(dtype, *layout, method) for _ in range(3)]
    for piece in np.split(rng.permutation(x), np.sort(rng.integers(len(x) + 1, size=4))):
        observers[rng.integers(3)].update(piece)
    merged = observers[2].merge(observers[0]).merge(observers[1])
    whole = sb.quantize(x, dtype, *layout, method)
    assert_same_bytes(merged.qparams()[0], whole.scale)
    assert_same_bytes(merged.qparams()[1], whole.zero_point)
    assert_same_bytes(merged.quantize(x).int_repr(), whole.int_repr())


@pytest.mark.parametrize("method", ["rms,3", "percentile,99.9", "mse"])
def test_a_long_stream_gives_one_result_on_every_backend_and_thread_count(machines, method):
    x = normal(1_200_000) * np.logspace(-20, 10, 1_200_000, dtype=np.float32)
    streamed = sb.Observer(calibration=method)
    for piece in np.array_split(x[::-1], 700):
        streamed.update(piece)
    assert {float(sb.quantize(x, calibration=method).scale) for _ in machines()} == {
        float(streamed.qparams()[0])
    }


@given(
    st.lists(arrays(st.just((4, 9)), (1e-9, 1, 50)), min_size=1, max_size=5),
    st.booleans(),
    st.booleans(),
    st.booleans(),
    st.sampled_from(["int8", "uint8"]),
)
def test_parameters_equal_pytorchs_observers(stream, moving, per_channel, symmetric, dtype):
    name = f"{'MovingAverage' * moving}{'PerChannel' * per_channel}MinMaxObserver"
    scheme = (
        f"per_{'channel' if per_channel else 'tensor'}_{'symmetric' if symmetric else 'affine'}"
    )
    theirs = getattr(torch_observers, name)(
        dtype=getattr(torch, f"q{dtype}"), qscheme=getattr(torch, scheme)
    )
    ours = sb.Observer(
        dtype,
        0 if per_channel else None,
        None,
        "absmax" if symmetric else "minmax",
        averaging_constant=0.01 if moving else None,
        min_scale=2**-23,
    )
    for batch in stream:
        theirs(torch.from_numpy(batch))
        ours.update(batch)
    for mine, wanted in zip(ours.qparams(), theirs.calculate_qparams(), strict=True):
        np.testing.assert_array_equal(mine.reshape(-1), wanted.numpy())


def test_moving_averages_merge_by_their_numbers_of_batches():
    a, b = (sb.Observer(calibration="minmax", averaging_constant=0.5) for _ in range(2))
    a.update([-4, 8]).update([0, 0]).update([-2, 4])
    assert a.merge(b.update([-6, 0])).range() == (-3, 3)


@given(arrays(st.just((3, 4, 50))))
def test_each_method_gives_its_range_for_each_tile(x):
    def range_of(method, dtype="int8"):
        return sb.Observer(dtype, 1, 25, method).update(x).range()

    groups = x.reshape(3, 4, 2, 25).transpose(1, 2, 0, 3).reshape(4, 2, -1)
    assert_same_bytes(range_of("absmax,0.5")[1], np.abs(groups).max(-1) * np.float32(0.5))
    np.testing.assert_array_equal(
        range_of("minmax,2"), [2 * groups.min(-1).clip(max=0), 2 * groups.max(-1).clip(min=0)]
    )
    np.testing.assert_allclose(
        range_of("rms,2")[1], 2 * np.sqrt(np.square(groups, dtype=float).mean(-1)), 1e-7
    )
    np.testing.assert_allclose(
        range_of("percentile,90")[1],
        np.percentile(np.abs(groups), 90, -1, method="inverted_cdf"),
        2**-7,
    )
    assert_same_bytes(range_of("percentile,100", "uint8")[0], range_of("minmax")[0])
    np.testing.assert_array_equal(
        range_of(" Fixed, -1, 3"), [np.full((4, 2), -1), np.full((4, 2), 3)]
    )


def test_symmetric_methods_centre_an_unsigned_type_and_tiny_scales_become_one():
    q = sb.quantize([[-3, 1], [0, 0], [1e-39, 0]], "uint4", axis=0)
    assert (q.scale.tolist(), q.zero_point.tolist()) == ([np.float32(0.4), 1, 1], [8, 8, 8])
    assert sb.quantize([-1, 1], "uint8", calibration="fixed,-2,2").zero_point == 128
    huge = sb.quantize([-3e38, 3e38], "uint8", calibration="minmax")
    assert np.isfinite(spread(huge, huge.scale)).all()
    assert sb.quantize([0] * 999 + [1e-3], calibration="percentile,50").dequantize()[-1] > 0


@pytest.mark.parametrize("dtype", ["int4", "uint4", "int8"])
def test_mse_comes_close_to_a_direct_search_on_heavy_tails(dtype):
    x = np.random.default_rng(0).standard_t(3, 50_000).astype(np.float32) + 1
    start = "absmax" if dtype.startswith("int") else "minmax"
    direct = min(error_of(x, dtype, f"{start},{factor}") for factor in np.geomspace(0.01, 1, 200))
    assert error_of(x, dtype, "mse") <= 1.01 * direct


def test_a_refused_batch_changes_nothing():
    observer = sb.Observer(axis=1, calibration="mse")
    with pytest.raises(ValueError, match="no data"):
        observer.update(np.zeros((0, 7))).qparams()
    before = observer.update(normal(4, 3)).__getstate__()
    with pytest.raises(ValueError, match=r"x\[0, 2\] is inf"):
        observer.update([[1e9, 0, np.inf]])
    with pytest.raises(ValueError, match=r"shape \[4\], but this observer has \[3\]"):
        observer.update(normal(2, 4))
    with pytest.raises(ValueError, match="only equal ones merge"):
        observer.merge(sb.Observer(axis=1))
    assert observer.__getstate__() == before
    assert repr(observer) == "Observer(dtype='int8', axis=1, calibration='mse', batches=1)"


@pytest.mark.parametrize(
    "text",
    [
        "",
        "max",
        "absmax,",
        "absmax,0",
        "absmax,1,2",
        "minmax,nan",
        "rms",
        "fixed,1,2",
        "fixed,1e99",
        "percentile,101",
        "mse,1",
    ],
)
def test_a_malformed_method_is_named(text):
    with pytest.raises(ValueError, match=f"calibration is '{text}'"):
        sb.Observer(calibration=text)

"""Resize, Pad and Tile on random settings, against ONNX's reference, PyTorch and NumPy."""

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from onnx import helper
from onnx.reference import ReferenceEvaluator

import samebits as sb
from support import assert_matches_peer, assert_same_bytes, build, normal

ALIGNMENTS = (
    "half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric tf_crop_and_resize"
)
ROUNDINGS = "round_prefer_floor round_prefer_ceil floor ceil"
SHAPES = st.lists(st.integers(1, 7), min_size=1, max_size=4)


def one_of(words):
    return st.sampled_from(words.split())


def for_each_axis(data, shape, values):
    return [data.draw(values) for _ in shape]


def run(op, inputs, **attributes):
    names = [name if value is not None else "" for name, value in inputs.items()]
    feeds = {name: value for name, value in inputs.items() if value is not None}
    node = helper.make_node(op, names, ["y"], **attributes)
    return sb.onnx_backend.run_node(node, feeds)[0], node, feeds


@given(
    st.data(),
    SHAPES,
    one_of("nearest linear cubic"),
    one_of(ALIGNMENTS),
    one_of(ROUNDINGS),
    st.booleans(),
    st.booleans(),
)
def test_resize_matches_the_reference(data, shape, mode, alignment, rounding, smooths, excludes):
    # Powers of two keep the coordinates exact, so no tie is left to rounding.
    scales = np.float32(for_each_axis(data, shape, st.sampled_from([1, 2, 0.5, 4, 0.25])))
    assume((scales * shape >= 1).all())
    assume(mode != "nearest" or alignment != "half_pixel_symmetric")
    starts = for_each_axis(data, shape, st.sampled_from([0, 0.25, -0.5]))
    ends = for_each_axis(data, shape, st.sampled_from([1, 0.75, 1.5]))
    ours, node, feeds = run(
        "Resize",
        {"x": normal(*shape), "roi": np.float32(starts + ends), "scales": scales},
        mode=mode,
        coordinate_transformation_mode=alignment,
        nearest_mode=rounding,
        antialias=int(smooths and mode != "nearest"),
        exclude_outside=int(excludes and mode != "nearest"),
        extrapolation_value=7.0,
    )
    (theirs,) = ReferenceEvaluator(node).run(None, feeds)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5, strict=True)


@pytest.mark.parametrize("size", [(75, 190), (20, 33)])
@pytest.mark.parametrize(
    ("mode", "attributes"),
    [
        ("nearest", 'coordinate_transformation_mode="asymmetric", nearest_mode="floor"'),
        ("bilinear", 'mode="linear"'),
        ("bicubic", 'mode="cubic"'),
    ],
)
def test_an_image_is_resized_as_in_pytorch_with_the_same_bytes_everywhere(
    save, size, mode, attributes
):
    body = f"y = Resize<{attributes}, axes=[2, 3]>(x, , , sizes)"
    path = save(build(f"(float[n, 8, h, w] x) => (float[] y) {{ {body} }}", sizes=size))
    x = normal(3, 8, 47, 61)
    (ours,) = sb.Session(path).run(None, {"x": x})
    theirs = torch.nn.functional.interpolate(torch.from_numpy(x).double(), size, mode=mode)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5)
    for backend in sb.backends():
        assert_same_bytes(sb.Session(path, 3, backend=backend).run(None, {"x": x[1:]})[0], ours[1:])


def test_a_rounded_scale_means_what_it_does_in_onnx_runtime(save):
    model = build(
        "(float[10, 10] x) => (float[] y) { y = Resize"
        '<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x, , scales) }',
        scales=np.float32([0.7, 0.6]),
    )
    assert_matches_peer(save(model), {"x": normal(10, 10)}, 0)


def test_interpolated_integers_are_rounded_and_saturate():
    inputs = {"x": np.uint8([0, 0, 255, 255]), "roi": None, "scales": np.float32([2])}
    floats = run("Resize", inputs | {"x": inputs["x"].astype(np.float32)}, mode="cubic")[0]
    assert floats.min() < 0
    assert_same_bytes(
        run("Resize", inputs, mode="cubic")[0], floats.round().clip(0, 255).astype(np.uint8)
    )


@given(st.data(), SHAPES, one_of("constant edge reflect wrap"), one_of("uint8 int16 f4 int64"))
def test_pad_crops_and_then_pads_as_numpy_does(data, shape, mode, dtype):
    x = np.arange(np.prod(shape)).reshape(shape).astype(dtype)
    pads = np.array([for_each_axis(data, shape, st.integers(-1, 9)) for _ in range(2)])
    crops = np.maximum(-pads, 0)
    kept = x[tuple(map(slice, crops[0], shape - crops[1]))]
    assume(kept.size > 0)
    value = {"constant_values": 5} if mode == "constant" else {}
    ours = run("Pad", {"x": x, "pads": pads.ravel(), "value": np.array(5, dtype)}, mode=mode)[0]
    assert_same_bytes(ours, np.pad(kept, np.maximum(pads, 0).T, mode, **value))


@given(st.data(), SHAPES)
def test_tile_matches_numpy(data, shape):
    repeats = np.array(for_each_axis(data, shape, st.integers(0, 3)))
    x = normal(*shape)
    assert_same_bytes(run("Tile", {"x": x, "repeats": repeats})[0], np.tile(x, repeats))


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "message"),
    [
        ("Resize", {"roi": None, "s": np.float32([1, 0])}, {}, "a scale is 0"),
        ("Resize", {"roi": None, "s": np.float32([1, np.nan])}, {}, "a scale is nan"),
        ("Resize", {"roi": None, "s": np.float32([2])}, {}, "must be a list of 2"),
        ("Resize", {"roi": None, "s": np.float32([1, 1]), "n": np.array([2, 2])}, {}, "both"),
        ("Resize", {"roi": None, "s": None, "n": np.array([2, -2])}, {}, "would have the shape"),
        ("Resize", {}, {}, "scales is missing"),
        ("Resize", {}, {"mode": "area"}, "'area'; it must be nearest or linear or cubic"),
        ("Pad", {"pads": np.array([1, 1])}, {}, "two entries for each of 2 axes"),
        ("Pad", {"pads": np.array([-2, 0, 1, 0])}, {"mode": "edge"}, "leave nothing"),
        ("Pad", {"pads": np.array([-3, 0, 0, 0])}, {}, "would have the shape"),
        ("Tile", {"repeats": np.array([1, -1])}, {}, "a count for each axis"),
    ],
)
def test_bad_settings_are_explained(op, inputs, attributes, message):
    with pytest.raises(sb.Error, match=message):
        run(op, {"x": normal(2, 3)} | inputs, **attributes)


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize("scales", [(0.6, 0.6), (0.3, 1.7), (2.5, 0.7), (1.5, 1)])
def test_opset_10_picks_onnx_runtimes_nearest_pixels(save, scales, is_constant):
    given = {"scales": np.float32([1, 1, *scales])}
    ports = "float[1, 1, h, w] x" + ("" if is_constant else ", float[4] scales")
    text = f"({ports}) => (float[] y) {{ y = Resize(x, scales) }}"
    model = build(text, 10, **(given if is_constant else {}))
    assert_matches_peer(
        save(model), {"x": normal(1, 1, 11, 20)} | ({} if is_constant else given), 0
    )

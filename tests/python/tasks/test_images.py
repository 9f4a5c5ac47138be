import json

import numpy as np
import pytest
import timm.data
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import samebits as sb
from samebits import _core
from samebits.data.image_recipe import ImageRecipe
from samebits.data.images import ImageEncoder
from samebits.models.model import Model
from samebits.runtime.session import Port
from support import assert_same_bytes

SIZES = [(61, 47), (40, 131), (90, 33), (7, 9), (1, 1), (333, 500)]
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
VIT = {"image_processor_type": "ViTImageProcessor", "size": 16}
sides = st.integers(1, 90)


def noise(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def encoder_for(folder, config, name="preprocessor_config.json", shape=None):
    (folder / name).write_text(json.dumps(config))
    return ImageEncoder(Model(folder / "model.onnx", folder), Port("x", "float32", shape))


@settings(max_examples=400)
@given(sides, sides, sides, sides, st.sampled_from(["nearest", "bilinear", "bicubic"]))
def test_resizing_equals_pillow(height, width, new_height, new_width, name):
    pixels, size = noise(height, width, 3), (new_height, new_width)
    ours = _core.prepare_image(pixels, ImageRecipe("stretch", size, name, size, False, 1, []), None)
    theirs = Image.fromarray(pixels).resize(size[::-1], Image.Resampling[name.upper()])
    assert_same_bytes(ours.transpose(1, 2, 0), np.asarray(theirs, np.float32))


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        *((kind, {}) for kind in ("Beit", "Bit", "CLIP", "ConvNext", "DeiT", "EfficientNet")),
        *((kind, {}) for kind in ("MobileNetV1", "MobileNetV2", "Siglip", "ViT")),
        ("ConvNext", {"size": 30, "crop_pct": 0.9, "image_mean": MEAN, "image_std": STD}),
        ("EfficientNet", {"size": 33, "resample": 0, "rescale_offset": True, "image_std": STD}),
        ("MobileNetV2", {"size": 20, "crop_size": {"height": 25, "width": 13}}),
        ("Bit", {"do_resize": False, "crop_size": 44, "do_normalize": False}),
        ("ViT", {"size": {"height": 20, "width": 31}, "do_rescale": False}),
    ],
)
def test_transformers_processors_are_matched_to_the_byte(tmp_path, kind, config):
    encoder = encoder_for(tmp_path, {"image_processor_type": f"{kind}ImageProcessor", **config})
    oracle = transformers.AutoImageProcessor.from_pretrained(tmp_path, backend="pil")
    for size in SIZES:
        image = Image.fromarray(noise(*size, 3))
        assert_same_bytes(encoder.prepare(image, "it"), oracle(image)["pixel_values"][0])


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_processors_own_settings_come_before_the_image_processors(tmp_path, is_nested):
    own = {"image_processor_type": "SiglipImageProcessor", "size": {"height": 9, "width": 9}}
    (tmp_path / "processor_config.json").write_text(
        json.dumps({"image_processor": own} if is_nested else {"patch_size": 3})
    )
    encoder = encoder_for(tmp_path, own | {"size": {"height": 12, "width": 12}})
    oracle = transformers.AutoImageProcessor.from_pretrained(tmp_path, backend="pil")
    image = Image.fromarray(noise(20, 30, 3))
    assert_same_bytes(encoder.prepare(image, "it"), oracle(image)["pixel_values"][0])


@pytest.mark.parametrize(
    "config",
    [
        {"input_size": [3, 224, 224], "crop_pct": 0.95, "interpolation": "bicubic"},
        {"input_size": [3, 32, 32], "crop_pct": 0.875, "interpolation": "bilinear"},
        {"input_size": [3, 20, 33], "crop_pct": 0.9},
        {"input_size": [3, 32, 32], "crop_pct": 1.15, "crop_mode": "squash"},
    ],
)
def test_timms_transforms_are_matched_to_the_byte(tmp_path, machines, config):
    config = config | {"mean": MEAN, "std": STD}
    encoder = encoder_for(tmp_path, {"architecture": "a", "pretrained_cfg": config}, "config.json")
    oracle = timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=config))
    for size in SIZES:
        image = Image.fromarray(noise(*size, 3))
        expected = oracle(image).numpy()
        for _ in machines():
            assert_same_bytes(encoder.prepare(image, "it"), expected)


def test_every_form_of_a_picture_gives_the_same_input(tmp_path):
    encoder = encoder_for(tmp_path, VIT)
    grey = noise(12, 20)
    grey[:5] = 255
    plain = Image.fromarray(grey).convert("RGB")
    clear = np.dstack([np.where(grey == 255, 0, grey)] * 3 + [np.uint8(255) * (grey != 255)])
    exif = Image.Exif()
    exif[0x0112] = 6
    deep = grey.astype(np.uint16) * 257
    forms = {
        "grey.png": (Image.fromarray(grey), {}),
        "deep.png": (Image.fromarray(deep), {}),
        "deep.pgm": (Image.fromarray(deep), {}),
        "keyed.png": (Image.fromarray(np.where(grey == 255, 1, deep)), {"transparency": 1}),
        "palette.gif": (Image.fromarray(grey).convert("P"), {}),
        "cmyk.tiff": (plain.convert("CMYK"), {}),
        "clear.png": (Image.fromarray(clear), {}),
        "clear-grey.png": (Image.fromarray(clear).convert("LA"), {}),
        "turned.png": (plain.transpose(Image.Transpose.ROTATE_90), {"exif": exif}),
        "turned.tiff": (plain.transpose(Image.Transpose.ROTATE_90), {"exif": exif}),
    }
    expected = encoder.prepare(plain, "it")
    for name, (image, options) in forms.items():
        image.save(tmp_path / name, **options)
        with Image.open(tmp_path / name) as opened:
            for form in (tmp_path / name, opened):
                np.testing.assert_array_equal(encoder.prepare(form, "it"), expected, name)
    for array in (grey, grey[..., None], deep, grey / 255, clear, np.stack([grey] * 3)):
        assert_same_bytes(encoder.prepare(array, "it"), expected)


def test_the_models_layout_is_followed(tmp_path):
    image = noise(9, 9, 3)
    first = encoder_for(tmp_path, VIT).prepare(image, "it")
    last = encoder_for(tmp_path, VIT, shape=(2, 16, 16, 3))
    batch = last.stack([last.prepare(image, "it")])["x"]
    np.testing.assert_array_equal(batch, [first.transpose(1, 2, 0)] * 2)
    assert encoder_for(tmp_path, VIT, shape=(1, 1, 16, 16)).prepare(image, "it").shape[0] == 1
    with pytest.raises(sb.ModelError, match=r"takes \[1, 3, 20, 20\].*16 by 16"):
        encoder_for(tmp_path, VIT, shape=(1, 3, 20, 20))


def test_what_is_no_image_is_named(tmp_path):
    encoder = encoder_for(tmp_path, VIT)
    Image.fromarray(noise(64, 64, 3)).save(tmp_path / "cut.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:-900])
    for value, message in (
        (tmp_path / "cut.jpg", "truncated"),
        (tmp_path / "preprocessor_config.json", "none of JPEG"),
        (tmp_path / "absent.png", "No such file"),
        (noise(9, 9, 3) - 0.5, "floats from 0 to 1"),
        (noise(9, 9, 9), r"\[9, 9, 9\]"),
        (noise(0, 9, 3), r"\[0, 9, 3\]"),
        (None, "NoneType"),
    ):
        with pytest.raises(sb.Error, match=f"the culprit.*{message}"):
            encoder.prepare(value, "the culprit")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"image_processor_type": "LevitImageProcessor"}, "needs LevitImageProcessor"),
        ({"size": 16}, "no image_processor_type"),
        (VIT | {"resample": 1}, "lanczos"),
        (VIT | {"size": {"longest_edge": 9}}, "longest_edge"),
        (VIT | {"size": -1}, "a size is -1"),
        (VIT | {"image_std": [1, 0, 1]}, "not 0"),
        (VIT | {"do_resize": False}, "one size"),
    ],
)
def test_a_configuration_that_cannot_be_followed_is_refused(tmp_path, config, message):
    with pytest.raises(sb.ModelError, match=message):
        encoder_for(tmp_path, config)
    with pytest.raises(sb.ModelError, match="how to resize"):
        ImageEncoder(Model(tmp_path, tmp_path / "bare"), Port("x", "float32", None))

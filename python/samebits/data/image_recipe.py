"""How a model wants its images prepared, as its transformers or timm configuration says."""

import math
from dataclasses import dataclass
from typing import Any

from samebits._base.errors import ModelError
from samebits.models.model import Model

_PILLOW_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box", 5: "hamming"}
_FILTERS = ("nearest", "bilinear", "bicubic")
_LONGEST_SIDE = 2**14
# From this size on, ConvNeXt's processor stretches an image instead of cropping it.
_CONVNEXT_STRETCHES_FROM = 384

# What each of transformers' processors does where preprocessor_config.json is silent.
_USUAL = {
    "do_resize": True,
    "do_center_crop": False,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": 0.5,
    "image_std": 0.5,
    "resample": 3,
    "size": 224,
    "crop_size": 224,
    "default_to_square": True,
}
_CROPPING = {"do_center_crop": True, "default_to_square": False}
_CLIP = _CROPPING | {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_MOBILENET = _CROPPING | {"resample": 2, "size": 256}
_PROCESSORS: dict[str, dict[str, Any]] = {
    "Beit": {},
    "Bit": _CLIP,
    "CLIP": _CLIP,
    "ConvNext": {"size": 384, "crop_pct": 224 / 256, "default_to_square": False},
    "DeiT": {"size": 256, "do_center_crop": True},
    "EfficientNet": {"size": 346, "crop_size": 289, "include_top": True, "rescale_offset": False},
    "MobileNetV1": _MOBILENET,
    "MobileNetV2": _MOBILENET,
    "Siglip": {},
    "ViT": {"resample": 2},
}
# If the file names no processor, these model types use the processor of another type.
_BORROWED = {
    "convnextv2": "ConvNext",
    "cvt": "ConvNext",
    "dinov2": "Bit",
    "regnet": "ConvNext",
    "resnet": "ConvNext",
    "swin": "ViT",
    "swinv2": "ViT",
}


@dataclass(frozen=True)
class ImageRecipe:
    """ops/media/image.h says what each field does. Sizes are (height, width)."""

    resize: str
    size: tuple[int, int]
    filter: str
    crop: tuple[int, int]
    rounds_crop: bool
    scale: float
    steps: list[tuple[list[float], list[float]]]  # (mean, std): each step is (x - mean) / std


def _side(value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not 0 < value <= _LONGEST_SIDE:
        raise ValueError(f"a size is {value!r}; it must be an integer from 1 to {_LONGEST_SIDE}")
    return value


def _area(value: Any) -> tuple[int, int]:
    if isinstance(value, dict):
        if {key for key in value if value[key] is not None} != {"height", "width"}:
            raise ValueError(
                f"a size is {value}; samebits takes height and width, or shortest_edge"
            )
        value = [value["height"], value["width"]]
    height, width = value if isinstance(value, list) else (value, value)
    return _side(height), _side(width)


def _filter(value: Any) -> str:
    name = _PILLOW_FILTERS.get(value, value)
    if name not in _FILTERS:
        raise ValueError(f"it resamples by {name}; samebits has {', '.join(_FILTERS)}")
    return str(name)


def _step(mean: Any, std: Any) -> tuple[list[float], list[float]]:
    means, stds = ([float(x) for x in (v if isinstance(v, list) else [v])] for v in (mean, std))
    if not all(map(math.isfinite, means + stds)) or 0 in stds:
        raise ValueError(
            f"the mean is {mean} and the std {std}; both must be finite, the std not 0"
        )
    return means, stds


def _from_timm(config: dict[str, Any]) -> ImageRecipe:
    crop = _area(config["input_size"][1:])
    size = _area([math.floor(side / (config.get("crop_pct") or 0.875)) for side in crop])
    mode = config.get("crop_mode") or "center"
    if mode not in ("center", "squash"):
        raise ValueError(f"crop_mode is {mode!r}; samebits has center and squash")
    keeping_shape = "shortest" if size[0] == size[1] else "cover"
    resize = "stretch" if mode == "squash" else keeping_shape
    filter = _filter(config.get("interpolation") or "bicubic")
    steps = [_step(config["mean"], config["std"])]
    return ImageRecipe(resize, size, filter, crop, rounds_crop=True, scale=1 / 255, steps=steps)


def _processor_name(config: dict[str, Any], model_type: str) -> str:
    named = config.get("image_processor_type") or config.get("feature_extractor_type")
    stem = str(named).partition("ImageProcessor")[0].partition("FeatureExtractor")[0]
    wanted = stem if named else _BORROWED.get(model_type, model_type.replace("_", ""))
    for name in _PROCESSORS:
        if name.lower() == wanted.lower():
            return name
    problem = f"it needs {named}" if named else "it has no image_processor_type"
    raise ValueError(f"{problem}; samebits has the processors of {', '.join(_PROCESSORS)}")


def _geometry(name: str, config: dict[str, Any]) -> tuple[str, tuple[int, int], tuple[int, int]]:
    crop = _area(config["crop_size"]) if config["do_center_crop"] else None
    size = config["size"]
    if isinstance(size, int) and not config["default_to_square"]:
        size = {"shortest_edge": size}
    if not config["do_resize"]:
        resize, area = "none", crop
    elif isinstance(size, dict) and [key for key in size if size[key]] == ["shortest_edge"]:
        resize, area = "shortest", _area(size["shortest_edge"])
        if name == "ConvNext" and area[0] >= _CONVNEXT_STRETCHES_FROM:
            resize, crop = "stretch", crop or area
        elif name == "ConvNext":
            area, crop = _area(int(area[0] / config["crop_pct"])), crop or area
    else:
        resize, area = "stretch", _area(size)
        crop = crop or area
    if area is None or crop is None:
        raise ValueError("it does not bring images to one size; set do_resize or do_center_crop")
    return resize, area, crop


def _from_transformers(stated: dict[str, Any], model_type: str) -> ImageRecipe:
    name = _processor_name(stated, model_type)
    config = _USUAL | _PROCESSORS[name] | {k: v for k, v in stated.items() if v is not None}
    if config.get("do_pad"):
        raise ValueError("it sets do_pad, and samebits does not pad images")
    resize, size, crop = _geometry(name, config)
    steps = []
    if name == "EfficientNet" and config["do_rescale"] and config["rescale_offset"]:
        steps.append(_step(1, 1))
    if config["do_normalize"]:
        steps.append(_step(config["image_mean"], config["image_std"]))
    if name == "EfficientNet" and config["include_top"]:
        steps.append(_step(0, config["image_std"]))
    scale = float(config["rescale_factor"]) if config["do_rescale"] else 1.0
    return ImageRecipe(resize, size, _filter(config["resample"]), crop, False, scale, steps)


def read_image_recipe(model: Model) -> ImageRecipe | None:
    """None if the model has no such configuration."""
    config = model.config()
    is_timm = "architecture" in config
    # A processor of texts and images keeps its settings for images in its own file.
    nested = model.config("processor_config.json").section("image_processor")
    name = "config.json" if is_timm else nested.file if nested else "preprocessor_config.json"
    if not (model.folder / name).is_file():
        return None
    try:
        if is_timm:
            return _from_timm(config.get("pretrained_cfg", config))
        return _from_transformers(nested or model.config(name), config.text("model_type"))
    except KeyError as error:
        problem = f"it has no {error}"
    except (ValueError, TypeError, AttributeError, ArithmeticError) as error:
        problem = str(error)
    raise ModelError(f"cannot prepare images as '{model.folder / name}' says: {problem}")

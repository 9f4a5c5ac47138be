"""From image files, Pillow images and arrays to a model's input."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from samebits import _core
from samebits._base.arrays import Array, as_array
from samebits._base.errors import FileError, InvalidValueError, ModelError, log
from samebits._base.files import reading
from samebits.data.image_recipe import read_image_recipe
from samebits.models.model import Model
from samebits.runtime.session import Port

# Pillow's other formats are left out: some are documents or data, and EPS starts an interpreter.
_FORMATS = {
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif", ".mpo"),
    "PNG": (".png",),
    "WEBP": (".webp",),
    "AVIF": (".avif",),
    "GIF": (".gif",),
    "BMP": (".bmp",),
    "TIFF": (".tif", ".tiff"),
    "JPEG2000": (".jp2",),
    "PPM": (".ppm", ".pgm", ".pbm", ".pnm"),
}
_FORMAT_NAMES = ", ".join(_FORMATS)
_MODES = {1: "L", 3: "RGB"}
_CHANNEL_COUNTS = (1, 3, 4)
_TOP_OF_16_BITS = 2**16 - 1


def has_image_suffix(path: Path) -> bool:
    return any(path.suffix.lower() in suffixes for suffixes in _FORMATS.values())


def takes_images(inputs: Sequence[Port]) -> bool:
    if len(inputs) != 1 or not inputs[0].dtype.startswith("float"):
        return False
    return inputs[0].shape is None or len(inputs[0].shape) == 4


def _walk(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """Hidden folders are yielded, not entered. Links are followed, but never in a circle."""
    with reading(folder):
        entries = sorted(folder.iterdir(), key=os.fsencode)
    above = visited | {folder.resolve()}
    for path in entries:
        if not path.is_dir() or path.name.startswith("."):
            yield path
        elif path.resolve() not in above:
            yield from _walk(path, above)


def images_in(path: Path) -> list[Path]:
    """A file itself, or the images in a folder and below it, in the order of their names."""
    if not os.path.isdir(path):  # noqa: PTH112 (Path's raises for a name that is too long)
        return [path]
    images = []
    others: Counter[str] = Counter()
    for found in _walk(path, set()):
        if found.name.startswith("."):
            others["hidden"] += 1
        elif has_image_suffix(found) and not found.is_fifo():
            images.append(found)
        else:
            others[found.suffix.lower() or "without a suffix"] += 1
    kinds = ", ".join(f"{count} {kind}" for kind, count in others.most_common(5))
    if not images:
        held = f"only other files ({kinds})" if others else "nothing"
        raise InvalidValueError(f"'{path}' holds {held}; images must be {_FORMAT_NAMES}")
    if others:
        noun = "file" if others.total() == 1 else "files"
        log.warning("skipped %d other %s in '%s' (%s)", others.total(), noun, path, kinds)
    return images


def _as_bytes(pixels: Array) -> Array:
    """Scales floats from 0..1, and keeps the high byte of 16 bits, as Pillow does for colour."""
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype.kind == "u" and pixels.dtype.itemsize == 2:
        return np.asarray(pixels >> 8, np.uint8)
    if pixels.dtype.kind in "fb" and pixels.min() >= 0 and pixels.max() <= 1:
        return np.asarray(np.rint(pixels.astype(np.float64) * 255), np.uint8)
    raise ValueError(
        f"it is {pixels.dtype} from {pixels.min()} to {pixels.max()}; pixels must be uint8, "
        "uint16, or floats from 0 to 1 that are not yet normalised"
    )


def _from_array(pixels: Array) -> Image.Image:
    shape = pixels.shape
    if pixels.ndim == 3 and shape[2] not in _CHANNEL_COUNTS:
        pixels = pixels.transpose(1, 2, 0)
    if not pixels.size or pixels.shape[2:] not in ((), (1,), (3,), (4,)) or pixels.ndim < 2:
        raise ValueError(
            f"its shape is {list(shape)}; it must be [height, width], with 1, 3 or 4 channels "
            "after or before those, or none"
        )
    return Image.fromarray(_as_bytes(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels))


def _flatten(image: Image.Image, mode: str) -> Array:
    """Turns the image upright, reduces it to 8 bits, and puts white behind any transparency."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # Pillow's conversion would clip these at 255
        deep = np.asarray(image)
        if image.mode == "I" and deep.min() >= 0 and deep.max() <= _TOP_OF_16_BITS:
            deep = deep.astype(np.uint16)
        is_clear = deep == image.info.get("transparency")
        image = Image.fromarray(_as_bytes(deep) | np.uint8(255) * is_clear)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))


def _decode(path: Path, mode: str) -> Array:
    Image.init()
    try:
        with Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN]) as image:
            return _flatten(image, mode)
    except UnidentifiedImageError:
        raise ValueError(f"it is damaged, or is none of {_FORMAT_NAMES}") from None


class ImageEncoder:
    """Prepares images as the model's configuration says, on a session's threads if given one."""

    def __init__(self, model: Model, port: Port, session: "_core.Session | None" = None) -> None:
        recipe = read_image_recipe(model)
        if recipe is None:
            raise ModelError(
                f"nothing beside '{model.path}' says how to resize and normalise its images; add "
                "the model's preprocessor_config.json or timm's config.json, or give it arrays "
                "that are already prepared, to Session or as an .npz file"
            )
        self._recipe, self._port, self._session = recipe, port, session
        batch, *declared = (
            size if isinstance(size, int) else None for size in port.shape or [None] * 4
        )
        self.fixed_batch = batch
        self._channels_last = declared[0] not in _MODES and declared[2] in _MODES
        channels, *area = declared[2:] + declared[:2] if self._channels_last else declared
        self._mode = _MODES.get(channels or 3, "")
        fits = all(size in (None, side) for size, side in zip(area, recipe.crop, strict=True))
        if not self._mode or not fits:
            raise ModelError(
                f"'{model.path}' takes {list(port.shape or ())}, but its configuration gives grey "
                f"or RGB images of {recipe.crop[0]} by {recipe.crop[1]}"
            )

    def prepare(self, image: Any, name: str) -> Array:
        """`image` is a Path, a Pillow image or an array; `name` stands for it in messages."""
        if not isinstance(image, Path | Image.Image):
            image = as_array(image, name)
        try:
            if isinstance(image, Path):
                pixels = _decode(image, self._mode)
            else:
                is_array = isinstance(image, np.ndarray)
                pixels = _flatten(_from_array(image) if is_array else image, self._mode)
            return _core.prepare_image(pixels, self._recipe, self._session)
        except MemoryError:
            raise
        except Exception as error:  # Pillow's decoders raise many kinds
            if isinstance(error, OSError) and error.strerror:
                message = f"cannot read {name}: {error.strerror}"
                raise FileError(message, action="read") from None
            raise InvalidValueError(f"cannot use {name} as an image: {error}") from None

    def stack(self, prepared: Sequence[Array]) -> dict[str, Array]:
        """The model's input. A fixed batch is filled by repeating the images."""
        count = self.fixed_batch or len(prepared)
        batch = np.stack([prepared[row % len(prepared)] for row in range(count)])
        if self._channels_last:
            batch = batch.transpose(0, 2, 3, 1)
        return {self._port.name: batch.astype(self._port.dtype, copy=False)}

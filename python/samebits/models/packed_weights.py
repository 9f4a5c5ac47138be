"""Reads the layers that GPTQ, AWQ and compressed-tensors have packed into integers."""

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from samebits import _core
from samebits._base.arrays import Array
from samebits._base.errors import InvalidValueError, ModelError
from samebits.models.config import Config
from samebits.models.weights import Weights

Tensors = dict[str, _core.QTensor | _core.StoredIntegers]
# Where an AWQ word has each of its eight outputs.
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)


class Codes(NamedTuple):
    """A matrix with a row for each output."""

    bits: int
    words: Array  # each row's unsigned codes, with no gaps, the first in the lowest bits
    inputs: int
    scales: Array  # [outputs, groups]
    zero_points: Array | None  # like the scales; without them, the middle code is 0
    group_size: int
    groups: Array | None = None  # of each input, if they may be out of order


class _Module:
    """Takes one layer's tensors out of the checkpoint's."""

    def __init__(self, name: str, tensors: Tensors) -> None:
        self.name, self._tensors = name, tensors

    def has(self, part: str) -> bool:
        return f"{self.name}.{part}" in self._tensors

    def take(self, part: str, dtype: type | None = None) -> Array:
        """Floats come as float32."""
        if not self.has(part):
            raise InvalidValueError(f"it has no {part}")
        stored = self._tensors.pop(f"{self.name}.{part}")
        array = stored.dequantize() if isinstance(stored, _core.QTensor) else stored.array()
        if array.dtype.kind != np.dtype(dtype or np.int64).kind or (dtype and array.dtype != dtype):
            raise InvalidValueError(f"its {part} is {array.dtype}")
        return array


def unpack(words: Array, bits: int, count: int) -> Array:
    """The first `count` codes of each row, a byte each."""
    rows = np.ascontiguousarray(words).view(np.uint8)
    if rows.ndim != 2 or not 0 <= 8 * rows.shape[1] - bits * count < 32:
        raise InvalidValueError(f"{list(words.shape)} words do not hold rows of {count} codes")
    # Whole rows of bytes need a multiple of 8 codes.
    rows = np.pad(rows, [(0, 0), (0, -rows.shape[1] % bits)])
    shape = [len(rows), rows.shape[1] * 8 // bits]
    ones = np.ones((len(rows), 1), np.float32)
    return _core.tiled_weight(f"uint{bits}", shape, rows, shape[1], ones, None).int_repr()[
        :, :count
    ]


def pack(codes: Array, bits: int) -> Array:
    """The reverse, into int32 words."""
    rows, count = codes.shape
    padded = np.ascontiguousarray(np.pad(codes, [(0, 0), (0, -count % 32)]))
    unit = _core.Quantization(
        f"uint{bits}", padded.shape, None, None, np.array(1, np.float32), np.array(0), ""
    )
    words = _core.from_codes(padded, unit).storage().view(np.int32).reshape(rows, -1)
    return np.ascontiguousarray(words[:, : -(-count * bits // 32)])


def _group_size(settings: Config, inputs: int) -> int:
    return inputs if settings.get("group_size") == -1 else settings.count("group_size", 128)


def _gptq(module: _Module, settings: Config) -> Codes:
    words, scales = module.take("qweight", np.int32).T, module.take("scales", np.float32).T
    zero_words = module.take("qzeros", np.int32)
    # Layers may differ in their bits, which the shapes show.
    bits = 32 * zero_words.shape[1] // len(scales)
    if bits not in (2, 3, 4, 8):
        raise InvalidValueError(f"its qzeros have the shape {list(zero_words.shape)}")
    inputs = 32 * words.shape[1] // bits
    zero_points = unpack(zero_words, bits, len(scales)).T
    if "gptq_v2" not in (settings.get("checkpoint_format"), settings.get("format")):
        zero_points = (zero_points + np.uint8(1)) & np.uint8(2**bits - 1)
    groups = module.take("g_idx") if module.has("g_idx") else None
    size = _group_size(settings, inputs) if groups is None else int((groups == 0).sum())
    return Codes(bits, words, inputs, scales, zero_points, size, groups)


def _awq_rows(words: Array) -> Array:
    """From [inputs, outputs / 8] to a code for each of [outputs, inputs]."""
    turned = np.ascontiguousarray(words.T)
    nibbles = [(turned >> 4 * place).astype(np.uint8) & 15 for place in _AWQ_NIBBLES]
    return np.stack(nibbles, axis=1).reshape(-1, len(words))


def _awq(module: _Module, settings: Config) -> Codes:
    codes, zero_points = (_awq_rows(module.take(x, np.int32)) for x in ("qweight", "qzeros"))
    scales, inputs = module.take("scales", np.float32).T, codes.shape[1]
    return Codes(4, pack(codes, 4), inputs, scales, zero_points, _group_size(settings, inputs))


def _schemes(settings: Config) -> list[Config]:
    groups = settings.section("config_groups")
    return [groups.section(name) for name in groups if groups.section(name).get("weights")]


def _scheme_of(name: str, settings: Config) -> Config:
    """A module's name goes before an expression, and that before its class."""

    def rank(target: str) -> int:
        if target.startswith("re:"):
            return 1 if re.match(target[3:], name) else 3
        return 0 if target == name else 2 if target in ("Linear", "Embedding") else 3

    schemes = _schemes(settings)
    ranks = [min(map(rank, scheme.texts("targets")), default=3) for scheme in schemes]
    if len(schemes) != 1 and min(ranks, default=3) == 3:
        raise InvalidValueError("it is among no group's targets")
    return schemes[ranks.index(min(ranks))].section("weights")


def _compressed(module: _Module, settings: Config) -> Codes:
    scheme = _scheme_of(module.name, settings)
    bits, scales = scheme.count("num_bits", 8), module.take("weight_scale", np.float32)
    if module.has("weight_packed"):
        words = module.take("weight_packed", np.int32)
        inputs = int(module.take("weight_shape")[-1])
    else:
        codes = module.take("weight", np.int8)
        words, inputs = (
            pack((codes + np.int16(2 ** (bits - 1))).astype(np.uint8), bits),
            codes.shape[1],
        )
    zero_points = None
    if module.has("weight_zero_point") or not scheme.flag("symmetric", True):
        stored = module.take("weight_zero_point")
        is_packed = stored.dtype == np.int32 and stored.shape != scales.shape
        signed = stored.astype(np.int64) + 2 ** (bits - 1)
        zero_points = unpack(stored.T, bits, len(words)).T if is_packed else signed
    if scales.size == 1:
        scales = np.broadcast_to(scales.reshape(()), (len(words), 1))
        zero_points = None if zero_points is None else np.resize(zero_points, scales.shape)
    groups = module.take("weight_g_idx") if module.has("weight_g_idx") else None
    size = scheme.count("group_size") if scales.shape[-1] > 1 else inputs
    is_ordered = groups is None or bool((groups == -1).all())
    return Codes(bits, words, inputs, scales, zero_points, size, None if is_ordered else groups)


def _check_gptq(settings: Config) -> None:
    for key in ("checkpoint_format", "format"):
        settings.choice(key, ("gptq", "gptq_v2"), "gptq")


def _check_awq(settings: Config) -> None:
    if settings.count("bits", 4) != 4:
        raise settings.wrong("bits", "4")
    for key in ("version", "format"):
        settings.choice(key, ("gemm", "GEMM"), "gemm")


def _check_compressed(settings: Config) -> None:
    if settings.section("transform_config").get("config_groups"):
        raise settings.wrong("transform_config", "empty: samebits applies no transforms")
    settings.section("sparsity_config").choice("format", ("dense",), "dense")
    for scheme in _schemes(settings):
        weights = scheme.section("weights")
        weights.choice("type", ("int",), "int")
        weights.choice("strategy", ("tensor", "channel", "group"), "group")
        if not 2 <= weights.count("num_bits", 8) <= 8:
            raise weights.wrong("num_bits", "from 2 to 8")
    formats = ("pack-quantized", "int-quantized", "naive-quantized", "mixed-precision")
    settings.choice("format", formats)


class _Method(NamedTuple):
    check: Callable[[Config], None]
    mark: str  # a tensor that each of its layers has
    read: Callable[[_Module, Config], Codes]


_METHODS = {
    "gptq": _Method(_check_gptq, "qweight", _gptq),
    "awq": _Method(_check_awq, "qweight", _awq),
    "compressed-tensors": _Method(_check_compressed, "weight_scale", _compressed),
}


def packing_method(config: Config) -> _Method | None:
    """None for a float model. Refuses what samebits cannot read."""
    if not (settings := config.section("quantization_config")):
        return None
    method = _METHODS[settings.choice("quant_method", _METHODS)]
    method.check(settings)
    return method


def _as_weight(codes: Codes) -> tuple[_core.QTensor, Array | None]:
    """Also the order of its inputs, if each group's had to be brought together."""
    bits, words, inputs, scales, zero_points, size, groups = codes
    if size < 1 or inputs < 1 or scales.shape != (len(words), -(-inputs // size)):
        raise InvalidValueError(
            f"{len(words)} rows of {inputs} codes in groups of {size} do not have "
            f"{list(scales.shape)} scales"
        )
    order, in_order = None, np.arange(min(inputs, 32 * words.shape[1])) // size
    if groups is not None and not np.array_equal(groups, in_order):
        order = np.argsort(groups, kind="stable")
        if not np.array_equal(groups[order], in_order):
            raise InvalidValueError(f"its g_idx does not put {size} inputs in each group")
    storage = np.ascontiguousarray(words)
    if order is not None or 32 * words.shape[1] != inputs * bits:
        flat = unpack(words, bits, inputs)[:, slice(None) if order is None else order].reshape(
            1, -1
        )
        storage = pack(flat, bits).view(np.uint8)[0, : -(-flat.size * bits // 8)]
    if zero_points is None:
        zero_points = np.full(scales.shape, 2 ** (bits - 1))
    if (
        zero_points.shape != scales.shape
        or not 0 <= zero_points.min() <= zero_points.max() < 2**bits
    ):
        raise InvalidValueError(
            f"its zero points are not {list(scales.shape)} codes of {bits} bits"
        )
    with np.errstate(over="ignore"):
        halves = scales.astype(np.float16)
    narrow = np.ascontiguousarray(halves if np.array_equal(halves, scales) else scales)
    shape = [len(words), inputs]
    if (zero_points == 2 ** (bits - 1)).all():  # as signed codes, they need no zero points
        top_bits = pack(np.full((1, 32), 2 ** (bits - 1), np.uint8), bits).view(np.uint8)
        signed = storage.view(np.uint8).ravel() ^ np.resize(top_bits, storage.nbytes)
        return _core.tiled_weight(f"int{bits}", shape, signed, size, narrow, None), order
    zeros = np.ascontiguousarray(zero_points, np.uint8)
    return _core.tiled_weight(f"uint{bits}", shape, storage, size, narrow, zeros), order


def unpacked_weights(tensors: Tensors, config: Config) -> Weights:
    """Empties `tensors` of the packed layers' parts."""
    orders = {}
    if method := packing_method(config):
        for mark in [name for name in tensors if name.endswith(f".{method.mark}")]:
            module = _Module(mark.rpartition(".")[0], tensors)
            try:
                codes = method.read(module, config.section("quantization_config"))
                tensors[f"{module.name}.weight"], order = _as_weight(codes)
            except (ValueError, TypeError, IndexError, ZeroDivisionError, re.error) as error:
                raise ModelError(f"cannot read the packed layer '{module.name}': {error}") from None
            if order is not None:
                orders[f"{module.name}.weight"] = order
    # Activations and the cache get their scales at run time.
    kept = {
        name: tensor
        for name, tensor in tensors.items()
        if isinstance(tensor, _core.QTensor)
        and not re.search(r"\.(input|output|[qkv])_scale$", name)
    }
    return Weights(kept, orders)

"""Rotary position embeddings (RoPE), with the scalings that config.json can ask for."""

import math

import numpy as np

from samebits import _core
from samebits._base.arrays import Array
from samebits._base.errors import ModelError
from samebits.models.config import Config
from samebits.models.decoder import DecoderLayers
from samebits.models.layers import ONNX_FLOAT32, Value


def _llama3_share(settings: Config, frequencies: Array) -> Array | float:
    """How much of each frequency stays unscaled: none of the slow ones, and all of the fast."""
    context = settings.number("original_max_position_embeddings")
    slow, fast = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    turns = frequencies * context / (2 * math.pi)
    return np.clip((turns - slow) / (fast - slow), 0, 1) if fast > slow else 0.0


def rotary_frequencies(config: Config, head_size: int) -> Array:
    given = config.get("rope_parameters") or config.get("rope_scaling") or {}
    given = given if isinstance(given, dict) else {"rope_type": given}
    kind = given.get("rope_type", given.get("type", "default"))
    if kind not in ("default", "linear", "llama3"):
        raise ModelError(
            f"config.json has rope_type {kind!r}; samebits has default, linear and llama3"
        )
    settings = Config(config | given, config.file)
    if settings.get("partial_rotary_factor", 1) != 1 or settings.get("rope_interleaved"):
        raise ModelError(
            "config.json asks for partial or interleaved rotary embeddings, which samebits lacks"
        )
    base = settings.number("rope_theta", 10000)
    # The platform's pow differs between machines. The rest is exactly rounded on all of them.
    powers = [_core.portable_pow(base, 2 * pair / head_size) for pair in range(head_size // 2)]
    plain = 1 / np.array(powers)
    factor = 1.0 if kind == "default" else settings.number("factor")
    kept = _llama3_share(settings, plain) if kind == "llama3" else 0.0
    return np.asarray(kept * plain + (1 - kept) * plain / factor, np.float32)


def rotary_angles(net: DecoderLayers, frequencies: Array) -> tuple[Value, Value]:
    """The cosines and sines that the operator Rotary takes, as [batch, tokens, 1, head size]."""
    positions = net.op("Unsqueeze", net.op("Cast", net.positions, to=ONNX_FLOAT32), [2, 3])
    angles = net.op("Mul", positions, net.graph.add_constant(frequencies, "rotary_frequencies"))
    cosines, sines = net.op("Cos", angles), net.op("Sin", angles)
    return net.op("Concat", cosines, cosines, axis=-1), net.op("Concat", sines, sines, axis=-1)

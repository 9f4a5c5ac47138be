"""Rotary position embeddings (RoPE), with the scalings that config.json can ask for."""

import math

import numpy as np

from samebits import _core
from samebits._base.arrays import Array
from samebits.models.config import Config
from samebits.models.decoder import DecoderLayers
from samebits.models.layers import ONNX_FLOAT32, Value

_TYPES = ("default", "linear", "llama3", "yarn")
_TRAINED_CONTEXT = "original_max_position_embeddings"


def _parameters_of(config: Config) -> Config:
    """As in transformers, rope_scaling replaces the whole of rope_parameters."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    parameters = config.section(key)
    if any(name.endswith("_attention") for name in parameters):
        raise config.wrong(key, "the same for every type of layer")
    for place in (config, parameters):
        if place.flag("rope_interleaved"):
            raise place.wrong("rope_interleaved", "false: samebits rotates the halves of a head")
    place = parameters if "partial_rotary_factor" in parameters else config
    if place.number("partial_rotary_factor", 1) != 1:
        raise place.wrong("partial_rotary_factor", "1: samebits rotates whole heads")
    return parameters


def _trained_context(config: Config, parameters: Config) -> float:
    usual = parameters.number(_TRAINED_CONTEXT, config.count("max_position_embeddings"))
    return config.number(_TRAINED_CONTEXT, usual)


def _llama3_share(parameters: Config, context: float, frequencies: Array) -> Array:
    """How much of each frequency stays unscaled: none of the slow ones, and all of the fast."""
    slow, fast = parameters.number("low_freq_factor"), parameters.number("high_freq_factor")
    turns = frequencies * context / (2 * math.pi)
    return np.clip((turns - slow) / (fast - slow), 0, 1) if fast > slow else 1.0 * (turns >= slow)


def _yarn_share(parameters: Config, context: float, base: float, size: int) -> Array:
    """Like Llama 3's share, but it falls linearly with the number of the pair."""

    def pair_that_turns(key: str, default: int) -> float:
        turns = default if parameters.get(key) == 0 else parameters.number(key, default)
        wavelengths = context / (2 * math.pi * turns)
        return size * _core.portable_log(wavelengths) / (2 * _core.portable_log(base))

    first, last = pair_that_turns("beta_fast", 32), pair_that_turns("beta_slow", 1)
    if parameters.flag("truncate", "truncate" not in parameters):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    ramp = (np.arange(size // 2) - first) / (last - first or 1e-3)
    return np.asarray(1 - np.clip(ramp, 0, 1))


def _yarn_gain(parameters: Config, factor: float) -> float:
    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * _core.portable_log(max(factor, 1))

    usual = gain(1)
    if parameters.get("mscale") and parameters.get("mscale_all_dim"):
        usual = gain(parameters.number("mscale")) / gain(parameters.number("mscale_all_dim"))
    return parameters.number("attention_factor", usual)


class Rotary:
    def __init__(self, config: Config, head_size: int) -> None:
        parameters = _parameters_of(config)
        kind = parameters.choice(
            "rope_type" if "rope_type" in parameters else "type", _TYPES, "default"
        )
        place = parameters if "rope_theta" in parameters else config
        base = place.number("rope_theta", 10000)
        if base <= 1:
            raise place.wrong("rope_theta", "above 1")
        # The platform's pow differs between machines. The rest is exactly rounded on all of them.
        powers = [_core.portable_pow(base, 2 * pair / head_size) for pair in range(head_size // 2)]
        plain = 1 / np.array(powers)
        kept: Array | float = 0.0
        self._gain = factor = 1.0
        if kind == "yarn":
            context = _trained_context(config, parameters)
            factor = parameters.number("factor", config.count("max_position_embeddings") / context)
            kept = _yarn_share(parameters, context, base, head_size)
            self._gain = _yarn_gain(parameters, factor)
        elif kind != "default":
            factor = parameters.number("factor")
        if kind == "llama3":
            kept = _llama3_share(parameters, _trained_context(config, parameters), plain)
        self._frequencies = np.asarray(kept * plain + (1 - kept) * plain / factor, np.float32)

    def angles(self, net: DecoderLayers) -> tuple[Value, Value]:
        """The cosines and sines that the operator takes, as [batch, tokens, 1, head size]."""
        positions = net.op("Unsqueeze", net.op("Cast", net.positions, to=ONNX_FLOAT32), [2, 3])
        frequencies = net.graph.add_constant(self._frequencies, "rotary_frequencies")
        angles = net.op("Mul", positions, frequencies)
        cosines, sines = net.op("Cos", angles), net.op("Sin", angles)
        if self._gain != 1:
            gain = np.array(self._gain, np.float32)
            cosines, sines = net.op("Mul", cosines, gain), net.op("Mul", sines, gain)
        return net.op("Concat", cosines, cosines, axis=-1), net.op("Concat", sines, sines, axis=-1)

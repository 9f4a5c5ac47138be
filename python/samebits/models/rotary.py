"""Rotary position embeddings (RoPE), with the scalings that config.json can ask for."""

import math

import numpy as np

from samebits import _core
from samebits._base.arrays import Array
from samebits.models.attention import FULL, SLIDING
from samebits.models.config import Config
from samebits.models.layers import ONNX_FLOAT32, Layers, Value
from samebits.models.traced_powers import traced_powers

_TYPES = ("default", "linear", "llama3", "longrope", "yarn")
_TRAINED_CONTEXT = "original_max_position_embeddings"
# The cosines and the sines, as [batch, tokens, 1, rotated size].
Angles = tuple[Value, Value]


def rotary_parameters(config: Config) -> Config:
    """As in transformers, rope_scaling replaces the whole of rope_parameters."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    parameters = config.section(key)
    if any(name.endswith("_attention") for name in parameters):
        raise config.wrong(key, "the same for every type of layer")
    return parameters


def parameters_by_layer_type(
    config: Config, bases: dict[str, tuple[str, float]], scaled: tuple[str, ...]
) -> list[Config]:
    """For full and for sliding attention. `bases` has each one's older key and default base, and
    the older rope_scaling applies to those in `scaled`.
    """
    found = []
    for kind in (FULL, SLIDING):
        own = config.section("rope_parameters").section(kind)
        if kind in scaled and config.get("rope_scaling"):
            own = config.section("rope_scaling").with_defaults(own)
        found.append(own.with_defaults({"rope_theta": config.number(*bases[kind])}))
    return found


def rotary_type(parameters: Config) -> str:
    return parameters.choice(
        "rope_type" if "rope_type" in parameters else "type", _TYPES, "default"
    )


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


def _pair_factors(parameters: Config, key: str, pairs: int) -> Array:
    allowed = f"a list of {pairs} positive numbers"
    factors = parameters.typed(key, (list,), allowed, [])
    if len(factors) != pairs or not all(type(x) in (int, float) and 0 < x < 1e30 for x in factors):
        raise parameters.wrong(key, allowed)
    return np.array(factors, np.float64)


def _longrope_gain(config: Config, parameters: Config, context: float) -> float:
    factor = parameters.number("factor", config.count("max_position_embeddings") / context)
    stretch = _core.portable_log(max(factor, 1)) / _core.portable_log(max(context, 2))
    return parameters.number("attention_factor", math.sqrt(1 + stretch))


class Rotary:
    def __init__(
        self, config: Config, parameters: Config, head_size: int, may_be_partial: bool = False
    ) -> None:
        for place in (config, parameters):
            if place.flag("rope_interleaved"):
                raise place.wrong(
                    "rope_interleaved", "false: samebits rotates the halves of a head"
                )
        place = parameters if "partial_rotary_factor" in parameters else config
        share = place.number("partial_rotary_factor", 1)
        self.size = size = int(head_size * share)
        if share != 1 and not (may_be_partial and share < 1 and size > 0 and size % 2 == 0):
            allowed = "a share that leaves an even size" if may_be_partial else "1 in this family"
            raise place.wrong("partial_rotary_factor", allowed)
        self.kind = kind = rotary_type(parameters)
        place = parameters if "rope_theta" in parameters else config
        self.base = base = place.number("rope_theta", 10000)
        if base <= 1:
            raise place.wrong("rope_theta", "above 1")
        # The platform's pow differs between machines. The rest is exactly rounded on all of them.
        powers = [_core.portable_pow(base, 2 * pair / size) for pair in range(size // 2)]
        self.unscaled = plain = 1 / np.array(powers)
        kept: Array | float = 0.0
        factor: Array | float = 1.0
        self.gain = 1.0
        # A sequence of more than `short_context` tokens has `long_frequencies` throughout.
        self.short_context, self.long_frequencies = 0, None
        if kind == "yarn":
            context = _trained_context(config, parameters)
            factor = parameters.number("factor", config.count("max_position_embeddings") / context)
            kept = _yarn_share(parameters, context, base, size)
            self.gain = _yarn_gain(parameters, factor)
        elif kind == "longrope":
            context = _trained_context(config, parameters)
            factor = _pair_factors(parameters, "short_factor", size // 2)
            long_factors = _pair_factors(parameters, "long_factor", size // 2)
            self.gain = _longrope_gain(config, parameters, context)
            if not np.array_equal(factor, long_factors):
                self.short_context = math.ceil(context)
                self.long_frequencies = np.asarray(plain / long_factors, np.float32)
        elif kind != "default":
            factor = parameters.number("factor")
        if kind == "llama3":
            kept = _llama3_share(parameters, _trained_context(config, parameters), plain)
        self.frequencies = np.asarray(kept * plain + (1 - kept) * plain / factor, np.float32)

    def angles(self, net: Layers, positions: Value, is_traced: bool) -> Angles:
        """A model that PyTorch once exported keeps its rounding."""
        own: Array = self.frequencies
        if is_traced and self.kind == "default":
            own = np.float32(1) / traced_powers(self.base, self.size)
        frequencies = net.graph.add_constant(own, "rotary_frequencies")
        if self.long_frequencies is not None:
            real = net.without_padding(positions)
            is_long = net.op("IsLongContext", real, np.array(self.short_context))
            is_long = net.op("Unsqueeze", is_long, [2, 3])
            frequencies = net.op("Where", is_long, self.long_frequencies, frequencies)
        places = net.op("Unsqueeze", net.op("Cast", positions, to=ONNX_FLOAT32), [2, 3])
        angles = net.op("Mul", places, frequencies)
        cosines, sines = (net.scaled(net.op(op, angles), self.gain) for op in ("Cos", "Sin"))
        return net.op("Concat", cosines, cosines, axis=-1), net.op("Concat", sines, sines, axis=-1)


def rotated(net: Layers, x: Value, angles: Angles) -> Value:
    """The angles may cover only the first part of each head."""
    size, rest = net.width(angles[0]), net.width(x) - net.width(angles[0])
    if rest <= 0:
        return net.op("Rotary", x, *angles)
    turned, kept = net.split(x, size, rest)
    return net.op("Concat", net.op("Rotary", turned, *angles), kept, axis=-1)

"""The module that an NNX layer's product becomes, which holds its rule and its variables."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from samebits.jax._layer import Adapter, Layer
from samebits.rules.rule import QtRule


class QtState(nnx.BatchStat):
    """A static range, the number of its batches, or the step of stochastic rounding."""


class Packed(nnx.Variable):
    """The bytes of a converted layer."""


class _State:
    def __init__(self, product: "QtProduct", prefix: str, has_row_ranges: bool) -> None:
        self._product, self._prefix, self._has_row_ranges = product, prefix, has_row_ranges
        self.is_training, self.is_starting = not product.use_running_average, False

    def read(self, name: str, blank: Any) -> Any:
        """One layer's value. If a scan carries a stack's whole state, all share its first."""
        variable = getattr(self._product, self._prefix + name, None)
        value = blank if variable is None else variable[...]
        is_whole = self._has_row_ranges and name.endswith("range")
        return value if is_whole else value[(0,) * (value.ndim - blank.ndim)]

    def write(self, name: str, value: Any) -> None:
        variable = getattr(self._product, self._prefix + name, None)
        if variable is None:
            setattr(self._product, self._prefix + name, QtState(value))
        elif name == "rounding_step":  # each layer of a stack keeps its own count
            variable[...] += 1
        elif value.ndim > variable.ndim:
            variable.set_value(value)
        else:
            variable[...] = jnp.broadcast_to(value, variable.shape).astype(variable.dtype)

    def more_key_words(self) -> Sequence[Any]:
        return ()


class QtProduct(nnx.Module):
    # An earlier release's pickle has none of these.
    layer_name = ""
    lora_scale = 0.0

    def __init__(
        self, rule: Any, name: str, words: tuple[int, ...], stack: tuple[int, ...], former: Any
    ) -> None:
        """`stack` is the shape of the leading axes along which layers are stacked, if any."""
        self.rule, self.layer_name, self.key_words = rule, name, words
        # Module.train() and eval() set the attribute of this name.
        self.use_running_average = getattr(former, "use_running_average", False)
        blanks = {}
        if isinstance(rule, QtRule) and rule.act_static_scale:
            blanks["act_range"] = jnp.zeros((*stack, 2), jnp.float32)
            blanks["act_batches"] = jnp.zeros(stack, jnp.int32)
        if isinstance(rule, QtRule) and rule.bwd_stochastic_rounding:
            # Stacked layers count from far apart, so that each draws its own noise.
            count = math.prod(stack)
            starts = jnp.arange(count, dtype=jnp.int32) * (2**30 // max(count, 1))
            blanks["rounding_step"] = starts.reshape(stack)
        for attribute, blank in blanks.items():
            setattr(self, attribute, getattr(former, attribute, QtState(blank)))
        if hasattr(former, "lora_a"):
            self.lora_a, self.lora_b, self.lora_scale = (
                former.lora_a,
                former.lora_b,
                former.lora_scale,
            )

    def set_view(self, use_running_average: bool | None = None, **others: Any) -> dict[str, Any]:
        """What nnx.view calls.

        Args:
          use_running_average: if True, ranges and steps stay as they are.
        """
        if use_running_average is not None:
            self.use_running_average = use_running_average
        return others

    def adapter(self) -> Adapter | None:
        has_one = hasattr(self, "lora_a")
        return Adapter(self.lora_a[...], self.lora_b[...], self.lora_scale) if has_one else None

    def layer(self, rule: QtRule | None = None, prefix: str = "") -> Layer:
        rule = rule or self.rule
        state = _State(self, prefix, rule is not None and rule.act_batch_axes is not None)
        packed = self.packed[...] if hasattr(self, "packed") else None
        return Layer(self.layer_name, rule, state, self.key_words, packed, self.adapter())


class QtDot(QtProduct):
    def __call__(self, *arguments: Any, **options: Any) -> jax.Array:
        return self.layer().dot_general(*arguments, **options)


class QtConv(QtProduct):
    def __call__(self, *arguments: Any, **options: Any) -> jax.Array:
        return self.layer().conv_general_dilated(*arguments, **options)


class QtEinsum(QtProduct):
    def __call__(self, equation: str, lhs: Any, rhs: Any, **options: Any) -> jax.Array:
        return self.layer().einsum(lhs, rhs, equation, **options)

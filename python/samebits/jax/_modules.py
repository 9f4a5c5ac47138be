"""Gives the layers of a Flax NNX model a quantized product, through the hook that each has."""

import math
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from samebits._base.errors import check_type
from samebits.jax._functions import conv_general_qt, dot_general_qt
from samebits.jax._ranges import advance_range, stored_range
from samebits.rules.rule import QtRule
from samebits.training.layers import choose_rules, layer_words

Model = TypeVar("Model", bound=nnx.Module)


class QtState(nnx.BatchStat):
    """A static range, the number of its batches, or the step of stochastic rounding."""


def _own(state: QtState, rank: int = 0) -> Any:
    """One layer's value. If a scan carries a whole stack's state, the layers share its first."""
    value = state[...]
    return value[(0,) * (value.ndim - rank)]


def _store(state: QtState, value: Any) -> None:
    state[...] = jnp.broadcast_to(value, state.shape).astype(state.dtype)


class _QtProduct(nnx.Module):
    layer_name = ""  # an earlier release's pickle has none

    def __init__(
        self, rule: QtRule, name: str, words: tuple[int, ...], stack: tuple[int, ...], former: Any
    ) -> None:
        """`stack` is the shape of the leading axes along which layers are stacked, if any."""
        self.rule, self.layer_name, self.key_words = rule, name, words
        # Module.train() and eval() set the attribute of this name.
        self.use_running_average = getattr(former, "use_running_average", False)
        blanks = {}
        if rule.act_static_scale:
            blanks["act_range"] = jnp.zeros((*stack, 2), jnp.float32)
            blanks["act_batches"] = jnp.zeros(stack, jnp.int32)
        if rule.bwd_stochastic_rounding:
            # Stacked layers count from far apart, so that each draws its own noise.
            count = math.prod(stack)
            starts = jnp.arange(count, dtype=jnp.int32) * (2**30 // max(count, 1))
            blanks["rounding_step"] = starts.reshape(stack)
        for attribute, blank in blanks.items():
            setattr(self, attribute, getattr(former, attribute, QtState(blank)))

    def set_view(self, use_running_average: bool | None = None, **others: Any) -> dict[str, Any]:
        """What nnx.view calls.

        Args:
          use_running_average: if True, ranges and steps stay as they are.
        """
        if use_running_average is not None:
            self.use_running_average = use_running_average
        return others

    def _range(self, x: Any) -> Any:
        floats = lax.stop_gradient(x).astype(jnp.float32)
        state = (
            lax.stop_gradient(_own(self.act_range, 1)).astype(jnp.float32),
            _own(self.act_batches),
        )
        if self.use_running_average:
            return stored_range(self.rule, self.layer_name, floats, *state)
        used, ends, batches = advance_range(self.rule, floats, *state)
        _store(self.act_range, ends)
        _store(self.act_batches, batches)
        return used

    def _advance(self, x: Any) -> dict[str, Any]:
        state = {"act_range": self._range(x)} if self.rule.act_static_scale else {}
        if self.rule.bwd_stochastic_rounding:
            if not self.use_running_average:
                self.rounding_step[...] += 1
            state["key"] = jnp.array([*self.key_words, 0, _own(self.rounding_step)], jnp.int32)
        return state

    def _finish(self, output: jax.Array, dtype: Any) -> jax.Array:
        return output if dtype is None else output.astype(dtype)


class QtDot(_QtProduct):
    def __call__(
        self, lhs: Any, rhs: Any, numbers: Any, preferred_element_type: Any = None, **_: Any
    ) -> jax.Array:
        output = dot_general_qt(lhs, rhs, numbers, self.rule, **self._advance(lhs))
        return self._finish(output, preferred_element_type)


class QtConv(_QtProduct):
    def __call__(
        self,
        lhs: Any,
        rhs: Any,
        strides: Any,
        padding: Any,
        preferred_element_type: Any = None,
        precision: Any = None,
        out_sharding: Any = None,
        **options: Any,
    ) -> jax.Array:
        options |= self._advance(lhs)
        output = conv_general_qt(lhs, rhs, strides, padding, self.rule, **options)
        return self._finish(output, preferred_element_type)


# For each kind of layer: the attribute that holds its product, and the quantized one.
_HOOKS = {"linear": ("dot_general", QtDot), "conv": ("conv_general_dilated", QtConv)}


def _op_name(module: Any) -> str | None:
    if isinstance(module, nnx.Linear | nnx.LinearGeneral):
        return None if getattr(module, "dot_general_cls", None) else "linear"
    return "conv" if isinstance(module, nnx.Conv) else None


def _stack_shape(layer: Any) -> tuple[int, ...]:
    """The leading axes that the kernel has because nnx.vmap made the layer."""
    if isinstance(layer, nnx.LinearGeneral):
        rank = len(layer.batch_axis) + len(layer.in_features) + len(layer.out_features)
    else:
        rank = len(layer.kernel_shape) if isinstance(layer, nnx.Conv) else 2
    return tuple(layer.kernel.shape[:-rank])


def quantize_module(model: Model, rules: Any, *, seed: int = 0, quiet: bool = False) -> Model:
    """Makes the Linear, LinearGeneral and Conv layers that `rules` match train quantized.

    The model is changed in place and returned; its parameters stay the same objects. Unless
    `quiet`, what each rule matched goes to standard error. `seed` is that of stochastic rounding.
    """
    check_type("model", model, nnx.Module, "a flax.nnx.Module")
    layers = [
        (".".join(map(str, path)), op_name, module)
        for path, module in nnx.iter_modules(model)
        if (op_name := _op_name(module))
    ]
    words = [layer_words(seed, name) for name, _, _ in layers]
    chosen = choose_rules(rules, [layer[:2] for layer in layers], quiet)
    for (name, op_name, module), rule, own_words in zip(layers, chosen, words, strict=True):
        attribute, kind = _HOOKS[op_name]
        former = getattr(module, attribute)
        if rule is not None:
            product = kind(rule, name, own_words, _stack_shape(module), former)
            setattr(module, attribute, nnx.data(product))
        elif isinstance(former, _QtProduct):
            setattr(module, attribute, nnx.static(getattr(lax, attribute)))
    return model

"""A model's weights as calibrate, convert and add_lora see them, in NNX and Linen alike."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from samebits import _core
from samebits._base.errors import InvalidValueError
from samebits.jax._layer import Adapter, Layer
from samebits.rules.rule import QtRule
from samebits.training.batches import Batch, Calibration
from samebits.training.conversion import naming, replaying
from samebits.training.layers import Found
from samebits.training.product import rule_from_text


@dataclass(frozen=True)
class Probe:
    """A call of one of Layer's methods, which shows how the kernel takes part in the product."""

    function: str
    lhs_shape: tuple[int, ...]
    kernel_shape: tuple[int, ...]
    # What the layer casts its kernel to.
    dtype: Any
    arguments: tuple[Any, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)

    def canonical(self, kernel: Any, rule: QtRule | None) -> tuple[Any, tuple[int, ...]]:
        """The kernel as a stack of matrices or of one set of filters, and a dot's geometry."""
        if self.function == "take":
            return kernel[None], ()
        found = []

        def tap(_: Layer, __: int, lhs: Any, rhs: Any, geometry: tuple[int, ...]) -> None:
            found.append((rhs[None], ()) if lhs.ndim > 2 else (rhs, geometry))
            raise StopIteration

        # An exported model's sizes may be symbolic.
        lhs = jnp.zeros(
            [size if isinstance(size, int) else 1 for size in self.lhs_shape], kernel.dtype
        )
        try:
            with replaying(tap):
                getattr(Layer("", rule), self.function)(
                    lhs, kernel, *self.arguments, **self.options
                )
        except StopIteration:
            pass
        return found[0]

    def kernel_of(self, stack: Any, rule: QtRule | None) -> Any:
        """The reverse, since that only moves elements."""
        like = jax.ShapeDtypeStruct(self.kernel_shape, stack.dtype)
        return jax.linear_transpose(lambda x: self.canonical(x, rule)[0], like)(stack)[0]


@dataclass
class Weight:
    """Each array has the axes of `stack` first, along which a scan finds its layers."""

    name: str
    op: str
    probe: Probe
    stack: tuple[int, ...]
    # One of these two is None.
    kernel: Any
    packed: Any = None
    bias: Any = None
    # That of quantize_module, or of the packed weight.
    rule: QtRule | None = None
    act_range: Any = None
    act_batches: Any = None
    adapter: Adapter | None = None
    # Why the kernel cannot be converted, if it cannot.
    obstacle: str = ""

    def each(self, array: Any) -> Any:
        """With the stack's axes as one."""
        return array.reshape(math.prod(self.stack), *array.shape[len(self.stack) :])

    def canonical_shape(self) -> tuple[int, ...]:
        like = jax.ShapeDtypeStruct(self.probe.kernel_shape, jnp.float32)
        return tuple(jax.eval_shape(lambda x: self.probe.canonical(x, None)[0], like).shape)


def stored_rule(name: str, packed: Any, weight: Weight | None = None) -> QtRule:
    """The rule of a layer's bytes from a state, which must be whole, and fit any `weight`."""
    with naming(name, "load"):
        array = np.asarray(packed)
        layers = [_core.StoredLayer(x) for x in array.reshape(-1, array.shape[-1])]
        found = (*array.shape[:-1], *layers[0].shape)
        if weight and found != (wanted := (*weight.stack, *weight.canonical_shape())):
            raise InvalidValueError(
                f"its weight has the shape {found}, and the model's has {wanted}"
            )
    return rule_from_text(layers[0].origin)


class Host(Protocol):
    """An NNX model, or a Linen module with its variables."""

    calibration: Calibration | None

    def forward(self) -> Callable[..., Any]:
        """What has the signature of a call."""

    def weights(self) -> list[Weight]: ...
    def describe(self) -> tuple[Sequence[Found], int]:
        """The modules as rules see them, and the number of parameters."""

    def runner(
        self, takes_ranges: bool = False, rules: Mapping[str, QtRule] | None = None
    ) -> Callable[[Batch], Any]:
        """Runs a copy in eval mode. With `takes_ranges`, its static ranges start afresh and
        advance, until keep_ranges. `rules` replace those of the layers that they name. With either,
        a replay's callback sees every layer.
        """

    def keep_ranges(self) -> None: ...
    def copy(self) -> "Host": ...
    def set_packed(self, weight: Weight, rule: QtRule, packed: Any) -> None: ...
    def set_adapter(self, weight: Weight, adapter: Adapter) -> None: ...
    def set_merged(self, weight: Weight, kernel: Any, bias: Any) -> None:
        """The layer gets a float kernel, and loses its adapter and any packed weight."""

    def load(self, state: Any) -> None:
        """Takes all of a converted model's state."""

    def result(self) -> Any:
        """What the public functions return."""

"""A layer's static range: how a training batch moves it, and what eval mode reads."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap

from samebits import _core
from samebits.jax._engines import run
from samebits.rules.rule import QtRule
from samebits.training.layers import check_calibrated, has_fixed_range, never_calibrated
from samebits.training.product import range_rule


def _in_use(ends: Any, batches: Any, seen: Any) -> Any:
    """While no range has been stored, a batch that is not empty is quantized with its own."""
    return jnp.where((batches > 0) | (seen[0] > seen[1]), ends, seen)


@functools.lru_cache(maxsize=1024)
def _advancer(rule: _core.Rule) -> Any:
    @custom_vmap
    def advance(x: Any, ends: Any, batches: Any) -> tuple[Any, ...]:
        seen = run("batch_range", (rule,), x)
        ends = run("moved_range", (), ends, batches, seen)
        batches = batches + jnp.isfinite(seen).all()
        return _in_use(ends, batches, seen), ends, batches

    @advance.def_vmap
    def _(size: int, is_mapped: list[bool], *inputs: Any) -> Any:
        """Samples that share a range count as one batch. Stacked layers each have their own."""
        if not any(is_mapped[1:]):
            return advance(*inputs), (False,) * 3
        pairs = zip(inputs, is_mapped, strict=True)
        whole = [x if mapped else jnp.broadcast_to(x, (size, *x.shape)) for x, mapped in pairs]
        return jax.lax.map(lambda own: advance(*own), whole), (True,) * 3

    return jax.jit(advance)


def advance_range(rule: QtRule, x: Any, ends: Any, batches: Any) -> Any:
    """The range to quantize x with, and the new `ends` and `batches`."""
    return _advancer(range_rule(rule, x.ndim > 2))(x, ends, batches)


def stored_range(rule: QtRule, name: str, x: Any, ends: Any, batches: Any) -> Any:
    if has_fixed_range(rule) or x.size == 0:
        return _in_use(ends, batches, run("batch_range", (range_rule(rule, x.ndim > 2),), x))
    return calibrated(name, ends, batches)


def calibrated(name: str, ends: Any, batches: Any) -> Any:
    """`ends`, or an error if no batch has made them."""
    if isinstance(batches, jax.core.Tracer):
        return run("required", (never_calibrated(name),), ends, batches > 0)
    check_calibrated(name, int(batches))
    return ends

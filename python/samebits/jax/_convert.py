"""quantize_module, calibrate and convert, for NNX and Linen."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx

from samebits._base.arrays import Array
from samebits._base.errors import InvalidValueError, check_type
from samebits.jax._layer import Layer
from samebits.jax._linen import LinenHost
from samebits.jax._linen_model import LinenModel
from samebits.jax._nnx import NnxHost
from samebits.jax._weights import Host, Weight
from samebits.rules.rule import QtRule
from samebits.training.batches import Batch, Calibration, batches_in
from samebits.training.conversion import (
    NOTHING_TO_CONVERT,
    Request,
    Site,
    freeze,
    origin_of,
    replaying,
    report_conversion,
    round_anew,
)
from samebits.training.layers import Choice, layer_words, listed_rules
from samebits.training.product import rule_from_text


def host_of(model: Any, variables: Any) -> Host:
    if isinstance(model, linen.Module | LinenModel):
        return LinenHost(model, variables)
    check_type("model", model, nnx.Module, "a flax.nnx.Module, or a flax.linen.Module")
    check_type("variables", variables, type(None), "None, since an NNX model holds its own")
    return NnxHost(model)


def quantize_module(model: Any, rules: Any, *, seed: int = 0, quiet: bool = False) -> Any:
    """Makes the layers that `rules` match train quantized. docs/training.md lists their kinds.

    An NNX model is changed in place and returned; its parameters stay the same objects. A Linen
    module is wrapped, and takes the same parameters. Unless `quiet`, a summary goes to standard
    error, for Linen at the first run. `seed` is that of stochastic rounding.
    """
    layer_words(seed, "")
    if isinstance(model, linen.Module | LinenModel):
        wrapped = model if isinstance(model, LinenModel) else LinenModel(model)
        return wrapped.changed(rules=listed_rules(rules), seed=seed, quiet=quiet, choice=None)
    check_type("model", model, nnx.Module, "a flax.nnx.Module, or a flax.linen.Module")
    NnxHost(model).quantize(rules, seed, quiet)
    return model


def _as_jax(batch: Batch) -> Batch:
    """A DataLoader gives PyTorch's tensors."""
    return jax.tree.map(lambda x: jnp.array(np.asarray(x)) if hasattr(x, "shape") else x, batch)  # type: ignore[no-any-return]


def calibrate(model: Any, data: Any, *, variables: Any = None) -> Any:
    """As samebits.torch.calibrate. For Linen it takes `variables`, and also returns new ones."""
    host, kept = host_of(model, variables), Calibration()
    run, sizes = host.runner(takes_ranges=True), list[tuple[int, int]]()
    static = []

    def note(layer: Layer, _: int, lhs: Any, *__: Any) -> None:
        sizes.append((len(lhs), lhs.size // max(len(lhs), 1)))
        static.append(
            layer.rule is not None and layer.rule.act_static_scale and layer.packed is None
        )

    for batch in map(_as_jax, batches_in(data, host.forward())):
        with replaying(note):
            run(batch)
        kept.add(batch, sizes)
        sizes.clear()
        if kept.is_full and not any(static):
            break
    kept.check_not_empty()
    host.keep_ranges()
    host.calibration = kept
    return host.result()


def _sites_of(weight: Weight, rule: QtRule, action: str) -> list[Site]:
    """One for each layer of the stack."""
    if weight.obstacle:
        raise InvalidValueError(f"cannot {action} the layer {weight.name!r}: {weight.obstacle}")

    def site_of(kernel: Any) -> Site:
        def canonical() -> tuple[Any, tuple[int, ...]]:
            return weight.probe.canonical(kernel.astype(weight.probe.dtype), rule)

        stack, geometry = canonical()
        flags: dict[str, Any] = {
            "is_conv": weight.op == "conv",
            "is_table": weight.op == "embedding",
        }
        read = lambda: np.asarray(canonical()[0], np.float32)  # noqa: E731
        return Site(
            weight.name,
            rule,
            read,
            **flags,
            has_bias=weight.bias is not None,
            count=len(stack),
            geometry=geometry,
        )

    return [site_of(kernel) for kernel in weight.each(weight.kernel)]


def _frozen(weight: Weight, rule: QtRule, action: str) -> list[Site]:
    sites = _sites_of(weight, rule, action)
    for index, site in enumerate(sites):
        if rule.act_static_scale and weight.act_batches is not None:
            # The layers of a stack may share one range.
            is_stacked = weight.act_batches.shape == weight.stack
            ends, batches = (
                weight.each(x)[index] if is_stacked else x
                for x in (weight.act_range, weight.act_batches)
            )
            site.act_range = np.asarray(ends, np.float32) if batches > 0 else None
        freeze(site, action)
    return sites


def _mark(matrix: Any) -> int:
    """Tells the layers of a stack apart."""
    return zlib.crc32(np.asarray(matrix, np.float32)[0, 0].tobytes())


def _round(host: Host, sites: dict[str, list[Site]]) -> None:
    # A rule's tiles decide the order in which several contracted axes are flattened.
    orders = {name: QtRule(tile_size=own[0].rule.tile_size) for name, own in sites.items()}
    run = host.runner(rules=orders) if host.calibration else None
    marks = {(name, _mark(x.read())): x for name, own in sites.items() if len(own) > 1 for x in own}

    def replay(batch: Batch, callback: Callable[[Request], Array | None]) -> None:
        def tap(layer: Layer, source: int, lhs: Any, rhs: Any, _: Any) -> Any:
            # What nnx.remat has traced has no values. Such a layer is rounded without samples.
            if layer.name not in sites or rhs is None or isinstance(lhs, jax.core.Tracer):
                return None
            own = sites[layer.name]
            site = (
                own[0]
                if len(own) == 1
                else marks.get((layer.name, _mark(rhs[None] if lhs.ndim > 2 else rhs)))
            )
            output = site and callback(Request(site, np.asarray(lhs, np.float32), None, source))
            return None if output is None else jnp.asarray(output)

        with replaying(tap), jax.disable_jit():
            run(batch)  # type: ignore[misc]

    batches = host.calibration.batches if host.calibration else []
    round_anew([site for own in sites.values() for site in own], batches, replay)


def _stacked(weight: Weight, sites: Sequence[Site]) -> Array:
    each = [site.stacked() for site in sites]
    longest = max(x.shape[1] for x in each)
    filled = np.stack([np.pad(x, ((0, 0), (0, longest - x.shape[1]))) for x in each])
    return filled.reshape(*weight.stack, *filled.shape[1:])


def convert_host(host: Host, rules: Any, quiet: bool, action: str = "convert") -> list[str]:
    """Returns the names of the layers that it has converted."""
    weights = [weight for weight in host.weights() if weight.kernel is not None]
    found, count = host.describe()
    choice = None if rules is None else Choice(rules, found, is_training=False)
    if choice and not quiet:
        choice.report(count)
    ruled = {x.name: own for x in weights if choice and (own := choice.rule_for(x.name, x.op))}
    sites = {x.name: _sites_of(x, ruled[x.name], action) for x in weights if x.name in ruled}
    if sites:
        _round(host, sites)
    sites |= {x.name: _frozen(x, x.rule, action) for x in weights if x.rule and x.name not in ruled}
    packed = {x.name: _stacked(x, sites[x.name]) for x in weights if x.name in sites}
    for weight in weights:
        if weight.name in sites:
            rule = rule_from_text(origin_of(sites[weight.name][0].rule))
            host.set_packed(weight, rule, packed[weight.name])
    if sites and not quiet:
        total = sum(weight.kernel.size for weight in weights if weight.name in sites)
        size, lacks_data = sum(x.size for x in packed.values()), host.calibration is None
        report_conversion(
            list(sites), total, size, count - total, list(ruled.values()) * lacks_data
        )
    return list(sites)


def convert(
    model: Any,
    rules: Any = None,
    *,
    variables: Any = None,
    state_dict: Any = None,
    quiet: bool = False,
) -> Any:
    """As samebits.torch.convert. `state_dict` is a converted model's state, or its variables.

    An NNX model is changed in place and returned. For Linen it takes `variables`, and returns a
    model and new ones.
    """
    if state_dict is not None:
        if rules is not None:
            raise InvalidValueError("state_dict holds its own rules, so rules must be None")
        host = host_of(model, None if isinstance(model, nnx.Module) else state_dict)
        host.load(state_dict)
        return host.result()
    host = host_of(model, variables)
    if not convert_host(host, rules, quiet):
        raise InvalidValueError(NOTHING_TO_CONVERT)
    host.calibration = None
    return host.result()

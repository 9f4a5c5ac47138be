"""A model's layers as the sites that conversion and export work on."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from samebits._base.arrays import Array
from samebits._base.errors import InvalidTypeError, InvalidValueError
from samebits.rules.rule import QtRule
from samebits.torch._classes import Layer, settle_weight
from samebits.torch._engines import as_numpy
from samebits.torch._layer import is_sharded
from samebits.training.conversion import Site, freeze, origin_of
from samebits.training.product import Product

# A layer, and the name of one of its parts.
Place = tuple[Layer, str]


def float_matrices(layer: Layer, action: str) -> dict[str, Tensor]:
    """The layer's weights as they are now. It changes the layer's hooks, so restore them."""
    layer.check_changeable()
    settle_weight(layer)
    with torch.no_grad():
        matrices = layer.matrices()
    for matrix in matrices.values():
        if is_sharded(matrix):
            raise InvalidTypeError(
                f"'{layer.name}' is sharded; load the full state dict into an unsharded model to "
                f"{action} it"
            )
        if not matrix.is_floating_point():
            raise InvalidTypeError(f"'{layer.name}' is {matrix.dtype}; it must hold floats")
    return matrices


def _reader(layer: Layer, matrix: Tensor, action: str) -> Callable[[], Array]:
    if matrix.is_meta:
        raise InvalidValueError(
            f"'{layer.name}' is on the meta device, so it has no weights to {action}"
        )

    def read() -> Array:
        floats = matrix.detach().float()
        if getattr(layer.module, "max_norm", None) is not None:
            floats = floats.renorm(layer.module.norm_type, 0, layer.module.max_norm)
        if layer.op == "conv":
            return as_numpy(floats.movedim(1, -1))[None]  # type: ignore[no-any-return]
        return as_numpy(floats).reshape(-1, *matrix.shape[-2:])  # type: ignore[no-any-return]

    return read


def _weight_recipe(rule: QtRule, shape: Sequence[int]) -> tuple[Any, ...]:
    own = Product.of_layer(rule, shape[-2:]).resolved()
    return (
        rule.weight_qtype,
        own.tile_size,
        own.is_rotated,
        rule.weight_calibration_method,
        rule.disable_channelwise_axes,
    )


def make_sites(layers: Sequence[tuple[Layer, QtRule]], action: str) -> dict[Place, Site]:
    """Layers that share a weight share a site too, if their rules would round it alike."""
    sites: dict[Place, Site] = {}
    shared: dict[tuple[Any, ...], Site] = {}
    # A table takes the site of the head that it is tied to.
    for layer, rule in sorted(layers, key=lambda pair: pair[0].op == "embedding"):
        is_table = layer.op == "embedding"
        for part, matrix in float_matrices(layer, action).items():
            site = Site(
                layer.product_name(part),
                rule,
                _reader(layer, matrix, action),
                is_conv=layer.op == "conv",
                has_bias=layer.bias(part) is not None,
                count=len(matrix) if layer.op == "ragged_dot" else 1,
            )
            # Only a parameter itself is known to be tied, and not a view of it.
            is_plain = isinstance(matrix, torch.nn.Parameter) and not site.is_conv
            if is_plain and getattr(layer.module, "max_norm", None) is None:
                as_table = (id(matrix), *_weight_recipe(rule, matrix.shape))
                is_own = rule.act_static_scale  # its range is its own
                key = as_table if is_table else (*as_table, origin_of(rule), is_own and site)
                site = shared.setdefault(key, site)
                shared.setdefault(as_table, site)
            site.is_table |= is_table
            sites[layer, part] = site
    return sites


def frozen_sites(layers: Sequence[Layer], action: str) -> dict[Place, Site]:
    """For layers from quantize_module, with the codes and ranges that they have in eval mode."""
    rules = [next(iter(layer.products().values())).rule for layer in layers]
    sites = make_sites(list(zip(layers, rules, strict=True)), action)
    for (layer, part), site in sites.items():
        product = layer.product(part)
        if layer.op != "embedding" and site.rule.act_static_scale and product.act_batches > 0:
            site.act_range = as_numpy(product.act_range)
    for site in dict.fromkeys(sites.values()):
        freeze(site, action)
    return sites

"""Low-rank adapters in float, beside layers that may be quantized or converted (QLoRA)."""

import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from samebits import _core
from samebits._base.errors import InvalidValueError
from samebits.jax._convert import host_of
from samebits.jax._layer import Adapter
from samebits.jax._weights import Weight
from samebits.training.lora import LoraSettings


def add_lora(
    model: Any,
    module_path: str = ".*",
    rank: int = 8,
    alpha: float = 16,
    *,
    variables: Any = None,
    seed: int = 0,
) -> Any:
    """Adds adapters to the linear and einsum layers whose whole name matches.

    A layer then gives base(x) + x @ lora_a @ lora_b * alpha / rank. An NNX model is changed in
    place and returned, and the adapters are nnx.LoRAParam. For Linen it takes `variables`, and
    returns a model and new ones, with the adapters in the collection "lora".
    """
    host, settings = host_of(model, variables), LoraSettings(rank, alpha)
    linear = {weight.name: weight for weight in host.weights() if weight.op in ("linear", "einsum")}
    chosen = [linear[name] for name in settings.choose(module_path, list(linear))]
    if taken := [weight.name for weight in chosen if weight.adapter]:
        raise InvalidValueError(f"'{taken[0]}' has an adapter already; call merge_lora first")
    for weight in chosen:
        groups, outputs, inputs = weight.canonical_shape()
        lead, bound = (*weight.stack, *[groups] * (groups > 1)), inputs**-0.5
        key = jax.random.fold_in(jax.random.key(seed), zlib.crc32(weight.name.encode()))
        down = jax.random.uniform(key, (*lead, inputs, rank), jnp.float32, -bound, bound)
        up = jnp.zeros((*lead, rank, outputs), jnp.float32)
        host.set_adapter(weight, Adapter(down, up, settings.scale))
    return host.result()


def _unpacked(weight: Weight) -> tuple[Any, Any]:
    """The float kernel that a converted layer stands for, and its bias with the layer's offsets."""
    stacks = [list(map(_core.StoredLayer, own)) for own in np.asarray(weight.each(weight.packed))]
    kernels = [
        weight.probe.kernel_of(jnp.stack([x.weight() for x in own]), weight.rule) for own in stacks
    ]
    kernel = jnp.stack(kernels).reshape(*weight.stack, *weight.probe.kernel_shape)
    offsets, bias = np.array([[x.offsets() for x in own] for own in stacks]), weight.bias
    if weight.op == "linear" and bias is not None:
        bias = (bias + offsets.reshape(bias.shape)).astype(bias.dtype)
    return kernel.astype(weight.probe.dtype), bias


def merge_lora(model: Any, *, variables: Any = None) -> Any:
    """As samebits.torch.merge_lora. For Linen it takes `variables`, and also returns new ones."""
    host = host_of(model, variables)
    adapted = [(weight, weight.adapter) for weight in host.weights() if weight.adapter]
    if not adapted:
        raise InvalidValueError("the model has no adapter to merge; call add_lora first")
    for weight, (down, up, scale) in adapted:
        kernel, bias = (weight.kernel, weight.bias) if weight.packed is None else _unpacked(weight)
        changes = (down @ up * scale).mT.reshape(-1, *weight.canonical_shape())
        change = jnp.stack([weight.probe.kernel_of(own, None) for own in changes])
        host.set_merged(weight, (kernel + change.reshape(kernel.shape)).astype(kernel.dtype), bias)
    return host.result()

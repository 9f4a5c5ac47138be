"""A training step of one layer, forward and both gradients, against PyTorch's float32 and Qwix."""

import copy
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

import samebits as sb
import samebits.torch
from timing import alternate, at_limit, median, run_peak, speedup

RULE = sb.QtRule(weight_qtype="int8", act_qtype="int8", bwd_qtype="int8")
LINEAR_LAYERS = [
    ((512, 1024, 1024), "", torch.Tensor.normal_),
    ((512, 1024, 1024), ", uniform weights", partial(nn.init.uniform_, a=-1)),
    ((2048, 128, 512), "", torch.Tensor.normal_),
]
_MATMUL = (((1,), (0,)), ((), ()))


Step = Callable[[], object]


@contextmanager
def _on_one_core() -> Iterator[None]:
    """XLA has no setting for one thread, so every thread of the process is held to one core."""
    allowed = os.sched_getaffinity(0)

    def hold(cores: set[int]) -> None:
        for thread in Path("/proc/self/task").iterdir():
            os.sched_setaffinity(int(thread.name), cores)

    hold({min(allowed)})
    try:
        yield
    finally:
        hold(allowed)


def _torch_step(layer: nn.Module, x: torch.Tensor) -> Step:
    gradient = torch.randn_like(layer(x))
    return lambda: torch.autograd.grad(layer(x), (x, layer.weight), gradient)


def _jax_steps(x: torch.Tensor, weight: torch.Tensor) -> dict[str, Step]:
    import jax
    import jax.numpy as jnp
    from qwix._src.core import dot_general_qt as qwix

    import samebits.jax

    types = dict.fromkeys(
        ["lhs_qtype", "rhs_qtype", "dlhs_grad_qtype", "drhs_grad_qtype"], jnp.int8
    )
    arrays = [
        jnp.asarray(a.detach().numpy()) for a in (x, weight.T, torch.randn(len(x), len(weight)))
    ]

    def step_of(product: Any, setting: Any) -> Step:
        @jax.jit
        def step(lhs: Any, rhs: Any, gradient: Any) -> Any:
            output, pull_back = jax.vjp(lambda *xs: product(*xs, _MATMUL, setting), lhs, rhs)
            return output, pull_back(gradient)

        return lambda: jax.block_until_ready(step(*arrays))

    return {
        "qwix": step_of(qwix.dot_general_qt, qwix.DotGeneralQtConfig(**types)),
        "jax": step_of(samebits.jax.dot_general_qt, RULE),
    }


def _saved_activation_bytes(layer: nn.Module, x: torch.Tensor) -> int:
    """The bytes that autograd saves for the backward pass, leaving out the weights."""

    def held(batch: torch.Tensor) -> int:
        saved: list[torch.Tensor] = []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: x):
            layer(batch)
        return sum(tensor.untyped_storage().nbytes() for tensor in saved)

    return held(torch.cat([x, x])) - held(x)


def _measure(
    name: str,
    fill: Callable[[torch.Tensor], object],
    plain: nn.Module,
    x: torch.Tensor,
    rounds: int,
) -> list[dict[str, Any]]:
    x.requires_grad_()
    fill(plain.weight.data)
    quantized = samebits.torch.quantize_module(copy.deepcopy(plain), [RULE], quiet=True)
    steps: dict[str, Step] = {
        "torch": _torch_step(quantized, x),
        "float": _torch_step(plain, x),
        "limit": run_peak,
    }
    if isinstance(plain, nn.Linear):
        steps |= _jax_steps(x, plain.weight)
    times = alternate(steps, rounds)
    operations = 3 * 2 * plain(x).numel() * plain.weight[0].numel()
    limit = at_limit(times["limit"], operations)
    saved = _saved_activation_bytes(quantized, x) / _saved_activation_bytes(plain, x)
    return [
        {
            "layer": name,
            "framework": framework,
            "ms": median(times[key]) * 1e3,
            "vs_float": speedup(times[key], times["float"]),
            "vs_qwix": speedup(times[key], times["qwix"]) if "qwix" in times else None,
            "share": speedup(times[key], limit),
            "limit_vs_float": speedup(limit, times["float"]),
            "saved": saved if key == "torch" else None,
        }
        for key, framework in (("torch", "PyTorch"), ("jax", "JAX"))
        if key in times
    ]


def measure(rounds: int) -> list[dict[str, Any]]:
    sb.set_num_threads(1)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    cases = [
        (f"linear {m}×{k}×{n}{note}", fill, nn.Linear(k, n, bias=False), torch.randn(m, k))
        for (m, k, n), note, fill in LINEAR_LAYERS
    ]
    images = torch.randn(16, 128, 14, 14).contiguous(memory_format=torch.channels_last)
    convolution = nn.Conv2d(128, 128, 3, padding=1, bias=False)
    cases.append(("3×3 convolution, 16×128×14×14", torch.Tensor.normal_, convolution, images))
    with _on_one_core():
        return [row for case in cases for row in _measure(*case, rounds)]

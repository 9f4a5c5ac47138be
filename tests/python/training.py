"""What the tests of training share: one case, run through either framework, and a model."""

from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import samebits as sb
import samebits.torch as sbt

MATMUL = (((1,), (0,)), ((), ()))
INT8 = {"weight_qtype": "int8", "act_qtype": "int8"}
ALL_INT8 = INT8 | {"bwd_qtype": "int8"}
RULE = sb.QtRule(**ALL_INT8)
STATEFUL = replace(RULE, act_static_scale=True, bwd_stochastic_rounding=True)


def normal(seed, *shape):
    """Its rows differ in size, so that a scale on the wrong axis shows."""
    rng = np.random.default_rng(seed)
    values = rng.standard_normal(shape)
    for axis, size in enumerate(shape):
        values *= rng.uniform(0.6, 1.4, (size,) + (1,) * (len(shape) - axis - 1))
    return values.astype(np.float32)


@dataclass
class Case:
    """operator(lhs, rhs, *before, rule, **options), with a seeded gradient of its output."""

    operator: str
    lhs: np.ndarray
    rhs: np.ndarray
    before: tuple
    options: dict = field(default_factory=dict)
    gradient: np.ndarray | None = None

    def gradient_for(self, output):
        return normal(99, *output.shape) if self.gradient is None else self.gradient

    def on_torch(self, rule, device="cpu", **more):
        lhs, rhs = (
            torch.tensor(x, device=device, requires_grad=True) for x in (self.lhs, self.rhs)
        )
        output = getattr(sbt, self.operator)(lhs, rhs, *self.before, rule, **self.options, **more)
        output.backward(torch.tensor(self.gradient_for(output), device=device))
        return [x.detach().cpu().numpy() for x in (output, lhs.grad, rhs.grad)]

    def through_jax(self, function):
        import jax

        output, pull_back = jax.vjp(function, *map(jax.numpy.asarray, (self.lhs, self.rhs)))
        return [
            np.asarray(x)
            for x in (output, *pull_back(jax.numpy.asarray(self.gradient_for(output))))
        ]

    def on_jax(self, rule, **more):
        import samebits.jax

        operator = getattr(samebits.jax, self.operator)
        return self.through_jax(
            lambda *xs: operator(*xs, *self.before, rule, **self.options, **more)
        )


def dot_case(lhs_shape=(37, 48), rhs_shape=(48, 21), numbers=MATMUL):
    return Case("dot_general_qt", normal(1, *lhs_shape), normal(2, *rhs_shape), (numbers,))


def conv_case(
    lhs_shape=(3, 4, 9, 8), rhs_shape=(6, 4, 3, 2), strides=(2, 1), padding="SAME", **options
):
    lhs, rhs = normal(3, *lhs_shape), normal(4, *rhs_shape)
    return Case("conv_general_qt", lhs, rhs, (strides, padding), options)


def ragged_case(sizes=(19, 0, 1, 22), rows=45):
    return Case("ragged_dot_qt", normal(5, rows, 24), normal(6, len(sizes), 24, 10), (list(sizes),))


BATCHED = ((3, 16, 2, 8, 3), (2, 5, 16, 3, 2), (((4, 1), (3, 2)), ((2,), (0,))))
ODD_CONV = {
    "lhs_shape": (2, 7, 6, 6),
    "rhs_shape": (3, 2, 3, 4),
    "strides": (2, 3),
    "padding": ((2, -1), (0, 3)),
    "lhs_dilation": (2, 1),
    "rhs_dilation": (1, 2),
    "dimension_numbers": ("NHWC", "HWIO", "NCHW"),
    "feature_group_count": 2,
}
CASES = {
    "dot": dot_case(),
    "batched": dot_case(*BATCHED),
    "conv": conv_case(),
    "odd conv": conv_case(**ODD_CONV),
    "ragged": ragged_case(),
}


def same_bytes(a, b):
    """For two tensors, or two pytrees of them."""
    pairs = list(zip(tree_leaves(a), tree_leaves(b), strict=True))
    as_bytes = lambda x: np.asarray(x.detach() if torch.is_tensor(x) else x).tobytes()  # noqa: E731
    return all(x.shape == y.shape and as_bytes(x) == as_bytes(y) for x, y in pairs)


def distance(actual, expected):
    """The size of the difference, over that of what is expected."""
    a, b = (
        np.asarray(x.detach() if torch.is_tensor(x) else x, np.float64) for x in (actual, expected)
    )
    assert a.shape == b.shape
    return np.linalg.norm(a - b) / np.linalg.norm(b)


def small_model(rule=None, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(36, 5))
    return sbt.quantize_module(model, [rule], quiet=True, **options) if rule else model


def step(model, x, call=None):
    model.zero_grad()
    output = (call or model)(x)
    output.square().sum().backward()
    return [x.detach().numpy().copy() for x in (output, *(p.grad for p in model.parameters()))]


def assert_same_state(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


def assert_close(actual, expected, tolerance=1e-5):
    """The output and both gradients, each within that share of its largest magnitude."""
    for name, ours, theirs in zip(("output", "lhs", "rhs"), actual, expected, strict=False):
        assert ours.shape == theirs.shape, name
        bound = tolerance * np.abs(np.nan_to_num(theirs)).max(initial=0)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=bound, err_msg=name)


def assert_same_bytes(actual, expected):
    assert [(x.shape, x.tobytes()) for x in actual] == [(x.shape, x.tobytes()) for x in expected]


@contextmanager
def as_on_a_device(framework):
    """The framework's own operations run, and the core's passes must not."""
    with (
        mock.patch(f"samebits.{framework}._engines.uses_core", return_value=False),
        mock.patch(f"samebits.{framework}._engines.CoreEngine", None),
    ):
        yield

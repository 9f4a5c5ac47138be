"""Trains a mixture of experts to predict a text file's next character, in JAX and Flax NNX.

python examples/train_experts.py shakespeare.txt --rule int8
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import samebits as sb
import samebits.jax
from training_common import INT4, INT8, NEAREST, Text, add_steps, print_losses, text_argument

CONTEXT, EMBEDDING, WIDTH, HIDDEN, EXPERTS, BATCH = 8, 16, 128, 256, 4, 512
STEPS = 1000
_BALANCE_WEIGHT = 0.01

RULES = {"float": None, "int8": INT8, "int8-nearest": NEAREST, "int4": INT4}


class Experts(nnx.Module):
    """Sends each row to the one expert that the router likes best."""

    def __init__(self, rule: sb.QtRule | None, rngs: nnx.Rngs) -> None:
        self.rule = rule
        self.noise = nnx.Rngs(1)
        self.router = nnx.Linear(WIDTH, EXPERTS, rngs=rngs)
        self.up = nnx.Param(rngs.normal((EXPERTS, WIDTH, HIDDEN)) * WIDTH**-0.5)
        self.down = nnx.Param(rngs.normal((EXPERTS, HIDDEN, WIDTH)) * HIDDEN**-0.5)

    def product(self, rows: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
        if self.rule is None:
            return jax.lax.ragged_dot(rows, weights, sizes)
        return samebits.jax.ragged_dot_qt(rows, weights, sizes, self.rule, key=self.noise())

    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the output, and a penalty that is least when the experts get equal shares."""
        gates = jax.nn.softmax(self.router(x))
        choices = gates.argmax(1)
        order, sizes = jnp.argsort(choices), jnp.bincount(choices, length=EXPERTS)
        hidden = jax.nn.relu(self.product(x[order], self.up[...], sizes))
        y = self.product(hidden, self.down[...], sizes)[jnp.argsort(order)]
        return x + y * gates.max(1, keepdims=True), EXPERTS * gates.mean(0) @ sizes / len(x)


class ExpertModel(nnx.Module):
    def __init__(self, alphabet: int, rule: sb.QtRule | None, rngs: nnx.Rngs) -> None:
        self.characters = nnx.Embed(alphabet, EMBEDDING, rngs=rngs)
        self.mix = nnx.Linear(CONTEXT * EMBEDDING, WIDTH, rngs=rngs)
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.experts = Experts(rule, rngs)
        self.head = nnx.Linear(WIDTH, alphabet, rngs=rngs)

    def __call__(self, windows: jax.Array, balance_weight: float = 0) -> jax.Array:
        """The loss at each window's last character."""
        x = self.mix(self.characters(windows[:, :-1]).reshape(len(windows), -1))
        x, imbalance = self.experts(self.norm(x))
        losses = optax.softmax_cross_entropy_with_integer_labels(self.head(x), windows[:, -1])
        return jnp.mean(losses) + balance_weight * imbalance


def make_model(text: Text, rule: sb.QtRule | None) -> ExpertModel:
    model = ExpertModel(len(text.alphabet), rule, nnx.Rngs(0))
    if rule is None:
        return model
    samebits.jax.quantize_module(model, [replace(rule, module_path="mix|head")])
    return model


@nnx.jit
def take_step(
    model: ExpertModel, optimizer: nnx.Optimizer[ExpertModel], windows: np.ndarray
) -> None:
    optimizer.update(model, nnx.grad(ExpertModel.__call__)(model, windows, _BALANCE_WEIGHT))


def train(model: ExpertModel, text: Text, steps: int) -> Iterator[tuple[int, float]]:
    """Yields the step and the validation loss, ten times."""
    schedule = optax.cosine_onecycle_schedule(steps, 8e-3, pct_start=0.15)
    optimizer = nnx.Optimizer(model, optax.adamw(schedule), wrt=nnx.Param)
    held = jnp.asarray(text.validation_windows(CONTEXT + 1, 8192))
    evaluate = nnx.jit(ExpertModel.__call__)
    rng = np.random.default_rng(0)
    for step in range(1, steps + 1):
        take_step(model, optimizer, text.training_windows(CONTEXT + 1, BATCH, rng))
        if step * 10 % steps < 10:
            yield step, float(evaluate(model, held))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", type=text_argument, help="any text file")
    parser.add_argument("--rule", choices=RULES, default="int8")
    add_steps(parser, STEPS)
    arguments = parser.parse_args()
    model = make_model(arguments.text, RULES[arguments.rule])
    print_losses(train(model, arguments.text, arguments.steps))


if __name__ == "__main__":
    main()

"""Trains a small transformer on the characters of a text file, in PyTorch, and exports it.

python examples/train_characters.py shakespeare.txt --rule int8 --export characters.onnx
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import samebits as sb
import samebits.torch
from training_common import INT4, INT8, NEAREST, Text, add_steps, print_losses, text_argument

CONTEXT, WIDTH, HEADS, BLOCKS, BATCH = 64, 96, 3, 2, 16
STEPS = 1000


# A deliberately narrow range, which clips a third of Gaussian values.
TIGHT = replace(INT8, act_calibration_method="rms,1", weight_calibration_method="rms,1")
# Each rule, and the share of the steps that are taken in float before it applies.
RULES = {
    "float": (None, 0),
    "int8": (INT8, 0),
    "int8-nearest": (NEAREST, 0),
    "int4": (INT4, 0),
    "int4-late": (INT4, 0.7),
    "tight": (TIGHT, 0),
    "tight-unclipped": (replace(TIGHT, clip_gradients=False), 0),
}


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.ReLU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class CharacterModel(nn.Module):
    def __init__(self, alphabet: int) -> None:
        super().__init__()
        self.characters = nn.Embedding(alphabet, WIDTH)
        self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH) * 0.1)
        self.blocks = nn.Sequential(*(Block() for _ in range(BLOCKS)))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, alphabet)
        nn.init.normal_(self.characters.weight, std=0.1)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.characters(ids) + self.positions[: ids.shape[1]]
        return self.head(self.norm(self.blocks(x)))


def make_model(text: Text) -> nn.Module:
    torch.manual_seed(0)
    return CharacterModel(len(text.alphabet))


def loss_of(model: nn.Module, windows: np.ndarray) -> Tensor:
    ids = torch.from_numpy(windows)
    return nn.functional.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())


@torch.no_grad()
def validation_loss(model: nn.Module, text: Text) -> float:
    loss = loss_of(model.eval(), text.validation_windows(CONTEXT + 1, 256))
    model.train()
    return float(loss)


def train(model: nn.Module, text: Text, steps: int, rule_name: str) -> Iterator[tuple[int, float]]:
    """Yields the step and the validation loss, ten times."""
    rule, float_share = RULES[rule_name]
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, steps, pct_start=0.15)
    rng = np.random.default_rng(0)
    for step in range(1, steps + 1):
        if rule is not None and step == round(float_share * steps) + 1:
            # The parameters stay the same objects, so the optimizer carries on.
            samebits.torch.quantize_module(model, [rule])
        optimizer.zero_grad()
        loss_of(model, text.training_windows(CONTEXT + 1, BATCH, rng)).backward()
        optimizer.step()
        schedule.step()
        if step * 10 % steps < 10:
            yield step, validation_loss(model, text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", type=text_argument, help="any text file")
    parser.add_argument("--rule", choices=RULES, default="int8")
    parser.add_argument("--export", type=Path, help="write the model to this ONNX file")
    add_steps(parser, STEPS)
    arguments = parser.parse_args()
    if arguments.export and arguments.rule != "int8":
        parser.error("--export goes with --rule int8")
    model = make_model(arguments.text)
    print_losses(train(model, arguments.text, arguments.steps, arguments.rule))
    if arguments.export:
        ids = torch.from_numpy(arguments.text.validation_windows(CONTEXT, 16))
        samebits.torch.export(model, ids, arguments.export)
        (logits,) = sb.Session(arguments.export).run(None, {"ids": ids})
        agreement = np.mean(logits.argmax(2) == model.eval()(ids).argmax(2).numpy())
        print(f"wrote {arguments.export}; Session agrees on {agreement:.1%} of the predictions")


if __name__ == "__main__":
    main()

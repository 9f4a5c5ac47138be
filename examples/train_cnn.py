"""Trains a CNN on scikit-learn's small handwritten digits, in PyTorch, and exports it.

python examples/train_cnn.py --rule int4 --export digits.onnx
"""

import argparse
import functools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import samebits as sb
import samebits.torch
from training_common import INT4, INT8, add_steps, print_losses

BATCH, STEPS = 64, 300

RULES: dict[str, sb.QtRule | None] = {"float": None} | {
    name: replace(rule, act_static_scale=True, act_calibration_method="minmax")
    for name, rule in (("int8", INT8), ("int4", INT4))
}


@functools.cache
def digits(validation: bool) -> tuple[Tensor, Tensor]:
    """Every fifth image is kept for validation."""
    data = load_digits()
    chosen = (torch.arange(len(data.target)) % 5 == 0) == validation
    images = torch.tensor(data.images, dtype=torch.float32)[:, None] / 16
    return images[chosen], torch.tensor(data.target)[chosen]


def make_model(rule: sb.QtRule | None) -> nn.Module:
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(1, 32, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(64, 64, 3, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Dropout(0.3),
        nn.Linear(64 * 4 * 4, 10),
    )
    return model if rule is None else samebits.torch.quantize_module(model, [rule])


def train(model: nn.Module, steps: int) -> Iterator[tuple[int, float]]:
    """Yields the step and the validation loss, ten times."""
    images, labels = digits(validation=False)
    held_images, held_labels = digits(validation=True)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, steps)
    for step in range(1, steps + 1):
        batch = torch.randint(len(labels), (BATCH,))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model.train()(images[batch]), labels[batch]).backward()
        optimizer.step()
        schedule.step()
        if step * 10 % steps < 10:
            logits = model.eval()(held_images).detach()
            yield step, float(nn.functional.cross_entropy(logits, held_labels))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rule", choices=RULES, default="int8")
    parser.add_argument("--export", type=Path, help="write the model to this ONNX file")
    add_steps(parser, STEPS)
    arguments = parser.parse_args()
    if arguments.export and arguments.rule == "float":
        parser.error("--export goes with --rule int8 or int4")
    model = make_model(RULES[arguments.rule])
    print_losses(train(model, arguments.steps))
    images, labels = digits(validation=True)
    logits = model.eval()(images).detach()
    print(f"validation accuracy {(logits.argmax(1) == labels).float().mean():.1%}")
    if arguments.export:
        samebits.torch.export(model, images, arguments.export, input_names=["images"])
        (shipped,) = sb.Session(arguments.export).run(None, {"images": images})
        verdict = "the same" if shipped.tobytes() == logits.numpy().tobytes() else "other"
        print(f"wrote {arguments.export}; Session gives {verdict} bytes")


if __name__ == "__main__":
    main()

"""What the training examples share: rules, a text file as numbers, options and output."""

import argparse
import time
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

import samebits as sb

# Gradients are rounded stochastically. Rounding to nearest would turn the small ones into 0, and
# most of a softmax's gradients are small.
INT8 = sb.QtRule(
    weight_qtype="int8", act_qtype="int8", bwd_qtype="int8", bwd_stochastic_rounding=True
)
NEAREST = replace(INT8, bwd_stochastic_rounding=False)
INT4 = replace(INT8, weight_qtype="int4", act_qtype="int4")

_FEWEST_CHARACTERS = 1000


class Text:
    """A text file as character ids. The last tenth is kept for validation."""

    def __init__(self, path: Path) -> None:
        characters = np.frombuffer(path.read_text("utf-8").encode("utf-32-le"), np.uint32)
        if len(characters) < _FEWEST_CHARACTERS:
            raise ValueError(f"it has {len(characters)} characters, and needs {_FEWEST_CHARACTERS}")
        self.alphabet, ids = np.unique(characters, return_inverse=True)
        self._training, self._validation = np.split(ids, [len(ids) * 9 // 10])

    def training_windows(self, length: int, count: int, rng: np.random.Generator) -> np.ndarray:
        starts = rng.integers(len(self._training) - length, size=(count, 1))
        return np.asarray(self._training[starts + np.arange(length)])

    def validation_windows(self, length: int, count: int) -> np.ndarray:
        last = len(self._validation) - length
        starts = np.linspace([0], [last], min(count, last + 1), dtype=np.int64)
        return np.asarray(self._validation[starts + np.arange(length)])


def text_argument(path: str) -> Text:
    try:
        return Text(Path(path))
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"cannot use '{path}': {error}") from None


def add_steps(parser: argparse.ArgumentParser, default: int) -> None:
    def steps(text: str) -> int:
        if int(text) < 10:
            raise argparse.ArgumentTypeError(f"it is {text}, and must be at least 10")
        return int(text)

    parser.add_argument("--steps", type=steps, default=default)


def print_losses(losses: Iterable[tuple[int, float]]) -> None:
    start = time.perf_counter()
    for step, loss in losses:
        seconds = time.perf_counter() - start
        print(f"step {step:5}  validation loss {loss:.4f}  {seconds:4.0f} s", flush=True)

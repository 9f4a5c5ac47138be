"""An encoder or a classifier as a function of plain tensors, which PyTorch can export."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from samebits._base.errors import ModelError
from samebits.runtime.session import Session

# The outputs of the classes whose head is exported. Any other class gives its encoder's.
HEADS = {
    "ForSequenceClassification": ["logits"],
    "ForTokenClassification": ["logits"],
    "ForImageClassification": ["logits"],
    "ForImageClassificationWithTeacher": ["logits"],
    "ForQuestionAnswering": ["start_logits", "end_logits"],
}
# An export is traced on one batch and checked on another; these are their texts' lengths.
TRACED, _CHECKED = (7, 4), (5, 9, 3)
# The allowed error over the largest output. Rounding stays far below, and a wrong graph far above.
_TOLERANCE = 1e-2


class Network(torch.nn.Module):
    """Takes and returns plain tensors, in the order of `inputs` and `outputs`."""

    def __init__(
        self, model: Any, inputs: list[str], outputs: list[str], *image_shape: int
    ) -> None:
        super().__init__()
        self.model, self.inputs, self.outputs, self.image_shape = (
            model,
            inputs,
            outputs,
            image_shape,
        )
        self.notes: list[str] = []
        self.eval()

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        named = zip(self.inputs[1:], tensors[1:], strict=True)
        result = self.model(tensors[0], **dict(named))
        if isinstance(result, torch.Tensor):
            return (result,)
        return tuple(result[name] for name in self.outputs)


def example_for(network: Network, lengths: tuple[int, ...]) -> tuple[Any, ...]:
    generator = torch.Generator().manual_seed(0)
    if network.image_shape:
        return (torch.randn((len(lengths), *network.image_shape), generator=generator),)
    config = network.model.config
    positions, ends = torch.arange(max(lengths)), torch.tensor(lengths)[:, None]
    mask = (positions < ends).long()
    ids = torch.randint(config.vocab_size // 2, config.vocab_size, mask.shape, generator=generator)
    # Some heads read the last token, which they find by these two ids.
    for special, where in (("pad", positions >= ends), ("eos", positions == ends - 1)):
        if isinstance(value := getattr(config, f"{special}_token_id", None), int):
            ids[where] = value
    tensors = {"input_ids": ids, "attention_mask": mask, "token_type_ids": positions % 2 * mask}
    return tuple(tensors[name] for name in network.inputs)


def check_export(network: Network, path: Path, tolerance: float = _TOLERANCE) -> None:
    """Tracing can silently freeze a size or a mask, so this runs the export on another batch."""
    example = example_for(network, _CHECKED)
    with torch.no_grad():
        expected = network(*example)
    actual = Session(path).run(None, dict(zip(network.inputs, example, strict=True)))
    for name, ours, tensor in zip(network.outputs, actual, expected, strict=True):
        theirs = tensor.numpy()
        bound = tolerance * np.abs(theirs).max()
        if ours.shape != theirs.shape or not np.abs(ours - theirs).max() <= bound:
            raise ModelError(f"the exported '{name}' differs from PyTorch's, or is not finite")

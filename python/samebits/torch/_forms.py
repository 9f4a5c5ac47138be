"""The forward passes of PyTorch's layers, written in terms of their products.

A form is a mixin that comes before a layer's own class. Before the form comes a mode, which says
how a product is computed: in training, from packed weights, or for calibration or export.
TorchScript can compile the linear and convolutional forms, and Embedding's.
"""

from typing import Any

import torch
from torch import Tensor, nn

from samebits._base.errors import InvalidValueError


class Form:
    op_name = "linear"
    # The parameters that conversion replaces.
    weight_names: tuple[str, ...] = ("weight",)
    # What the float class has.
    weight: Tensor
    bias: Tensor | None

    def matrix(self) -> Tensor:
        """The weight, with its outputs first."""
        return self.weight

    def weight_of(self, matrix: Tensor) -> Tensor:
        """The reverse."""
        return matrix

    # These three are the mode's.
    def _operand(self) -> Tensor:
        raise NotImplementedError

    def _multiply(
        self,
        input: Tensor,
        operand: Tensor,
        bias: Tensor | None,
        window: list[int],
        sizes: Tensor | None = None,
    ) -> Tensor:
        raise NotImplementedError

    def _look_up(self, ids: Tensor) -> Tensor:
        raise NotImplementedError


class LinearForm(Form):
    def forward(self, input: Tensor) -> Tensor:
        no_window: list[int] = []
        return self._multiply(input, self._operand(), self.bias, no_window)


class TransposedLinearForm(LinearForm):
    """Hugging Face's Conv1D, which is a linear layer with its weight as [inputs, outputs]."""

    nf: int

    def matrix(self) -> Tensor:
        return self.weight.t()

    def weight_of(self, matrix: Tensor) -> Tensor:
        return matrix.t()

    def forward(self, x: Tensor) -> Tensor:  # x, as Conv1D names it
        no_window: list[int] = []
        return self._multiply(x, self._operand(), self.bias, no_window)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.nf} outputs, rule={getattr(self, 'rule', None)!r})"


class ConvForm(Form):
    op_name = "conv"
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    padding_mode: str
    _reversed_padding_repeated_twice: list[int]

    def forward(self, input: Tensor) -> Tensor:
        ends = list(self._reversed_padding_repeated_twice)
        if self.padding_mode != "zeros":  # the product adds zeros by itself
            input, ends = nn.functional.pad(input, ends, self.padding_mode), [0] * len(ends)
        window, strides, dilations = [self.groups], list(self.stride), list(self.dilation)
        for axis in range(len(strides)):
            at = len(ends) - 2 - 2 * axis
            window += [strides[axis], dilations[axis], ends[at], ends[at + 1]]
        return self._multiply(input, self._operand(), self.bias, window)


class TransposedConvForm(ConvForm):
    """A convolution of the input with gaps between its pixels, by the filters turned around."""

    kernel_size: tuple[int, ...]
    padding: tuple[int, ...]
    _output_padding: Any

    def weight_of(self, matrix: Tensor) -> Tensor:
        swapped = matrix.unflatten(0, [self.groups, -1]).transpose(1, 2).flatten(0, 1)
        return swapped.flip(list(range(2, matrix.dim())))

    def matrix(self) -> Tensor:
        return self.weight_of(self.weight)

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        kernel, pads = list(self.kernel_size), list(self.padding)
        strides, dilations = list(self.stride), list(self.dilation)
        extra = self._output_padding(
            input, output_size, strides, pads, kernel, len(pads), dilations
        )
        window = [self.groups]
        for axis in range(len(strides)):
            before = (kernel[axis] - 1) * dilations[axis] - pads[axis]
            window += [1, dilations[axis], before, before + extra[axis]]
        return self._multiply(input, self._operand(), self.bias, window + strides)


class TableForm(Form):
    op_name = "embedding"
    padding_idx: int | None
    max_norm: float | None
    norm_type: float

    def forward(self, input: Tensor) -> Tensor:
        return self._look_up(input)


class BagForm(TableForm):
    mode: str
    include_last_offset: bool

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        if input.is_nested:
            raise InvalidValueError("input is a nested tensor; pass its values and its offsets")
        return self._bags(input, offsets, per_sample_weights)

    def _bags(self, input: Tensor, offsets: Tensor | None, weights: Tensor | None) -> Tensor:
        """Sums over a small table, which has a row for each index, and then one for padding."""
        rows = nn.functional.pad(self._look_up(input.flatten()), (0, 0, 0, 1))
        places = torch.arange(input.numel(), dtype=input.dtype, device=input.device)
        places, padding = places.reshape(input.shape), None
        if self.padding_idx is not None:
            places, padding = places.masked_fill(input == self.padding_idx, input.numel()), -1
        return nn.functional.embedding_bag(
            places,
            rows,
            offsets,
            mode=self.mode,
            per_sample_weights=weights,
            include_last_offset=self.include_last_offset,
            padding_idx=padding,
        )


class Part(nn.Module):
    """One of the products of a module that has several. That module holds the float weight."""


class PartForm(Form):
    def forward(
        self, input: Tensor, matrix: Any, bias: Tensor | None = None, sizes: Tensor | None = None
    ) -> Tensor:
        """`matrix` is None once the part is packed."""
        operand = self._operand() if matrix is None else matrix
        return self._multiply(input, operand, bias, [], sizes)

"""The modes of converted layers, which hold codes in the buffer `packed` in place of a weight."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from samebits import _core
from samebits._base.errors import InvalidValueError
from samebits.rules.rule import resolve
from samebits.torch._classes import Mode
from samebits.torch._derivatives import is_transformed
from samebits.torch._engines import as_numpy, for_core
from samebits.torch._packed import opened, packed_weight
from samebits.torch._weight_view import WeightView, refuse_change
from samebits.training.conversion import check_origin, naming
from samebits.training.product import rule_from_text


def is_plain_call(x: Any, bias: Tensor | None = None) -> bool:
    """Whether nothing records or transforms a call, which can then skip PyTorch's dispatcher."""
    return (
        not torch.compiler.is_compiling()
        and type(x) is Tensor
        and x.dtype == torch.float32
        and x.is_cpu
        and (bias is None or bias.dtype == torch.float32)
        and not (torch.is_grad_enabled() and (x.requires_grad or getattr(bias, "requires_grad", 0)))
        and not (torch.jit.is_tracing() or is_transformed() or torch.is_autocast_enabled("cpu"))
        and torch._C._len_torch_dispatch_stack() == 0
    )


def _plain_product(x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor | None:
    # A mode would be called for each look at a tensor, which takes longer than a small product.
    with torch._C.DisableTorchFunction():
        if not is_plain_call(x, bias):
            return None
        return torch.from_numpy(opened(packed, x)[0].linear(for_core(x), for_core(bias)))


class _Converted(Mode):
    """Stands in for the parameters that are gone."""

    _parameters: dict[str, Any]

    def _weight(self, name: str, matrix_of: Callable[[Any], Tensor]) -> Tensor:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_gone_names", ()):
            return super().__getattr__(name)  # type: ignore[misc]
        like = self._weight(name, PackedLayer.blank_matrix)
        label = f"the {name} of this {self.float_class.__name__}"
        device = next(self.buffers()).device
        return WeightView(
            label, lambda: self._weight(name, lambda x: x.float_matrix()), like, device
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in vars(self).get("_gone_names", ()):
            super().__setattr__(name, value)
        elif not isinstance(value, WeightView):  # transformers ties weights that are tied already
            raise refuse_change(f"the {name} of this {self.float_class.__name__}")


class PackedCompound(_Converted):
    prefix = "Packed"

    def _operands(self) -> Mapping[str, Tensor]:
        return {}

    def _weight(self, name: str, matrix_of: Callable[[Any], Tensor]) -> Tensor:
        return self.weight_from(name, lambda part: matrix_of(self.parts[part]))

    def _init_flat_weights(self) -> None:
        """A recurrent layer keeps a list of its parameters for cuDNN."""
        self._flat_weights = self._flat_weight_refs = [None] * len(self._flat_weights_names)


class PackedLayer(_Converted):
    """The mode of a product whose weight is a stored layer. TorchScript can compile it."""

    prefix = "Packed"
    packed: Tensor
    # An empty tensor of the model's dtype.
    _like: Tensor
    # The float matrix's.
    _shape: list[int]
    _origin: str

    def hold(self, packed: Tensor, matrix: Tensor, origin: str) -> None:
        self.register_buffer("packed", packed)
        self.register_buffer("_like", torch.empty(0, dtype=matrix.dtype, device="cpu"), False)
        self._shape, self._origin = list(matrix.shape), origin
        self.rule = rule_from_text(origin)

    def stored(self) -> Tensor:
        """The bytes of the layer that runs."""
        return self.packed

    def blank_matrix(self) -> Tensor:
        return torch.empty(self._shape, dtype=self._like.dtype, device="meta")

    def float_matrix(self) -> Tensor:
        shape = self._shape
        if self.op_name != "conv":
            return packed_weight(self.stored(), shape).to(self._like.dtype)
        filters = packed_weight(self.stored(), [shape[0], *shape[2:], shape[1]])
        return filters.movedim(-1, 1).to(self._like.dtype)

    def _weight(self, name: str, matrix_of: Callable[[Any], Tensor]) -> Tensor:
        return self.weight_of(matrix_of(self))

    def _operand(self) -> Tensor:
        return self.packed

    def _multiply(
        self,
        input: Tensor,
        operand: Tensor,
        bias: Tensor | None,
        window: list[int],
        sizes: Tensor | None = None,
    ) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only such a block)
            if not window and sizes is None and not torch.compiler.is_compiling():
                output = _plain_product(input, operand, bias)
                if output is not None:
                    return output
        return torch.ops.samebits.packed_layer(input, operand, bias, self._shape, window, sizes)

    def _look_up(self, ids: Tensor) -> Tensor:
        return torch.ops.samebits.packed_rows(ids, self.packed, self._shape[1]).to(self._like.dtype)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """The number of bytes may differ, since it depends on the cures that a layer got."""
        given = state.get(prefix + "packed")
        if isinstance(given, Tensor) and given.shape != self.packed.shape:
            self.packed = torch.empty_like(given, device=self.packed.device)
        super()._load_from_state_dict(state, prefix, *rest)  # type: ignore[misc]

    def extra_repr(self) -> str:
        own = super().extra_repr()  # type: ignore[misc]
        return f"{own}{', ' if own else ''}rule={self.rule!r}"


class ScaledLayer(PackedLayer):
    """A linear layer whose scales train: those of each input, and mostly those of each output."""

    prefix = "Scaled"
    input_gain: Tensor
    output_gain: Tensor | None

    def add_gains(self) -> None:
        outputs, inputs = self._shape
        format = resolve(self.rule).weight_qtype
        self.input_gain = nn.Parameter(torch.ones(inputs, dtype=torch.float32, device="cpu"))
        gain = nn.Parameter(torch.ones(outputs, dtype=torch.float32, device="cpu"))
        self.register_parameter("output_gain", gain if format and not format.has_blocks else None)

    def stored(self) -> Tensor:
        """The gains are folded into the scales, so a file has neither more bytes nor other bits."""
        gains: list[Any] = [
            x if x is None else as_numpy(x.float()) for x in (self.input_gain, self.output_gain)
        ]
        key = [x if x is None else x.tobytes() for x in (as_numpy(self.packed)[:32], *gains)]
        if vars(self).get("_folded", [None])[0] != key:
            folded = _core.StoredLayer(as_numpy(self.packed)).rescaled(*gains)
            self._folded = key, torch.from_numpy(folded)
        return self._folded[1]

    def _operand(self) -> Tensor:
        return self.stored()

    def _multiply(
        self,
        input: Tensor,
        operand: Tensor,
        bias: Tensor | None,
        window: list[int],
        sizes: Tensor | None = None,
    ) -> Tensor:
        """Each ratio is exactly 1, and is there only to carry a gain's gradient."""
        inputs, outputs = self.input_gain, self.output_gain
        if not torch.is_grad_enabled():
            return super()._multiply(input, operand, bias, window)
        y = super()._multiply(
            input * (inputs / inputs.detach()).to(input.dtype), operand, bias, window
        )
        if outputs is None:
            return y
        product = (y if bias is None else y - bias).detach()
        return torch.addcmul(y, product, (outputs / outputs.detach() - 1).to(y.dtype))


class RowwiseTable(PackedLayer):
    """The mode of a table that pack_rowwise has packed, each row with a range of its own."""

    prefix = "Rowwise"
    bits: Tensor
    _bits: int

    def hold_rows(self, packed: Tensor, matrix: Tensor, bits: int) -> None:
        self.hold(packed, matrix, rowwise_origin(bits))
        self.register_buffer("bits", torch.tensor(bits, device="cpu"))
        self._bits = bits

    def float_matrix(self) -> Tensor:
        return self._look_up(torch.arange(self._shape[0], device="cpu"))

    def _look_up(self, ids: Tensor) -> Tensor:
        rows = torch.ops.samebits.rowwise_rows(ids, self.packed, self._shape[1], self._bits)
        return rows.to(self._like.dtype)

    def _bags(self, input: Tensor, offsets: Tensor | None, weights: Tensor | None) -> Tensor:
        has_gradient = weights is not None and weights.requires_grad
        if (
            self.mode == "max"
            or self.padding_idx is not None
            or has_gradient
            or offsets is None
            or input.ndim != 1
        ):
            return super()._bags(input, offsets, weights)  # type: ignore[misc]
        table = self.packed, self._shape[1], self._bits
        options = offsets, weights, self.mode, self.include_last_offset
        return torch.ops.samebits.rowwise_bags(input, *table, *options).to(self._like.dtype)


def rowwise_origin(bits: int) -> str:
    return f'{{"weight_qtype": "uint{bits}", "weight_calibration_method": "minmax"}}'


def origin_in(
    name: str, state: Mapping[str, Any], prefix: str, matrix: Tensor, is_conv: bool
) -> str:
    """The rule of a layer in a state dictionary, which must be whole and stand for this matrix."""
    packed, shape = state[prefix + "packed"], list(matrix.shape)
    with naming(name, "load"):
        if (
            not isinstance(packed, Tensor)
            or packed.dtype != torch.uint8
            or packed.ndim not in (1, 2)
        ):
            raise InvalidValueError("its entry 'packed' must be a tensor of uint8 with 1 or 2 axes")
        if prefix + "bits" in state:
            bits = int(state[prefix + "bits"])
            origin, found = (
                rowwise_origin(bits),
                [len(packed), _core.unpack_rowwise(as_numpy(packed[:1]), bits).shape[1]],
            )
        else:
            layers = [_core.StoredLayer(x) for x in np.atleast_2d(as_numpy(packed))]
            origin, own = layers[0].origin, layers[0].shape
            found = (
                [own[0], own[-1], *own[1:-1]]
                if is_conv
                else [len(layers)] * (packed.ndim - 1) + own
            )
        if found != shape:
            raise InvalidValueError(
                f"its weight has the shape {found}, and the model's has {shape}"
            )
    return origin


def check_state(model: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
    """A hook that runs before anything is loaded, so that a wrong state changes nothing."""
    for name, module in model.named_modules(prefix=prefix.removesuffix(".")):
        own = f"{name}." if name else ""
        is_packed = isinstance(module, PackedLayer)
        if is_packed and own + "packed" in state:
            found = origin_in(name, state, own, module.blank_matrix(), module.op_name == "conv")
            check_origin(name, found, module._origin)
        elif own + "packed" in state and "packed" not in module.state_dict(keep_vars=True):
            raise InvalidValueError(
                f"the state dictionary has {name!r} converted, and the model has it in float; "
                "convert a float model with state_dict= to take the stored rules"
            )
        elif any(own + key in state for key in vars(module).get("_gone_names", ())) or (
            is_packed and own + "_packed_params.dtype" in state
        ):
            raise InvalidValueError(
                f"the state dictionary has {name!r} in float or from torch.ao, and the model has "
                "it converted; pass that dictionary to convert(float_model, state_dict=...)"
            )

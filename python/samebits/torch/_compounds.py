"""The forms of the modules that have several products: attention, recurrent layers and experts."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence

from samebits._base.errors import InvalidValueError

# From a part's name and its input, and for experts the groups' sizes, to the part's output.
Multiply = Callable[..., Tensor]


class Compound:
    """A mixin that comes before a module's own class. The submodule `parts` has its products."""

    op_name: str
    parts: nn.ModuleDict

    @staticmethod
    def names_of(module: Any) -> Sequence[str]:
        """The parameters that conversion replaces."""
        raise NotImplementedError

    @classmethod
    def matrices_of(cls, module: Any) -> dict[str, Tensor]:
        """Each part's weight, with its outputs first."""
        return {name: getattr(module, name) for name in cls.names_of(module)}

    def weight_from(self, name: str, matrix_of: Callable[[str], Tensor]) -> Tensor:
        """The reverse."""
        return matrix_of(name)

    @classmethod
    def biases_of(cls, module: Any) -> dict[str, Tensor | None]:
        names = cls.names_of(module)
        return {name: getattr(module, name.replace("weight", "bias"), None) for name in names}

    def _operands(self) -> Mapping[str, Tensor]:
        return self.matrices_of(self)

    def _multiplier(self) -> Multiply:
        matrices, biases = self._operands(), self.biases_of(self)

        def multiply(name: str, x: Tensor, sizes: Tensor | None = None) -> Any:
            return self.parts[name](x, matrices.get(name), biases.get(name), sizes)

        return multiply


class AttentionForm(Compound):
    """MultiheadAttention. Its out_proj is a linear layer of its own."""

    op_name = "attention"
    _PARTS = ("query", "key", "value")

    @staticmethod
    def names_of(module: Any) -> Sequence[str]:
        if module._qkv_same_embed_dim:
            return ["in_proj_weight"]
        return ["q_proj_weight", "k_proj_weight", "v_proj_weight"]

    @classmethod
    def matrices_of(cls, module: Any) -> dict[str, Tensor]:
        weights = list(super().matrices_of(module).values())
        thirds = weights[0].chunk(3) if len(weights) == 1 else weights
        return dict(zip(cls._PARTS, thirds, strict=True))

    def weight_from(self, name: str, matrix_of: Callable[[str], Tensor]) -> Tensor:
        is_joined = name == "in_proj_weight"
        return torch.cat([matrix_of(x) for x in self._PARTS if is_joined or x[0] == name[0]])

    @classmethod
    def biases_of(cls, module: Any) -> dict[str, Tensor | None]:
        bias = module.in_proj_bias
        return {} if bias is None else dict(zip(cls._PARTS, bias.chunk(3), strict=True))

    def _mask(self: Any, attn_mask: Any, padding: Any, query: Tensor, keys: int) -> Tensor | None:
        """What is added to the scores, which are [batch, heads, queries, keys]."""
        batch, heads, queries, _ = query.shape
        masks = []
        for name, mask, shapes, shape in (
            (
                "attn_mask",
                attn_mask,
                [(queries, keys), (batch * heads, queries, keys)],
                (-1, heads if attn_mask is not None and attn_mask.ndim == 3 else 1, queries, keys),
            ),
            ("key_padding_mask", padding, [(batch, keys)], (batch, 1, 1, keys)),
        ):
            if mask is None:
                continue
            if tuple(mask.shape) not in shapes:
                wanted = " or ".join(map(str, shapes))
                raise InvalidValueError(
                    f"{name} has shape {tuple(mask.shape)}; it must be {wanted}"
                )
            if not mask.is_floating_point():
                mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(mask, -math.inf)
            masks.append(mask.reshape(shape).to(query.dtype))
        added_keys = (self.bias_k is not None) + self.add_zero_attn
        return functional.pad(sum(masks[1:], masks[0]), (0, added_keys)) if masks else None

    def _heads(self: Any, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The query, key and value, each as [batch, heads, tokens, size]."""
        multiply, results = self._multiplier(), []
        extras = None, self.bias_k, self.bias_v
        for name, x, extra in zip(self._PARTS, inputs, extras, strict=True):
            y = multiply(name, x)
            y = y.unsqueeze(0) if y.ndim == 2 else y if self.batch_first else y.transpose(0, 1)
            if extra is not None:
                y = torch.cat([y, extra.expand(y.shape[0], 1, -1).to(y.dtype)], 1)
            if self.add_zero_attn and name != "query":
                y = functional.pad(y, (0, 0, 0, 1))
            results.append(y.unflatten(2, (self.num_heads, self.head_dim)).transpose(1, 2))
        return results

    def forward(
        self: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if is_causal and attn_mask is None:
            raise InvalidValueError("is_causal is a hint about attn_mask, which must be given too")
        is_batched = query.ndim == 3
        if key_padding_mask is not None and not is_batched:
            key_padding_mask = key_padding_mask.unsqueeze(0)
        q, k, v = self._heads((query, key, value))
        keys = key.shape[1 if is_batched and self.batch_first else 0]
        mask = self._mask(attn_mask, key_padding_mask, q, keys)
        dropout, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            scores = q @ k.mT / math.sqrt(self.head_dim)
            weights = functional.dropout(
                (scores if mask is None else scores + mask).softmax(-1), dropout
            )
            attended = weights @ v
            weights = weights.mean(1) if average_attn_weights else weights
        else:
            attended = functional.scaled_dot_product_attention(q, k, v, mask, dropout)
        output = self.out_proj(attended.transpose(1, 2).flatten(2))
        if not is_batched:
            return output[0], None if weights is None else weights[0]
        return output if self.batch_first else output.transpose(0, 1), weights


def _step(mode: str, new: Tensor, old: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    """One step of a cell, from the products of its input and of its hidden state."""
    if mode == "LSTM":
        admit, forget, candidate, emit = (new + old).chunk(4, -1)
        cell = forget.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
        return [emit.sigmoid() * cell.tanh(), cell]
    if mode == "GRU":
        size = state[0].shape[-1]
        reset, keep = (new[..., : 2 * size] + old[..., : 2 * size]).sigmoid().chunk(2, -1)
        candidate = (new[..., 2 * size :] + reset * old[..., 2 * size :]).tanh()
        return [candidate + keep * (state[0] - candidate)]
    return [(new + old).relu() if mode.lower().endswith("relu") else (new + old).tanh()]


def _as_state(hx: Any, shapes: Sequence[tuple[int, ...]], like: Tensor) -> list[Tensor]:
    if hx is None:
        return [like.new_zeros(shape) for shape in shapes]
    state = [hx] if isinstance(hx, Tensor) else list(hx)
    if (given := [tuple(x.shape) for x in state]) != list(shapes):
        raise InvalidValueError(f"the hidden state has the shapes {given}; they must be {shapes}")
    return state


class CellForm(Compound):
    op_name = "recurrent"

    @staticmethod
    def names_of(module: Any) -> Sequence[str]:
        return ["weight_ih", "weight_hh"]

    def forward(self: Any, input: Tensor, hx: Any = None) -> Any:
        mode = "LSTM" if isinstance(self, nn.LSTMCell) else getattr(self, "nonlinearity", "GRU")
        shapes = [(*input.shape[:-1], self.hidden_size)] * (2 if mode == "LSTM" else 1)
        multiply, state = self._multiplier(), _as_state(hx, shapes, input)
        new = multiply("weight_ih", input)
        state = _step(mode, new, multiply("weight_hh", state[0]), state)
        return tuple(state) if mode == "LSTM" else state[0]


class RecurrentForm(Compound):
    """LSTM, GRU and RNN."""

    op_name = "recurrent"

    @staticmethod
    def names_of(module: Any) -> Sequence[str]:
        return [name for name in module._flat_weights_names if name.startswith("weight")]

    def _sweep(
        self: Any, suffix: str, x: Tensor, sizes: Sequence[int] | None, state: list[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """x is [steps, batch, size], or with `sizes` the data of a PackedSequence."""
        multiply = self._multiplier()
        products = multiply(f"weight_ih{suffix}", x)
        order = -1 if suffix.endswith("reverse") else 1
        outputs = []
        for new in (products.unbind() if sizes is None else products.split(sizes))[::order]:
            # The sequences that have ended, or have not begun, keep their state.
            active = state if sizes is None else [part[: len(new)] for part in state]
            active = _step(self.mode, new, multiply(f"weight_hh{suffix}", active[0]), active)
            if self.proj_size > 0:
                active[0] = multiply(f"weight_hr{suffix}", active[0])
            outputs.append(active[0])
            pairs = zip(active, state, strict=True)
            state = active if sizes is None else [torch.cat([a, b[len(a) :]]) for a, b in pairs]
        return (torch.stack if sizes is None else torch.cat)(outputs[::order]), state

    def _layers(
        self: Any, x: Tensor, sizes: Sequence[int] | None, state: list[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        ends: list[list[Tensor]] = []
        for layer in range(self.num_layers):
            outputs = []
            for direction in ("", "_reverse")[: 1 + self.bidirectional]:
                start = [part[len(ends)] for part in state]
                output, end = self._sweep(f"_l{layer}{direction}", x, sizes, start)
                outputs.append(output)
                ends.append(end)
            is_inner = layer + 1 < self.num_layers
            x = functional.dropout(torch.cat(outputs, -1), self.dropout, self.training and is_inner)
        return x, [torch.stack(parts) for parts in zip(*ends, strict=True)]

    def forward(self: Any, input: Any, hx: Any = None) -> tuple[Any, Any]:
        is_packed = isinstance(input, PackedSequence)
        x, sizes = (input.data, input.batch_sizes.tolist()) if is_packed else (input, None)
        if not is_packed and (
            x.ndim not in (2, 3) or x.shape[x.ndim == 3 and self.batch_first] == 0
        ):
            raise InvalidValueError(
                f"the input has shape {tuple(x.shape)}; it must have 2 or 3 axes, and some steps"
            )
        is_swapped = not is_packed and x.ndim == 3 and self.batch_first
        x = x.transpose(0, 1) if is_swapped else x
        lead = (
            self.num_layers * (1 + self.bidirectional),
            *(sizes[:1] if sizes else x.shape[1:-1]),
        )
        widths = [self.proj_size or self.hidden_size, *[self.hidden_size] * (self.mode == "LSTM")]
        state = _as_state(hx, [(*lead, width) for width in widths], x)
        is_sorted = not is_packed or input.sorted_indices is None
        state = state if is_sorted else [part[:, input.sorted_indices] for part in state]
        x, state = self._layers(x, sizes, state)
        state = state if is_sorted else [part[:, input.unsorted_indices] for part in state]
        output = input._replace(data=x) if is_packed else x.transpose(0, 1) if is_swapped else x
        return output, tuple(state) if self.mode == "LSTM" else state[0]


class ExpertsForm(Compound):
    """The stacked experts of a mixture in transformers, which all describe themselves alike."""

    op_name = "ragged_dot"
    MARKS = ("has_gate", "has_bias", "is_transposed", "num_experts", "down_proj", "_apply_gate")

    @staticmethod
    def names_of(module: Any) -> Sequence[str]:
        return ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]

    @classmethod
    def matrices_of(cls, module: Any) -> dict[str, Tensor]:
        weights = super().matrices_of(module)
        return {name: x.mT if module.is_transposed else x for name, x in weights.items()}

    def weight_from(self: Any, name: str, matrix_of: Callable[[str], Tensor]) -> Tensor:
        return matrix_of(name).mT if self.is_transposed else matrix_of(name)

    @classmethod
    def biases_of(cls, module: Any) -> dict[str, Tensor | None]:
        return {}  # each row's expert has its own, which forward adds

    def forward(
        self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        if getattr(self, "_is_expert_parallel", False):
            raise InvalidValueError("quantized experts cannot be spread over several ranks")
        multiply, (tokens, chosen) = self._multiplier(), top_k_index.shape
        # Each expert's rows follow each other, in the order of their tokens.
        owners = top_k_index.reshape(-1, 1) == torch.arange(
            self.num_experts, device=top_k_index.device
        )
        counts = owners.long().cumsum(0)
        sizes = owners.long().sum(0)
        places = ((sizes.cumsum(0) - sizes + counts - 1) * owners).sum(1)
        order = torch.zeros_like(places).scatter(
            0, places, torch.arange(places.shape[0], device=places.device)
        )
        experts = top_k_index.reshape(-1)[order]

        def project(name: str, x: Tensor) -> Tensor:
            y = multiply(name, x, sizes)
            return y + getattr(self, f"{name}_bias")[experts] if self.has_bias else y

        first, second = self.names_of(self)
        inner = project(first, hidden_states[order // chosen])
        rows = project(second, self._apply_gate(inner) if self.has_gate else self.act_fn(inner))
        if getattr(self, "has_post_expert_norm", False):
            rows = self._apply_post_expert_norm(rows, experts)
        weighted = rows[places].reshape(tokens, chosen, -1) * top_k_weights.unsqueeze(-1)
        return weighted.sum(1).to(hidden_states.dtype)

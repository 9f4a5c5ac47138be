"""Writes a language model of transformers, with its cache."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from samebits import _core
from samebits._base.errors import InvalidValueError
from samebits.models.architectures.architecture import Decoder
from samebits.models.decoder import HEAD, DecoderLayers
from samebits.models.layers import ONNX_FLOAT32, Value
from samebits.models.weights import Weights
from samebits.torch._classes import restoring
from samebits.torch._converted import RowwiseTable
from samebits.torch._engines import as_numpy
from samebits.torch._export_traced import export_traced
from samebits.torch._stand_ins import exported_products, rowwise_parts


def _adapters_of(name: str, module: Any) -> list[tuple[Tensor, Tensor, float]]:
    """Each active adapter's two matrices and its factor."""
    if hasattr(module, "lora"):
        return [(module.lora_A.weight, module.lora_B.weight, module.lora.scale)]
    if not hasattr(module, "base_layer") or module.disable_adapters or module.merged:
        return []
    active = [key for key in module.active_adapters if key in getattr(module, "lora_A", ())]
    is_plain = all(module.lora_B[key].bias is None for key in active)
    if not active or not is_plain or module.lora_variant:
        raise InvalidValueError(
            f"cannot export the layer {name!r}: its adapter is no plain LoRA; call merge_lora first"
        )
    return [(module.lora_A[x].weight, module.lora_B[x].weight, module.scaling[x]) for x in active]


class _TrainedLayers(DecoderLayers):
    """Takes each layer from the module of its name. A tied table is stored once all the same."""

    def __init__(self, graph: _core.Graph, model: nn.Module) -> None:
        self._model, self._writer = model, _core.LayerWriter()
        self._products = exported_products(model)
        copies = {
            f"{name}.{key}": parameter
            for name, module in model.named_modules()
            if hasattr(module, "modules_to_save")
            for key, parameter in self._base(name).named_parameters()
        }
        floats = dict(model.named_parameters(remove_duplicate=False)) | copies
        tensors = {
            name.replace(".base_layer", ""): _core.from_floats(as_numpy(parameter.float()))
            for name, parameter in floats.items()
        }
        super().__init__(graph, Weights(tensors), generates=True)

    def _base(self, name: str) -> Any:
        """The layer that computes, inside any wrapper of peft's."""
        module = self._model.get_submodule(name)
        if hasattr(module, "modules_to_save") and not module.disable_adapters:
            return module.modules_to_save[module.active_adapters[0]]
        return getattr(module, "base_layer", getattr(module, "original_module", module))

    def _quantized(self, name: str, x: Value) -> Value | None:
        product = self._products.get(self._base(name))
        if product is None:
            return None
        product.name = name
        return self._writer.emit(self.graph, product.use(), x)

    def linear(
        self, module: str, x: Value, is_transposed: bool = True, has_bias: bool = True
    ) -> Value:
        y = self._quantized(module, x)
        y = super().linear(module, x, is_transposed) if y is None else y
        for down, up, factor in _adapters_of(module, self._model.get_submodule(module)):
            name = f"{module}.lora"
            inner = self.op("MatMul", x, as_numpy(down.T.float()), name=f"{name}_A")
            inner = self.op("Mul", inner, np.array(factor, np.float32))
            y = self.op(
                "Add", y, self.op("MatMul", inner, as_numpy(up.T.float()), name=f"{name}_B")
            )
        return y

    def embedding(self, module: str, ids: Value) -> Value:
        _adapters_of(module, self._model.get_submodule(module))
        if isinstance(table := self._base(module), RowwiseTable):
            codes, scale, offset = (
                self.op("Gather", as_numpy(x), ids) for x in rowwise_parts(table)
            )
            return self.op(
                "Add", self.op("Mul", self.op("Cast", codes, to=ONNX_FLOAT32), scale), offset
            )
        rows = self._quantized(module, ids)
        return super().embedding(module, ids) if rows is None else rows

    def token_embedding(self, module: str, is_tied: bool) -> Value:
        return self.embedding(module, self.ids)

    def head(self, hidden: Value) -> Value:
        return self.linear(HEAD, hidden)


def export_built(model: nn.Module, architecture: Decoder, path: Path) -> None:
    """With samebits' own graph of the architecture, which needs no tracing."""
    graph = _core.Graph()
    with restoring(model):
        architecture.add_language_model(_TrainedLayers(graph, model))
        graph.write(path)


class _WithCache(nn.Module):
    """Has the inputs and outputs of Optimum's decoders."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor, mask: Tensor, positions: Tensor, past: list[Tensor]) -> Any:
        from transformers import DynamicCache

        # Without a configuration, a cache keeps all tokens, and a window is only in the mask.
        cache = DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        options = {"attention_mask": mask, "position_ids": positions, "past_key_values": cache}
        logits = self.model(ids, use_cache=True, **options).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def export_with_cache(model: Any, path: Path) -> None:
    """For any other architecture, by tracing."""
    batch, earlier, tokens = 2, 5, 3
    network, ids = _WithCache(model), torch.ones(batch, earlier + tokens, dtype=torch.int64)
    positions = ids.cumsum(1) - 1
    with restoring(model), torch.no_grad():
        _, *past = network.eval()(ids[:, :earlier], ids[:, :earlier], positions[:, :earlier], [])
    free = torch.export.Dim.AUTO
    ports = [f"{index // 2}.{('key', 'value')[index % 2]}" for index in range(len(past))]
    export_traced(
        network,
        (ids[:, earlier:].clone(), ids, positions[:, earlier:].clone(), past),
        path,
        (*[{0: free, 1: free}] * 3, [{0: free, 2: free}] * len(past)),
        input_names=[
            "input_ids",
            "attention_mask",
            "position_ids",
            *(f"past_key_values.{x}" for x in ports),
        ],
        output_names=["logits", *(f"present.{port}" for port in ports)],
    )

"""Low-rank adapters in float, beside layers that may be quantized or converted (QLoRA)."""

from typing import Any

import torch
from torch import Tensor, nn

from samebits import _core
from samebits._base.errors import InvalidValueError, check_type
from samebits.torch._classes import Layer, avoid_fused_paths, find_layers, float_class
from samebits.torch._converted import PackedLayer
from samebits.torch._engines import as_numpy
from samebits.torch._forms import LinearForm
from samebits.torch._modules import Model
from samebits.training.lora import LoraSettings


def _add_adapter(layer: Any, arguments: Any, keywords: Any, output: Tensor) -> Tensor:
    x = next(iter(arguments or keywords.values()))
    x = nn.functional.dropout(x.to(layer.lora_A.weight.dtype), layer.lora.dropout, layer.training)
    return output + layer.lora_B(layer.lora_A(x) * layer.lora.scale).to(output.dtype)


def _can_take_adapter(layer: Layer) -> bool:
    """A float attention reads its out_proj's weight without calling it."""
    return issubclass(layer.form, LinearForm) and layer.op == "linear"


def add_lora(
    model: Model, module_path: str = ".*", rank: int = 8, alpha: float = 16, *, dropout: float = 0
) -> Model:
    """Adds adapters to the linear layers whose whole name matches, and freezes all else.

    A layer then gives base(x) + lora_B(lora_A(x)) * alpha / rank. The adapters are float32, and
    have the names that peft saves. The model is changed in place and returned.
    """
    check_type("model", model, nn.Module, "a torch.nn.Module")
    settings = LoraSettings(rank, alpha, dropout)
    linear = {layer.name: layer for layer in find_layers(model) if _can_take_adapter(layer)}
    names = settings.choose(module_path, list(linear))
    for name in names:
        if hasattr(linear[name].module, "lora_A") or name.endswith("base_layer"):
            raise InvalidValueError(f"'{name}' has an adapter already; call merge_lora first")
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("lora_" in name)
    for layer in map(linear.__getitem__, names):
        module, weight = layer.module, layer.module.weight
        outputs, inputs = layer.matrix_of(torch.empty(weight.shape, device="meta")).shape
        options = {"bias": False, "device": weight.device, "dtype": torch.float32}
        module.lora = settings
        module.lora_A = nn.Linear(inputs, settings.rank, **options)
        module.lora_B = nn.Linear(settings.rank, outputs, **options)
        nn.init.zeros_(module.lora_B.weight)
        module.register_forward_hook(_add_adapter, with_kwargs=True)
    avoid_fused_paths(model)
    return model


def _to_float(module: Any) -> None:
    """Makes a converted layer a float one, with the values that its codes have."""
    weight = module.weight_of(module.float_matrix()).contiguous()
    if module.op_name != "embedding":
        offsets = torch.from_numpy(_core.StoredLayer(as_numpy(module.stored())).offsets())
        if offsets.any():
            bias = offsets if module.bias is None else offsets + module.bias
            module.bias = nn.Parameter(bias.to(weight.dtype), requires_grad=False)
    module.__class__ = float_class(type(module))
    for name in ("packed", "bits", "_like", "input_gain", "output_gain"):
        module._buffers.pop(name, None)
        module._parameters.pop(name, None)
    for name in (
        "_gone_names",
        "_shape",
        "_origin",
        "_folded",
        "_bits",
        "rule",
        "_tied_weights_keys",
    ):
        vars(module).pop(name, None)
    module.weight = nn.Parameter(weight, requires_grad=False)


def _merge(layer: Layer) -> None:
    module = layer.module
    change = module.lora_B.weight @ module.lora_A.weight * module.lora.scale
    # A new parameter, so that a table which was tied to this one stays as it is.
    weight = module.weight + layer.matrix_of(change).to(module.weight.device)
    module.weight = nn.Parameter(weight.to(module.weight.dtype), module.weight.requires_grad)
    del module.lora, module.lora_A, module.lora_B
    for key in [key for key, hook in module._forward_hooks.items() if hook is _add_adapter]:
        del module._forward_hooks[key], module._forward_hooks_with_kwargs[key]


@torch.no_grad()
def merge_lora(model: nn.Module) -> Any:
    """Adds each adapter of `add_lora` or of peft to its layer's weight, and returns the model.

    A converted layer becomes a float one, since rounding to its old codes would undo most of a
    small change. Call `calibrate` and `convert` to quantize it again. peft's wrapper is taken off.
    """
    check_type("model", model, nn.Module, "a torch.nn.Module")
    layers = find_layers(model)
    own = [layer for layer in layers if hasattr(layer.module, "lora")]
    wrapped = [layer for layer in layers if layer.name.endswith("base_layer")]
    if not own and not (wrapped and hasattr(model, "merge_and_unload")):
        raise InvalidValueError(
            "the model has no adapter to merge; it must come from add_lora or peft"
        )
    for layer in own:
        if not isinstance(layer.module, PackedLayer) and "weight" not in layer.module._parameters:
            raise InvalidValueError(
                f"the weight of '{layer.name}' is computed, so nothing can be added to it"
            )
    head = getattr(model, "get_output_embeddings", lambda: None)()
    for layer in own + wrapped:
        if isinstance(layer.module, PackedLayer):
            _to_float(layer.module)
        if layer.module is head:
            model.config.tie_word_embeddings = False
    for layer in own:
        _merge(layer)
    return model.merge_and_unload() if wrapped else model

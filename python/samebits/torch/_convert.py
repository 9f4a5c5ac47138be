"""convert: puts packed weights in the place of a model's float ones."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from samebits._base.errors import InvalidValueError, check_type
from samebits.rules.rule import QtRule, some_names
from samebits.tensor.qtensor import QTensor
from samebits.tensor.tables import pack_rowwise
from samebits.torch._calibrate import KEPT, replayed
from samebits.torch._classes import (
    Layer,
    Mode,
    avoid_fused_paths,
    changed_class,
    count_parameters,
    describe_modules,
    find_layers,
    float_class,
    restoring,
    set_mode,
)
from samebits.torch._converted import (
    PackedCompound,
    PackedLayer,
    RowwiseTable,
    ScaledLayer,
    check_state,
    origin_in,
)
from samebits.torch._float_kernels import use_float_kernels
from samebits.torch._forms import LinearForm
from samebits.torch._modules import Model, drop_rule, is_converted
from samebits.torch._sites import Place, float_matrices, frozen_sites, make_sites
from samebits.torch._torch_ao import fit_to_model, from_torch_ao, import_weights
from samebits.training.conversion import (
    NOTHING_TO_CONVERT,
    Site,
    naming,
    origin_of,
    report_conversion,
    round_anew,
)
from samebits.training.layers import Choice

_ROWWISE_BITS = {"uint8": 8, "uint4": 4, "uint2": 2}


class _Codes(NamedTuple):
    packed: Tensor
    origin: str
    # Set for a table of pack_rowwise.
    bits: int = 0


def _rowwise(layer: Layer, site: Site, tied: int) -> _Codes | None:
    """A table of unsigned codes takes PyTorch's format, in which each row's offset is a float."""
    rule, bits = site.rule, _ROWWISE_BITS.get(site.rule.weight_qtype or "")
    if layer.op != "embedding" or not bits or rule.tile_size or rule.rotate or tied > 1:
        return None
    method = "minmax" if rule.weight_calibration_method == "minmax" else "best"
    with naming(site.name):
        return _Codes(torch.from_numpy(pack_rowwise(site.read()[0], bits, method)), "", bits)


def _codes_of(sites: Mapping[Place, Site]) -> dict[Place, _Codes]:
    tensors = {site: torch.from_numpy(site.stacked()) for site in set(sites.values())}
    singles = {site: stack[0].clone() for site, stack in tensors.items() if len(stack) == 1}
    return {
        (layer, part): _Codes(
            tensors[site] if layer.op == "ragged_dot" else singles[site], origin_of(site.rule)
        )
        for (layer, part), site in sites.items()
    }


def _rounded_codes(model: nn.Module, layers: Sequence[tuple[Layer, QtRule]]) -> dict[Place, _Codes]:
    sites = make_sites(layers, "convert")
    uses = Counter(sites.values())
    tables = {at: own for at, site in sites.items() if (own := _rowwise(at[0], site, uses[site]))}
    sites = {place: site for place, site in sites.items() if place not in tables}
    kept = getattr(model, KEPT, None)
    with replayed(model, sites) as replay:
        round_anew(list(dict.fromkeys(sites.values())), kept.batches if kept else [], replay)
    return _codes_of(sites) | tables


def _restore_ties(layers: Sequence[Layer], state: dict[str, Any]) -> None:
    """A safetensors file has tied codes under only one of their names."""
    weights = {x.name: x.module._parameters.get("weight") for x in layers}
    stored = {x: state[key] for name, x in weights.items() if (key := f"{name}.packed") in state}
    for name, weight in weights.items():
        if weight is not None and weight in stored and f"{name}.weight" not in state:
            state.setdefault(f"{name}.packed", stored[weight])


def _loaded_codes(layers: Sequence[Layer], state: dict[str, Any]) -> dict[Place, _Codes]:
    """Takes the converted weights out of `state`, and puts in what the converted model has."""
    _restore_ties(layers, state)
    codes: dict[Place, _Codes] = {}
    tied: dict[bytes, Tensor] = {}
    for layer in layers:
        own = f"{layer.name}." if layer.name else ""
        is_foreign = any(isinstance(state.get(own + name), QTensor) for name in layer.weight_names)
        prefixes = [f"{own}parts.{part}." if part else own for part in layer.part_names()]
        if not (is_foreign or prefixes[0] + "packed" in state):
            continue
        matrices = float_matrices(layer, "convert")
        if is_foreign:
            import_weights(layer, own, state)
        for prefix, (part, matrix) in zip(prefixes, matrices.items(), strict=True):
            name = layer.product_name(part)
            if prefix + "packed" not in state:
                raise InvalidValueError(f"the state dictionary lacks '{prefix}packed'")
            origin = origin_in(name, state, prefix, matrix, layer.op == "conv")
            packed, bits = state[prefix + "packed"].cpu(), int(state.get(prefix + "bits", 0))
            identity = packed[:32].numpy().tobytes() if packed.ndim == 1 else name.encode()
            if identity not in tied:
                tied[identity] = packed.clone()
            state[prefix + "packed"] = tied[identity]
            codes[layer, part] = _Codes(tied[identity], origin, bits)
    if not codes:
        raise InvalidValueError(
            "state_dict has no converted weight for any of the model's layers; it must come from "
            "a model that samebits or torch.ao has converted"
        )
    return codes


def _remove_weights(layer: Layer) -> None:
    module, names = layer.module, tuple(layer.weight_names)
    if others := sorted(set(getattr(module, "parametrizations", ())) - set(names)):
        raise InvalidValueError(
            f"cannot convert the layer {layer.name!r}: its {others[0]} is parametrized; call "
            "torch.nn.utils.parametrize.remove_parametrizations first"
        )
    module._modules.pop("parametrizations", None)
    # Pruning and the older normalizations keep a weight's ingredients under these endings.
    endings = ("", "_orig", "_mask", "_g", "_v", "_u")
    for holder in (module._parameters, module._buffers, vars(module)):
        for key in {name + ending for name in names for ending in endings} & holder.keys():
            del holder[key]
    module._gone_names = names


def _install(layer: Layer, codes: Mapping[Place, _Codes]) -> None:
    module, matrices = layer.module, float_matrices(layer, "convert")
    is_rowwise = any(codes[layer, part].bits for part in matrices)
    layer.set_modes(RowwiseTable if is_rowwise else PackedLayer, PackedCompound)
    # No class that PyTorch has made for a parametrization is needed any more.
    mode = PackedCompound if layer.is_compound else RowwiseTable if is_rowwise else PackedLayer
    module.__class__ = changed_class(mode, layer.form, float_class(type(module)))
    _remove_weights(layer)
    for part, matrix in matrices.items():
        product, own = layer.product(part), codes[layer, part]
        drop_rule(product)
        if own.bits:
            product.hold_rows(own.packed, matrix, own.bits)
        else:
            product.hold(own.packed, matrix, own.origin)
    if isinstance(module, nn.RNNBase):
        module._init_flat_weights()


def _add_gains(module: Any) -> None:
    set_mode(module, ScaledLayer)
    module.add_gains()
    _add_bias(module)


def _add_bias(module: Any) -> None:
    if module.bias is None:
        module.bias = nn.Parameter(module._like.new_zeros(module._shape[0]))


def _fold_gains(module: Any) -> None:
    module.packed = module.stored()
    del module.input_gain, module.output_gain, module._folded
    set_mode(module, PackedLayer)


def _load_rest(model: nn.Module, layers: Sequence[Layer], state: dict[str, Any]) -> None:
    for layer in layers:
        own = f"{layer.name}." if layer.name else ""
        if isinstance(layer.module, PackedLayer) and isinstance(layer.module, LinearForm):
            if own + "input_gain" in state:
                _add_gains(layer.module)
            elif own + "bias" in state:
                _add_bias(layer.module)
    wanted = model.state_dict()
    for problem, names in (
        ("lacks", [key for key in wanted if key not in state]),
        ("has, unlike the model,", [key for key in state if key not in wanted]),
        (
            "has another shape for",
            [
                k
                for k, x in wanted.items()
                if k in state and torch.is_tensor(x) and x.shape != state[k].shape
            ],
        ),
    ):
        if names:
            raise InvalidValueError(f"state_dict {problem} {some_names(names)}")
    model.load_state_dict(state, assign=any(x.is_meta for x in model.parameters()))


def _report(model: nn.Module, layers: Sequence[Layer], uncalibrated: Sequence[QtRule]) -> None:
    held = {id(x.packed): x for x in model.modules() if isinstance(x, PackedLayer)}.values()
    weights, size = sum(x.blank_matrix().numel() for x in held), sum(x.packed.numel() for x in held)
    report_conversion(
        [x.name for x in layers], weights, size, count_parameters(model), uncalibrated
    )


def convert(
    model: Model,
    rules: Any = None,
    *,
    state_dict: Mapping[str, Any] | None = None,
    train_scales: bool = False,
    float_kernels: bool = False,
    quiet: bool = False,
) -> Model:
    """Replaces float weights with packed ones, in place, and returns the model.

    Without `rules`, each layer from `quantize_module` keeps the bytes that it gives in eval mode.
    With `rules`, the float weights are rounded as `quantize_model` rounds them: with GPTQ,
    smoothing and bias correction if `calibrate` came first. With `state_dict`, the layers and all
    other entries come from a model that samebits or torch.ao has converted.

    `train_scales` gives each linear layer a bias, and gains for its scales, which can be trained
    while the codes stay. Calling `convert` again folds the gains in. `float_kernels` also runs
    attention and GELU on samebits' kernels, where no gradient is needed. On any error, the model
    stays as it was.
    """
    check_type("model", model, nn.Module, "a torch.nn.Module")
    check_type("state_dict", state_dict, Mapping | None, "a dictionary, or None")
    if rules is not None and state_dict is not None:
        raise InvalidValueError("state_dict holds its own rules, so rules must be None")
    every, before = find_layers(model), count_parameters(model)
    layers = [layer for layer in every if not is_converted(layer)]
    scaled = [layer.module for layer in every if isinstance(layer.module, ScaledLayer)]
    if rules is not None and every and not layers:
        raise InvalidValueError("each layer is converted already; new rules need the float model")
    choice = None if rules is None else Choice(rules, describe_modules(model, layers), False)
    ruled = [(x, own) for x in layers if choice and (own := choice.rule_for(x.rule_name, x.op))]
    rule_of = dict(ruled)
    trained = [x for x in layers if isinstance(x.module, Mode) and x not in rule_of]
    if not (
        ruled
        or trained
        or scaled
        or state_dict is not None
        or ((train_scales or float_kernels) and every != layers)
    ):
        raise InvalidValueError(NOTHING_TO_CONVERT)
    if choice and not quiet:
        choice.report(before)
    with restoring(model, unless_done=True):
        state = None if state_dict is None else fit_to_model(from_torch_ao(state_dict), model)
        with restoring(model):
            if state is not None:
                codes = _loaded_codes(layers, state)
            else:
                codes = _codes_of(frozen_sites(trained, "convert")) | _rounded_codes(model, ruled)
        coded = {layer for layer, _ in codes}
        changed = [layer for layer in layers if layer in coded]
        for layer in changed:
            _install(layer, codes)
        for module in scaled:
            _fold_gains(module)
        if state is not None:
            _load_rest(model, every, state)
        _finish(model, every, train_scales)
        if float_kernels:
            use_float_kernels(model)
    if changed and not quiet:
        _report(
            model,
            changed,
            [own for x, own in ruled if x.op != "embedding" and not hasattr(model, KEPT)],
        )
    vars(model).pop(KEPT, None)
    return model


def _finish(model: nn.Module, layers: Sequence[Layer], train_scales: bool) -> None:
    packed = [layer.module for layer in layers if isinstance(layer.module, PackedLayer)]
    uses = Counter(id(module.packed) for module in packed)
    first: dict[int, nn.Module] = {}
    for module in packed:
        if first.setdefault(id(module.packed), module) is not module:
            module._tied_weights_keys = {"packed": ""}  # save_pretrained refuses any other tie
        # A head that is tied to a table keeps that table's scales.
        if train_scales and isinstance(module, LinearForm) and uses[id(module.packed)] == 1:
            _add_gains(module)
    avoid_fused_paths(model)
    if not any(hook.hook is check_state for hook in model._load_state_dict_pre_hooks.values()):
        model.register_load_state_dict_pre_hook(check_state)

"""Exports a transformers or timm checkpoint to ONNX. models/export.py runs this as a program."""

import inspect
import json
import re
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from samebits._base.errors import ModelError
from samebits._base.files import full_disk_behind
from samebits.data.image_recipe import read_image_recipe
from samebits.hub.layout import VOCABULARIES
from samebits.models.architectures import ARCHITECTURES
from samebits.models.export import MESSAGES
from samebits.models.model import Model
from samebits.models.weight_files import weights_in
from samebits.torch._network import HEADS, TRACED, Network, check_export, example_for

_OPSET = 20


def _read_weights(source: Path) -> dict[str, Any]:
    """A configuration could point the libraries' own loaders at pickled files."""
    return {name: tensor for path in weights_in(source) for name, tensor in load_file(path).items()}


def _check_complete(missing: list[str]) -> None:
    if missing:
        raise ModelError(
            f"its weights lack {len(missing)} tensors that config.json calls for, "
            f"such as {min(missing)}"
        )


def _name_imagenet_classes(exported: Model, classes: int) -> list[str]:
    """Copies ImageNet's class names from timm to config.json, since a later run may lack timm."""
    from timm.data import ImageNetInfo, infer_imagenet_subset

    config = exported.config()
    settings = config.get("pretrained_cfg", config)
    subset = infer_imagenet_subset({"num_classes": classes})
    is_named = {"label_names", "labels", "id2label"} & {*config, *settings}
    if is_named or not subset or not re.search(r"in\d+k", str(settings.get("tag"))):
        return []
    config["label_names"] = ImageNetInfo(subset).label_descriptions()
    (exported.folder / "config.json").write_text(json.dumps(config, indent=2))
    return [f"the model names no labels; by its tag and size they are timm's for {subset}"]


def _load_timm(source: Path, exported: Model) -> Network:
    import timm

    model = timm.create_model(f"local-dir:{source}", pretrained=False, exportable=True)
    _check_complete(model.load_state_dict(_read_weights(source), strict=False).missing_keys)
    outputs = ["logits" if model.num_classes else "features"]
    network = Network(model, ["pixel_values"], outputs, *model.pretrained_cfg["input_size"])
    network.notes = _name_imagenet_classes(exported, model.num_classes)
    return network


def _choose_class(config: Any, exported: Model) -> tuple[Any, list[str]]:
    import transformers

    name = str((config.architectures or [""])[0])
    found: Any = getattr(transformers, name, None)
    is_model = transformers.PreTrainedModel in getattr(found, "__mro__", ())
    named = found if is_model else None
    for ending, outputs in HEADS.items():
        if name.endswith(ending):
            if named is None:
                raise ModelError(f"transformers has no {name}, and no repository's code is run")
            return named, outputs
    if named is not None and named.can_generate() and not exported.config("modules.json", list):
        raise ModelError(f"{name} generates text; only encoders and classifiers are exported")
    is_encoder = named is not None and name.endswith("EncoderModel")
    return named if is_encoder else transformers.MODEL_MAPPING[type(config)], ["last_hidden_state"]


def _text_inputs(model: Any, source: Path, exported: Model) -> list[str]:
    """Also writes tokenizer.json, for a model that has only a vocabulary."""
    from transformers import AutoTokenizer

    has_types = getattr(model.config, "type_vocab_size", 0) > 1
    if any(any(source.glob(name)) for name in ("tokenizer.json", *VOCABULARIES)):
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        has_types = has_types and "token_type_ids" in tokenizer.model_input_names
        if not (source / "tokenizer.json").is_file() and tokenizer.is_fast:
            tokenizer.backend_tokenizer.save(str(exported.folder / "tokenizer.json"))
    wanted = ["input_ids", "attention_mask", *["token_type_ids"] * has_types]
    return [name for name in wanted if name in inspect.signature(model.forward).parameters]


def image_shape(config: Any, exported: Model) -> tuple[int, ...]:
    try:
        recipe = read_image_recipe(exported)
    except ModelError:
        recipe = None  # the model still runs on arrays
    size = recipe.crop if recipe else getattr(config, "image_size", None)
    if size is None:
        raise ModelError("neither preprocessor_config.json nor config.json gives its image size")
    return (getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size))


def _load_transformers(source: Path, exported: Model) -> Network:
    import transformers

    stated = exported.config()
    if stated.get("model_type") not in transformers.CONFIG_MAPPING or "auto_map" in stated:
        raise ModelError(
            f"its model_type, {stated.get('model_type')!r}, needs code that transformers does not "
            f"have, and no repository's code is run; samebits itself builds "
            f"{', '.join(ARCHITECTURES)}"
        )
    config = transformers.CONFIG_MAPPING[stated["model_type"]].from_dict(
        # The keys left out can name kernels to download.
        {key: value for key, value in stated.items() if "_implementation" not in key}
    )
    config.use_cache, config.return_dict = False, True
    kind, outputs = _choose_class(config, exported)
    model, report = kind.from_pretrained(
        None,
        config=config,
        state_dict=_read_weights(source),
        dtype=torch.float32,
        attn_implementation="eager",
        output_loading_info=True,
    )
    unused = ("pooler.",) if outputs == ["last_hidden_state"] else ()
    _check_complete([key for key in report["missing_keys"] if not key.startswith(unused)])
    if model.main_input_name == "pixel_values":
        return Network(model, ["pixel_values"], outputs, *image_shape(config, exported))
    if model.main_input_name != "input_ids":
        raise ModelError(f"it takes {model.main_input_name}; only texts and images are exported")
    return Network(model, _text_inputs(model, source, exported), outputs)


def _write(network: Network, path: Path, dynamo: bool) -> None:
    axes = {0: "batch"} if network.image_shape else {0: "batch", 1: "tokens"}
    free: dict[str, Any] = {"dynamic_shapes": (tuple(axes for _ in network.inputs),)}
    if not dynamo:
        named = dict.fromkeys(network.outputs, axes) | dict.fromkeys(network.inputs, axes)
        with torch.no_grad():
            results = network(*example_for(network, TRACED))
        for name, result in zip(network.outputs, results, strict=True):
            if result.shape[1] != max(TRACED):
                named[name] = {0: "batch"}
        free = {"dynamic_axes": named}
    torch.onnx.export(
        network,
        example_for(network, TRACED),
        str(path),
        input_names=network.inputs,
        output_names=network.outputs,
        opset_version=_OPSET,
        dynamo=dynamo,
        verbose=False,
        **free,
    )


def _reason(error: Exception) -> str:
    """The error's first line, without colours or the export's temporary path."""
    if isinstance(error, ModelError):
        return f"cannot {error.action} the export: {error.reason}" if error.path else str(error)
    line = re.sub(r"\x1b\[[\d;]*m", "", str(error)).strip().partition("\n")[0]
    return f"{type(error).__name__}: {line}"


def export_folder(source: Path, folder: Path) -> list[str]:
    """Adds model.onnx to a folder that has the source's configuration. Returns notes."""
    exported = Model(folder / "model.onnx", folder)
    is_timm = "architecture" in exported.config()
    network = (_load_timm if is_timm else _load_transformers)(source, exported)
    before = set(folder.iterdir())
    reasons = []
    # The tracer is several times faster and names nodes by module, but PyTorch has deprecated it.
    for dynamo in (False, True):
        try:
            _write(network, exported.path, dynamo)
            check_export(network, exported.path)
        except Exception as error:  # the exporters raise all kinds
            if full_disk_behind(error):
                raise
            reasons.append(_reason(error))
            for path in set(folder.iterdir()) - before:
                path.unlink()
        else:
            return network.notes
    raise ModelError("; and by torch.export: ".join(dict.fromkeys(reasons)))


def _main(source: Path, folder: Path) -> int:
    try:
        notes = export_folder(source, folder)
        (folder / MESSAGES).write_text("\n".join(notes), "utf-8", "replace")
    except Exception as error:  # the libraries raise all kinds on a bad configuration
        if full := full_disk_behind(error):
            return full.errno or 1
        (folder / MESSAGES).write_text(_reason(error), "utf-8", "replace")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(_main(*map(Path, sys.argv[1:])))

"""Writes a model of transformers as a folder that Generator, Embedder or Classifier opens."""

import copy
import inspect
import shutil
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from samebits import _core
from samebits._base.errors import Error, InvalidValueError, ModelError, check_value
from samebits._base.files import staging_folder
from samebits.hub.download import Snapshot
from samebits.hub.layout import companions_in, gather_companions
from samebits.hub.names import fetch_companions, split_hub_name
from samebits.models.architectures import DECODERS, architecture_of
from samebits.models.architectures.architecture import Decoder
from samebits.models.model import Model
from samebits.models.task import is_language_model
from samebits.quantizer.folders import check_folder, publish_folder
from samebits.torch._classes import restoring
from samebits.torch._export_checkpoint import image_shape
from samebits.torch._export_decoder import export_built, export_with_cache
from samebits.torch._export_traced import export_traced
from samebits.torch._network import HEADS, TRACED, Network, check_export, example_for

# Float operators round differently in PyTorch, which moves a code now and then. A graph in which
# tracing has frozen a size or a mask is much further off.
_TOLERANCE = 0.2

# The others keep all their experts in one module, or their text model inside another.
_BUILT_FROM_MODULES = {*DECODERS} - {"gemma3", "mixtral", "qwen3_moe"}


def transformers_model_in(model: nn.Module) -> Any:
    """The model itself or the one in peft's wrapper; None if it is not transformers'."""
    transformers = sys.modules.get("transformers")
    is_wrapped = hasattr(model, "get_base_model") and hasattr(model, "active_peft_config")
    if is_wrapped and model.active_peft_config.is_prompt_learning:
        return None
    inner = model.get_base_model() if is_wrapped else model
    return inner if transformers and isinstance(inner, transformers.PreTrainedModel) else None


def _source_files(model: Any) -> dict[Path, Path]:
    """The tokenizer and the other companions of the checkpoint that the model was loaded from."""
    name = model.name_or_path
    if name and Path(name).is_dir():
        return gather_companions(Path(name), Path(name))
    if not (parts := split_hub_name(name)):
        return {}
    try:
        snapshot = Snapshot(parts[0], getattr(model.config, "_commit_hash", None), name)
        fetch_companions(snapshot, snapshot.folder)
    except Error:
        return {}
    return gather_companions(snapshot.folder, snapshot.folder)


def _write_companions(model: Any, tokenizer: Any, is_encoder: bool, folder: Path) -> None:
    """Only an encoder without a head keeps sentence-transformers' pooling."""
    for name, path in _source_files(model).items():
        is_pooling = (
            len(name.parts) > 1 and name.parts[0][0].isdigit()
        ) or name.name == "modules.json"
        is_replaced = tokenizer is not None and not is_pooling and "sentence" not in name.name
        if not is_replaced and (is_encoder or not is_pooling):
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / name)
    if tokenizer is not None:
        check_value(
            "tokenizer",
            type(tokenizer).__name__,
            hasattr(tokenizer, "save_pretrained"),
            "transformers'",
        )
        tokenizer.save_pretrained(folder)
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.to_json_file(folder / "config.json", use_diff=False)
    if model.can_generate():
        model.generation_config.to_json_file(folder / "generation_config.json")
    if not any(
        (folder / name).is_file()
        for name in ("preprocessor_config.json", "tokenizer.json", "vocab.txt", "vocab.json")
    ):
        warnings.warn(
            "the folder has no tokenizer, as none was found; pass tokenizer=", stacklevel=4
        )


def _export_encoder(model: Any, outputs: list[str], exported: Model) -> None:
    if model.main_input_name == "pixel_values":
        network = Network(model, ["pixel_values"], outputs, *image_shape(model.config, exported))
    else:
        has_types = getattr(model.config, "type_vocab_size", 0) > 1
        names = ["input_ids", "attention_mask", *["token_type_ids"] * has_types]
        declared = inspect.signature(model.forward).parameters
        network = Network(model, [name for name in names if name in declared], outputs)
    axes = {0: "batch"} if network.image_shape else {0: "batch", 1: "tokens"}
    shapes = (tuple(axes for _ in network.inputs),)
    ports = {"input_names": network.inputs, "output_names": outputs}
    export_traced(network, example_for(network, TRACED), exported.path, shapes, **ports)
    check_export(network, exported.path, _TOLERANCE)


def _export_language_model(model: Any, exported: Model) -> None:
    config = exported.config()
    is_built = config.text("model_type") in _BUILT_FROM_MODULES and is_language_model(config)
    if is_built and isinstance(architecture := architecture_of(config), Decoder):
        export_built(model, architecture, exported.path)
    else:
        export_with_cache(model, exported.path)
    ids = torch.arange(7)[None] % model.config.vocab_size
    with torch.no_grad():
        expected = model(ids.to(model.device)).logits[0, -1].float().cpu().numpy()
    decoder = _core.Decoder(exported.graph(), exported.path.name, ids.shape[1], None, None)
    state = _core.DecoderState()
    decoder.feed(state, ids[0, :-1].tolist(), 1)
    actual = decoder.feed(state, ids[0, -1:].tolist(), 1)[0]
    if not np.abs(actual - expected).max() <= _TOLERANCE * np.abs(expected).max():
        raise ModelError("the exported logits differ from PyTorch's, or are not finite")


def export_folder(model: Any, target: Path, tokenizer: Any) -> None:
    kind, is_decoder = type(model).__name__, model.can_generate()
    heads = [outputs for ending, outputs in HEADS.items() if kind.endswith(ending)]
    is_encoder = model.base_model is model
    is_known = heads or ((is_encoder or is_decoder) and not model.config.is_encoder_decoder)
    if not is_known or model.main_input_name not in ("input_ids", "pixel_values"):
        raise InvalidValueError(
            f"cannot export {kind} to a folder, which is for language models, and for encoders and "
            "classifiers of texts or images; pass example_inputs to get one ONNX file"
        )
    if target.suffix.lower() == ".onnx":
        raise InvalidValueError(f"path is '{target}'; without example_inputs it must name a folder")
    with staging_folder(target) as staged, restoring(model):
        _write_companions(model.eval(), tokenizer, is_encoder, staged)
        check_folder(target, companions_in(staged))
        exported = Model(staged / "model.onnx", staged)
        try:
            if is_decoder and not heads:
                _export_language_model(model, exported)
            else:
                _export_encoder(model, heads[0] if heads else ["last_hidden_state"], exported)
        except ModelError as error:
            raise ModelError(f"cannot export {kind}: {error.reason}") from error
        publish_folder(staged, target / "model.onnx")

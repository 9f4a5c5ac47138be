"""Resolves what the user named into a Model: an ONNX or GGUF file, a folder or a hub name.

Each public entry point calls open_model once. All the code behind it takes the record.
"""

import glob
import os
from pathlib import Path

from samebits._base.arrays import PathArgument, as_path, as_text
from samebits._base.errors import FileError, InvalidValueError, ModelError, log
from samebits.hub.download import Snapshot
from samebits.hub.layout import (
    VOCABULARIES,
    companions_in,
    configuration_folder,
    gguf_in,
    is_gguf,
    onnx_in,
)
from samebits.hub.names import choose_file, fetch_companions, fetch_onnx, split_hub_name
from samebits.models.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Adapter
from samebits.models.architectures import DECODERS, architecture_of
from samebits.models.config import Config
from samebits.models.export import add_companions, cached_export, check_exporter, export, local_key
from samebits.models.gguf.checkpoint import parts_of
from samebits.models.model import Model, ModelFiles
from samebits.models.modules import encoder_folder, first_module
from samebits.models.packed_weights import packing_method
from samebits.models.task import LANGUAGE_CLASSES, Head, is_language_model
from samebits.models.weight_files import weights_in

_UNSUPPORTED_KEYS = {
    "quantization": "samebits does not read MLX's weights; use the float model",
    "configuration_files": "samebits reads only config.json",
}
# Earlier releases built these families' language models, and had PyTorch export all else.
_ALWAYS_BUILT = ("gpt2", "llama", "ministral", "mistral", "qwen2", "qwen3")


def _require_weights(folder: Path, shown: str, snapshot: Snapshot | None) -> None:
    if not weights_in(folder, snapshot):
        raise ModelError(
            f"'{shown}' has no model.onnx, onnx/model.onnx or model.safetensors; pickled "
            "weights, such as pytorch_model.bin, can run code and are never read"
        )


def _export_folder(folder: Path, root: Path, snapshot: Snapshot | None) -> Path:
    hub_key = snapshot and f"{snapshot.repository.replace('/', '--')}-{snapshot.commit[:12]}"
    return cached_export(hub_key or local_key(folder, root))


def _exported(model: Model, shown: str, snapshot: Snapshot | None, reason: str) -> Model:
    """`reason` says why it is not built without PyTorch."""
    folder, root = model.folder, model.root
    target = _export_folder(folder, root, snapshot)
    if (target / "model.onnx").is_file():
        try:
            add_companions(folder, root, target)
        except FileError as error:  # a cache may be read-only
            log.warning("%s, so '%s' is used without that file", error, shown)
    else:
        check_exporter(shown, "architecture" in model.config(), reason)
        _require_weights(folder, shown, snapshot)
        if snapshot:
            snapshot.fetch(VOCABULARIES)
        export(folder, root, target, shown)
    return Model(target / "model.onnx", target, model.hub_name)


def _with_base(folder: Path, root: Path, shown: str, snapshot: Snapshot | None) -> Model:
    """As in transformers, weights beside an adapter are its base, but only in a local folder."""
    if snapshot:
        snapshot.fetch([ADAPTER_CONFIG, ADAPTER_WEIGHTS])
    settings, base, own = Adapter(folder).config, folder, snapshot
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise ModelError(
            f"'{shown}' has no {ADAPTER_WEIGHTS}, and pickled weights are never read; if the "
            f"adapter is merged already, remove {ADAPTER_CONFIG}"
        )
    if snapshot or not (folder / "config.json").is_file() or not weights_in(folder):
        name = settings.text(key := "base_model_name_or_path")
        base, own = Path(name), None
        if not name or not os.path.isdir(name):  # noqa: PTH112 (Path's raises for a long name)
            if split_hub_name(name) != (name, None):
                raise settings.wrong(key, "a folder that exists, or a Hugging Face name")
            own = Snapshot(name, settings.text("revision") or None, name)
            fetch_companions(own, base := own.folder)
        _require_weights(base, name, own)
    outer = root if (root / "modules.json").is_file() else base
    return Model(base, folder, shown if snapshot else None, True, outer, has_adapter=True)


def _why_not_built(model: Model, config: Config, snapshot: Snapshot | None) -> str:
    """Empty if samebits builds it. What a release exported is built only with the same bytes."""
    family = config.text("model_type")
    try:
        architecture, head = architecture_of(config), model.task().head
    except ModelError as error:
        return str(error)
    is_new = head is Head.YES_OR_NO or model.has_adapter or config.get("quantization_config")
    was_built = family in _ALWAYS_BUILT and is_language_model(config)
    if family in DECODERS and head in (Head.TOKENS, Head.ANSWERS):
        return f"samebits builds no {family} {head.value}"
    if "auto_map" in config and not (head is Head.LANGUAGE or was_built):
        return "its auto_map names code of its own"
    if is_new or was_built or (head is Head.LANGUAGE and not model.has("modules.json")):
        return ""
    if (_export_folder(model.folder, model.root, snapshot) / "model.onnx").is_file():
        return "it has been exported"  # an unfinished job knows the model by that file
    if head is Head.LANGUAGE:
        return ""
    if snapshot and not model.has("tokenizer.json"):
        snapshot.fetch(VOCABULARIES, is_needed=False)
    if not model.has("tokenizer.json") and any(model.folder.glob("*.model")):
        return "it has no tokenizer.json"
    return (
        ""
        if architecture.keeps_exports_bytes(head)
        else "samebits does not build these settings for this task"
    )


def _from_checkpoint(
    folder: Path, root: Path, shown: str, snapshot: Snapshot | None = None
) -> Model:
    model = Model(
        folder, folder, shown if snapshot else None, is_checkpoint=True, outer_folder=root
    )
    if (folder / ADAPTER_CONFIG).is_file() or (
        snapshot and ADAPTER_CONFIG in (snapshot.files or ())
    ):
        model = _with_base(folder, root, shown, snapshot)
    if not (config := model.config()):
        if (first := first_module(root)).type and first.kind != "Transformer":
            raise ModelError(f"'{shown}' begins with the module {first.type}, which samebits lacks")
        raise ModelError(
            f"'{shown}' has no model.onnx or onnx/model.onnx, and no config.json to export by"
        )
    for key, instead in _UNSUPPORTED_KEYS.items():
        if config.get(key):
            raise config.wrong(key, f"absent: {instead}")
    is_packed = packing_method(config) is not None
    if is_packed and model.has_adapter:
        raise ModelError(f"'{shown}' is an adapter for a quantized model; it needs a float one")
    if reason := _why_not_built(model, config, snapshot):
        names = config.texts("architectures")
        generates = any(name.endswith(LANGUAGE_CLASSES) for name in names) or (
            not names and config.get("model_type") in DECODERS
        )
        if is_packed or model.has_adapter or (generates and not (root / "modules.json").is_file()):
            raise ModelError(reason)
        return _exported(model, shown, snapshot, reason)
    if any(name.startswith("AutoModel") for name in config.section("auto_map")):
        log.warning(
            "the auto_map of '%s' names code of its own, which is never run; the model is "
            "built as a plain %s, as transformers builds it without trust_remote_code",
            shown,
            config["model_type"],
        )
    if not model.has_adapter:
        _require_weights(folder, shown, snapshot)
    return model


def _from_gguf(path: Path, hub_name: str | None = None) -> Model:
    return Model(path, path, hub_name, is_checkpoint=True)


def _from_onnx(onnx: Path, root: Path, hub_name: str | None = None) -> Model:
    folder = encoder_folder(root)
    return Model(onnx, folder, hub_name, outer_folder=None if folder == root else root)


def _from_folder(root: Path, shown: str) -> Model:
    folder = encoder_folder(root)
    onnx = onnx_in(root, shown) or onnx_in(folder, shown)
    if onnx is None:
        if gguf := gguf_in(root, shown):
            return _from_gguf(gguf)
        return _from_checkpoint(folder, root, shown)
    has_own_configuration = folder != root or (onnx.parent == root and companions_in(root))
    return _from_onnx(onnx, root if has_own_configuration else configuration_folder(onnx))


def _from_hub(snapshot: Snapshot, file: str | None) -> Model:
    root = snapshot.folder
    snapshot.fetch(["modules.json"], is_needed=False)
    if (inner := root / first_module(root).folder) != root:
        fetch_companions(snapshot, root)
        fetch_companions(snapshot, inner)
    folder = encoder_folder(root)
    if folder != root and file is None:
        snapshot = snapshot.inside(folder)
    chosen = choose_file(snapshot, file)
    if chosen is None:
        fetch_companions(snapshot, folder)
        return _from_checkpoint(folder, root, snapshot.shown, snapshot)
    if chosen.lower().endswith(".gguf"):
        snapshot.fetch(map(glob.escape, parts_of(chosen)))
        return _from_gguf(snapshot.folder / chosen, snapshot.shown)
    onnx = fetch_onnx(snapshot, chosen)
    if folder == root:
        root = configuration_folder(onnx)
        fetch_companions(snapshot, root)
    return _from_onnx(onnx, root, snapshot.shown)


def open_model(model: PathArgument | Model, revision: str | None = None) -> Model:
    """Finds the files, and downloads or exports them if need be. A Model is returned as it is."""
    if isinstance(model, Model):
        return model
    if isinstance(model, ModelFiles):
        return Model(model.onnx, model.folder)
    path = as_path(model, "the model")
    revision = None if revision is None else as_text(revision, "revision")
    if not os.path.exists(path):  # noqa: PTH110 (Path's raises for a name that is too long)
        parts = split_hub_name(model) if isinstance(model, str) else None
        if parts is None:
            raise ModelError(f"there is no file or folder '{model}'")
        repository, file = parts
        return _from_hub(Snapshot(repository, revision, str(model)), file)
    if revision is not None:
        raise InvalidValueError(
            f"revision is '{revision}', but '{model}' is local; "
            "only a Hugging Face name has revisions"
        )
    if path.is_dir():
        return _from_folder(path, str(model))
    return _from_gguf(path) if is_gguf(path) else _from_onnx(path, configuration_folder(path))

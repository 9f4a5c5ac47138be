"""Which safetensors files hold a checkpoint's weights, as transformers decides it."""

import glob
import os
from pathlib import Path, PurePosixPath

from samebits._base.errors import ModelError
from samebits.hub.download import Snapshot
from samebits.models.config import Config, read_config

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SHARDS = "model-*-of-*.safetensors"


def _name_in(config: Config, key: str, *endings: str) -> str:
    name = config.text(key)
    path = PurePosixPath(name)
    if not name.endswith(endings) or path.is_absolute() or ".." in path.parts or "\0" in name:
        raise config.wrong(key, f"a {' or '.join(endings)} file in the model's folder")
    return str(path)


def _indexed_shards(folder: Path, index: str) -> list[str]:
    config = read_config(folder, index)
    shards = config.section("weight_map")
    if not shards:
        raise config.wrong("weight_map", "an object that names each tensor's file")
    return sorted({_name_in(shards, tensor, ".safetensors") for tensor in shards})


def _numbered_shards(folder: Path) -> list[Path]:
    """A missing shard may hold only optional tensors, whose absence nothing else would notice."""
    paths = sorted(folder.glob(_SHARDS))
    totals = {path.stem.rpartition("-of-")[2] for path in paths}
    if len(totals) > 1 or any(total.isdecimal() and len(paths) < int(total) for total in totals):
        raise ModelError(
            f"'{folder}' has no {_INDEX}, and holds {', '.join(path.name for path in paths)}, "
            "which are not all the shards of one checkpoint"
        )
    return paths


def weights_in(folder: Path, snapshot: Snapshot | None = None) -> list[Path]:
    """Empty if there are none. With `snapshot`, each file is fetched as it is called for."""

    def has(name: str, is_needed: bool = True) -> bool:
        if snapshot:
            snapshot.fetch([glob.escape(name)], is_needed)
        return os.path.isfile(folder / name)  # noqa: PTH113 (Path's raises for a long name)

    config = read_config(folder, "config.json")
    if config.get("transformers_weights") is not None:
        first = _name_in(config, "transformers_weights", ".safetensors", ".safetensors.index.json")
        if not has(first):
            raise config.wrong("transformers_weights", f"a file that '{folder}' has")
    elif has(_SINGLE):
        first = _SINGLE
    elif has(_INDEX, is_needed=False):  # samebits 0.1.0 cached only the shards
        first = _INDEX
    else:
        if snapshot:
            snapshot.fetch([_SHARDS])
        return _numbered_shards(folder)
    names = _indexed_shards(folder, first) if first.endswith(".json") else [first]
    if snapshot:
        snapshot.fetch(map(glob.escape, names))  # at once, so that they download side by side
    if missing := [name for name in names if not has(name)]:
        raise ModelError(f"'{folder}' lacks {', '.join(missing)}, which {first} names")
    return [folder / name for name in names]

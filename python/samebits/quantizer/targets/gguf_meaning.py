"""Checks that GGUF's metadata can say all that config.json does, by reading it back."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from samebits._base.arrays import Array
from samebits._base.errors import ModelError
from samebits.models.architectures import architecture_of, completed
from samebits.models.config import Config
from samebits.models.gguf.settings import read_settings
from samebits.models.rotary import Rotary

# The file's tensors show these, or they do not change the logits.
_NOT_COMPARED = ("is_tied", "biased", "padding_id")
_OF_ROTARY = ("frequencies", "long_frequencies", "short_context", "gain")


def _are_alike(a: Any, b: Any) -> bool:
    if isinstance(a, list):
        return all(map(_are_alike, a, b))
    if isinstance(a, Rotary) and isinstance(b, Rotary):
        return all(_are_alike(getattr(a, name), getattr(b, name)) for name in _OF_ROTARY)
    if isinstance(a, float | np.ndarray) and isinstance(b, float | np.ndarray):
        return np.shape(a) == np.shape(b) and bool(np.allclose(a, b, rtol=1e-6, atol=0))
    # Equal activations are one function under several names.
    return not isinstance(a, np.ndarray) and not isinstance(b, np.ndarray) and bool(a == b)


def check_same_model(
    name: str, config: Config, settings: Mapping[str, Any], factors: Mapping[str, Array]
) -> None:
    metadata = Config({"general.architecture": name, **settings}, "GGUF's metadata")
    read = read_settings(metadata, (), factors)
    context = completed(read).count("max_position_embeddings")
    given, written = vars(architecture_of(config)), vars(architecture_of(read))
    for own in (given, written):
        own["windows"] = [
            size if size and size < context else None for size in own.get("windows", ())
        ]
    differing = [
        key
        for key in given
        if key not in _NOT_COMPARED and not _are_alike(given[key], written.get(key))
    ]
    if differing:
        raise ModelError(
            f"GGUF's {name} cannot describe this model: llama.cpp would take other settings for "
            f"its {', '.join(key.replace('_', ' ') for key in differing)}"
        )

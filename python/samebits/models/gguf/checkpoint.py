"""A GGUF file as a checkpoint, with the configuration and tokenizer that a folder would have."""

import json
import re
from pathlib import Path

import numpy as np

from samebits import _core
from samebits._base.errors import ModelError
from samebits.models.architectures import architecture_of
from samebits.models.architectures.llama import Llama
from samebits.models.checkpoint import Checkpoint
from samebits.models.config import Config
from samebits.models.gguf.container import StoredTensor, read_container
from samebits.models.gguf.settings import FACTORS, LONG_FACTORS, SHORT_FACTORS, read_settings
from samebits.models.gguf.tensors import LAYOUTS, weight_of
from samebits.models.gguf.vocabulary import read_vocabulary
from samebits.models.weights import Weights

_SPLIT_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)


def parts_of(name: str) -> list[str]:
    """The names of all the files of a model, which may be split among several."""
    if not (split := _SPLIT_NAME.fullmatch(name)) or int(split[2]) == 0:
        return [name]
    return [f"{split[1]}-{part + 1:05}-of-{split[2]}{split[3]}" for part in range(int(split[2]))]


class GgufCheckpoint(Checkpoint):
    def __init__(self, path: Path) -> None:
        paths = [path.absolute().with_name(name) for name in parts_of(path.name)]
        if missing := [own.name for own in paths if not own.is_file()]:
            raise ModelError(f"there is no file '{missing[0]}' in '{path.parent}'")
        super().__init__(path, lambda: paths)
        containers = [read_container(file, own) for own, file in self.files.items()]
        self._metadata = metadata = Config(containers[0][0], f"'{path}'")
        self._tensors = {name: each for _, own in containers for name, each in own.items()}
        if metadata.get("split.tensors.count", len(self._tensors)) != len(self._tensors):
            found = f"{len(self._tensors)}; each part of a split model must keep its name"
            raise metadata.wrong("split.tensors.count", found)
        metadata.choice("general.type", ("model",), "model")
        self._layout = LAYOUTS[metadata.choice("general.architecture", LAYOUTS)]
        factors = {
            name: weight_of(self._tensors.pop(name)).dequantize()
            for name in (FACTORS, SHORT_FACTORS, LONG_FACTORS)
            if name in self._tensors
        }
        self.config = read_settings(metadata, self._tensors, factors)
        if table := self._tensors.get("token_embd.weight"):
            self.config["vocab_size"] = table.shape[0]
        self._architecture = architecture_of(self.config)

    @property
    def is_quantized(self) -> bool:
        return any(tensor.type.size > 1 for tensor in self._tensors.values())

    def companions(self) -> dict[str, bytes]:
        """The files that a folder would have, by their names."""
        files = read_vocabulary(self._metadata) | {"config.json": self.config}
        return {name: json.dumps(content).encode() for name, content in files.items()}

    def _weights_in(self, name: str, tensor: StoredTensor) -> dict[str, _core.QTensor]:
        module, own = self._layout.module_named(name), self._architecture
        if module is None:
            raise ValueError("this architecture has no such tensor")
        if len(tensor.shape) > 2 + ("{}" in module):
            raise ValueError(f"it has the shape {tensor.shape}")
        if "{}" in module:
            count, *shape = tensor.shape
            first = tensor._replace(shape=shape)
            return {
                module.format(expert): weight_of(
                    first._replace(offset=first.offset + expert * first.bytes)
                )
                for expert in range(min(count, self.config.count("num_local_experts")))
            }
        if isinstance(own, Llama) and self._layout.is_turned(name):
            return {module: weight_of(tensor, own.heads.size)}
        if isinstance(own, Llama) and own.NORM_OFFSET and name.endswith("norm.weight"):
            gains = weight_of(tensor).dequantize()
            return {module: _core.from_floats(gains - np.float32(own.NORM_OFFSET))}
        return {module: weight_of(tensor)}

    def weights(self) -> Weights:
        self.check_unchanged()
        found: dict[str, _core.QTensor] = {}
        for name, tensor in self._tensors.items():
            try:
                found |= self._weights_in(name, tensor)
            except (ValueError, IndexError) as error:
                file = self._metadata.file
                raise ModelError(
                    f"in {file}, cannot use the tensor {name[:100]!r}: {error}"
                ) from None
        return Weights(found, has_outputs_first=True)

    def note_unused(self, weights: Weights) -> None:
        """llama.cpp would use them, so the results would differ."""
        if weights.unused:
            file, name = self._metadata.file, min(weights.unused)
            raise ModelError(f"{file} has tensors that its settings do not use, such as {name}")

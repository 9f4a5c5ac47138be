"""Writes a language model as GGUF, in llama.cpp's own types."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from samebits import _core
from samebits._base.arrays import Array
from samebits._base.errors import InvalidValueError, ModelError, check_choice
from samebits._base.files import writing
from samebits.data.chat import ChatTemplate
from samebits.data.tokenizer import load_tokenizer, special_tokens
from samebits.models.architectures import architecture_of
from samebits.models.architectures.llama import Llama
from samebits.models.gguf.container import TYPES
from samebits.models.gguf.settings import written_settings
from samebits.models.gguf.tensors import LAYOUTS, OUTSIDE_LAYERS, blocks_of, regrouped
from samebits.models.gguf.vocabulary import written_vocabulary
from samebits.models.model import Model
from samebits.models.task import Head
from samebits.models.weights import Weights, is_plain, short_name
from samebits.quantizer.layer_rules import from_core
from samebits.quantizer.targets.gguf_meaning import check_same_model
from samebits.quantizer.targets.target import Target
from samebits.rules.rule import Rule, resolve
from samebits.tasks.generation_config import GenerationConfig

_TYPES = {kind.format: kind for kind in TYPES.values()}
_QUANTIZED = [kind.format for kind in TYPES.values() if kind.size > 1]
_ALIASES = {"int4": "q4_0", "int5": "q5_0", "int6": "q6_k", "int8": "q8_0"}
# llama.cpp's mixes: their usual type, and that of a joined query, key and value.
MIXES = {"q4_k_m": ("q4_k", "q5_k"), "q5_k_m": ("q5_k", "q6_k")}
# For rows that are not whole blocks of 256.
_SHORTER = {"q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0", "iq4_xs": "iq4_nl"}
_HEAD = "lm_head"


def _is_favoured(layer: int, layers: int) -> bool:
    """The mixes give more bits to the first and last eighth of the layers, and to every third."""
    return layer < layers // 8 or layer >= 7 * layers // 8 or (layer - layers // 8) % 3 == 2


class Gguf(Target):
    NAME = "GGUF"

    def __init__(self, source: Model) -> None:
        super().__init__(source)
        config = source.config()
        names = {family: name for name, own in LAYOUTS.items() for family in own.model_types}
        if config["model_type"] not in names or source.task().head is not Head.LANGUAGE:
            raise ModelError(f"GGUF is written for the language models {', '.join(names)}")
        self._name = names[config["model_type"]]
        self._layout, self._architecture = LAYOUTS[self._name], architecture_of(config)
        settings, self._factors = written_settings(self._name, config)
        self._layers = settings[f"{self._name}.block_count"]
        self._experts = settings.get(f"{self._name}.expert_count", 0)
        check_same_model(self._name, config, settings, self._factors)
        weights, table = source.checkpoint.weights(), self._layout.modules["token_embd"]
        size = weights[f"{table if f'{table}.weight' in weights else _HEAD}.weight"].shape[0]
        tokenizer = load_tokenizer(source)
        special, ends = special_tokens(source), GenerationConfig(source, tokenizer).ends
        self._metadata = settings | written_vocabulary(tokenizer, size, special, ends)
        self._templates = ChatTemplate(source).sources
        self._kind = "q8_0"

    def _format_for(self, layer: _core.Layer, weights: str, is_head: bool) -> str | None:
        usual, joined = MIXES.get(weights, (weights, weights))
        number = re.search(r"\.(\d+)\.", layer.name)
        if is_head:
            usual = usual if usual == "q8_0" else "q6_k"
        elif re.search("(qkv_proj|c_attn)$", layer.name):
            usual = joined
        elif (
            weights in MIXES
            and number
            and re.search(r"(v_proj|down_proj|mlp\.c_proj)$", layer.name)
        ):
            usual = "q6_k" if _is_favoured(int(number[1]), self._layers) else usual
        inputs = layer.shape[layer.op == "embedding"]
        fitting = (
            own for own in (usual, _SHORTER.get(usual)) if own and inputs % _TYPES[own].size == 0
        )
        return None if layer.name.endswith("wpe") else next(fitting, None)

    def default_rules(self, layers: Sequence[_core.Layer], weights: str) -> list[Rule]:
        """As in llama.cpp, a head has at least 6 bits, and so has a table that is tied to it."""
        check_choice("for GGUF, weights", weights, [*_QUANTIZED, *MIXES, *_ALIASES])
        self._kind = _ALIASES.get(weights, weights)
        tables = {layer.table for layer in layers}
        rules = []
        for index, layer in enumerate(layers):
            format = self._format_for(layer, self._kind, layer.name == _HEAD or index in tables)
            rule = Rule(weight_qtype=format, act_qtype=format and "int8")
            rules.append(from_core(layer.fit_rule(resolve(rule))))
        return rules

    def misfit(self, layer: _core.Layer, rule: Rule) -> str:
        return "" if rule.weight_qtype in _QUANTIZED else f"its types are {', '.join(_QUANTIZED)}"

    def check(self, layers: Sequence[_core.Layer], rules: Sequence[Rule]) -> None:
        super().check(layers, rules)
        stacks: dict[str, str | None] = {}
        for layer, rule in zip(layers, rules, strict=True):
            is_tied = (
                layer.table is not None and rules[layer.table].weight_qtype == rule.weight_qtype
            )
            if layer.name == _HEAD and self._layout.has_head is False and not is_tied:
                raise ModelError(f"GGUF's {self._name} needs one tensor for its table and its head")
            stack = re.sub(r"experts\.\d+", "experts", layer.name)
            if stacks.setdefault(stack, rule.weight_qtype) != rule.weight_qtype:
                raise InvalidValueError(
                    f"GGUF needs one type for all of {stack}; a rule splits them"
                )

    def _rows(self, name: str, weight: _core.QTensor, is_inputs_first: bool) -> tuple[Array, str]:
        """A tensor's bytes, and their format. llama.cpp takes its small tensors only as float32."""
        own, format = self._architecture, weight.dtype
        if is_plain(weight) and (
            is_inputs_first or len(weight.shape) == 1 or "_inp" in name or "position" in name
        ):
            values, format = weight.dequantize(), "float32"
            if isinstance(own, Llama) and own.NORM_OFFSET and name.endswith("norm.weight"):
                values = values + np.float32(own.NORM_OFFSET)
            rows = np.ascontiguousarray(values.T if is_inputs_first else values)
        else:
            rows = blocks_of(weight)
        if isinstance(own, Llama) and self._layout.is_turned(name):
            rows = regrouped(rows, own.heads.size, to_halves=False)
        return rows, format

    def _tensors(
        self, weights: Weights, quantized: Mapping[str, _core.QTensor]
    ) -> Iterator[tuple[str, Array, str]]:
        """Those that the graph uses."""
        own = [name for name in self._layout.modules if name not in OUTSIDE_LAYERS]
        stems = [
            *OUTSIDE_LAYERS,
            *(f"blk.{layer}.{x}" for layer in range(self._layers) for x in own),
        ]
        for name in (f"{stem}.{part}" for stem in stems for part in ("weight", "bias")):
            stored = self._layout.module_named(name) or ""
            parts = [stored.format(x) for x in range(self._experts)] if "{}" in stored else [stored]
            found = [
                quantized.get(x) or (weights[x] if short_name(x) in weights.used else None)
                for x in parts
            ]
            if parts and all(found):
                is_turned = (
                    self._name == "gpt2"
                    and name.startswith("blk")
                    and not weights.has_outputs_first
                )
                each = [self._rows(name, x, is_turned) for x in filter(None, found)]
                yield (
                    name,
                    np.stack([x for x, _ in each]) if "{}" in stored else each[0][0],
                    each[0][1],
                )

    def _add_metadata(self, writer: Any) -> None:
        import gguf

        kinds = {bool: "BOOL", int: "UINT32", float: "FLOAT32", str: "STRING", list: "ARRAY"}
        for key, value in self._metadata.items():
            if value != []:
                writer.add_key_value(key, value, gguf.GGUFValueType[kinds[type(value)]])
        if self._templates:
            writer.add_chat_template(
                [{"name": k, "template": v} for k, v in self._templates.items()]
            )
        label = {"q4_k": "q4_k_s", "q5_k": "q5_k_s", "mxfp4": "mxfp4_moe"}.get(
            self._kind, self._kind
        )
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{label.upper()}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)

    def write(self, path: Path, quantized: Mapping[str, _core.QTensor]) -> Model:
        import gguf

        weights = self.source.used_weights()
        table, head = f"{self._layout.modules['token_embd']}.weight", f"{_HEAD}.weight"
        kept = dict(quantized)
        if short_name(head) not in weights.used:  # it is tied to the table
            formats = [own and own.dtype for own in map(kept.get, (table, head))]
            kept[head] = kept.get(head) or weights[table]
            if formats[0] == formats[1] and not self._layout.has_head:
                del kept[head]
        writer = gguf.GGUFWriter(path, self._name)
        self._add_metadata(writer)
        for name, factors in self._factors.items():
            writer.add_tensor(name, factors)
        for name, rows, format in self._tensors(weights, kept):
            writer.add_tensor(
                name, rows, raw_dtype=gguf.GGMLQuantizationType(_TYPES[format].number)
            )
        with writing(path):
            try:
                writer.write_header_to_file()
                writer.write_kv_data_to_file()
                writer.write_tensors_to_file()
            finally:
                writer.close()
        return Model(path, path, is_checkpoint=True)

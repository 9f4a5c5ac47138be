"""The files that the serving tables run: llama.cpp's Q4_0, and ours in no more bytes."""

from dataclasses import dataclass
from pathlib import Path

import llama_tools
import samebits as sb
from samebits.models.resolve import open_model

# Each model's format for its tied table. Its other weights are int4, as Q4_0's are.
MODELS = {"SmolLM2-360M": "int8", "SmolLM2-1.7B": "int5"}


@dataclass
class Files:
    name: str
    ours: Path
    theirs: Path

    @property
    def sizes(self) -> tuple[int, int]:
        return sum(
            p.stat().st_size for p in self.ours.glob("model.onnx*")
        ), self.theirs.stat().st_size


def files_of(name: str, work: Path) -> Files:
    source = f"HuggingFaceTB/{name}-Instruct"
    files = Files(name, work / f"{name}-served", work / f"{name}-served-Q4_0.gguf")
    if not files.theirs.exists():
        llama_tools.write_gguf(open_model(source).path, files.theirs, "Q4_0")
    if not files.ours.exists():
        table = MODELS[name]
        rule = sb.Rule(".*embed_tokens|lm_head", weight_qtype=table, act_qtype="int8", tile_size=32)
        rules = [] if table == "int8" else [rule]
        sb.quantize_model(source, files.ours, "int4", rules=rules, cures="smooth", cache="int8")
    if files.sizes[0] > files.sizes[1]:
        raise SystemExit(f"{name} takes {files.sizes[0]} bytes here, and {files.sizes[1]} as Q4_0")
    return files

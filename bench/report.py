"""Turns the saved results into the tables of docs/performance.md."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from samebits import _core

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "bench" / "results"
PAGE = ROOT / "docs" / "performance.md"

Row = Mapping[str, Any]
Columns = dict[str, Callable[[Row], str]]


def text(key: str, form: str = "") -> Callable[[Row], str]:
    return lambda row: format(row[key], form)


def optional(key: str, form: str = "") -> Callable[[Row], str]:
    return lambda row: format(row[key], form) if key in row else ""


def times(key: str) -> Callable[[Row], str]:
    return lambda row: f"{row[key]:.1f}×"


def ratio(key: str) -> Callable[[Row], str]:
    return lambda row: "{1:.2f}× ({0:.2f}–{2:.2f})".format(*row[key])


def over_peer(key: str) -> Callable[[Row], str]:
    return lambda row: f"{row[key] / row['peer'][key]:.2f}"


_TABLES: dict[str, tuple[str, Columns]] = {
    "speed": (
        "Speed in int8",
        {
            "work": text("work"),
            "threads": text("threads"),
            "ms": text("ms", ".1f"),
            "speed-up over ONNX Runtime's exact mode": ratio("vs_exact"),
            "over ONNX Runtime's default": ratio("vs_default"),
            "over OpenVINO": ratio("vs_openvino"),
            "share of the limit": lambda row: f"{row['share'][1]:.0%}" if "share" in row else "",
            "in float32, over ONNX Runtime": lambda row: (
                ratio("vs_float")(row) if "vs_float" in row else ""
            ),
        },
    ),
    "accuracy": (
        "MiniLM: size and accuracy",
        {
            "model": text("name"),
            "size": text("size", ".1%"),
            "mean cosine": text("cosine_mean", ".5f"),
            "worst cosine": text("cosine_min", ".5f"),
            "Spearman": text("spearman", ".4f"),
        },
    ),
    "footprint": (
        "Loading and memory",
        {
            "model": text("model"),
            "load to first result, ms": text("first_ms", ".0f"),
            "share of ONNX Runtime's time": text("first_ms_share", ".0%"),
            "at once again, ms": optional("again_ms", ".0f"),
            "its share": optional("again_ms_share", ".0%"),
            "peak memory, MB": text("peak_mb", ".0f"),
            "share of ONNX Runtime's memory": text("peak_mb_share", ".0%"),
        },
    ),
    "cores": (
        "A prediction for 16 cores",
        {
            "work": text("work"),
            "serial share": text("serial", ".1%"),
            "barriers": text("barriers"),
            "barriers for each token": optional("per_token", ".2f"),
            "predicted speed-up over one core, at most": times("speedup"),
        },
    ),
    "attention_losses": (
        "SmolLM2-135M: KL divergence by the kind of attention",
        {
            "weights": text("weights"),
            "tokens": text("tokens", ","),
            "float32": text("float32", ".4f"),
            "int16": lambda row: f"{row['int16']:.4f} ({row['int16'] / row['float32'] - 1:+.1%})",
            "int16 with an int8 cache": lambda row: (
                f"{row['int8']:.4f} ({row['int8'] / row['float32'] - 1:+.1%})"
            ),
        },
    ),
    "prefill": (
        "SmolLM2-1.7B in int4: prompts",
        {
            "tokens": text("tokens", ","),
            "threads": text("threads"),
            "tokens/s": text("rate", ".0f"),
            "speed-up over llama.cpp's Q4_0": ratio("vs_llama"),
        },
    ),
    "growth": (
        "Growth at ten times the usual size",
        {
            "what is ten times larger": text("grown"),
            "arithmetic": times("operations"),
            "run time": times("run"),
            "load time": times("load_ms"),
            "memory": times("own_mb"),
        },
    ),
    "agreement": (
        "Image classifiers: agreement with float",
        {
            "model": text("model"),
            "activations": text("kind"),
            "top-1 agreement": text("top1", ".2%"),
            "signal to noise, dB": text("snr_db", ".1f"),
        },
    ),
    "sentiment": (
        "DistilBERT on SST-2",
        {"weights": text("kind"), "accuracy": text("accuracy", ".2%")},
    ),
    "convolutions": (
        "Convolutional networks: int8 against samebits in float32, one thread",
        {
            "model": text("model"),
            "float32, ms": text("ms", ".1f"),
            "speed-up with static activations": ratio("static"),
            "with dynamic activations": ratio("dynamic"),
        },
    ),
    "perplexity": (
        "Language models: size and perplexity",
        {
            "model": text("model"),
            "weights": text("kind"),
            "MB": text("mb", ".1f"),
            "perplexity": text("perplexity", ".2f"),
            "rise over the unquantized model": text("rise", "+.1%"),
            "peak memory to quantize, MB": optional("peak_mb", ".0f"),
        },
    ),
    "generation": (
        "SmolLM2-135M in int4: speed",
        {
            "phase": text("phase"),
            "threads": text("threads"),
            "tokens/s": text("rate", ".0f"),
            "speed-up over ONNX Runtime": ratio("vs_ort"),
            "over llama.cpp": ratio("vs_llama"),
            "share of memory bandwidth": lambda row: (
                f"{row['bandwidth'][1]:.0%}" if row["bandwidth"] else ""
            ),
        },
    ),
    "low_bits": (
        "Language models at few bits",
        {
            "model": text("model"),
            "bits": text("bits"),
            "calibrated on": lambda row: "WikiText" if row["has_data"] else "its own text",
            "MB": text("mb", ".0f"),
            "KL on WikiText": text("wikitext", ".4f"),
            "KL on code": text("code", ".4f"),
            "llama.cpp's file": lambda row: f"{row['peer']['kind']}, {row['peer']['mb']:.0f} MB",
            "KL over llama.cpp's, WikiText": over_peer("wikitext"),
            "KL over llama.cpp's, code": over_peer("code"),
            "minutes to quantize": lambda row: f"{row['seconds'] / 60:.0f}",
            "peak memory, MB": text("peak_mb", ".0f"),
        },
    ),
    "llama_losses": (
        "llama.cpp's files, with an importance matrix",
        {
            "model": text("model"),
            "type": text("kind"),
            "MB": text("mb", ".0f"),
            "KL on WikiText": text("wikitext", ".4f"),
            "KL on code": text("code", ".4f"),
        },
    ),
    "low_bit_speed": (
        "Language models at few bits: speed",
        {
            "model": text("model"),
            "bits": text("bits"),
            "llama.cpp's type": text("peer"),
            "threads": text("threads"),
            "decode, tokens/s": text("decode", ".1f"),
            "decode speed-up": ratio("decode_vs_llama"),
            "share of memory bandwidth": lambda row: (
                f"{row['bandwidth'][1]:.0%}" if row["bandwidth"] else ""
            ),
            "prefill, tokens/s": text("prefill", ".0f"),
            "prefill speed-up": ratio("prefill_vs_llama"),
        },
    ),
    "gguf_speed": (
        "SmolLM2-1.7B from llama.cpp's Q4_K_M file: speed",
        {
            "threads": text("threads"),
            "prefill, tokens/s": text("prefill", ".0f"),
            "prefill speed-up": ratio("prefill_vs_llama"),
            "decode, tokens/s": text("decode", ".1f"),
            "decode speed-up": ratio("decode_vs_llama"),
            "seconds from the start to the first token": text("first", ".1f"),
            "at worst": text("slowest_first", ".1f"),
        },
    ),
    "gguf_losses": (
        "SmolLM2-360M as GGUF: our file and llama.cpp's, both run by llama.cpp",
        {
            "type": text("kind"),
            "MB": text("mb", ".1f"),
            "llama.cpp's MB": lambda row: f"{row['peer']['mb']:.1f}",
            "KL on WikiText": text("wikitext", ".4f"),
            "KL on code": text("code", ".4f"),
            "KL over llama.cpp's, WikiText": over_peer("wikitext"),
            "KL over llama.cpp's, code": over_peer("code"),
            "minutes to quantize": lambda row: f"{row['seconds'] / 60:.0f}",
        },
    ),
    "embedders": (
        "Sentence encoders: loss and size",
        {
            "model": text("model"),
            "quantized": text("kind"),
            "bits a weight": text("bits", ".2f"),
            "mean cosine": text("cosine_mean", ".5f"),
            "worst cosine": text("cosine_min", ".4f"),
            "speed over int8 with no rotation": ratio("speed"),
        },
    ),
    "converted_accuracy": (
        "MiniLM converted inside PyTorch: loss",
        {
            "int8 from": text("name"),
            "mean cosine": text("cosine_mean", ".5f"),
            "worst cosine": text("cosine_min", ".4f"),
        },
    ),
    "converted_speed": (
        "MiniLM converted inside PyTorch: speed",
        {
            "batch": text("shape"),
            "threads": text("threads"),
            "ms": text("ms", ".1f"),
            "speed-up over torchao": ratio("vs_torchao"),
            "over `quantize_dynamic`": ratio("vs_dynamic"),
            "the same with `float_kernels`": ratio("kernels"),
        },
    ),
    "distillation": (
        "SmolLM2-135M at 3 bits: distilling its scales",
        {
            "model": text("model"),
            "KL on WikiText": text("kl", ".4f"),
            "less than the best without training by": text("removed", ".1%"),
            "MB": optional("mb", ".1f"),
            "layers that give the trained bytes": optional("exact"),
        },
    ),
    "adapter_memory": (
        "SmolLM2-135M: peak memory to train adapters",
        {
            "tokens a step": text("tokens"),
            "gradient checkpointing": lambda row: "yes" if row["checkpointing"] else "no",
            "float32 base, MB": text("float_mb", ".0f"),
            "3-bit base, MB": text("converted_mb", ".0f"),
            "share": text("share", ".0%"),
            "share with the imports counted": text("whole_share", ".0%"),
        },
    ),
    "products": (
        "The int8 product, one thread",
        {
            "M×K×N": text("shape"),
            "GOP/s": text("gops", ".0f"),
            "limit, GOP/s": text("limit_gops", ".0f"),
            "share of the limit": lambda row: "{1:.0%} ({0:.0%}–{2:.0%})".format(*row["share"]),
            "speed-up over ONNX Runtime's default": ratio("vs_default"),
            "over fbgemm": ratio("vs_fbgemm"),
            "over oneDNN": ratio("vs_onednn"),
        },
    ),
    "tensors": (
        "Tensors and tables against PyTorch, one thread",
        {
            "work": text("work"),
            "samebits": text("rate"),
            "speed-up over PyTorch": ratio("vs_torch"),
            "share of memory bandwidth": text("bandwidth", ".0%"),
        },
    ),
    "table_errors": (
        "Relative error of packed tables",
        {
            "bits": text("bits"),
            "minmax": text("minmax", ".4f"),
            "greedy": text("greedy", ".4f"),
            "best": text("best", ".4f"),
            "best is lower than greedy by": text("gain", ".1%"),
            "rows where best is worse": text("worse_rows"),
        },
    ),
    "table_memory": (
        "Packing a memory-mapped table at 4 bits",
        {
            "table, MB": text("table_mb", ",.0f"),
            "output, MB": text("output_mb", ".0f"),
            "peak memory without the output, MB": text("beside_mb", ".0f"),
        },
    ),
    "training": (
        "A layer's forward and backward pass, all int8, one thread",
        {
            "layer": text("layer"),
            "framework": text("framework"),
            "ms": text("ms", ".1f"),
            "speed-up over PyTorch's float32": ratio("vs_float"),
            "over Qwix": lambda row: ratio("vs_qwix")(row) if row["vs_qwix"] else "",
            "share of the limit": lambda row: f"{row['share'][1]:.0%}",
            "speed-up at the limit": lambda row: f"{row['limit_vs_float'][1]:.2f}×",
            "saved activations, of float32's": lambda row: (
                f"{row['saved']:.1%}" if row["saved"] else ""
            ),
        },
    ),
    "trained_layer": (
        "A layer trained with int4 groups, against one from `--weights int4`, one thread",
        {
            "M×K×N": text("shape"),
            "trained file, of the float size": text("size", ".1%"),
            "`--weights int4` file, of the float size": text("quantized_size", ".1%"),
            "ms": text("ms", ".2f"),
            "speed-up over `--weights int4`": ratio("vs_quantized"),
        },
    ),
    "serving_sizes": (
        "Serving: the files",
        {
            "model": text("model"),
            "ours, bytes": text("ours", ","),
            "llama.cpp's Q4_0, bytes": text("theirs", ","),
        },
    ),
    "serving_throughput": (
        "Serving: speed",
        {
            "model": text("model"),
            "work": text("work"),
            "tokens/s": text("rate", ".1f"),
            "llama.cpp's": text("peer_rate", ".1f"),
            "speed-up": ratio("vs_llama"),
            "share of memory bandwidth": optional("share", ".0%"),
        },
    ),
    "serving_second_turn": (
        "Serving: seconds until the first token, in a chat of 1,700 tokens",
        {
            "model": text("model"),
            "first turn": text("first", ".2f"),
            "second turn": text("second", ".2f"),
            "sooner by": times("gain"),
            "llama-server's first": text("peer_first", ".2f"),
            "its second": text("peer_second", ".2f"),
        },
    ),
    "serving_speculation": (
        "Serving: speculation",
        {
            "model": text("model"),
            "work": text("work"),
            "draft": text("draft"),
            "tokens/s": text("rate", ".1f"),
            "speed-up over no draft": ratio("gain"),
            "right guesses": text("right", ".0%"),
        },
    ),
    "serving_sameness": (
        "Serving: answers that differ from those to one client",
        {
            "model": text("model"),
            "server": text("server"),
            "asked again with": text("how"),
            "requests": text("requests"),
            "other texts": text("texts"),
            "other tokens or log-probabilities": text("logprobs"),
        },
    ),
    "serving_schemas": (
        "Serving: replies held to a JSON Schema",
        {
            "model": text("model"),
            "asked": text("asked"),
            "ended by themselves": text("ended"),
            "of those, valid": text("valid"),
        },
    ),
    "serving_soak": (
        "Serving: ten minutes of mixed load",
        {
            "requests": text("requests"),
            "of those, hung up on": text("left"),
            "memory every two minutes, MB": lambda row: ", ".join(
                f"{x:.0f}" for x in row["memory"]
            ),
            "pages in use at the end": text("pages", ".0f"),
        },
    ),
    "checkpoint_memory": (
        "SmolLM2-1.7B: memory",
        {
            "job": text("job"),
            "checkpoint, MB": text("checkpoint_mb", ",.0f"),
            "peak memory, MB": text("peak_mb", ",.0f"),
            "peak over the checkpoint's size": lambda row: f"{row['share']:.2f}×",
        },
    ),
}


def title(key: str) -> str:
    return _TABLES[key][0]


def describe_run() -> dict[str, Any]:
    # A virtual machine's brand string often hides the generation.
    info = Path("/proc/cpuinfo").read_text()
    numbers = re.findall(r"^(cpu family|model)\s*: (\d+)$", info, re.MULTILINE)[:2]
    generation = [f"{name.split()[-1]} {number}" for name, number in numbers]
    return {
        "cpu": ", ".join([_core.cpu_name().replace("(R)", ""), *generation]),
        "backend": _core.default_backend(),
        "peers": f"ONNX Runtime {version('onnxruntime')}, PyTorch {version('torch')}",
    }


def heading(result: Mapping[str, Any]) -> list[str]:
    return [f"## {result['cpu']}: {result['backend']}", "", f"Against {result['peers']}."]


def saved_path(result: Mapping[str, Any], folder: Path) -> Path:
    words = re.findall(r"[a-z0-9]+", f"{result['cpu']} {result['backend']}".lower())
    return folder / f"{'-'.join(words)}.json"


def table(columns: Columns, results: Iterable[Row]) -> list[str]:
    rows = [list(columns), ["---"] * len(columns)]
    rows += [[cell(row) for cell in columns.values()] for row in results]
    return [f"| {' | '.join(row)} |" for row in rows]


def render(result: Mapping[str, Any]) -> str:
    lines = heading(result)
    for key, (name, columns) in _TABLES.items():
        if key in result:
            peers = result.get("other_peers", {}).get(key)
            lines += ["", f"### {name}", "", *([f"Against {peers}.", ""] if peers else [])]
            lines += table(columns, result[key])
    return "\n".join(lines) + "\n"


def _merged(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """A table that was not measured again stays, with the versions of the peers that it had."""
    kept = [key for key in _TABLES if key in old and key not in new]
    peers = {key: old.get("other_peers", {}).get(key, old["peers"]) for key in kept}
    others = {key: versions for key, versions in peers.items() if versions != new["peers"]}
    return {**old, **new, "other_peers": others}


def publish(
    result: Mapping[str, Any],
    folder: Path = RESULTS,
    page: Path = PAGE,
    render: Callable[[Row], str] = render,
) -> None:
    """Stores the tables in `result` in place of this CPU's earlier ones, and rewrites the page."""
    folder.mkdir(exist_ok=True)
    path = saved_path(result, folder)
    old = json.loads(path.read_bytes()) if path.exists() else {}
    path.write_text(json.dumps(_merged(old, result), indent=1, ensure_ascii=False) + "\n", "utf-8")
    tables = "\n".join(render(json.loads(p.read_bytes())) for p in sorted(folder.glob("*.json")))
    between_markers = re.compile(r"(?<=<!-- results -->\n).*(?=<!-- end of results -->)", re.DOTALL)
    page.write_text(
        between_markers.sub(lambda _: f"\n{tables}\n", page.read_text("utf-8")), "utf-8"
    )

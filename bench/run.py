"""`make bench`: measures samebits beside its peers, and renews docs/performance.md.

A table whose data is missing is skipped, and keeps the figures that it had.
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import attention
import chart
import cores
import data_folder
import embedders
import gguf_files
import growth
import older_cpu
import products
import report
import tensors
import training_speed
import weight_memory
from data_folder import IMAGES, SST2, STSB, WIKITEXT
from samebits import _core

Rows = list[dict[str, Any]]

_SERVING = ("sizes", "throughput", "second_turn", "speculation", "sameness", "schemas", "soak")
# The other tables need no data.
_DATA_NEEDED = {
    "accuracy": [STSB],
    "speed": [STSB, IMAGES],
    "footprint": [STSB],
    "cores": [STSB, IMAGES],
    "attention_losses": [WIKITEXT],
    "prefill": [WIKITEXT],
    "agreement": [IMAGES],
    "sentiment": [SST2],
    "convolutions": [IMAGES],
    "perplexity": [WIKITEXT],
    "generation": [WIKITEXT],
    "low_bits": [WIKITEXT],
    "llama_losses": [WIKITEXT],
    "low_bit_speed": [WIKITEXT],
    "gguf_speed": [WIKITEXT],  # like the other tables that compile llama.cpp
    "gguf_losses": [WIKITEXT],
    "embedders": [STSB],
    "converted_accuracy": [STSB],
    "converted_speed": [STSB],
    "distillation": [WIKITEXT],
    "adapter_memory": [WIKITEXT],
    **{f"serving_{name}": [WIKITEXT] for name in _SERVING},
}


def sections(data: Path, work: Path, rounds: int) -> dict[str, Callable[[], Rows]]:
    """The function that measures each table. Nothing is downloaded before one is called."""

    # These import peers that a run without data does not install, or has no use for.
    @cache
    def encoder() -> Any:
        from encoder import EncoderBench

        return EncoderBench(data, work)

    @cache
    def classifiers() -> Any:
        from classifiers import ClassifierBench

        return ClassifierBench(data, work)

    @cache
    def decoder() -> Any:
        from decoders import DecoderBench

        return DecoderBench(data, work)

    @cache
    def few_bits() -> list[Any]:
        from low_bits import MODELS, LowBitBench

        return [LowBitBench(name, data, work) for name in MODELS]

    @cache
    def converted() -> Any:
        from converted import ConvertedBench

        return ConvertedBench(data)

    @cache
    def fine_tuning() -> Any:
        from fine_tuning import FineTuningBench

        return FineTuningBench(data, work)

    @cache
    def serving() -> Any:
        from serving import ServingBench

        return ServingBench(data, work, rounds)

    def of_serving(name: str) -> Callable[[], Rows]:
        return lambda: getattr(serving(), name)()

    def on_many_cores() -> Rows:
        rows = [
            cores.predict(name, cores.running(path, feeds), tokens, rounds)
            for bench in (encoder(), classifiers())
            for name, path, feeds, tokens in bench.runs()
        ]
        for name in (attention.SMALL, attention.LARGE):
            rows += cores.generating(name, attention.quantized(work, name), rounds)
        return rows

    thread_counts = sorted({1, _core.num_threads()})
    return {
        "accuracy": lambda: encoder().accuracy(),
        "speed": lambda: [
            row
            for n in thread_counts
            for bench in (encoder(), classifiers())
            for row in bench.speed(n, rounds)
        ],
        "footprint": lambda: encoder().footprint(rounds),
        "cores": on_many_cores,
        "attention_losses": lambda: attention.losses(data, work),
        "prefill": lambda: attention.speed(work, thread_counts, rounds),
        "growth": lambda: growth.measure(work, rounds),
        "agreement": lambda: classifiers().agreement(),
        "sentiment": lambda: classifiers().sentiment(),
        "convolutions": lambda: classifiers().against_float(rounds),
        "perplexity": lambda: decoder().perplexity(),
        "generation": lambda: [row for n in thread_counts for row in decoder().speed(n, rounds)],
        "llama_losses": lambda: [row for bench in few_bits() for row in bench.peer_losses()],
        "low_bits": lambda: [row for bench in few_bits() for row in bench.losses()],
        "low_bit_speed": lambda: [
            bench.speed(bits, n, rounds)
            for bench in few_bits()
            for bits in bench.sizes
            for n in thread_counts
        ],
        "gguf_speed": lambda: [gguf_files.speed(work, n, rounds) for n in thread_counts],
        "gguf_losses": lambda: gguf_files.LossBench(data, work).losses(),
        "embedders": lambda: embedders.measure(data, work, rounds),
        "converted_accuracy": lambda: converted().accuracy(),
        "converted_speed": lambda: [
            row for n in thread_counts for row in converted().speed(n, rounds)
        ],
        "distillation": lambda: fine_tuning().distillation(),
        "adapter_memory": lambda: fine_tuning().adapter_memory(),
        **{f"serving_{name}": of_serving(name) for name in _SERVING},
        "products": lambda: products.measure(rounds),
        "tensors": lambda: tensors.speed(rounds),
        "table_errors": tensors.table_errors,
        "table_memory": tensors.table_memory,
        "training": lambda: training_speed.measure(rounds),
        "trained_layer": lambda: weight_memory.trained_layer(work, rounds),
        "checkpoint_memory": lambda: weight_memory.checkpoint_memory(work),
    }


def skipped_note(data: Path, skipped: dict[str, list[str]]) -> str:
    names = dict.fromkeys(name for absent in skipped.values() for name in absent)
    return "\n".join(
        [
            "These tables need data, and are skipped:",
            *(f"  {report.title(key)}: {', '.join(absent)}" for key, absent in skipped.items()),
            data_folder.how_to_get(data, names),
        ]
    )


def main() -> None:
    names = list(sections(Path(), Path(), 0))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data"), help="see docs/performance.md")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument(
        "--only", nargs="+", choices=names, default=names, help="these tables alone"
    )
    parser.add_argument("--work", type=Path, help="a folder that keeps quantized files for reuse")
    parser.add_argument(
        "--as-cpu", choices=older_cpu.BACKENDS, help="hides later instructions from every engine"
    )
    arguments = parser.parse_args()
    if arguments.as_cpu:
        older_cpu.pretend(arguments.as_cpu)
    skipped = {
        name: absent
        for name in arguments.only
        if (absent := data_folder.missing(arguments.data, _DATA_NEEDED.get(name, [])))
    }
    if len(skipped) == len(arguments.only):
        raise SystemExit(skipped_note(arguments.data, skipped))
    if skipped:
        print(skipped_note(arguments.data, skipped), end="\n\n", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        work = arguments.work or Path(scratch)
        work.mkdir(exist_ok=True)
        measures = sections(arguments.data, work, arguments.rounds)
        for name in (name for name in arguments.only if name not in skipped):
            result = report.describe_run() | {name: measures[name]()}
            print(report.render(result), flush=True)
            report.publish(result)
            if name == "speed" and not arguments.as_cpu:
                chart.draw(result, report.PAGE.with_name("speed.svg"))
            if name == "low_bits":
                result["llama_losses"] = measures["llama_losses"]()
                chart.draw_curve(result, report.PAGE.with_name("low-bits.svg"))
    if skipped:
        print(f"Skipped for lack of data, as listed at the top: {', '.join(skipped)}")


if __name__ == "__main__":
    main()

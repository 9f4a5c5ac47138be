"""`make bench`: measures samebits beside its peers, and renews docs/performance.md."""

import argparse
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import chart
import growth
import products
import report
import tensors
import training_speed
from classifiers import ClassifierBench
from encoder import EncoderBench
from samebits import _core

Rows = list[dict[str, Any]]
_NEEDED = ("stsb-dev.csv", "sst2-dev.csv", "wikitext2-dev.txt", "images")


def sections(data: Path, work: Path, rounds: int) -> dict[str, Callable[[], Rows]]:
    """Nothing is downloaded or quantized before a section needs it."""

    @cache
    def decoder() -> Any:
        from decoders import DecoderBench  # only it needs llama.cpp

        return DecoderBench(data, work)

    encoder = cache(lambda: EncoderBench(data, work))
    classifiers = cache(lambda: ClassifierBench(data, work))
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
        "growth": lambda: growth.measure(work, rounds),
        "agreement": lambda: classifiers().agreement(),
        "sentiment": lambda: classifiers().sentiment(),
        "convolutions": lambda: classifiers().against_float(rounds),
        "perplexity": lambda: decoder().perplexity(),
        "generation": lambda: [row for n in thread_counts for row in decoder().speed(n, rounds)],
        "products": lambda: products.measure(rounds),
        "tensors": lambda: tensors.speed(rounds),
        "table_errors": tensors.table_errors,
        "table_memory": tensors.table_memory,
        "training": lambda: training_speed.measure(rounds),
    }


def main() -> None:
    names = list(sections(Path(), Path(), 0))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="see docs/performance.md")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="renew these alone")
    parser.add_argument("--work", type=Path, help="keeps quantized files, and reuses those it has")
    arguments = parser.parse_args()
    if missing := [name for name in _NEEDED if not (arguments.data / name).exists()]:
        parser.error(f"'{arguments.data}' lacks {', '.join(missing)}; see docs/performance.md")
    with tempfile.TemporaryDirectory() as scratch:
        work = arguments.work or Path(scratch)
        work.mkdir(exist_ok=True)
        measures = sections(arguments.data, work, arguments.rounds)
        for name in arguments.only:
            result = report.describe_run() | {name: measures[name]()}
            print(report.render(result), flush=True)
            report.publish(result)
            if name == "speed":
                chart.draw(result, report.PAGE.with_name("speed.svg"))


if __name__ == "__main__":
    main()

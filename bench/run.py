"""`make bench`: measures samebits beside its peers, and renews docs/performance.md."""

import argparse
import tempfile
from pathlib import Path

import products
import report
import tensors
import training_speed
from encoder import EncoderBench
from samebits import _core

SECTIONS = ("accuracy", "speed", "footprint", "products", "tensors", "tables", "training")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder with stsb-dev.csv")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, help="print these, and save nothing")
    arguments = parser.parse_args()
    if not (arguments.data / "stsb-dev.csv").is_file():
        parser.error(
            f"'{arguments.data}' has no stsb-dev.csv; docs/performance.md says where to get it"
        )
    wanted = set(arguments.only or SECTIONS)
    thread_counts = sorted({1, _core.num_threads()})
    result = report.describe_run()
    if wanted & {"accuracy", "speed", "footprint"}:
        with tempfile.TemporaryDirectory() as work:
            encoder = EncoderBench(arguments.data, Path(work))
            if "accuracy" in wanted:
                result["accuracy"] = encoder.accuracy()
            if "speed" in wanted:
                result["speed"] = [
                    row
                    for threads in thread_counts
                    for row in encoder.speed(threads, arguments.rounds)
                ]
            if "footprint" in wanted:
                result["footprint"] = encoder.footprint()
    if "products" in wanted:
        result["products"] = products.measure(arguments.rounds)
    if "tensors" in wanted:
        result["tensors"] = tensors.speed(arguments.rounds)
    if "tables" in wanted:
        result |= {"table_errors": tensors.table_errors(), "table_memory": tensors.table_memory()}
    if "training" in wanted:
        result["training"] = training_speed.measure(arguments.rounds)
    print(report.render(result))
    if arguments.only is None:
        report.publish(result)


if __name__ == "__main__":
    main()

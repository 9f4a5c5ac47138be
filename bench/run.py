"""`make bench`: measures samebits beside its peers, and renews docs/performance.md."""

import argparse
import re
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import products
import report
import tensors
from encoder import EncoderBench
from samebits import _core

SECTIONS = ("accuracy", "speed", "footprint", "products", "tensors", "tables")


def _describe_cpu() -> str:
    # A virtual machine's brand string often hides the generation.
    info = Path("/proc/cpuinfo").read_text()
    numbers = re.findall(r"^(cpu family|model)\s*: (\d+)$", info, re.MULTILINE)[:2]
    return ", ".join(
        [_core.cpu_name(), *(f"{name.split()[-1]} {number}" for name, number in numbers)]
    )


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
    result: dict[str, Any] = {
        "cpu": _describe_cpu(),
        "backend": _core.default_backend(),
        "peers": f"ONNX Runtime {version('onnxruntime')}, PyTorch {version('torch')}",
    }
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
    print(report.render(result))
    if arguments.only is None:
        report.publish(result)


if __name__ == "__main__":
    main()

"""Checks the rules of docs/architecture.md that a compiler cannot.

A C++ layer includes only itself and the layers before it, and code that was compiled for a wide
instruction set defines nothing outside its own namespace. The order of the Python packages is in
pyproject.toml, where import-linter reads it.
"""

import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

LAYERS = (
    *("base", "simd", "kernels", "tensor", "formats", "ops", "calib", "train", "graph", "nodes"),
    *("files", "onnx", "passes", "runtime", "quantize", "convert", "engine", "api"),
)
SOURCE = Path(__file__).resolve().parent.parent / "src" / "samebits"


def layer_problems(source: Path) -> Iterator[str]:
    for path in sorted(path for path in source.rglob("*") if path.is_file()):
        relative = path.relative_to(source)
        if relative.parts[0] not in LAYERS:
            yield f"{relative} is in no layer; the layers are {', '.join(LAYERS)}"
            continue
        allowed = LAYERS[: LAYERS.index(relative.parts[0]) + 1]
        for included in re.findall(r'^\s*#\s*include\s+"([^"]+)"', path.read_text(), re.MULTILINE):
            if not any(included.startswith(f"samebits/{layer}/") for layer in allowed):
                yield f"{relative} includes {included}, which is not in its layer or an earlier one"


def leak_problems(build: Path) -> Iterator[str]:
    """Finds shared inline functions, of which the linker might keep a copy that needs AVX-512."""
    objects = sorted(build.glob("CMakeFiles/samebits.dir/**/isa_*.o"))
    if not objects:
        yield f"{build} has no compiled backends"
    for path in objects:
        isa = path.name.removeprefix("isa_").partition(".")[0]
        if isa == "portable":
            continue
        command = ["nm", "--defined-only", "--extern-only", "--format=just-symbols", str(path)]
        for symbol in subprocess.run(
            command, capture_output=True, text=True, check=True
        ).stdout.split():
            if f"8samebits{len(isa)}{isa}" not in symbol and not symbol.startswith("DW.ref."):
                yield f"{path.name} defines {symbol} outside samebits::{isa}"


if __name__ == "__main__":
    problems = [*layer_problems(SOURCE), *leak_problems(Path(sys.argv[1]))]
    sys.exit("\n".join(problems) or None)

"""Runs the benchmarks as on a CPU without VNNI, with older_cpu.c preloaded."""

import os
import subprocess
import sys
from pathlib import Path

BACKENDS = ("avx2", "avx512")
_SOURCE = Path(__file__).resolve().with_suffix(".c")


def pretend(backend: str) -> None:
    """Starts this program again, unless it already sees only that backend's instructions."""
    library = _SOURCE.parent.parent / "build" / f"as-{backend}.so"
    if os.environ.get("LD_PRELOAD") != str(library):
        keeps = f"-DKEEPS_AVX512={int(backend == 'avx512')}"
        subprocess.run(
            ["gcc", "-O2", "-shared", "-fPIC", keeps, _SOURCE, "-o", library], check=True
        )
        os.execve(sys.executable, sys.orig_argv, os.environ | {"LD_PRELOAD": str(library)})

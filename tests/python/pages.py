"""Runs the examples in a page of the manual."""

import os
import re
import subprocess
import sys
from pathlib import Path

from samebits.rules.rules_file import read_rules

# Building and installing have checks of their own, which .ci/run calls.
_BUILDING = re.compile(r"^(make|cmake) ", re.MULTILINE)


def run_examples(page):
    """In order, in the working folder. Returns the names that the Python ones defined."""
    names = {}
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    for language, code in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S):
        if language == "python":
            exec(compile(code, page, "exec"), names)
        elif language == "toml":
            Path("example.toml").write_text(code)
            assert read_rules(Path("example.toml"))
        elif language == "sh" and not _BUILDING.match(code):
            shell = ["bash", "-euo", "pipefail", "-c", code]
            subprocess.run(shell, check=True, env=os.environ | {"PATH": path})
        else:
            assert language in ("", "sh")
    return names

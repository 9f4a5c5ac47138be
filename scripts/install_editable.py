"""Builds what changed and installs the checkout. The arguments are the build's -Ckey=value options.

An installer would hide the compiler's progress, so this calls the build backend itself.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from scikit_build_core.build import build_editable

if __name__ == "__main__":
    options = (argument.removeprefix("-C").partition("=") for argument in sys.argv[1:])
    with tempfile.TemporaryDirectory() as folder:
        wheel = Path(folder, build_editable(folder, {key: value for key, _, value in options}))
        install = ["uv", "pip", "install", "--quiet", "--python", sys.executable]
        subprocess.run([*install, "--reinstall-package", "samebits", wheel], check=True)

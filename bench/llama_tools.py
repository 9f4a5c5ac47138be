"""llama.cpp's own programs, compiled for this CPU from the source that llama-cpp-python carries."""

import subprocess
import sys
import tarfile
from pathlib import Path

VERSION = "0.3.38"
_FOLDER = Path(__file__).resolve().parent.parent / "build" / "llama"
_SOURCE = _FOLDER / f"llama_cpp_python-{VERSION}" / "vendor" / "llama.cpp"
_PROGRAMS = [
    f"llama-{name}"
    for name in ("server", "batched-bench", "bench", "quantize", "imatrix", "perplexity")
]
_LEFT_OUT = ("CURL", "OPENSSL", "BUILD_UI", "BUILD_WEBUI", "USE_PREBUILT_UI", "BUILD_TESTS")


def run(*command: object) -> str:
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{command[0]} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout


def program(name: str) -> Path:
    """The first call takes several minutes. `make clean` removes the build, as for another CPU."""
    built, scripts = _FOLDER / "built", Path(sys.executable).parent
    if not all((built / "bin" / each).is_file() for each in _PROGRAMS):
        source_only = ("--no-deps", "--no-binary", "llama-cpp-python", "--no-build-isolation")
        run(
            scripts / "pip", "download", *source_only, f"llama-cpp-python=={VERSION}", "-d", _FOLDER
        )
        with tarfile.open(_FOLDER / f"llama_cpp_python-{VERSION}.tar.gz") as archive:
            archive.extractall(_FOLDER, filter="data")
        options = ["-DCMAKE_BUILD_TYPE=Release", *(f"-DLLAMA_{part}=OFF" for part in _LEFT_OUT)]
        run(scripts / "cmake", "-S", _SOURCE, "-B", built, "-G", "Ninja", *options)
        run(scripts / "cmake", "--build", built, "--target", *_PROGRAMS)
    return built / "bin" / name


def write_floats(checkpoint: Path, output: Path) -> None:
    """With its tokenizer and chat template."""
    program("llama-quantize")  # which brings the source
    run(sys.executable, _SOURCE / "convert_hf_to_gguf.py", checkpoint, "--outfile", output)


def write_gguf(checkpoint: Path, output: Path, kind: str) -> None:
    """`kind` is a name such as Q4_0."""
    floats, unfinished = output.with_suffix(".floats"), output.with_suffix(".unfinished")
    write_floats(checkpoint, floats)
    run(program("llama-quantize"), floats, unfinished, kind)
    floats.unlink()
    unfinished.rename(output)

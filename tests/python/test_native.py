"""The installed C and C++ libraries, used from outside the tree and without Python."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import samebits as sb
from support import DATA, ROOT, assert_same_bytes, build, normal

TOOLS = Path(sys.executable).parent
IDS = np.array([[101, 7592, 2088, 102]])
FEEDS = {"input_ids": IDS, "attention_mask": IDS * 0 + 1, "token_type_ids": IDS * 0}


def run(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Moved after it is installed, as a package would be."""
    folder = tmp_path_factory.mktemp("native")
    options = ["--component", "libraries", "--prefix", folder / "first"]
    run(TOOLS / "cmake", "--install", ROOT / "build/dev", *options)
    return (folder / "first").rename(folder / "prefix")


def test_the_examples_build_against_the_package_and_give_pythons_bytes(prefix, minilm, tmp_path):
    source = shutil.copytree(ROOT / "examples/native", tmp_path / "source")
    run(TOOLS / "cmake", "-S", source, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    run(TOOLS / "cmake", "--build", tmp_path)
    from_cpp = run(tmp_path / "quantize_and_run", minilm, tmp_path / "q.onnx", *map(str, IDS[0]))
    from_c = run(tmp_path / "run_encoder", tmp_path / "q.onnx")

    expected = sb.Session(tmp_path / "q.onnx").run(None, FEEDS)[0][0, 0]
    assert_same_bytes(np.array(from_cpp.split(), np.float32), expected[:8])
    assert_same_bytes(np.array(from_c.split(), np.float32), expected)
    assert (tmp_path / "q.onnx").stat().st_size < minilm.stat().st_size / 3
    assert "python" not in run("ldd", tmp_path / "quantize_and_run", tmp_path / "run_encoder")


def test_a_program_for_the_released_cpp_headers_still_gives_the_same_file(prefix, save, tmp_path):
    (library,) = prefix.glob("lib*/libsamebits.a")
    program, source = tmp_path / "released", ROOT / "tests/data/program-v1.cpp"
    run("g++", "-std=c++20", f"-I{prefix}/include", source, library, "-pthread", "-o", program)
    model = save(build("(float[n, 64] x) => (float[n, 9] y) { y = MatMul(x, w) }", w=normal(64, 9)))
    assert run(program, model, tmp_path / "cpp.onnx").split() == ["int4", "7", "-7", "9"]
    sb.quantize_model(model, tmp_path / "python.onnx", "int4")
    assert (tmp_path / "cpp.onnx").read_bytes() == (tmp_path / "python.onnx").read_bytes()


def c_surface(prefix):
    """The header's constants and declarations, a line each."""
    header = re.sub(r"(?s)/\*.*?\*/", "", (prefix / "include/samebits.h").read_text())
    versions = re.findall(r"#define (SAMEBITS_API.*)", header)
    code = " ".join(re.sub(r'(?m)^(#.*|extern "C" {|}$)', "", header).split())
    return versions + re.findall(r"[^ ](?:[^;{]|{[^}]*})*;", code)


def test_the_c_surface_is_the_released_one(prefix):
    """A line may be added, with a new minor version. Any other change needs a new major one."""
    surface = c_surface(prefix)
    assert surface == (DATA / "c-surface-v1.txt").read_text().splitlines()
    (library,) = prefix.glob("lib*/libsamebits_c.so.1")
    exported = run("nm", "--dynamic", "--defined-only", "--format=just-symbols", library).split()
    assert sorted(exported) == sorted(re.findall(r"(samebits_\w+)\(", " ".join(surface)))

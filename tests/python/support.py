"""What the Python tests share."""

import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime

import samebits as sb

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "tests" / "data"
MINILM = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "A heron waited at the edge of the pond.",
    "",
    "Le café était déjà fermé, où aller ?",
    "雨の日は図書館で過ごします。",
    "The committee postponed its vote on the harbour plan until the new survey is in.",
    "ok",
]

_WITH_EMULATION = """
import glob, importlib.util, sys
(path,) = glob.glob({pattern!r})
spec = importlib.util.spec_from_file_location("samebits._core", path)
sys.modules["samebits._core"] = importlib.util.module_from_spec(spec)
"""


def run_with_emulated_backends(code):
    """Runs Python code with the test build of the core, which emulates the VNNI backends."""
    prelude = _WITH_EMULATION.format(pattern=str(ROOT / "build/dev/emulated/_core*.so"))
    prelude += "spec.loader.exec_module(sys.modules['samebits._core'])\n"
    return subprocess.run(
        [sys.executable, "-c", prelude + code], stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def samebits(*arguments, limit=None, stdin="", stdout=subprocess.PIPE, **environment):
    """Runs the command; `limit` is the largest file that it may write."""

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

    return subprocess.run(
        [sys.executable, "-m", "samebits", *map(str, arguments)],
        input=stdin,
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | environment,
        preexec_fn=limit and limit_file_size,
    )


# Runs the command, and signals itself at the given call of a function.
INTERRUPTED = """
import os, pkgutil, sys
owner, name, call, number = pkgutil.resolve_name(sys.argv[1]), sys.argv[2], *map(int, sys.argv[3:5])
original, calls = getattr(owner, name), []
def counted(*arguments, **options):
    calls.append(None)
    if len(calls) == call:
        os.kill(os.getpid(), number)
    return original(*arguments, **options)
setattr(owner, name, counted)
del sys.argv[1:5]
from samebits.cli import main
main()
"""


def interrupted(function, call, number, *arguments):
    command = [
        sys.executable,
        "-c",
        INTERRUPTED,
        *function.rsplit(".", 1),
        call,
        int(number),
    ]
    return subprocess.run(
        list(map(str, [*command, *arguments])),
        capture_output=True,
        text=True,
        # A test run in the background would pass on its indifference to Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def assert_one_message(done, text):
    assert done.returncode == 1 and not done.stdout
    assert done.stderr.startswith("error: ") and done.stderr.count("\n") == 1
    assert text in done.stderr


def export_in_process(folder):
    """Adds model.onnx to a PyTorch model's folder, without the seconds that a new process takes."""
    from samebits.torch._export_checkpoint import export_folder

    export_folder(folder, folder)
    return folder


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def build(text, opset=21, **constants):
    """A model from ONNX's text syntax, with arrays as its initializers."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>\n'
    model = onnx.parser.parse_model(f"{header}main {text}")
    for name, value in constants.items():
        array = np.float32(value) if isinstance(value, float) else value
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def with_a_layer(model, feeds):
    """A copy with a linear layer beside the graph, so that it can be quantized, and its feeds."""
    text = "(float[1, 8] extra) => (float[1, 8] product) { product = MatMul(extra, matrix) }"
    joined = onnx.ModelProto()
    joined.CopyFrom(model)
    joined.graph.MergeFrom(build(text, matrix=normal(8, 8)).graph)
    return joined, feeds | {"extra": normal(1, 8)}


def is_written_by_samebits(path):
    with Path(path).open("rb") as file:
        return b"\x12\x08samebits" in file.read(16)  # the field producer_name


def peer_run(model, feeds, exact=False):
    """Runs ONNX Runtime with all its optimizations. A file of ours must also pass ONNX's checker.

    `exact` keeps ONNX Runtime from its int8 kernels that saturate without VNNI.
    """
    if not isinstance(model, onnx.ModelProto) and is_written_by_samebits(model):
        onnx.checker.check_model(model, full_check=True)
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", str(int(exact)))
    options.log_severity_level = 3
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options).run(None, feeds)


def assert_matches_peer(path, feeds, tolerance=1e-5):
    session = sb.Session(path)
    for ours, theirs in zip(session.run(None, feeds), peer_run(path, feeds), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance, strict=True)
    return session


def assert_same_bytes(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)
    assert actual.tobytes() == expected.tobytes()


def operators(session):
    return [node[0] for node in session._core.nodes()]


def cosine(a, b):
    a, b = a.astype(np.float64), b.astype(np.float64)
    return (a * b).sum(-1) / np.sqrt((a * a).sum(-1) * (b * b).sum(-1))


def token_feeds(lengths, vocabulary=99, seed=0):
    ids = np.random.default_rng(seed).integers(1, vocabulary, (len(lengths), max(lengths)))
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    return {"input_ids": ids * mask, "attention_mask": mask, "token_type_ids": ids % 2 * mask}

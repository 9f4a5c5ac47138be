"""Hostile files are refused with a reason, by a process with little memory and time."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from support import build

CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
import samebits as sb
try:
    sb.Session(sys.argv[1], 1).run(None, {"x": [1.0]})
    print("it ran")
except sb.Error as error:
    print(error)
"""


def outcome(path, **environment):
    return subprocess.run(
        [sys.executable, "-c", CAPPED, path],
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"} | environment,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    ).stdout


def graph(body, functions="", **constants):
    return build(f"(float[1] x) => (float[] y) {{ {body} }} {functions}", **constants)


def function(name, body):
    return f'<domain: "local", opset_import: ["": 21, "local": 1]> {name}(a) => (b) {{ {body} }}'


def multiplying_calls(innermost="b = Relu(a)"):
    """Each function calls the one before it ten times."""
    steps = " ".join(f"v{i + 1} = local.F{{0}}(v{i})" for i in range(10))
    return graph(
        "y = local.F9(x)",
        function("F0", innermost)
        + "".join(
            function(f"F{n + 1}", f"v0 = Neg(a) {steps.format(n)} b = Neg(v10)") for n in range(9)
        ),
    )


def nested_branches(depth):
    body = "y = Relu(x)"
    for _ in range(depth):
        other = "e () => (float[1] y) { y = Neg(x) }"
        body = f"y = If(c) <then_branch = t () => (float[1] y) {{ {body} }}, else_branch = {other}>"
    return graph(f"c = IsNaN(x) {body}")


def loop(output, count, start, body="w = Neg(v)"):
    return f"""{output} = Loop({count}, yes, {start}) <body = g (int64 i, bool c, float[] v)
        => (bool d, float[] w) {{ d = Identity(c) {body} }}>"""


def loops(body, count):
    return graph(loop("y", "n", "x", body), n=np.int64(count), yes=np.bool_(True))


def with_weight(dims, data):
    model = graph("y = Add(x, w)")
    model.graph.initializer.append(
        TensorProto(name="w", data_type=TensorProto.FLOAT, dims=dims, raw_data=data)
    )
    return model


def with_field(number, content):
    """The bytes of a model with a second graph field, which protobuf merges into the first."""
    size = len(content)
    varint = bytes(size >> shift & 127 | (128 if shift < 28 else 0) for shift in range(0, 35, 7))
    return graph("y = Relu(x)").SerializeToString() + bytes([number << 3 | 2]) + varint + content


def with_input(shape):
    model = graph("y = Relu(x)")
    model.graph.input.append(helper.make_tensor_value_info("x", TensorProto.FLOAT, shape))
    return model


def expanded(*sizes):
    return graph("y = Expand(x, sizes)", sizes=np.array(sizes))


CASES = {
    "calls": (multiplying_calls, "more than 250000 nodes"),
    "attributes": (
        lambda: multiplying_calls(f"k = Constant<value_ints={[7] * 50000}>() b = Relu(a)"),
        "more than 256 MiB",
    ),
    "recursion": (lambda: graph("y = local.F(x)", function("F", "b = local.F(a)")), "calls itself"),
    "nesting": (lambda: nested_branches(17), "nested more than 16 deep"),
    "empty nodes": (lambda: with_field(7, b"\x0a\x00" * 20_000_000), "more than 250000 nodes"),
    "empty outputs": (lambda: with_field(7, b"\x62\x00" * 20_000_000), "more than 256 MiB"),
    "empty functions": (
        lambda: graph("y = Relu(x)").SerializeToString() + b"\xca\x01\x00" * 20_000_000,
        "more than 256 MiB",
    ),
    "input's rank": (lambda: with_input([1] * 13), "more than 12 axes"),
    "result's rank": (lambda: expanded(*[1] * 13), "at most 12 are allowed"),
    "duplicate input": (lambda: with_input([1]), "'x' is defined twice"),
    "overflow": (lambda: with_weight([2**32, 2**32], b""), "at most 1099511627776 elements"),
    "vast and empty": (lambda: expanded(0, 2**50), "at most 1099511627776 elements"),
    "negative size": (lambda: with_weight([-1, -1], bytes(4)), "negative size"),
    "short data": (lambda: with_weight([2**30], bytes(8)), "it has 8 bytes of data"),
    "the machine's memory": (lambda: expanded(2**39), "SAMEBITS_MEMORY_MB"),
    "the process's memory": (lambda: expanded(900_000_000), "no more memory"),
    "endless loop": (lambda: loops("w = Neg(v)", 2**62), "not ended after 1000000 iterations"),
}


@pytest.mark.parametrize(("make", "message"), CASES.values(), ids=CASES)
def test_a_hostile_model_is_refused(tmp_path, make, message):
    model = make()
    content = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    (tmp_path / "m.onnx").write_bytes(content)
    assert message in outcome(tmp_path / "m.onnx")


def test_the_deepest_nesting_that_is_allowed_runs(save):
    assert outcome(save(nested_branches(16))) == "it ran\n"


def test_a_file_beyond_protobufs_size_is_refused(save):
    path = save(graph("y = Relu(x)"))
    os.truncate(path, 2**31)
    assert "at most 2147483647" in outcome(path)


def test_loops_inside_a_loop_share_its_limit(save):
    inner = loop("w", "n", "v").replace("(c)", "(c2)").replace("bool c", "bool c2")
    path = save(loops(inner, 30))
    assert outcome(path, SAMEBITS_MAX_ITERATIONS="930") == "it ran\n"
    assert "not ended after 929" in outcome(path, SAMEBITS_MAX_ITERATIONS="929")


def test_the_memory_limit_counts_the_tables_of_a_fourier_transform(save):
    """The result takes 1 MB, the tables 29 MB, and the working copy 17 MB."""
    steps = "signal = Unsqueeze(x, axes) y = DFT<onesided = 1>(signal, length)"
    path = save(graph(steps, axes=np.array([1]), length=np.array(2**18 + 1)))
    assert "the limit is 40000000" in outcome(path, SAMEBITS_MEMORY_MB="40")


def test_the_memory_limit_counts_all_tensors_together(save):
    """Each megabyte is folded into a constant at load."""
    terms = " ".join(f"e{i} = Expand(k{i}, size) s{i + 1} = Add(s{i}, e{i})" for i in range(40))
    constants = {f"k{i}": float(i + 1) for i in range(40)}
    path = save(graph(f"s0 = Neg(x) {terms} y = Neg(s40)", size=np.array([250_000]), **constants))
    assert outcome(path, SAMEBITS_MEMORY_MB="60") == "it ran\n"
    assert "the limit is 30000000" in outcome(path, SAMEBITS_MEMORY_MB="30")
    assert "SAMEBITS_MEMORY_MB is '1 GB'" in outcome(path, SAMEBITS_MEMORY_MB="1 GB")

"""ONNX's own node tests, unedited: each passes, or is refused for what the docs do not list."""

import runpy
import subprocess
import sys
import unittest
import warnings

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx.backend.test import BackendTest
from onnx.backend.test.loader import load_model_tests
from onnx.reference import ReferenceEvaluator

import samebits as sb
from support import ROOT, build, normal, peer_run, with_a_layer

SCRIPT = runpy.run_path(str(ROOT / "scripts/operator_table.py"))
DTYPES = SCRIPT["DTYPES"]
RANDOM = {"Bernoulli", "Multinomial"} | {
    f"Random{kind}{like}" for kind in ("Normal", "Uniform") for like in ("", "Like")
}
# It fails on these cases as ONNX gives them too.
NOT_IN_ONNX_RUNTIME = ("top_k_uint64", "reduce_max_empty_set_bool")


@pytest.fixture(scope="module")
def table():
    return {row.name: row for row in SCRIPT["rows"]()}


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        return load_model_tests(kind="node")


def as_numpy(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, TensorProto) else value


def full_name(node):
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def trains(node):
    if node.op_type == "Dropout":
        return len(node.input) == 3
    return any(item.name == "training_mode" and item.i for item in node.attribute)


def unlisted_types(graph):
    """The words for each kind of value and element type that no tensor of ours can have."""
    for value in [*graph.input, *graph.value_info, *graph.output]:
        kind = value.type.WhichOneof("value")
        if kind not in (None, "tensor_type"):
            yield [kind.removesuffix("_type")]
        elif value.type.tensor_type.elem_type not in (TensorProto.UNDEFINED, *DTYPES):
            yield [TensorProto.DataType.Name(value.type.tensor_type.elem_type)]


def all_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g)


def unlisted(model, table):
    """For each thing in the model that the table leaves out, the words that name it."""
    if missing := {full_name(node) for node in all_nodes(model.graph)} - set(table):
        yield sorted(missing)
        return
    graph = onnx.shape_inference.infer_shapes(model).graph
    yield from unlisted_types(graph)
    opset = next(entry.version for entry in model.opset_import if not entry.domain)
    dtypes = {tensor.name: tensor.data_type for tensor in graph.initializer} | {
        value.name: value.type.tensor_type.elem_type
        for value in [*graph.input, *graph.value_info, *graph.output]
    }
    for node in graph.node:
        row = table[full_name(node)]
        if row.opsets is not None and opset not in row.opsets:
            yield [node.op_type, f"opset {opset}"]
        if trains(node) and "training_mode" in SCRIPT["LIMITS"][node.op_type]:
            yield [node.op_type, "training"]
        if any(item.s == b"mean" for item in node.attribute) and "`mean`" in SCRIPT["LIMITS"].get(
            node.op_type, ""
        ):
            yield [node.op_type, "'mean'"]
        for index, name in enumerate(node.input):
            formal = row.schema.inputs[min(index, len(row.schema.inputs) - 1)]
            code = dtypes.get(name)
            if code in DTYPES and code not in row.dtypes[SCRIPT["variable_of"](formal)]:
                yield [DTYPES[code]]


def check_answers(case, prepared):
    others = [sb.onnx_backend.prepare(case.model, backend=name) for name in sb.backends()[1:]]
    for inputs, expected in case.data_sets:
        feeds = [as_numpy(value) for value in inputs]
        results = prepared.run(feeds)
        BackendTest.assert_similar_outputs(
            [as_numpy(value) for value in expected], results, case.rtol, case.atol
        )
        for other in others:
            for ours, theirs in zip(results, other.run(feeds), strict=True):
                numbers = ours == ours
                assert ours[numbers].tobytes() == theirs[numbers].tobytes(), "backends differ"


def test_every_case_passes_or_is_refused_for_what_the_table_leaves_out(cases, table):
    passed, exercised, failures = 0, set(), []
    for case in cases:
        try:
            prepared = sb.onnx_backend.prepare(case.model)
        except sb.ModelError as error:
            reasons = list(unlisted(case.model, table))
            if not any(all(word in str(error) for word in words) for words in reasons):
                failures.append(f"{case.name} lacks {reasons or 'nothing'}, but: {error}")
            continue
        if "logsoftmax_small_log_probability_float32" in case.name and "expanded" in case.name:
            # The stored answer is one that this graph, in float32, does not reach.
            feeds = case.data_sets[0][0]
            reached = ReferenceEvaluator(case.model).run(None, {"x": feeds[0]})
            BackendTest.assert_similar_outputs(reached, prepared.run(feeds), case.rtol, case.atol)
            continue
        if case.name in ("test_dft_inverse", "test_dft_inverse_opset19"):
            # The stored answer has float32's rounding noise, above the tolerance, in place of 0.
            feeds = case.data_sets[0][0]
            exact = np.fft.ifft(feeds[0].astype(np.float64) @ np.array([1, 1j]), axis=1)
            parts = np.stack([exact.real, exact.imag], -1)
            np.testing.assert_allclose(prepared.run(feeds)[0], parts, 1e-7, case.atol)
            continue
        if {node.op_type for node in case.model.graph.node} & RANDOM:
            # The stored answer is one draw of another generator; test_random.py checks the numbers.
            inputs, (expected,) = case.data_sets[0]
            (drawn,) = prepared.run([as_numpy(value) for value in inputs])
            assert (drawn.dtype, drawn.shape) == (expected.dtype, expected.shape)
            continue
        try:
            check_answers(case, prepared)
        except (AssertionError, sb.Error) as error:
            failures.append(f"{case.name}: {' '.join(str(error).split())[:300]}")
            continue
        passed += 1
        exercised |= {full_name(node) for node in case.model.graph.node}
    print(f"{passed} of {len(cases)} cases pass")
    assert not failures, "\n".join(failures)
    listed = {name for name, row in table.items() if row.opsets is not None}
    assert exercised == listed - RANDOM
    assert passed >= 700


def written_cases(cases):
    """The cases that a quantized file can hold, and whose arrays NumPy and ONNX Runtime take."""
    for case in cases:
        inputs, expected = ([as_numpy(value) for value in part] for part in case.data_sets[0])
        is_plain = all(
            isinstance(value, np.ndarray | np.generic) and value.dtype.isbuiltin == 1
            for value in inputs + expected
        )
        if is_plain and not case.name.endswith(NOT_IN_ONNX_RUNTIME) and "expanded" not in case.name:
            ports = case.model.graph.input
            yield case, {port.name: np.asarray(x) for port, x in zip(ports, inputs, strict=True)}


def test_cases_are_written_as_files_that_the_checker_and_onnx_runtime_take(cases, tmp_path):
    """One case for each choice of operators, dtypes and attributes' names keeps this short."""
    source, output, seen, failures = tmp_path / "float.onnx", tmp_path / "int8.onnx", set(), []
    for case, given in written_cases(cases):
        graph = case.model.graph
        kind = (
            *((node.op_type, *(item.name for item in node.attribute)) for node in graph.node),
            *(port.type.tensor_type.elem_type for port in graph.input),
        )
        if kind in seen:
            continue
        model, feeds = with_a_layer(case.model, given)
        onnx.save(model, source)
        try:
            sb.quantize_model(source, output)
        except sb.ModelError:
            continue
        seen.add(kind)
        try:
            ours, theirs = sb.Session(output).run(None, feeds), peer_run(output, feeds)
            if {node.op_type for node in graph.node} & RANDOM:  # each runtime has its own generator
                assert [(y.dtype, y.shape) for y in ours] == [(y.dtype, y.shape) for y in theirs]
            else:
                BackendTest.assert_similar_outputs(ours, theirs, 1e-2, 1e-3)
        except Exception as error:
            failures.append(f"{case.name}: {' '.join(str(error).split())[:300]}")
    assert not failures, "\n".join(failures)
    assert len(seen) >= 300


def test_the_table_in_the_docs_is_current(table):
    page = SCRIPT["PAGE"].read_text()
    assert page == SCRIPT["render"](list(table.values())), "run scripts/operator_table.py"


def test_onnxs_own_runner_takes_the_backend(cases):
    runner = BackendTest(sb.onnx_backend, __name__).test_cases["OnnxBackendNodeModelTest"]
    names = ["test_relu_cpu", "test_cast_BFLOAT16_to_FLOAT_cpu", "test_relu_cuda"]
    result = unittest.TestSuite(map(runner, names)).run(unittest.TestResult())
    assert result.wasSuccessful()
    assert [test.id().rpartition(".")[2] for test, _ in result.skipped] == ["test_relu_cuda"]


def test_a_node_runs_alone_and_its_outputs_have_names():
    node = helper.make_node("Clip", ["x", "", "top"], ["y"])
    x = normal(3, 4)
    for inputs in ([x, np.float32(0.5)], {"top": np.float32(0.5), "x": x}):
        results = sb.onnx_backend.run_node(node, inputs)
        np.testing.assert_array_equal(results["y"], np.minimum(x, 0.5), strict=True)


def test_a_large_model_is_run_and_left_as_it_was():
    weight = normal(600, 600)
    model = build("(float[600] x) => (float[] y) { y = Add(x, w) }", w=weight)
    before = model.SerializeToString()
    np.testing.assert_array_equal(
        sb.onnx_backend.run_model(model, weight[0])[0], weight + weight[0]
    )
    assert model.SerializeToString() == before


def test_the_backend_explains_mistakes():
    model = build("(float[2, 2] x) => (float[] y) { y = Relu(x) }")
    unknown = build("(float[2, 2] x) => (float[] y) { y = Det(x) }")
    assert sb.onnx_backend.is_compatible(model)
    assert not sb.onnx_backend.is_compatible(model, "CUDA")
    assert not sb.onnx_backend.is_compatible(unknown)
    with pytest.raises(sb.ModelError, match=r"cannot load the model: .*Det"):
        sb.onnx_backend.prepare(unknown)
    with pytest.raises(ValueError, match="'CUDA'; it must be 'CPU'"):
        sb.onnx_backend.prepare(model, "CUDA")
    with pytest.raises(TypeError, match="ModelProto"):
        sb.onnx_backend.prepare("model.onnx")
    with pytest.raises(ValueError, match="0 inputs are given; the model takes 1: x"):
        sb.onnx_backend.run_model(model, [])


def test_importing_samebits_does_not_import_onnx():
    code = "import sys, samebits; samebits.onnx_backend.prepare; sys.exit('onnx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0

"""ONNX's own examples of each operator: a case passes, or is refused at load. None is wrong."""

import re
import warnings

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator

import samebits as sb
from samebits import _core
from support import ROOT


def as_numpy(value):
    return (
        onnx.numpy_helper.to_array(value)
        if isinstance(value, onnx.TensorProto)
        else np.asarray(value)
    )


def bring_into_scope(model):
    operator = model.graph.node[0].op_type
    if operator in ("And", "Or", "Xor", "Not"):  # unchanged since opsets older than 11
        model.opset_import[0].version = 11
    if operator == "LayerNormalization":  # the other outputs serve training
        del model.graph.output[1:]


def agrees(case, results, expected):
    return all(
        (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        and np.allclose(ours, theirs, case.rtol, case.atol, equal_nan=True)
        for ours, theirs in zip(
            results, map(as_numpy, expected[: len(case.model.graph.output)]), strict=True
        )
    )


def test_every_case_passes_or_is_refused(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    passed, exercised, wrong = 0, set(), []
    for case in cases:
        bring_into_scope(case.model)
        onnx.save(case.model, tmp_path / "case.onnx")
        try:
            session = sb.Session(tmp_path / "case.onnx")
        except sb.ModelError:
            continue
        if any(port.dtype == "bfloat16" for port in session.get_inputs() + session.get_outputs()):
            continue  # NumPy has no such arrays; see test_session.py
        inputs, expected = case.data_sets[0]
        feeds = {
            port.name: as_numpy(value)
            for port, value in zip(case.model.graph.input, inputs, strict=True)
        }
        results = session.run(None, feeds)
        # A few expanded cases store an answer that their own graph does not reach in float32.
        if not agrees(case, results, expected) and not agrees(
            case, results, ReferenceEvaluator(case.model).run(None, feeds)
        ):
            wrong.append(case.name)
        passed += 1
        exercised |= {node.op_type for node in case.model.graph.node}
    assert not wrong, "\n".join(wrong)
    assert exercised == set(_core.supported_operators())
    assert passed >= 600


def test_the_docs_list_exactly_the_supported_operators():
    section = (
        (ROOT / "docs/models.md")
        .read_text()
        .partition("<!-- operators -->")[2]
        .partition("<!--")[0]
    )
    assert re.findall(r"\w+", section) == _core.supported_operators()

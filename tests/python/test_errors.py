"""An error's parts are attributes, and survive the trip to another process."""

import pickle

import numpy as np
import pytest

import samebits as sb
from samebits._base.errors import FileError


def fields(error):
    return type(error), str(error), error.action, error.path, error.node, error.reason


def test_a_file_that_cannot_be_read_is_named_in_the_fields(tmp_path):
    path = tmp_path / "absent.safetensors"
    with pytest.raises(OSError) as caught:
        sb.load(path)
    reason = "No such file or directory"
    message = f"cannot read '{path}': {reason}"
    assert fields(caught.value) == (FileError, message, "read", str(path), "", reason)
    assert fields(pickle.loads(pickle.dumps(caught.value))) == fields(caught.value)


def test_a_damaged_model_keeps_its_path_apart_from_the_reason(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(b"\xff" * 100)
    with pytest.raises(sb.ModelError) as caught:
        sb.Session(path)
    error = caught.value
    assert (error.action, error.path) == ("load", str(path))
    assert str(error) == f"cannot load '{path}': {error.reason}"
    assert fields(pickle.loads(pickle.dumps(error))) == fields(error)


def test_the_reason_of_an_error_with_no_other_part_is_its_message():
    with pytest.raises(ValueError, match="scale is 0") as caught:
        sb.quantize_per_tensor(np.ones(3), 0.0, 0, "int8")
    assert fields(caught.value)[2:] == ("", "", "", str(caught.value))

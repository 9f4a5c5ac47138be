"""No file of a user's is unpickled, and a chat template cannot reach Python."""

import pickle
import re

import numpy as np
import pytest

import samebits as sb
import tiny
from samebits._base.array_files import read_arrays, read_one_array
from samebits.data.chat import ChatTemplate
from samebits.models.model import Model
from support import ROOT


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_no_reader_unpickles(tmp_path, export_cache):
    model, sprung = tiny.encoder(tmp_path / "model"), tmp_path / "sprung"
    objects = np.array([[Trap(sprung)]])
    np.save(tmp_path / "a.npy", objects)
    np.savez(tmp_path / "a.npz", input_ids=objects, attention_mask=objects, token_type_ids=objects)
    checkpoint = tmp_path / "checkpoint"
    checkpoint.mkdir()
    (checkpoint / "config.json").write_text('{"model_type": "bert"}')
    plain = [checkpoint / "pytorch_model.bin", tmp_path / "b.npy", tmp_path / "b.npz"]
    for path in plain:
        path.write_bytes(pickle.dumps(Trap(sprung)))
    readers = [
        read_arrays,
        read_one_array,
        sb.load,
        sb.Session,
        lambda path: sb.quantize_model(model, tmp_path / "out", data=path),
        lambda path: sb.quantize_model(model, tmp_path / "out", rules=path),
    ]
    for path in (tmp_path / "a.npy", tmp_path / "a.npz", checkpoint, *plain):
        for read in readers:
            with pytest.raises(sb.Error):
                read(path)
    with pytest.raises(ValueError, match="pickled objects"):
        read_arrays(tmp_path / "a.npz")
    assert not sprung.exists()
    np.load(tmp_path / "a.npy", allow_pickle=True)
    assert sprung.exists()


def test_the_source_has_no_call_that_could_unpickle():
    calls = re.compile(r"import (pickle|joblib)|from pickle|\b(np|torch)\.load\(|remote_code=True")
    assert [path for path in ROOT.glob("python/**/*.py") if calls.search(path.read_text())] == []


def render(folder, template, messages):
    (folder / "chat_template.jinja").write_text(template)
    return ChatTemplate(Model(folder, folder)).render(messages)


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages.__class__.__mro__ }}",
        "{{ raise_exception.__globals__.keys() }}",
        "{{ (lipsum | attr('__globals__')).keys() }}",
        "{{ '{0.__globals__[json]}'.format(raise_exception) }}",
        "{{ messages.append(1) }}",
        "{{ dict.update(messages[0], role=1) }}",
        "{{ namespace(__html__=1) }}",
        "{% set n = namespace() %}{% set n.__html__ = 1 %}",
        "{% include 'config.json' %}",
        "{% for i in range(10 ** 9) %}{% endfor %}",
        "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
    ],
)
def test_a_chat_template_stays_in_its_sandbox(tmp_path, template):
    messages = [{"role": "user", "content": "Hello"}]
    with pytest.raises(sb.ModelError, match="chat template fails"):
        render(tmp_path, template, messages)
    assert len(messages) == 1


def test_a_message_is_never_taken_for_a_template(tmp_path):
    messages = [{"role": "user", "content": "{{ 6 * 7 }}"}]
    assert render(tmp_path, "{{ messages[0].content }}", messages) == "{{ 6 * 7 }}"

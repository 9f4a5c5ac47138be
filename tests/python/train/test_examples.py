"""The examples, for a few steps each."""

import importlib
import re
import sys

import pytest

from support import ROOT


@pytest.mark.parametrize(
    ("name", "arguments", "last_line"),
    [
        ("train_characters", ["text.txt", "--rule", "int4-late"], "step +12"),
        ("train_cnn", ["--rule", "int4", "--export", "model.onnx"], "gives the same bytes"),
        ("train_experts", ["text.txt"], "step +12"),
    ],
)
def test_an_example_learns(name, arguments, last_line, tmp_path, monkeypatch, capsys):
    (tmp_path / "text.txt").write_text("A heron waited at the edge of the pond. " * 30)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", [name, *arguments, "--steps", "12"])
    importlib.import_module(name).main()
    printed = capsys.readouterr().out
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    assert len(losses) == 10 and losses[-1] < losses[0]
    assert re.search(last_line, printed.splitlines()[-1])

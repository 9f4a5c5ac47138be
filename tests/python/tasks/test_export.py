import errno
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

import samebits as sb
from samebits.models.resolve import open_model
from samebits.torch import _export_checkpoint
from support import SENTENCES, export_in_process, token_feeds

NOT_BUILT = transformers.ElectraForSequenceClassification
# None in sys.modules makes a package look absent.
WITHOUT_TORCH = """
import json, sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "onnx", "onnxscript"]))
import samebits as sb
print(json.dumps(sb.Classifier(sys.argv[1]).predict([sys.argv[2:]])))
"""


def without_torch(model, *pair, **environment):
    command = [sys.executable, "-c", WITHOUT_TORCH, model, *pair]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def change_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def test_a_folder_is_exported_once_and_then_needs_no_torch(tiny_bert, export_cache, caplog):
    folder = tiny_bert(NOT_BUILT)
    before = sorted(folder.iterdir())
    assert "pip install 'samebits[torch]'" in without_torch(folder, "a", "b").stderr
    first = sb.Classifier(folder).predict([("a", "b")])
    assert "exporting" in caplog.text and sorted(folder.iterdir()) == before
    assert json.loads(without_torch(folder, "a", "b").stdout) == first
    change_config(folder, hidden_act="relu")
    assert "needs torch" in without_torch(folder, "a", "b").stderr


def test_a_hub_model_is_cached_for_use_offline():
    name, pair = "cross-encoder/ms-marco-MiniLM-L6-v2", SENTENCES[::4]
    first = sb.Classifier(name).predict([pair])
    done = without_torch(name, *pair, HF_HUB_OFFLINE="1")
    assert json.loads(done.stdout) == first and not done.stderr


def test_a_head_with_a_score_for_each_token_is_kept(tiny_bert, tmp_path):
    folder = tiny_bert(transformers.BertForTokenClassification, num_labels=3)
    feeds = token_feeds([11, 6, 2, 8])
    oracle = transformers.BertForTokenClassification.from_pretrained(folder)
    expected = oracle(**{name: torch.tensor(x) for name, x in feeds.items()}).logits.detach()
    exported = export_in_process(folder)
    np.testing.assert_allclose(sb.Session(exported).run(None, feeds)[0], expected, atol=1e-4)
    with pytest.raises(sb.ModelError, match="a score at each token"):
        sb.Classifier(exported).predict(["a"])


def test_a_repositorys_code_and_pickles_are_never_run(tiny_bert, export_cache, tmp_path):
    folder = tiny_bert()
    for name in ("modeling.py", "torch.py"):
        (folder / name).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    change_config(folder, auto_map={"AutoModel": "modeling.Model"})
    done = subprocess.run(
        [sys.executable, "-P", "-m", "samebits", "inspect", "."],
        cwd=folder,
        capture_output=True,
        text=True,
    )
    assert "no repository's code is run" in done.stderr and not (tmp_path / "ran").exists()
    assert not list(export_cache.rglob("*.*"))
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(sb.ModelError, match="pickled"):
        open_model(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 2}, "lack 16 tensors"),
        ({"model_type": "homemade"}, "'homemade'"),
    ],
)
def test_what_cannot_be_exported_is_refused(tiny_bert, changes, message):
    folder = tiny_bert()
    change_config(folder, **changes)
    with pytest.raises(sb.ModelError, match=message):
        export_in_process(folder)


def test_quantized_weights_are_refused_before_any_export(tiny_bert, export_cache):
    folder = tiny_bert(NOT_BUILT)
    change_config(folder, quantization_config={"quant_method": "gptq"})
    with pytest.raises(sb.ModelError, match=r"model_type is .electra.; it must be one of bert"):
        open_model(folder)
    assert not export_cache.exists()


def test_a_full_disk_ends_the_export_and_is_called_that(tiny_bert, export_cache, monkeypatch):
    attempts = []

    def fill_disk(network, example, path, **_):
        attempts.append(path)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def run_in_process(command, **_):
        return subprocess.CompletedProcess(command, _export_checkpoint._main(*command[-2:]))

    folder = tiny_bert(NOT_BUILT)
    monkeypatch.setattr(torch.onnx, "export", fill_disk)
    monkeypatch.setattr(subprocess, "run", run_in_process)
    with pytest.raises(OSError, match=r"cannot write .*: the disk is full") as caught:
        open_model(folder)
    assert isinstance(caught.value, sb.Error) and len(attempts) == 1
    assert not list(export_cache.rglob("*.*"))

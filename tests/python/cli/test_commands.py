import importlib.metadata
import json
import socket

import numpy as np
import pytest

import samebits as sb
from networks import chain, chain_data
from support import MINILM, SENTENCES, assert_one_message, assert_same_bytes, samebits, token_feeds


def result_of(*arguments):
    done = samebits(*arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture
def texts(tmp_path):
    (tmp_path / "texts.txt").write_text("\n".join(SENTENCES), "utf-8")
    return tmp_path / "texts.txt"


def test_quantize_then_embed_offline(tmp_path, texts):
    report = result_of("quantize", MINILM, "-o", tmp_path / "q", "--data", texts)
    assert report["cosine_mean"] > 0.99 and len(report["layers"]) == 39
    done = samebits("embed", tmp_path / "q", texts, "-o", tmp_path / "v.npy", HF_HUB_OFFLINE="1")
    assert "6 vectors of 384" in done.stdout
    assert (
        done.stderr.startswith("note: the model has no pooling config")
        and done.stderr.count("\n") == 1
    )
    assert_same_bytes(np.load(tmp_path / "v.npy"), sb.Embedder(tmp_path / "q").encode(SENTENCES))


def test_run_writes_the_sessions_outputs(tmp_path, minilm_int8):
    feeds = token_feeds([5, 3])
    np.savez(tmp_path / "in.npz", **feeds)
    assert (
        "float32 [2, 5, 384]"
        in samebits("run", minilm_int8, tmp_path / "in.npz", "-o", tmp_path / "out.npz").stdout
    )
    assert_same_bytes(
        np.load(tmp_path / "out.npz")["last_hidden_state"],
        sb.Session(minilm_int8).run(None, feeds)[0],
    )


def test_inspect_bench_and_info_describe_the_model_and_the_machine(minilm_int8):
    inspected = result_of("inspect", minilm_int8)
    assert (inspected["operators"]["Attention"], inspected["not_fused"]) == (6, [])
    assert "Linear + smoothing + bias + CoarseGelu" in samebits("inspect", minilm_int8).stdout
    assert result_of("bench", minilm_int8, "--tokens", 8, "--seconds", 0)["inputs"][
        "input_ids"
    ] == [1, 8]
    assert "Attention + mask" in samebits("bench", minilm_int8, "--seconds", 0, "--profile").stdout
    assert samebits("--version").stdout == f"samebits {importlib.metadata.version('samebits')}\n"
    info = result_of("info")
    assert info["fingerprints"] == dict.fromkeys(sb.backends(), info["fingerprint"])
    assert "arithmetic  version 1" in samebits("info").stdout


def test_mistakes_get_one_message(tmp_path, minilm_int8, texts):
    assert_one_message(samebits("info", SAMEBITS_BACKEND="avx3"), "SAMEBITS_BACKEND is 'avx3'")
    assert_one_message(samebits("inspect", texts), "not an ONNX file")
    assert_one_message(
        samebits("run", minilm_int8, texts, "-o", tmp_path / "o.npz"), "not an .npz file"
    )
    assert_one_message(
        samebits("embed", minilm_int8, tmp_path / "absent", "-o", tmp_path / "o.npy"),
        "No such file",
    )
    assert_one_message(
        samebits("embed", minilm_int8, texts, "-o", minilm_int8 / "model.onnx"), "also an input"
    )
    assert_one_message(samebits("inspect", "~nobody-here/m.onnx"), "no file or folder")
    usage = samebits("quantize", minilm_int8, "-o", tmp_path / "o", "--weights", "int9")
    assert usage.returncode == 2 and "int9" in usage.stderr and "Traceback" not in usage.stderr


def test_an_output_named_for_another_format_is_refused(tmp_path, minilm_int8, texts, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("in.npz", **token_feeds([3]))
    assert_one_message(samebits("embed", minilm_int8, texts, "-o", "v.CSV"), "name it 'v.npy'")
    assert_one_message(samebits("embed", minilm_int8, texts, "-o", "-"), "standard output")
    assert_one_message(samebits("run", minilm_int8, "in.npz", "-o", "o.npy"), "name it 'o.npz'")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.npz", "texts.txt"]


def test_a_long_name_stays_whole_in_a_pipe(save, tmp_path):
    name = "/encoder/layer.0" * 8
    source = save(chain(name))
    sb.quantize_model(source, tmp_path / "q.onnx")
    np.savez(tmp_path / "in.npz", **chain_data(20)[0])
    done = samebits("compare", source, tmp_path / "q.onnx", "--data", tmp_path / "in.npz")
    assert f"\n{name}  int8" in done.stdout


def test_an_unreachable_hub_gets_one_message(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # held but not listening, so a connection is refused
        endpoint = f"http://127.0.0.1:{closed.getsockname()[1]}"
        done = samebits("inspect", MINILM, HF_ENDPOINT=endpoint, HF_HUB_CACHE=str(tmp_path))
    assert_one_message(done, "Hugging Face cannot be reached")


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, minilm, minilm_int8, texts):
    old = tmp_path / "old.onnx"
    old.write_bytes(b"precious")
    assert_one_message(
        samebits("quantize", minilm, "-o", old, limit=10**6), f"cannot write '{old}'"
    )
    assert_one_message(
        samebits("embed", minilm_int8, texts, "--pooling", "mean", "-o", old, limit=5000),
        "cannot write",
    )
    assert old.read_bytes() == b"precious"
    assert sorted(tmp_path.iterdir()) == [old, texts]

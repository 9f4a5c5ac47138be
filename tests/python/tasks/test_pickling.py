import multiprocessing
import pickle
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import decoders
import samebits as sb
import tiny
from support import SENTENCES, assert_same_bytes


def test_a_worker_in_another_folder_gives_the_same_results(tmp_path, monkeypatch, export_cache):
    monkeypatch.chdir(tmp_path)
    tiny.encoder(tmp_path / "encoder")
    tiny.classifier(tmp_path / "classifier")
    decoders.save("llama", "decoder")
    embedder = sb.Embedder("encoder", pooling="max", max_length=5)
    classifier = sb.Classifier("classifier/model.onnx", activation="none", max_length=3)
    generator = sb.Generator("decoder")
    monkeypatch.chdir("decoder")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        vectors = pool.submit(embedder.encode, SENTENCES).result()
        assert_same_bytes(vectors, embedder.encode(SENTENCES))
        assert pool.submit(classifier.predict, SENTENCES).result() == classifier.predict(SENTENCES)
        assert pool.submit(generator.generate, "A heron").result() == generator.generate("A heron")


def test_a_pickle_keeps_the_options_and_leaves_defaults_to_the_worker(tmp_path, monkeypatch):
    chosen = pickle.dumps(sb.Embedder(tiny.encoder(tmp_path), threads=2, backend="portable"))
    usual = pickle.dumps(sb.Embedder(tmp_path))
    monkeypatch.setenv("SAMEBITS_THREADS", "3")
    assert len(usual) < 1000 and pickle.loads(usual)._session.threads == 3
    session = pickle.loads(chosen)._session
    assert (session.threads, session.backend) == (2, "portable")


def test_released_pickles_still_load(tmp_path, monkeypatch):
    stored = (Path(__file__).parents[2] / "data/models-v1.pickle").read_bytes()
    monkeypatch.chdir(tmp_path)
    tiny.encoder(tmp_path / "encoder")
    tiny.classifier(tmp_path / "classifier")
    decoders.save("llama", "checkpoint")
    sb.quantize_model("checkpoint", "decoder")
    session, embedder, classifier, generator = pickle.loads(stored)
    assert session.threads == 2 and session.get_inputs() == sb.Session("encoder").get_inputs()
    expected = sb.Embedder("encoder", pooling="max", max_length=5).encode(SENTENCES)
    assert_same_bytes(embedder.encode(SENTENCES), expected)
    fresh = sb.Classifier("classifier", activation="none", max_length=3)
    assert classifier.predict(SENTENCES) == fresh.predict(SENTENCES)
    assert generator.generate("A heron", 8) == sb.Generator("decoder").generate("A heron", 8)


def test_a_released_pickle_of_a_report_or_of_any_public_name_still_loads():
    stored = (Path(__file__).parents[2] / "data/names-v1.pickle").read_bytes()
    report, names = pickle.loads(stored)
    assert (report.verdict, report.layers[0].weights) == ("good", "int8")
    assert report.to_dict()["outputs"][0]["name"] == "y"
    assert len(names) > 30 and names == {name: getattr(sb, name) for name in names}
    # Here the pickle is what first imports samebits.
    program = "import pickle, sys; pickle.load(sys.stdin.buffer)"
    subprocess.run([sys.executable, "-c", program], input=stored, check=True)

import importlib
import runpy
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import numpy as np
import openai
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet

import decoders
import samebits as sb
import tiny
from local_ray import add_doomed_node, local_ray, wait_until
from pages import run_examples
from support import ROOT, assert_same_bytes

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

TEXTS = tiny.texts(2000)
TABLE = pa.table({"id": range(len(TEXTS)), "Text": TEXTS})


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    return tmp_path_factory.mktemp("workers")


@pytest.fixture(scope="module")
def cluster(workers):
    with local_ray(workers) as started:
        yield started


@pytest.fixture(scope="module", autouse=True)
def ray(cluster):
    importlib.import_module("samebits.ray")
    return importlib.import_module("ray")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sb.quantize_model(tiny.encoder(tmp_path / "float"), "minilm-int8")
    parquet.write_table(TABLE, "texts.parquet")
    return tmp_path


def assert_embedded(output):
    table = parquet.read_table(output).sort_by("id")
    assert table["id"].to_pylist() == list(range(len(TEXTS))) and table["Text"].to_pylist() == TEXTS
    vectors = np.stack(table["embedding"].to_numpy(zero_copy_only=False))
    assert_same_bytes(vectors, sb.Embedder("minilm-int8").encode(TEXTS))


def test_mixed_backends_and_a_killed_worker_lose_and_change_nothing(ray, folder, workers):
    (workers / "kill").touch()
    rows = ray.data.from_blocks([TABLE.slice(start, 200) for start in range(0, len(TEXTS), 200)])
    sb.ray.embed(rows, "minilm-int8", workers=2, batch_size=50).write_parquet(str(folder / "out"))
    assert_embedded("out")
    batches = (workers / "log").read_text().split()
    assert (workers / "killed").exists() and len(batches) > len(TEXTS) / 50
    assert len(set(batches)) >= min(2, len(sb.backends()))


@pytest.fixture(scope="module")
def language_model(tmp_path_factory):
    decoders.save("llama", folder := tmp_path_factory.mktemp("language") / "chat")
    return folder


def test_generating_on_two_nodes_survives_the_death_of_one(ray, cluster, workers, language_model):
    node = add_doomed_node(cluster)
    table = TABLE.slice(0, 400).rename_columns(["id", "prompt"])
    rows = ray.data.from_blocks([table.slice(start, 20) for start in range(0, 400, 20)])
    options = {"max_tokens": 12, "temperature": 0.8, "seed": 3, "logprobs": 0}
    job = sb.ray.generate(
        rows, language_model, workers=2, batch_size=20, resources={"seat": 1}, **options
    )
    with ThreadPoolExecutor() as pool:
        running = pool.submit(job.take_all)
        wait_until(lambda: (workers / "hanging").exists() or running.done())
        cluster.remove_node(node, allow_graceful=False)
        found = sorted(running.result(120), key=lambda row: row["id"])
    assert (workers / "hanging").exists()
    expected = sb.Generator(language_model).complete(TEXTS[:400], **options)
    for row, result in zip(found, expected, strict=True):
        assert row["completion"].items() <= asdict(result).items()


def test_serving_on_two_nodes_survives_the_death_of_one(ray, cluster, language_model):
    from ray import serve

    node = add_doomed_node(cluster)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": port})
    try:
        seat = {"ray_actor_options": {"resources": {"seat": 1}}, "health_check_period_s": 0.5}
        serve.run(sb.ray.deployment(language_model, replicas=2, api_key="key", **seat))
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="key", max_retries=8)
        generator, messages = sb.Generator(language_model), [{"role": "user", "content": "Hi"}]

        def assert_answers(seed):
            options = {"model": "chat", "max_tokens": 20, "temperature": 1, "seed": seed}
            chunks = list(client.chat.completions.create(messages=messages, stream=True, **options))
            text = "".join(chunk.choices[0].delta.content for chunk in chunks)
            assert text == generator.generate(messages, 20, temperature=1, seed=seed)
            assert chunks[0].system_fingerprint == generator.fingerprint

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(assert_answers, range(12)))
            cluster.remove_node(node, allow_graceful=False)
            list(pool.map(assert_answers, range(12)))
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").models.list()
    finally:
        serve.shutdown()


def test_the_example_reads_and_writes_parquet(folder, monkeypatch):
    monkeypatch.setattr(
        sys, "argv", ["example", "minilm-int8", "texts.parquet", "out", "--workers=1"]
    )
    runpy.run_path(str(ROOT / "examples/embed_parquet.py"), run_name="__main__")
    assert_embedded("out")


def test_the_manuals_example_classifies_as_one_process_does(folder):
    model = tiny.classifier(folder / "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    rows = run_examples(ROOT / "docs/ray.md")["labelled"]
    expected = sb.Classifier(model).predict([row["text"] for row in rows], top_k=1)
    assert len(rows) == 2 and [row["predictions"] for row in rows] == expected


def test_the_pool_has_the_size_that_was_asked_for(ray, folder, caplog):
    rows = ray.data.from_blocks([TABLE])
    for options, sizes in (
        ({"workers": 2}, (2, 2)),
        ({"concurrency": (2, 3)}, (2, 3)),
        ({"compute": ray.data.ActorPoolStrategy(size=4), "workers": 2}, (4, 4)),
    ):
        pool = sb.ray.embed(rows, "float", **options)._logical_plan.dag.compute
        assert (pool.min_size, pool.max_size) == sizes
    assert caplog.text.count("is ignored") == caplog.text.count("so workers is ignored") == 1


class InThisProcess:
    """Stands for a dataset, and gives the worker that Ray would start."""

    def map_batches(self, worker, fn_constructor_args, **_):
        return worker(*fn_constructor_args)


def test_pairs_and_images_are_classified(tmp_path):
    Image.new("RGB", (20, 30), "teal").save(path := str(tmp_path / "a.png"))
    table = pa.table({"q": TEXTS[:1], "a": TEXTS[1:2], "image": [path]})
    for model, column, options, item in (
        (tiny.classifier(tmp_path / "texts"), "q", {"pair_column": "a"}, TEXTS[:2]),
        (tiny.image_classifier(tmp_path / "images"), "image", {}, path),
    ):
        found = sb.ray.classify(InThisProcess(), model, column, **options)(table)
        assert found["predictions"].to_pylist() == sb.Classifier(model).predict([item])


def test_a_worker_takes_texts_as_messages_and_parses_calls(language_model):
    options = {"tools": [{"name": "now"}], "tool_choice": "now"}
    worker = sb.ray.generate(InThisProcess(), language_model, chat=True, **options)
    (found,) = worker(pa.table({"prompt": ["Hi"]}))["completion"].to_pylist()
    assert found["tool_calls"] == [{"name": "now", "arguments": "{}"}]
    messages = pa.table({"prompt": [[{"role": "user", "content": "Hi"}]]})
    assert worker(messages)["completion"].to_pylist() == [found]
    with pytest.raises(ValueError, match="top_p is 7"):
        sb.ray.generate(InThisProcess(), language_model, top_p=7)


def test_a_worker_cuts_and_normalises_vectors(folder):
    options = {"truncate_dim": 5, "normalize_embeddings": True}
    found = sb.ray.embed(InThisProcess(), "float", **options)(TABLE[:3])["embedding"]
    assert found.to_pylist() == sb.Embedder("float").encode(TEXTS[:3], **options).tolist()


def test_bad_options_fail_on_the_driver_and_bad_rows_or_models_on_the_worker(folder):
    with pytest.raises(ValueError, match="precision is 'int3'"):
        sb.ray.embed(InThisProcess(), "float", precision="int3")
    with pytest.raises(ValueError, match="workers is 0"):
        sb.ray.embed(InThisProcess(), "float", workers=0)
    worker, late_worker = (sb.ray.embed(InThisProcess(), "float") for _ in range(2))
    for columns, message in (
        ({"text": ["ok", None]}, "holds null"),
        ({"body": ["ok"]}, "no column 'text'"),
        ({"text": ["ok"], "embedding": [1]}, "choose another output_column"),
    ):
        with pytest.raises(ValueError, match=message):
            worker(pa.table(columns))
    tiny.encoder(folder / "float", seed=1)
    with pytest.raises(sb.ModelError, match="on this worker differs from the driver's"):
        late_worker(TABLE)

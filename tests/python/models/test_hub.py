"""Hugging Face names, against a hub on a local port and a cache that other programs share."""

import errno
import hashlib
import json
import logging
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import numpy as np
import onnx
import peft
import pytest
import safetensors.numpy
from huggingface_hub import constants
from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store

import checkpoints
import families
import samebits as sb
import tiny
from samebits.hub.layout import FIRST_COMPANIONS
from samebits.models.export import cached_export
from samebits.models.resolve import open_model
from support import DATA, build

NAME, COMMIT = "owner/name", "c0ffee00" * 5


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        path, folder = unquote(urlsplit(self.path).path), self.server.folder
        if "/resolve/" in path:
            return (folder / path.partition(f"/{COMMIT}/")[2]).read_bytes()
        if "/tree/" not in path:
            return json.dumps({"id": NAME, "sha": COMMIT}).encode()
        names = [str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()]
        return json.dumps(
            [{"type": "file", "path": x, "size": 1, "oid": x} for x in names]
        ).encode()

    def do_HEAD(self):
        body = self.answer()
        self.send_response(200)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def repository(tmp_path, monkeypatch, export_cache):
    """The folder that the hub serves as NAME. The cache starts empty."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder = tmp_path / "served"
        server.folder.mkdir()
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        huggingface_hub.close_session()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server.folder
        server.shutdown()
        huggingface_hub.close_session()


@pytest.fixture
def go_offline(monkeypatch):
    return lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def save_adder(path, addend, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    text = "(float[300] x) => (float[300] y) { y = Add(x, w) }"
    onnx.save(build(text, w=np.full(300, addend, np.float32)), path, **options)


def addend_of(model):
    return sb.Session(model, threads=1).run(None, {"x": np.zeros(300, np.float32)})[0][0]


def download_as_another_program(*names):
    return [huggingface_hub.hf_hub_download(NAME, name, revision=COMMIT) for name in names]


def cached_files(tmp_path):
    snapshot = tmp_path / "cache/models--owner--name/snapshots" / COMMIT
    return {str(path.relative_to(snapshot)) for path in snapshot.rglob("*") if path.is_file()}


def test_one_file_of_a_repository_can_be_named(repository, tmp_path, go_offline, capfd):
    files = ["onnx/model.onnx", "onnx/model_q8.onnx", "voices/en [1]/a.onnx", "voices/de/a.onnx"]
    for addend, name in enumerate(files):
        save_adder(repository / name, addend)
    (repository / "config.json").write_text("{}")
    assert addend_of(f"{NAME}/{files[2]}") == 2 and cached_files(tmp_path) == {files[2]}
    assert (addend_of(f"{NAME}/{files[1]}"), addend_of(NAME)) == (1, 0)
    assert (open_model(f"{NAME}/{files[1]}").folder / "config.json").is_file()
    with pytest.raises(sb.ModelError, match=rf"no 'a.onnx' in '{NAME}'; .*'{NAME}/voices/"):
        sb.Session(f"{NAME}/a.onnx")
    assert capfd.readouterr() == ("", "")  # there is no terminal for a progress bar
    go_offline()
    assert addend_of(open_model(f"{NAME}/{files[2]}").hub_name) == 2
    with pytest.raises(sb.ModelError, match="cannot be reached"):
        sb.Session(f"{NAME}/{files[3]}")


def test_a_name_with_one_onnx_file_means_that_file(repository, go_offline):
    save_adder(repository / "data/detector.onnx", 3)
    assert addend_of(NAME) == 3
    go_offline()
    assert addend_of(NAME) == 3


def test_a_name_with_several_lists_them_whichever_is_cached(repository, go_offline):
    for name in "ab":
        save_adder(repository / f"{name}.onnx", 1)
    download_as_another_program("b.onnx")
    for _ in range(2):
        with pytest.raises(sb.ModelError, match=rf"'{NAME}/a.onnx' \(the others: b.onnx\)"):
            sb.Session(NAME)
        go_offline()


def test_what_other_programs_cached_changes_nothing(repository, go_offline):
    checkpoints.save("llama", repository)
    save_adder(repository / "onnx/model_quantized.onnx", 1)
    shutil.copy(repository / "model.safetensors", repository / "model-1-of-1.safetensors")
    before = open_model(NAME)
    digest = before.digest()
    download_as_another_program("onnx/model_quantized.onnx", "model-1-of-1.safetensors")
    for _ in range(2):
        assert open_model(NAME) == before and before.is_checkpoint and before.digest() == digest
        go_offline()


def test_offline_a_cached_checkpoint_does_not_stand_in_for_the_onnx_file(repository, go_offline):
    checkpoints.save("llama", repository)
    save_adder(repository / "onnx/model.onnx", 1)
    huggingface_hub.snapshot_download(NAME, ignore_patterns="onnx/*")
    go_offline()
    with pytest.raises(sb.ModelError, match="cannot be reached"):
        open_model(NAME)


def test_only_the_shards_that_the_index_names_are_fetched(repository, tmp_path):
    tensors = checkpoints.tensors("llama")
    (checkpoints.save("llama", repository) / "model.safetensors").rename(
        repository / "model-00001-of-00009.safetensors"
    )
    safetensors.numpy.save_file(tensors, repository / "part[0].safetensors")
    index = {"weight_map": dict.fromkeys(tensors, "part[0].safetensors")}
    (repository / "model.safetensors.index.json").write_text(json.dumps(index))
    assert sb.Generator(NAME).generate("1 2", max_tokens=1)
    assert [x for x in cached_files(tmp_path) if x.endswith("tensors")] == ["part[0].safetensors"]


def test_a_cache_of_the_first_release_serves_offline(repository, go_offline, caplog):
    save_adder(repository / "model.onnx", 4)
    for name in ("config.json", "processor_config.json"):
        (repository / name).write_text("{}")
    huggingface_hub.snapshot_download(NAME, allow_patterns=[*FIRST_COMPANIONS, "model.onnx"])
    go_offline()
    with caplog.at_level(logging.WARNING, "samebits"):
        assert addend_of(NAME) == 4
    assert "without processor_config.json" in caplog.text


@pytest.mark.parametrize("has_list", [True, False])
def test_such_a_cache_serves_without_retries_when_the_network_is_down(
    repository, tmp_path, monkeypatch, has_list
):
    (checkpoints.save("llama", repository) / "merges.txt").write_text("")
    huggingface_hub.snapshot_download(NAME, allow_patterns=[*FIRST_COMPANIONS, "*.safetensors"])
    if not has_list:  # older clients kept none
        shutil.rmtree(tmp_path / "cache/models--owner--name/trees")
    cache = shutil.copytree(tmp_path / "cache", tmp_path / "copy", symlinks=True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    asked = []
    monkeypatch.setattr(Handler, "do_GET", lambda self: asked.append(self.path))  # it hangs up
    monkeypatch.setattr(Handler, "do_HEAD", Handler.do_GET)
    assert open_model(NAME).is_checkpoint and len(asked) == 2


def test_an_earlier_export_gains_the_files_that_it_lacks(repository):
    (repository / "config.json").write_text('{"model_type": "siglip"}')
    (repository / "processor_config.json").write_text('{"a": 1}')
    save_adder(cached_export(f"owner--name-{COMMIT[:12]}") / "model.onnx", 1)
    assert open_model(NAME).config("processor_config.json") == {"a": 1}


def test_a_repositorys_only_gguf_model_is_fetched(repository):
    shutil.copy(stored := DATA / "decoder-v1.gguf", repository / "a.gguf")
    (repository / "mmproj-a.gguf").write_text("for images")
    assert sb.Generator(NAME).generate("a") == sb.Generator(stored).generate("a")


def test_one_of_several_gguf_files_is_fetched_by_its_name(repository):
    (repository / "a.gguf").write_text("another")
    shutil.copy(stored := DATA / "decoder-v1.gguf", repository / "b.gguf")
    expected = sb.Generator(stored).generate("a")
    with pytest.raises(sb.ModelError, match=r"a\.gguf.*b\.gguf"):
        sb.Generator(NAME)
    assert sb.Generator(f"{NAME}/b.gguf").generate("a") == expected


def test_a_repositorys_adapter_is_not_merged_into_the_weights_beside_it(repository, tmp_path):
    peer = peft.get_peft_model(
        families.save("llama", base := tmp_path / "base"), peft.LoraConfig(init_lora_weights=False)
    )
    peer.peft_config["default"].base_model_name_or_path = str(base)
    peer.save_pretrained(repository)
    expected = families.peer_logits(peer)
    peer.merge_and_unload().save_pretrained(repository)
    families.assert_close(families.logits(sb.Session(NAME)), expected)


def test_an_adapter_of_no_known_kind_is_refused(repository):
    (checkpoints.save("llama", repository) / "adapter_config.json").write_text("{}")
    for model in (NAME, repository):
        with pytest.raises(sb.ModelError, match=r"adapter_config\.json.*merge"):
            sb.Session(model)


@pytest.mark.parametrize(
    "error",
    [OSError(errno.ENOSPC, "?"), RuntimeError("I/O error: No space left on device (os error 28)")],
)
def test_a_full_disk_is_called_that(repository, monkeypatch, error):
    def fail(*_, **__):
        raise error

    save_adder(repository / "model.onnx", 1)
    monkeypatch.setattr("huggingface_hub.file_download.http_get", fail)
    with pytest.raises(OSError, match=r"cannot write '.*cache': the disk is full") as caught:
        sb.Session(NAME)
    assert isinstance(caught.value, sb.Error)


def save_scattered(path, addend):
    """Its data is in two files: an initializer's, and that of a Constant inside an If."""
    model = build(
        """(float[300] x) => (float[300] y) {
            yes = Constant<value = bool {1}>()
            v = If(yes) <
                then_branch = a () => (float[1] t) { t = Constant<value = float[1] {0}>() },
                else_branch = b () => (float[1] e) { e = Constant<value = float[1] {0}>() }>
            s = Add(x, w)
            y = Add(s, v) }""",
        w=np.ones(300, np.float32),
    )
    inner = model.graph.node[1].attribute[0].g.node[0].attribute[0].t
    inner.CopyFrom(onnx.numpy_helper.from_array(np.float32([addend - 1])))
    onnx.external_data_helper.set_external_data(inner, "Constant_7_attr__value")
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "parts/w[0].bin")
    (path.parent / "parts").mkdir(parents=True)
    onnx.save(model, path)


@pytest.mark.parametrize("shared", ["", "model.onnx", "Constant*", "**/*"])
def test_external_data_has_any_name_and_may_be_shared(repository, tmp_path, shared):
    save_scattered(repository / "onnx/model.onnx", 5)
    folder = open_model(NAME).path.parent
    for blob in [x.resolve() for x in (folder.glob(shared) if shared else ()) if x.is_file()]:
        assert publish_blob_to_shared_store(
            blob_path=str(blob),
            xet_hash=blob.name,
            cache_dir=tmp_path / "cache",
            expected_size=blob.stat().st_size,
        )
    assert addend_of(NAME) == 5


def test_a_blob_that_links_out_of_the_cache_is_refused(repository, tmp_path):
    save_scattered(repository / "model.onnx", 5)
    blob = (open_model(NAME).folder / "Constant_7_attr__value").resolve()
    blob.symlink_to(blob.rename(tmp_path / "elsewhere"))
    with pytest.raises(sb.ModelError, match="outside the model's folder"):
        sb.Session(NAME)


def test_the_digest_covers_every_file_that_changes_results(tmp_path):
    save_scattered(tmp_path / "model.onnx", 5)
    model = open_model(tmp_path)
    first, digests = model.first_digest(), {model.digest()}
    for name in ("Constant_7_attr__value", "parts/w[0].bin", "processor_config.json"):
        (tmp_path / name).write_text("{}")
        digests.add(model.digest())
    assert len(digests) == 4 and model.first_digest() == first


def test_the_oldest_layout_of_sentence_transformers_is_fetched(repository, go_offline):
    tiny.encoder(repository / "0_Transformer")
    (repository / "0_Transformer/sentence_bert_config.json").write_text('{"max_seq_length": 5}')
    (repository / "1_Pooling").mkdir()
    (repository / "1_Pooling/config.json").write_text('{"pooling_mode_max_tokens": true}')
    modules = [
        {"type": f"sentence_transformers.models.{kind}", "path": f"{index}_{kind}"}
        for index, kind in enumerate(["Transformer", "Pooling"])
    ]
    (repository / "modules.json").write_text(json.dumps(modules))
    expected = sb.Embedder(repository).encode(tiny.texts(4))
    for name in (NAME, f"{NAME}/0_Transformer/model.onnx", NAME):
        embedder = sb.Embedder(name)
        assert embedder.max_length == 5
        np.testing.assert_array_equal(embedder.encode(tiny.texts(4)), expected)
        go_offline()

"""Language models that are built from their checkpoints: their bytes, and files that change."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy

import checkpoints
import samebits as sb
from samebits import _core
from samebits.models.export import local_key
from samebits.models.resolve import open_model
from support import DATA, assert_matches_peer, assert_same_bytes, build, normal

IDS = [i * i % checkpoints.VOCABULARY for i in range(140)]
TEXTS = [" ".join(map(str, IDS))] * 4
# Of the logits that samebits 0.1.0 gives, for each of checkpoints.DTYPES.
RELEASED = {
    "gpt2": ("f58750125f30da4a", "321a4b5ae7b2d40f", "ba8fe0db5292ea3c"),
    "gpt2-untied": ("9f78e926169f4c7d", "a5f4ce0a58aef235", "cbeedadfcf69a5b6"),
    "llama": ("2b4344d461de4686", "e146d53f2c13894f", "52c9baac25fdf410"),
    "llama3": ("62b9cc009ea5abbf", "7c306bbca71c2637", "422460308f8978e9"),
    "mistral": ("0c4dc348300c0488", "a2e1c83558304579", "5811feec02e70f83"),
    "qwen2": ("e780c6c3cbe3e1a5", "3b033cb33798117f", "3099db8cf153020f"),
    "qwen3": ("8e58390b78e05319", "a3f3dfe016b0d911", "438f5d740ae9a242"),
}


def logits_of(model):
    core = sb.Generator(model, threads=1)._core
    assert core.grows_in_place
    return core.feed(_core.DecoderState(), IDS, len(IDS))


def digest_of(model):
    return hashlib.sha256(logits_of(model).tobytes()).hexdigest()[:16]


def save_shards(folder, *shards):
    (folder / "model.safetensors").unlink(missing_ok=True)
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        safetensors.numpy.save_file(shard, folder / name)


@pytest.fixture
def folder(tmp_path):
    return checkpoints.save("llama", tmp_path / "llama")


@pytest.fixture
def other(tmp_path):
    """Other weights, in a file of the same size."""
    return checkpoints.save("llama", tmp_path / "other", seed=1) / "model.safetensors"


@pytest.mark.parametrize("name", checkpoints.CONFIGS)
def test_logits_are_the_released_bytes_and_nothing_is_cached(tmp_path, export_cache, name):
    folders = [checkpoints.save(name, tmp_path / dtype, dtype) for dtype in checkpoints.DTYPES]
    assert tuple(map(digest_of, folders)) == RELEASED[name]
    assert not export_cache.exists()


@pytest.mark.parametrize("name", ["gpt2", "qwen3"])
def test_a_written_graph_reads_back_as_the_same_nodes(tmp_path, name):
    folder = checkpoints.save(name, tmp_path)
    built, expected = sb.Session(folder), logits_of(folder)
    open_model(folder).graph().write(folder / "model.onnx")
    read = sb.Session(folder)
    assert [op for op, *_ in read._core.nodes()] == [op for op, *_ in built._core.nodes()]
    assert (read.get_inputs(), read.get_outputs()) == (built.get_inputs(), built.get_outputs())
    assert_same_bytes(logits_of(folder), expected)


@pytest.mark.parametrize("name", ["gpt2", "llama", "mistral"])
def test_onnx_runtime_agrees_on_a_padded_batch_with_a_past(tmp_path, name):
    path = tmp_path / "float.onnx"
    open_model(checkpoints.save(name, tmp_path, "float32")).graph().write(path)
    feeds = {
        "input_ids": np.array([[1, 2, 3], [4, 5, 6]]),
        "attention_mask": np.array([[1] * 8, [0, 0] + [1] * 6]),
        "position_ids": np.array([[5, 6, 7], [3, 4, 5]]),
    }
    for seed, (port, _, shape) in enumerate(sb.Session(path).get_inputs()[3:]):
        feeds[port] = normal(2, shape[1], 5, shape[3], seed=seed)
    assert_matches_peer(path, feeds, tolerance=1e-4)


def test_a_stored_file_has_todays_functions_and_the_released_logits(folder):
    stored = DATA / "decoder-functions-v1.onnx"
    open_model(folder).graph().write(folder / "model.onnx")
    assert onnx.load(folder / "model.onnx").functions == onnx.load(stored).functions
    shutil.copyfile(stored, folder / "model.onnx")
    assert digest_of(folder) == RELEASED["llama"][2]


@pytest.mark.parametrize(
    ("call", "shapes", "message"),
    [
        ("Rotary(a, b, c)", [(2, 4)] * 3, "must have 4 axes"),
        ("Rotary(a, b, c)", [(1, 2, 2, 3)] * 3, "size 3; it must be even"),
        ("RmsNorm(a, b)", [(4, 4), (4, 1), ()], "sizes 4 and 1 must be equal"),
        ("GroupedAttention<group=0>(a, b, c, c)", [(1, 2, 2, 2)] * 3, "group is 0"),
    ],
)
def test_a_wrong_call_of_a_fused_function_is_refused(save, call, shapes, message):
    inputs = ", ".join(f"float{list(s) or ''} {x}" for x, s in zip("abc", shapes, strict=True))
    model = build(f"({inputs}) => (float y) {{ y = samebits.{call} }}")
    model.opset_import.add(domain="samebits", version=1)
    model.functions.extend(onnx.load(DATA / "decoder-functions-v1.onnx").functions)
    with pytest.raises(sb.ModelError, match=message):
        sb.Session(save(model))


def test_two_checkpoints_can_be_compared(folder, tmp_path):
    exact = checkpoints.save("llama", tmp_path / "exact", "float32")
    assert 0.99 < sb.compare(exact, folder, TEXTS).cosine_mean < 1


def test_float64_weights_are_rounded_and_integers_are_refused(folder):
    tensors = checkpoints.tensors("llama", "float32")
    save_shards(folder, {name: x.astype(np.float64) for name, x in tensors.items()})
    assert digest_of(folder) == RELEASED["llama"][0]
    save_shards(folder, tensors | {"model.norm.weight": np.ones(32, np.int8)})
    with pytest.raises(sb.ModelError, match=r"no float tensor 'model\.norm\.weight'"):
        sb.Generator(folder)


def test_a_loaded_model_keeps_nothing_of_its_files(folder):
    generator = sb.Generator(folder)
    expected = generator.generate("1 2 3")
    if (maps := Path("/proc/self/maps")).exists():
        assert str(folder) not in maps.read_text()
    os.truncate(folder / "model.safetensors", 0)
    assert generator.generate("1 2 3") == expected


@pytest.mark.parametrize("kept", [0, 5, 100, 20000, -1])
def test_a_file_that_is_cut_short_is_refused(folder, kept):
    sb.Generator(folder)
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(sb.ModelError, match=r"model\.safetensors': .*(truncated|not a safetens)"):
        sb.Generator(folder)


def test_a_missing_shard_is_noticed_though_its_tensors_are_optional(tmp_path):
    folder, tensors = checkpoints.save("qwen2", tmp_path), checkpoints.tensors("qwen2")
    biases = {name: tensors.pop(name) for name in list(tensors) if name.endswith("bias")}
    save_shards(folder, tensors, biases)
    assert digest_of(folder) == RELEASED["qwen2"][2]
    (folder / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(sb.ModelError, match="not all the shards of one checkpoint"):
        sb.Generator(folder)
    save_shards(folder, tensors | biases)
    with pytest.raises(sb.ModelError, match="not all the shards of one checkpoint"):
        sb.Generator(folder)


def overwrite_keeping_the_time(path, source):
    status = path.stat()
    shutil.copyfile(source, path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_a_replaced_file_is_noticed_though_its_size_and_time_are_the_same(folder, other):
    path = folder / "model.safetensors"
    key, before = local_key(folder, folder), logits_of(folder)
    overwrite_keeping_the_time(path, other)
    assert_same_bytes(logits_of(folder), logits_of(other.parent))
    assert not np.array_equal(logits_of(folder), before) and local_key(folder, folder) != key


def quantize_during(change, folder, output):
    def texts():
        change()
        yield from TEXTS

    sb.quantize_model(folder, output, data=texts())
    return output.read_bytes()


def test_quantizing_keeps_to_the_file_that_it_opened(folder, other, tmp_path):
    expected = quantize_during(lambda: None, folder, tmp_path / "a.onnx")
    path = folder / "model.safetensors"
    assert quantize_during(lambda: other.replace(path), folder, tmp_path / "b.onnx") == expected


@pytest.mark.parametrize("change", ["overwrite", "keep the time", "truncate", "configure"])
def test_quantizing_stops_if_a_file_changes_under_it(folder, other, tmp_path, change):
    path, config = folder / "model.safetensors", checkpoints.CONFIGS["llama"] | {"rope_theta": 9}
    changes = {
        "overwrite": lambda: shutil.copyfile(other, path),
        "keep the time": lambda: overwrite_keeping_the_time(path, other),
        "truncate": lambda: os.truncate(path, 100),
        "configure": lambda: (folder / "config.json").write_text(json.dumps(config)),
    }
    with pytest.raises(sb.ModelError, match="while it was being read"):
        quantize_during(changes[change], folder, tmp_path / "out.onnx")
    assert not (tmp_path / "out.onnx").exists()

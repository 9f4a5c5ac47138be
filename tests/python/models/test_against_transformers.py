"""A checkpoint's files are varied, and must mean what they mean to transformers."""

import json

import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch
import transformers

import checkpoints
import samebits as sb
from samebits import _core
from samebits.models.resolve import open_model
from support import assert_same_bytes, cosine, normal, operators, peer_run

IDS = np.array([[i * i % checkpoints.VOCABULARY for i in range(40)]])
ABSENT = ...
TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"
INDEX = "model.safetensors.index.json"
TRAINED = "original_max_position_embeddings"
LINEAR = {"rope_type": "linear", "factor": 4.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, TRAINED: 50}
WINDOW = {"use_sliding_window": True, "sliding_window": 7}
ONE_WINDOW = {"layer_types": ["sliding_attention", "full_attention"]}


def save(folder, name, changes=(), tensors=None):
    """`changes` go to config.json, and may remove a key with ABSENT."""
    checkpoints.save(name, folder, "float32")
    sizes = {"vocab_size": checkpoints.VOCABULARY, "intermediate_size": 64, "n_inner": 64}
    config = checkpoints.CONFIGS[name] | sizes | dict(changes)
    kept = {key: value for key, value in config.items() if value is not ABSENT}
    (folder / "config.json").write_text(json.dumps(kept))
    if tensors is not None:
        safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return folder


def tensors_of(name, seed=0):
    return checkpoints.tensors(name, "float32", seed)


def feeds_for(session, ids, past=None):
    seen = past[0].shape[2] if past else 0
    feeds = {
        "input_ids": ids,
        "attention_mask": np.ones((1, seen + ids.size), np.int64),
        "position_ids": seen + np.arange(ids.size)[None],
    }
    for number, (name, _, shape) in enumerate(session.get_inputs()[3:]):
        feeds[name] = past[number] if past else np.zeros((1, shape[1], 0, shape[3]), np.float32)
    return feeds


def assert_read_alike(folder):
    peer = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    session = sb.Session(folder, threads=1)
    with torch.no_grad():
        expected = peer(torch.tensor(IDS)).logits
    np.testing.assert_allclose(session.run(None, feeds_for(session, IDS))[0], expected, atol=5e-4)


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_theta": 50.0},
        {"rope_theta": 50.0, "rope_scaling": None, "rope_parameters": None},
        {"rope_theta": 50.0, "rope_parameters": {"rope_theta": 900.0}},
        {"rope_theta": 50.0, "rope_parameters": LINEAR},
        {"rope_scaling": {"type": "linear", "factor": 4.0}},
        {"rope_scaling": LINEAR | {"type": "default"}},
        {"rope_scaling": {"factor": 4.0}},
        {"rope_scaling": {}, "rope_parameters": LINEAR},
        {"rope_scaling": LINEAR, "rope_parameters": {"rope_type": "default", "rope_theta": 50.0}},
        {"rope_scaling": LLAMA3},
        {"rope_scaling": LLAMA3 | {TRAINED: 32}},
        {"rope_scaling": LLAMA3 | {TRAINED: 128}, TRAINED: 16},
        {"rope_scaling": YARN},
        {"rope_scaling": YARN | {"factor": None}},
        {"rope_scaling": YARN | {"attention_factor": 0.7}},
        {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}},
        {"rope_scaling": YARN | {"beta_fast": 4.0, "beta_slow": 0.1, "truncate": False}},
    ],
    ids=str,
)
def test_each_spelling_of_rotary_scaling(tmp_path, changes):
    assert_read_alike(save(tmp_path, "qwen3", {"rope_theta": ABSENT} | changes))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gpt2", {"n_head": 2, "num_attention_heads": 4, "hidden_size": 32, "n_embd": ABSENT}),
        ("llama", {"head_dim": None, "sliding_window": 7}),
        ("mistral", {"sliding_window": 7, "use_sliding_window": False}),
        ("mistral", {"sliding_window": None}),
        ("mistral", {"sliding_window": 7, "head_dim": 8} | ONE_WINDOW),
        ("mistral", {"model_type": "ministral", "sliding_window": 7, "head_dim": 8} | ONE_WINDOW),
        ("qwen2", {"sliding_window": 7, "max_window_layers": 0}),
        ("qwen2", WINDOW),
        ("qwen2", WINDOW | {"max_window_layers": 1}),
        ("qwen3", WINDOW | {"max_window_layers": 0} | ONE_WINDOW),
    ],
    ids=str,
)
def test_each_family_reads_its_own_keys(tmp_path, name, changes):
    assert_read_alike(save(tmp_path, name, changes))


@pytest.mark.parametrize(
    ("family", "missing", "sizes"),
    [
        ("llama", "num_key_value_heads", {}),
        ("mistral", "num_key_value_heads", {"num_attention_heads": 16}),
        ("qwen2", "num_key_value_heads", {"num_attention_heads": 64, "hidden_size": 128}),
        ("qwen3", "head_dim", {"num_key_value_heads": 1}),
    ],
)
def test_a_missing_size_has_its_familys_default(tmp_path, family, missing, sizes):
    torch.manual_seed(0)
    stated = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1} | sizes
    stated |= {"vocab_size": checkpoints.VOCABULARY, "intermediate_size": 8}
    config = transformers.AutoConfig.for_model(family, **stated, initializer_range=0.2)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    assert missing not in stated
    (tmp_path / "config.json").write_text(json.dumps(stated | {"model_type": family}))
    assert_read_alike(tmp_path)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gpt2", {"n_positions": ABSENT}),
        ("llama", {}),
        ("mistral", {}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", {"sliding_window": 7}),
        ("qwen3", {"use_sliding_window": True}),
    ],
    ids=str,
)
def test_the_context_ends_at_the_familys_positions(tmp_path, name, changes):
    folder = save(tmp_path, name, {"max_position_embeddings": ABSENT} | changes)
    config = transformers.AutoConfig.from_pretrained(folder)
    assert sb.Generator(folder, threads=1).context_length == config.max_position_embeddings


def test_a_sliding_window_holds_with_a_past_and_in_a_written_file(tmp_path):
    folder = save(tmp_path, "qwen3", WINDOW | ONE_WINDOW)
    session, generator = sb.Session(folder, threads=1), sb.Generator(folder, threads=1)
    expected = session.run(None, feeds_for(session, IDS))[0]
    assert_same_bytes(
        generator._core.feed(_core.DecoderState(), IDS[0].tolist(), IDS.size), expected[0]
    )
    open_model(folder).graph().write(path := tmp_path / "written.onnx")
    onnx.checker.check_model(path, full_check=True)
    written = sb.Session(path, threads=1)
    assert operators(written).count("Attention") == 2
    feeds = feeds_for(written, IDS[:, 30:], written.run(None, feeds_for(written, IDS[:, :30]))[1:])
    assert_same_bytes(written.run(None, feeds)[0], expected[:, 30:])
    np.testing.assert_allclose(peer_run(path, feeds)[0], expected[:, 30:], atol=5e-4)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {}),
        ("llama", {"attention_bias": True}),
        ("llama", {"mlp_bias": True}),
        ("mistral", {"attention_bias": True}),
        ("qwen2", {"attention_bias": False}),
        ("qwen3", {"attention_bias": True, "mlp_bias": True}),
    ],
    ids=str,
)
def test_the_configuration_says_which_stored_biases_count(tmp_path, caplog, name, changes):
    tensors = tensors_of(name)
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        tensors[key.replace("weight", "bias")] = normal(len(tensors[key]))
    assert_read_alike(save(tmp_path, name, changes, tensors))
    assert "config.json has no use for" in caplog.text


@pytest.mark.parametrize("name", ["gpt2", "llama"])
@pytest.mark.parametrize(
    ("is_tied", "head"),
    [(True, "alone"), (True, "equal"), (True, "other"), (False, "other"), (ABSENT, "other")],
)
def test_tied_and_untied_heads(tmp_path, caplog, name, is_tied, head):
    tensors, table = tensors_of(name), "wte.weight" if name == "gpt2" else TABLE
    tensors[HEAD] = tensors.pop(table) if head == "alone" else tensors[table].copy()
    tensors[HEAD][-1, -1] += head == "other"
    assert_read_alike(save(tmp_path, name, {"tie_word_embeddings": is_tied}, tensors))
    assert "has no use for" not in caplog.text


def test_an_equal_head_is_stored_once_and_a_missing_one_is_refused(tmp_path):
    tensors = tensors_of("llama")
    both = save(tmp_path / "both", "llama", tensors=tensors | {HEAD: tensors[TABLE]})
    one = save(tmp_path / "one", "llama")
    for folder in (both, one):
        open_model(folder).graph().write(folder / "out")
    assert (both / "out").read_bytes() == (one / "out").read_bytes()
    with pytest.raises(sb.ModelError, match=f"no float tensor '{HEAD}'"):
        sb.Session(save(one, "llama", {"tie_word_embeddings": ABSENT}))


def save_indexed(folder, tensors, names, index=INDEX):
    places = {key: names[number % len(names)] for number, key in enumerate(tensors)}
    for name in names:
        shard = {key: tensors[key] for key in tensors if places[key] == name}
        safetensors.numpy.save_file(shard, folder / name)
    (folder / index).write_text(json.dumps({"metadata": {}, "weight_map": places}))


def numbered(count):
    return [f"model-{number + 1:05}-of-{count:05}.safetensors" for number in range(count)]


@pytest.mark.parametrize("names", [numbered(2), numbered(4), ["b.safetensors", "a.safetensors"]])
@pytest.mark.parametrize("has_single_file", [False, True])
def test_stale_shards_are_not_read(tmp_path, names, has_single_file):
    folder = save(tmp_path, "llama")
    save_indexed(folder, tensors_of("llama", seed=1), numbered(3))
    save_indexed(folder, tensors_of("llama", seed=2), names)
    if not has_single_file:
        (folder / "model.safetensors").unlink()
    assert_read_alike(folder)


@pytest.mark.parametrize("name", ["a.safetensors", "other.safetensors.index.json"])
def test_the_configuration_may_name_the_weights(tmp_path, name):
    folder = save(tmp_path, "llama", {"transformers_weights": name})
    save_indexed(folder, tensors_of("llama", 1), ["a.safetensors"], "other.safetensors.index.json")
    assert_read_alike(folder)


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ({"weight_map": {TABLE: "gone.safetensors"}}, f"lacks gone.safetensors, which {INDEX}"),
        ({"weight_map": {TABLE: "../a.safetensors"}}, "file in the model's folder"),
        ({"weight_map": {TABLE: "pytorch_model.bin"}}, "a .safetensors file"),
        ({"weight_map": [1]}, r"weight_map is \[1\]"),
        ({}, "weight_map is missing"),
    ],
)
def test_a_wrong_index_is_refused(tmp_path, index, message):
    (save(tmp_path, "llama") / "model.safetensors").unlink()
    (tmp_path / INDEX).write_text(json.dumps(index))
    with pytest.raises(sb.ModelError, match=message):
        sb.Session(tmp_path)


def test_a_safetensors_file_may_have_null_metadata(tmp_path):
    path = save(tmp_path, "llama") / "model.safetensors"
    stored = path.read_bytes()
    end = 8 + int.from_bytes(stored[:8], "little")
    header = json.dumps({"__metadata__": None} | json.loads(stored[8:end])).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + stored[end:])
    assert_read_alike(tmp_path)


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope_scaling.type"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope_parameters.short_factor"),
        ({"rope_parameters": {"full_attention": LINEAR}}, "rope_parameters"),
        ({"rope_scaling": {"type": "linear"}}, "rope_scaling.factor"),
        ({"rope_scaling": "linear"}, "rope_scaling"),
        ({"rope_theta": 1}, "rope_theta"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"layer_types": ["chunked_attention"] * 2}, "layer_types"),
        (ONE_WINDOW, "layer_types"),
        (WINDOW | {"sliding_window": -1}, "sliding_window"),
        ({"is_causal": False}, "is_causal"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 1}}}, "per_layer_config"),
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config.quant_method"),
        ({"quantization": {"bits": 4}}, "quantization"),
        ({"configuration_files": ["config.4.0.0.json"]}, "configuration_files"),
        ({"tie_word_embeddings": "no"}, "tie_word_embeddings"),
        ({"architectures": 1}, "architectures"),
        ({"model_type": ["qwen3"]}, "model_type"),
    ],
    ids=str,
)
def test_a_key_that_is_malformed_or_not_implemented_is_named(tmp_path, changes, key):
    with pytest.raises(sb.ModelError, match=rf"in config\.json, {key} is .*; it must be"):
        sb.Session(save(tmp_path, "qwen3", changes))


def test_a_language_model_that_is_pooled_is_an_embedder(tmp_path):
    folder = save(tmp_path, "qwen3", {"architectures": ["Qwen3ForCausalLM"]})
    text = sb.Generator(folder, threads=1).generate("1 2", max_tokens=4)
    modules = [
        {"path": path, "type": f"sentence_transformers.models.{kind}"}
        for path, kind in (("", "Transformer"), ("1_Pooling", "Pooling"))
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    pooling = {"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    rows, peer = [IDS[0, :9], IDS[0, 5:8]], transformers.AutoModel.from_pretrained(folder)
    texts = [" ".join(map(str, row)) for row in rows]
    expected = [peer(torch.tensor(row[None])).last_hidden_state[0, -1].detach() for row in rows]
    vectors = sb.Embedder(folder, threads=1).encode(texts)
    np.testing.assert_allclose(vectors, np.stack(expected), atol=5e-4)
    assert_same_bytes(sb.Embedder(folder, threads=1).encode(texts[1:]), vectors[1:])
    assert sb.Generator(folder, threads=1).generate("1 2", max_tokens=4) == text
    (folder / "0_Transformer").mkdir()  # the oldest layout
    for path in [path for path in folder.iterdir() if path.is_file()]:
        path.rename(folder / "0_Transformer" / path.name)
    (folder / "0_Transformer/modules.json").unlink()
    modules[0]["path"] = "0_Transformer"
    (folder / "modules.json").write_text(json.dumps(modules))
    assert_same_bytes(sb.Embedder(folder, threads=1).encode(texts), vectors)
    sb.quantize_model(folder, tmp_path / "int8", data=texts)
    assert cosine(sb.Embedder(tmp_path / "int8", threads=1).encode(texts), vectors).min() > 0.99

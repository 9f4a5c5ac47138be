"""Language models, against transformers and ONNX Runtime."""

import json
import shutil
import subprocess
import sys
import warnings

import numpy as np
import onnx
import pytest
import torch
import transformers

import decoders
import samebits as sb
from exact import tiled_product
from samebits import _core
from samebits.models.resolve import open_model
from support import SENTENCES, assert_same_bytes, cosine, operators, peer_run

IDS = np.random.default_rng(0).integers(256, size=300).tolist()
TEXT = " ".join(SENTENCES) * 2


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folders = {}

    def get(name):
        if name not in folders:
            folder = tmp_path_factory.mktemp(name)
            options = (
                {"dtype": torch.bfloat16, "max_shard_size": "60KB"} if name == "mistral" else {}
            )
            folders[name] = folder, decoders.save(name, folder, **options)
        return folders[name]

    return get


def logits_of(generator, ids, steps):
    state, parts = _core.DecoderState(), []
    for part in np.split(np.array(ids), steps):
        parts.append(generator._core.feed(state, part.tolist(), len(part)))
    return np.concatenate(parts)


def first_feeds(session, ids):
    ids = np.array([ids])
    feeds = {
        "input_ids": ids,
        "attention_mask": 0 * ids + 1,
        "position_ids": np.arange(ids.size)[None],
    }
    for name, _, shape in session.get_inputs():
        if name.startswith("past"):
            feeds[name] = np.zeros((1, shape[1], 0, shape[3]), np.float32)
    return feeds


@pytest.mark.parametrize("name", decoders.CONFIGS)
def test_logits_match_transformers_and_the_file_runs_in_onnx_runtime(saved, tmp_path, name):
    folder, peer = saved(name)
    ours = logits_of(sb.Generator(folder), IDS, [])
    np.testing.assert_allclose(ours, peer(torch.tensor([IDS])).logits[0].detach(), atol=2e-3)
    session, path = sb.Session(folder), tmp_path / "model.onnx"
    open_model(folder).graph().write(path)
    onnx.checker.check_model(path, full_check=True)
    feeds = first_feeds(session, IDS)
    outputs = session.run(None, feeds)
    assert_same_bytes(outputs[0][0], ours)
    for mine, theirs in zip(outputs, peer_run(path, feeds), strict=True):
        np.testing.assert_allclose(mine, theirs, atol=2e-3)
    assert not {"Softmax", "MatMul", "Expand", "Neg", "ReduceMean"} & set(operators(session))


def assert_int4_layers_are_exact(path):
    """Each int4 product gives the bytes of exact arithmetic, for the input that it gets."""
    model = onnx.load(path)
    arrays = {t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer}
    producers = {name: node for node in model.graph.node for name in node.output}

    def stored(name):
        return arrays[name] if name in arrays else stored(producers[name].input[0])

    layers = []
    for node in model.graph.node:
        rounding = producers.get(node.input[0]) if node.op_type == "MatMul" else None
        if rounding is not None and rounding.op_type == "RoundTiles":
            codes, scales = map(stored, producers[producers[node.input[1]].input[0]].input)
            if codes.dtype.name == "int4":
                layers.append((rounding.input[0], node.output[0], codes, scales))
    assert len(layers) >= 4
    names = {name for layer in layers for name in layer[:2]} - {o.name for o in model.graph.output}
    model.graph.output.extend(
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
        for name in sorted(names)
    )
    onnx.save(model, path.with_name("opened.onnx"))
    session = sb.Session(path.with_name("opened.onnx"))
    outputs = session.run(None, first_feeds(session, IDS[:5]))
    path.with_name("opened.onnx").unlink()
    values = {port.name: array[0] for port, array in zip(model.graph.output, outputs, strict=True)}
    for x, y, codes, scales in layers:
        scales = np.repeat(scales.astype(np.float32), 32, 1)
        expected = tiled_product(values[x], codes.astype(np.int64), scales, 32, "absmax")
        assert_same_bytes(values[y], expected)


@pytest.mark.parametrize("weights", ["float", "int8", "int4"])
@pytest.mark.parametrize("name", ["gpt2", "llama3"])
def test_prefilled_and_decoded_logits_are_the_same_bytes(saved, tmp_path, name, weights):
    folder = saved(name)[0]
    if weights != "float":
        report = sb.quantize_model(folder, tmp_path, weights, data=[TEXT] * 3)
        if weights == "int8":
            assert report.cosine_mean > 0.99
        else:
            assert_int4_layers_are_exact(tmp_path / "model.onnx")
        folder = tmp_path
    whole = logits_of(sb.Generator(folder, threads=1), IDS, [])
    for backend in sb.backends():
        generator = sb.Generator(folder, threads=2, backend=backend)
        assert generator._core.grows_in_place
        steps = [1, 2, 17, *range(120, 135), 250, 255, 256, 257, 298, 299]
        assert_same_bytes(logits_of(generator, IDS, steps), whole)
    if weights != "float":
        theirs = peer_run(tmp_path / "model.onnx", first_feeds(sb.Session(tmp_path), IDS))[0][0]
        assert cosine(theirs, whole).mean() > 0.999


class WithCache(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, position_ids, *past):
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        result = self.model(
            input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            past_key_values=cache,
        )
        return result.logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_decoder_that_pytorch_exported_runs_with_a_cache_in_place(saved, tmp_path, name):
    folder, peer = saved(name)
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    caches = [f"{layer}.{kind}" for layer in range(2) for kind in ("key", "value")]
    ids, heads = torch.ones(2, 3, dtype=torch.int64), 4 if name == "gpt2" else 2
    axes = {
        "input_ids": {0: "b", 1: "s"},
        "attention_mask": {0: "b", 1: "t"},
        "position_ids": {0: "b", 1: "s"},
    }
    axes |= {f"past_key_values.{cache}": {0: "b", 2: "p"} for cache in caches}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            WithCache(peer).eval(),
            (
                ids,
                torch.ones(2, 8, dtype=torch.int64),
                ids,
                *(torch.ones(2, heads, 5, 16) for _ in caches),
            ),
            tmp_path / "model.onnx",
            input_names=list(axes),
            output_names=["logits", *(f"present.{cache}" for cache in caches)],
            dynamic_axes=axes,
            dynamo=False,
            opset_version=18,
        )
    generator = sb.Generator(tmp_path)
    assert generator._core.grows_in_place
    ours = logits_of(generator, IDS, [5, 6, 7, 299])
    assert_same_bytes(ours, logits_of(generator, IDS, []))
    np.testing.assert_allclose(ours, peer(torch.tensor([IDS])).logits[0].detach(), atol=2e-3)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_greedy_text_chat_and_perplexity_match_transformers(saved, name):
    (folder, peer), tokenizer = saved(name), decoders.tokenizer()
    generator, messages = sb.Generator(folder), [{"role": "user", "content": "Où?"}]
    chat = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    for prompt, text in (("A heron", "A heron"), (messages, chat)):
        ids = tokenizer(text, return_tensors="pt").input_ids
        theirs = peer.generate(ids, do_sample=False, max_new_tokens=40)[0, ids.shape[1] :]
        assert generator.generate(prompt, 40) == tokenizer.decode(theirs, skip_special_tokens=True)
    windows = tokenizer(TEXT, return_tensors="pt").input_ids.split(290, 1)
    losses = [peer(ids, labels=ids).loss.item() for ids in windows]
    mean = np.average(losses, weights=[ids.numel() - 1 for ids in windows])
    assert generator.perplexity(TEXT, 290) == pytest.approx(np.exp(mean), rel=1e-4)


@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"),
    [(None, 1.0, 0), (5, 1.0, 0), (None, 0.6, 0), (20, 0.8, 0), (None, 1.0, 0.2), (9, 0.9, 0.3)],
)
def test_sampling_follows_transformers_distribution(saved, top_k, top_p, min_p):
    generator = sb.Generator(saved("llama")[0])
    scores = torch.from_numpy(generator._core.feed(_core.DecoderState(), [7], 1)) / 0.7
    scores = transformers.TopKLogitsWarper(top_k or 257)(None, scores)
    scores = transformers.TopPLogitsWarper(top_p)(None, scores)
    expected = transformers.MinPLogitsWarper(min_p)(None, scores).softmax(-1)[0].numpy()
    options = {"top_k": top_k, "top_p": top_p, "min_p": min_p}
    results = (generator.complete([7], 1, 0.7, seed, **options) for seed in range(3000))
    drawn = [(result.tokens or [256])[0] for result in results]
    shares = np.bincount(drawn, minlength=257) / 3000
    assert not shares[expected == 0].any()
    assert np.abs(shares - expected).max() < 0.03


def test_a_seed_fixes_the_text_and_a_stop_cuts_it(saved):
    folder = saved("gpt2")[0]
    generator, options = sb.Generator(folder), {"temperature": 1.0, "seed": 3}
    pieces = list(generator.stream("ok", **options))
    text = sb.Generator(folder, threads=1, backend="portable").generate("ok", **options)
    assert len(pieces) > 10 and "".join(pieces) == text != generator.generate("ok", temperature=1.0)
    assert generator.generate("ok", stop=text[20:23], **options) == text[: text.index(text[20:23])]


def test_bad_prompts_and_settings_are_named(saved, caplog):
    generator = sb.Generator(saved("gpt2")[0])
    for arguments, message in [
        ({"prompt": "x" * 301}, "the prompt has 301 tokens, and the model's context holds 300"),
        ({"prompt": ["hello"]}, r"prompt\[0\] is 'hello'; it must have a role"),
        ({"prompt": 3}, "prompt is int"),
        ({"max_tokens": -1}, "max_tokens is -1"),
        ({"temperature": float("nan")}, "temperature is nan"),
        ({"top_p": 0}, "top_p is 0"),
        ({"stop": ""}, "empty text"),
        ({"template_variables": "a=1"}, "template_variables is str; it must be a dictionary"),
        ({"template_variables": {"a": 1}}, "give the prompt as a list of messages"),
        ({"tools": [{}], "template_variables": {"tools": []}}, "tools is given twice"),
    ]:
        with pytest.raises(sb.Error, match=message):
            generator.stream(**{"prompt": "ok", **arguments})
    with pytest.raises(ValueError, match="window is 512; it must be from 2 to 300"):
        generator.perplexity(TEXT, 512)
    assert 0 < len(generator.generate("x" * 298, temperature=5)) <= 3
    assert "context of 300 tokens is full" in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_hidden_layers": 3}, "no float tensor 'model.layers.2"),
        ({"num_key_value_heads": 4}, "does not fit its config.json"),
        ({"num_attention_heads": "four"}, "num_attention_heads is 'four'"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "rope_type is 'dynamic'"),
    ],
)
def test_a_checkpoint_that_cannot_be_built_says_why(saved, tmp_path, change, message):
    shutil.copytree(saved("llama")[0], tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(sb.ModelError, match=message):
        sb.Generator(tmp_path)


def test_a_chat_template_runs_in_a_sandbox(saved, tmp_path):
    shutil.copytree(saved("gpt2")[0], tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text("{{ messages.__class__.__mro__ }}")
    with pytest.raises(sb.ModelError, match=r"template fails.*unsafe"):
        sb.Generator(tmp_path).generate([{"role": "user", "content": "ok"}])


def test_tools_and_variables_reach_the_template(saved):
    (folder, peer), tokenizer = saved("llama"), decoders.tokenizer()
    generator, messages = sb.Generator(folder), [{"role": "user", "content": "ok"}]
    replies = set()
    for tools, variables in [(None, {}), ([{"name": "add"}], {}), (None, {"is_brief": True})]:
        inputs = tokenizer.apply_chat_template(
            messages, tools, add_generation_prompt=True, return_tensors="pt", **variables
        )
        theirs = peer.generate(**inputs, max_new_tokens=8)[0, inputs.input_ids.shape[1] :]
        ours = generator.generate(messages, 8, tools=tools, template_variables=variables)
        assert ours == tokenizer.decode(theirs, skip_special_tokens=True)
        replies.add(ours)
    assert len(replies) == 3


def test_the_command_builds_and_generates_without_torch(saved):
    folder = saved("llama")[0]
    code = "import sys; sys.modules['torch'] = None; from samebits.cli import main; main()"
    command = [sys.executable, "-c", code, "generate", folder, "ok", "--json"]
    done = subprocess.run(
        [*command, "--template-variables", '{"is_brief": true}'], capture_output=True, check=True
    )
    messages = [{"role": "user", "content": "ok"}]
    expected = sb.Generator(folder).generate(messages, template_variables={"is_brief": True})
    assert json.loads(done.stdout) == {"text": expected}

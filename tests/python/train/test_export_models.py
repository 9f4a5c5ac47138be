"""The export of converted models, of the newer kinds of layer, and of transformers' models."""

import copy
from dataclasses import replace

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import decoders
import layers
import samebits as sb
import samebits.torch as sbt
from support import peer_run
from training import INT8, distance, same_bytes

DYNAMIC = sb.QtRule(**INT8)
ALL_OPS = ("linear", "embedding", "ragged_dot")
IDS = list(range(3, 120, 9))


class Every(nn.Module):
    NAMES = ("linear", "conv3d", "transposed 1d", "transposed 2d", "table", "self-attention", "gru")

    def __init__(self):
        super().__init__()
        own, self.calls = zip(*map(layers.make, self.NAMES), strict=True)
        self.each = nn.ModuleList([*own, nn.Embedding(9, 16)])

    def forward(self, inputs):
        pairs = zip(self.each, self.calls, inputs, strict=False)
        outputs = [layer(*[x] * len(call.arguments), **call.options) for layer, call, x in pairs]
        return [y[0] if isinstance(y, tuple) else y for y in outputs] + [self.each[-1](inputs[4])]


def test_each_kind_of_converted_layer_gives_its_bytes_in_the_file(tmp_path):
    model, path = Every().eval(), tmp_path / "model.onnx"
    inputs = [call.arguments[0] for call in model.calls]
    rules = [sb.Rule("each.7", weight_qtype="uint4"), replace(DYNAMIC, weight_qtype="int4")]
    sbt.convert(sbt.calibrate(model, [(inputs,)] * 8), rules, quiet=True)
    sbt.export(model, (inputs,), path)
    session, inputs = sb.Session(path), [torch.cat([x, x.flip(0)[:1]]) for x in inputs]
    feeds = {port.name: x.numpy() for port, x in zip(session.get_inputs(), inputs, strict=True)}
    actual, expected = session.run(None, feeds), model(inputs)
    assert same_bytes(actual[:5], expected[:5])
    for ours, peer, wanted in zip(actual, peer_run(path, feeds, exact=True), expected, strict=True):
        assert distance(ours, wanted) < 2e-3 and distance(peer, wanted) < 0.02


def layers_at_work(folder, names):
    """Each layer's input and output in the exported graph."""
    model = onnx.load(folder / "model.onnx")
    del model.graph.output[:]
    for name in names:
        own = [node for node in model.graph.node if node.name.split("/")[0] == name]
        made = {x.name for x in model.graph.initializer}.union(*(node.output for node in own))
        first = next(x for node in own for x in node.input if x not in made)
        model.graph.output.extend(
            map(onnx.helper.make_empty_tensor_value_info, (first, own[-1].output[0]))
        )
    onnx.save(model, folder / "opened.onnx")
    session, ids = sb.Session(folder / "opened.onnx"), np.array([IDS])
    feeds = {
        "input_ids": ids,
        "attention_mask": ids * 0 + 1,
        "position_ids": np.arange(len(IDS))[None],
    }
    feeds |= {
        x.name: np.zeros((1, x.shape[1], 0, x.shape[3]), "f") for x in session.get_inputs()[3:]
    }
    values = session.run(None, feeds)
    return zip(values[::2], values[1::2], strict=True)


@pytest.mark.parametrize(
    ("name", "dtype", "is_converted"),
    [
        ("llama", "trellis3", True),
        ("llama", "int8", False),
        ("gpt2", "int4", False),
        ("qwen3", "mxfp4", True),
    ],
)
def test_a_language_model_becomes_a_folder_for_generator(name, dtype, is_converted, tmp_path):
    decoders.save(name, tmp_path / "float")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "float")
    rule, ids = replace(DYNAMIC, op_names=ALL_OPS, weight_qtype=dtype), torch.tensor([IDS])
    if is_converted:
        sbt.convert(sbt.calibrate(model, torch.randint(256, (4, 20))), rule, quiet=True)
    else:
        sbt.quantize_module(model, rule, quiet=True)
    sbt.export(model, None, folder := tmp_path / "out")
    # absmax puts a row's most negative element on a tie, which the float operators can tip.
    assert distance(decoders.logits(folder, IDS), model(ids).logits[0]) < 0.03
    names = [
        key
        for key, _ in model.named_modules()
        if key.endswith(("o_proj", "down_proj", "c_proj", "head"))
    ]
    for key, (x, y) in zip(names, layers_at_work(folder, names), strict=True):
        assert same_bytes(model.get_submodule(key)(torch.from_numpy(x)), y), key
    prompt = decoders.tokenizer()("Hello", return_tensors="pt").input_ids
    first = decoders.tokenizer().decode(model(prompt).logits[0, -1].argmax())
    assert sb.Generator(folder).generate("Hello", max_tokens=1) == first
    stored = onnx.load(folder / "model.onnx").graph.initializer
    assert max(len(x.raw_data) for x in stored if x.data_type == onnx.TensorProto.FLOAT) < 3000
    tables = [
        x for x in stored if "embed_tokens" in x.name or "lm_head" in x.name or "wte" in x.name
    ]
    assert sum(len(x.raw_data) > 4000 for x in tables) == 2 - model.config.tie_word_embeddings


def test_save_pretrained_keeps_a_tied_table_once_and_convert_reads_it(tmp_path):
    original = decoders.save("gpt2", tmp_path / "float")
    model = sbt.convert(copy.deepcopy(original), replace(DYNAMIC, op_names=ALL_OPS), quiet=True)
    model.save_pretrained(tmp_path / "saved")
    state = safetensors.torch.load_file(tmp_path / "saved/model.safetensors")
    assert "lm_head.packed" not in state
    again, ids = sbt.convert(original, state_dict=state, quiet=True), torch.tensor([IDS])
    assert again.lm_head.packed is again.transformer.wte.packed
    assert same_bytes(again.eval()(ids).logits, model.eval()(ids).logits)


def test_a_mixture_of_experts_is_traced_with_its_cache(tmp_path):
    torch.manual_seed(0)
    model = sbt.quantize_module(layers.mixture(initializer_range=0.2), DYNAMIC, quiet=True)
    sbt.export(model, None, tmp_path, tokenizer=decoders.tokenizer())
    assert distance(decoders.logits(tmp_path, IDS), model(torch.tensor([IDS])).logits[0]) < 0.03


@pytest.mark.parametrize("kind", ["BertModel", "BertForSequenceClassification"])
def test_an_encoder_becomes_a_folder_for_embedder_or_classifier(kind, tmp_path):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=257,
        intermediate_size=64,
        initializer_range=0.2,
        id2label={0: "no", 1: "yes"},
        **sizes,
    )
    torch.manual_seed(0)
    model, tokenizer = getattr(transformers, kind)(config), decoders.tokenizer()
    sbt.export(sbt.convert(model, DYNAMIC, quiet=True), None, tmp_path, tokenizer=tokenizer)
    assert model.training
    texts = ["A short one.", "And one that is a good deal longer."]
    outputs = [
        model.eval()(**tokenizer(text, return_tensors="pt"))[0][0].detach() for text in texts
    ]
    if kind == "BertModel":
        expected = np.stack([x.mean(0) / x.mean(0).norm() for x in outputs])
        assert distance(sb.Embedder(tmp_path).encode(texts), expected) < 0.01
    else:
        for best, logits in zip(sb.Classifier(tmp_path).predict(texts), outputs, strict=True):
            assert best[0]["label"] == config.id2label[int(logits.argmax())]
            assert best[0]["score"] == pytest.approx(logits.softmax(0).max().item(), abs=0.01)


def test_what_cannot_become_a_folder_is_refused_and_nothing_is_written(tmp_path):
    model = decoders.save("llama", tmp_path / "float")
    fp8 = sbt.quantize_module(copy.deepcopy(model), replace(DYNAMIC, act_qtype="e4m3"), quiet=True)
    config = transformers.T5Config(vocab_size=9, d_model=8, d_ff=8, num_layers=1, num_heads=1)
    for own, path, message in (
        (model, "out", "no quantized layer"),
        (fp8, "out", "'model.layers.0.self_attn.q_proj': act_qtype 'float8_e4m3fn'"),
        (fp8, "out.onnx", "must name a folder"),
        (
            transformers.T5ForConditionalGeneration(config),
            "out",
            "cannot export T5For.* to a folder",
        ),
        (nn.Linear(2, 2), "out", "example_inputs is NoneType"),
    ):
        with pytest.raises(sb.Error, match=message):
            sbt.export(own, None, tmp_path / path, tokenizer=decoders.tokenizer())
    assert [path.name for path in tmp_path.iterdir()] == ["float"]

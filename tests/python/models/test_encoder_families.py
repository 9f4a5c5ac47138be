"""Encoders and their heads against transformers, and against the exports that they replace."""

import json
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
import sentence_transformers
import torch
import transformers

import families
import samebits as sb
from families import ENCODERS, IDS, assert_close, change_config
from samebits.models.resolve import open_model
from support import SENTENCES, assert_same_bytes, export_in_process

pytestmark = pytest.mark.filterwarnings("ignore")

HEADS = ["", "ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering"]
LENGTHS = (150, 9, 40)


def padded_feeds(session, side="right"):
    mask = np.arange(150) < np.array(LENGTHS)[:, None]
    feeds = {"input_ids": np.where(mask, IDS, 1), "attention_mask": mask.astype(np.int64)}
    feeds["token_type_ids"] = (np.arange(150) > 4) * feeds["attention_mask"]
    shifts = [(150 - length) * (side == "left") for length in LENGTHS]
    return {
        port.name: np.stack([np.roll(*each) for each in zip(feeds[port.name], shifts, strict=True)])
        for port in session.get_inputs()
    }


def real_part(output, feeds):
    is_by_token = output.shape[:2] == feeds["attention_mask"].shape
    return output[feeds["attention_mask"] == 1] if is_by_token else output


def assert_equals_peer(folder, peer):
    session, skipping = (sb.Session(folder, 2, skip_padding=skips) for skips in (False, True))
    # With padding on the left, the first token is none, and rotary positions give it no place.
    pools_first = (
        "Sequence" in type(peer).__name__
        and getattr(peer.config, "classifier_pooling", "") == "cls"
    )
    for side in ("right", "left")[: 1 if pools_first else 2]:
        feeds = padded_feeds(session, side)
        with torch.no_grad():
            expected = peer(**{name: torch.tensor(x) for name, x in feeds.items()})
        for port, ours, skipped in zip(
            session.get_outputs(), session.run(None, feeds), skipping.run(None, feeds), strict=True
        ):
            assert_close(real_part(ours, feeds), real_part(expected[port.name].numpy(), feeds))
            assert_same_bytes(real_part(skipped, feeds), real_part(ours, feeds))


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("name", ENCODERS)
def test_each_head_equals_transformers_with_padding_on_either_side(tmp_path, caplog, name, head):
    assert_equals_peer(tmp_path, families.save(name, tmp_path, head))
    assert open_model(tmp_path).is_checkpoint and "has no use for" not in caplog.text


@pytest.mark.parametrize("head", HEADS[:2])
@pytest.mark.parametrize("name", ["qwen3", "gemma3-1b", "phi3"])
def test_a_decoder_embeds_and_classifies(tmp_path, name, head):
    assert_equals_peer(tmp_path, families.save(name, tmp_path, head, {"pad_token_id": 1}))
    assert open_model(tmp_path).is_checkpoint


@pytest.mark.parametrize("name", ["modernbert", "qwen3"])
def test_with_rotary_positions_the_side_changes_no_byte_and_padding_is_not_computed(tmp_path, name):
    families.save(name, tmp_path, "")
    tensors = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    (table,) = (tensor for tensor in tensors.values() if len(tensor) == 257)
    table[1] = np.nan
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    session = sb.Session(tmp_path, threads=1, skip_padding=True)
    right, left = padded_feeds(session), padded_feeds(session, "left")
    (expected,) = session.run(None, right)
    assert_same_bytes(real_part(session.run(None, left)[0], left), real_part(expected, right))
    assert np.isfinite(expected).all()


WIDE_HEADS = {
    "hidden_size": 128,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "pad_token_id": 1,
}


@pytest.mark.parametrize(
    ("name", "head", "changes"),
    [
        ("bert", HEADS[1], {}),
        ("distilbert", HEADS[3], {}),
        ("xlm-roberta", HEADS[2], {}),
        ("mpnet", "", {"num_attention_heads": 2}),
        ("modernbert", HEADS[1], {"num_attention_heads": 1, "num_hidden_layers": 2}),
        ("qwen3", HEADS[1], WIDE_HEADS | {"rope_theta": 1e6}),
        ("mistral", "", WIDE_HEADS | {"sliding_window": 9}),
        ("gemma3-1b", "", WIDE_HEADS),
        ("phi3", "", {"num_attention_heads": 2, "hidden_size": 128}),
        ("smollm3", "", WIDE_HEADS),
        ("olmo2", "", WIDE_HEADS),
        ("granite", "", WIDE_HEADS),
    ],
)
def test_it_gives_the_bytes_and_the_layers_names_of_the_export_that_a_release_used(
    tmp_path, name, head, changes
):
    families.save(name, tmp_path, head, changes)
    exported = export_in_process(tmp_path)
    built, old = sb.Session(tmp_path, threads=1), sb.Session(exported, threads=1)
    assert built.get_inputs() == old.get_inputs()
    feeds = padded_feeds(built)
    for ours, theirs in zip(built.run(None, feeds), old.run(None, feeds), strict=True):
        assert_same_bytes(real_part(ours, feeds), real_part(theirs, feeds))
    names = [
        {layer.name for layer in sb._core.ModelQuantizer(open_model(x).graph(), "", True).layers()}
        for x in (tmp_path, exported)
    ]
    assert names[0] == names[1]


@pytest.mark.parametrize("name", ["Bert", "Electra", "DistilBert", "PreTrained", None])
def test_it_takes_token_types_if_its_tokenizer_gives_them(tmp_path, name):
    families.save("bert", folder := tmp_path, "")
    settings = {"tokenizer_class": f"{name}TokenizerFast"} if name else {}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    expected = transformers.AutoTokenizer.from_pretrained(folder).model_input_names
    assert {port.name for port in sb.Session(folder).get_inputs()} == {*expected}


def test_a_missing_bias_is_refused_and_older_names_are_read(tmp_path):
    peer = families.save("bert", tmp_path, "ForMaskedLM").bert
    tensors = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    older = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): x
        for name, x in tensors.items()
    }
    safetensors.numpy.save_file(older, tmp_path / "model.safetensors")
    assert_equals_peer(tmp_path, peer)
    del older["bert.encoder.layer.1.output.dense.bias"]
    safetensors.numpy.save_file(older, tmp_path / "model.safetensors")
    with pytest.raises(sb.ModelError, match=r"layer\.1\.output\.dense\.bias"):
        sb.Session(tmp_path)


WITHOUT_TORCH = """
import json, sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "onnx", "onnxscript"]))
import samebits as sb
print(sb.quantize_model(*sys.argv[1:3]).verdict, sb.Embedder(sys.argv[2]).encode("a").shape)
"""


def test_it_is_quantized_without_pytorch_and_says_why_another_needs_it(tmp_path):
    families.save(
        "modernbert", source := tmp_path / "float", "ForMaskedLM", {"initializer_range": 0.02}
    )
    command = [sys.executable, "-c", WITHOUT_TORCH, source, tmp_path / "int8"]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "good (64,)\n"
    change_config(source, hidden_activation="mish")
    error = subprocess.run(command, capture_output=True, text=True).stderr
    assert "samebits[torch]" in error and "hidden_activation is 'mish'" in error


RERANKING = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}<answer>{% endif %}{{ eos_token }}"
)


def test_a_language_model_reranks_by_its_logits_for_yes_and_no(tmp_path):
    families.save("qwen3", tmp_path / "base")
    (tmp_path / "base/chat_template.jinja").write_text(RERANKING)
    modules = sentence_transformers.cross_encoder.modules
    options = {"processing_kwargs": {"chat_template": {"add_generation_prompt": True}}}
    first = modules.Transformer(
        str(tmp_path / "base"), transformer_task="text-generation", max_seq_length=90, **options
    )
    peer = sentence_transformers.CrossEncoder(modules=[first, modules.LogitScore(40, 41)])
    peer.save_pretrained(str(folder := tmp_path / "reranker"))
    texts = ["short", *SENTENCES[:3], "long " * 50]
    expected = peer.predict([("a query", text) for text in texts], prompt="Judge.")
    hits = sb.Classifier(folder, threads=1).rank("a query", texts, prompt="Judge.")
    scores = np.array([hit["score"] for hit in sorted(hits, key=lambda hit: hit["corpus_id"])])
    assert_close(scores, expected)
    sb.quantize_model(folder, tmp_path / "int8")
    quantized = sb.Classifier(tmp_path / "int8").predict(
        [("a query", x) for x in texts], prompt="Judge."
    )
    assert_close(np.array([labels[0]["score"] for labels in quantized]), expected, 0.1)


def test_an_embedder_puts_its_texts_through_the_chat_template_if_it_says_so(tmp_path):
    families.save("qwen3", tmp_path / "base")
    modules = sentence_transformers.sentence_transformer.modules
    first = modules.Transformer(str(tmp_path / "base"), max_seq_length=60)
    peer = sentence_transformers.SentenceTransformer(
        modules=[first, modules.Pooling(64, "lasttoken")]
    )
    peer.save_pretrained(str(folder := tmp_path / "embedder"))
    assert "message" in (folder / "sentence_bert_config.json").read_text()
    texts = ["short", *SENTENCES[:3], "long " * 50]
    for prompt in (None, "Find:"):
        assert_close(
            sb.Embedder(folder).encode(texts, prompt=prompt), peer.encode(texts, prompt=prompt)
        )

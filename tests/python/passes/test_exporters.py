"""The encoder family, narrow and shallow, as PyTorch's exporters write it."""

import numpy as np
import onnx
import pytest
import torch
import transformers

import samebits as sb
from exported import LAYERS, assert_fully_fused, export, feeds_for, random_model
from support import (
    assert_matches_peer,
    assert_same_bytes,
    cosine,
    normal,
    operators,
    peer_run,
    token_feeds,
)

pytestmark = pytest.mark.filterwarnings("ignore")

FAMILIES = [
    "bert",
    "ner",
    "cross-encoder",
    "roberta",
    "xlm-roberta",
    "mpnet",
    "distilbert",
    "dinov2",
]
TRACED = [
    (family, attention, False, opset, axes)
    for family in FAMILIES
    for attention, opset, axes in [
        ("eager", 12, "shared"),
        ("eager", 20, "fixed"),
        ("sdpa", 14, "shared"),
        ("sdpa", 17, "unnamed"),
    ]
    if (family, attention) != ("mpnet", "sdpa")  # which transformers does not have
]
# This exporter takes seconds for a model, so the settings are spread over the families.
CAPTURED = [
    ("bert", "eager", True, 23, "shared"),
    ("bert", "sdpa", True, 20, "shared"),
    ("cross-encoder", "eager", True, 18, "fixed"),
    ("xlm-roberta", "sdpa", True, 23, "shared"),
    ("mpnet", "eager", True, 18, "shared"),
    ("distilbert", "sdpa", True, 23, "fixed"),
    ("dinov2", "sdpa", True, 18, "shared"),
]


def check_float_and_int8(source, feeds, check_fusion):
    check_fusion(assert_matches_peer(source, feeds, 1e-4))
    quantized = source.with_name("int8.onnx")
    sb.quantize_model(source, quantized)
    onnx.checker.check_model(quantized, full_check=True)
    check_fusion(session := sb.Session(quantized))
    ours = session.run(None, feeds)[0]
    assert cosine(ours, peer_run(quantized, feeds)[0]).min() > 0.999
    assert cosine(ours.ravel(), peer_run(source, feeds)[0].ravel()) > 0.995
    return session


@pytest.mark.parametrize(("family", "attention", "dynamo", "opset", "axes"), TRACED + CAPTURED)
def test_encoders_fuse_fully_in_float_and_in_int8(tmp_path, family, attention, dynamo, opset, axes):
    model = random_model(family, attention)
    source = export(model, feeds_for(model, [7, 4]), tmp_path / "float.onnx", dynamo, opset, axes)
    feeds = feeds_for(model, [7, 3] if axes == "fixed" else [21, 5, 13], seed=1)
    pools = family == "cross-encoder"
    session = check_float_and_int8(
        source, feeds, lambda each: assert_fully_fused(each, LAYERS, reads_first_token=pools)
    )
    if axes != "fixed":
        alone = session.run(None, {name: array[1:2, :5] for name, array in feeds.items()})[0][0]
        assert_same_bytes(alone, session.run(None, feeds)[0][1, : len(alone)])


def test_left_padding_gives_the_same_bytes_where_the_model_takes_positions(tmp_path):
    feeds = token_feeds([9, 4]) | {"position_ids": np.tile(np.arange(9), (2, 1))}
    source = export(random_model("bert"), feeds, tmp_path / "float.onnx", False, 17)
    sb.quantize_model(source, tmp_path / "int8.onnx")
    shifted = {name: np.roll(array, 5, axis=1) for name, array in feeds.items()}
    for session in (sb.Session(source), sb.Session(tmp_path / "int8.onnx")):
        assert_same_bytes(session.run(None, shifted)[0][1, 5:], session.run(None, feeds)[0][1, :4])


def has_attentions(count):
    def check(session):
        assert operators(session).count("Attention") == count
        assert not {"MatMul", "Softmax", "Erf"} & set(operators(session))

    return check


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_whispers_encoder_runs(tmp_path, attention):
    torch.manual_seed(0)
    sizes = {"d_model": 48, "encoder_ffn_dim": 64, "num_mel_bins": 8, "max_source_positions": 10}
    config = transformers.WhisperConfig(
        encoder_layers=LAYERS, attn_implementation=attention, **sizes
    )
    model = transformers.models.whisper.modeling_whisper.WhisperEncoder(config)
    source = export(model, {"input_features": normal(2, 8, 20)}, tmp_path / "float.onnx", False, 14)
    check_float_and_int8(source, {"input_features": normal(3, 8, 20)}, has_attentions(LAYERS))


def test_t5_runs_and_stores_its_tied_table_once(tmp_path):
    def feeds(lengths):
        tokens = token_feeds(lengths)
        tokens["decoder_input_ids"] = tokens.pop("token_type_ids") + 3
        return tokens

    torch.manual_seed(0)
    sizes = {"vocab_size": 99, "d_model": 48, "d_kv": 12, "d_ff": 64, "num_heads": 4}
    config = transformers.T5Config(num_layers=1, use_cache=False, **sizes)
    model = transformers.T5ForConditionalGeneration(config)
    source = export(model, feeds([7, 4]), tmp_path / "float.onnx", False, 14)
    check_float_and_int8(source, feeds([21, 5, 13]), has_attentions(3))
    stored = onnx.load(tmp_path / "int8.onnx").graph.initializer
    assert sum(sorted(tensor.dims) == [48, 99] for tensor in stored) == 1

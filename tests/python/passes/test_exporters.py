"""BERT-base's architecture, narrower and shallower, as PyTorch's exporters write it."""

from collections import Counter

import onnx
import pytest
import torch
import transformers

import samebits as sb
from support import assert_matches_peer, assert_same_bytes, cosine, peer_run, token_feeds

LAYERS = 2
NAMES = ["input_ids", "attention_mask", "token_type_ids"]


class Wrapped(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, token_type_ids):
        output = self.model(
            input_ids=input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids
        )
        return output.last_hidden_state, output.pooler_output


def export(model, path, dynamo, opset, axes="shared"):
    example = tuple(torch.from_numpy(array) for array in token_feeds([7, 4], 32).values())
    free = {name: {0: "batch", 1: "tokens"} if axes == "shared" else [0, 1] for name in NAMES}
    options = {} if axes == "fixed" else {"dynamic_shapes" if dynamo else "dynamic_axes": free}
    torch.onnx.export(
        Wrapped(model).eval(),
        example,
        path,
        input_names=NAMES,
        output_names=["hidden", "pooled"],
        dynamo=dynamo,
        opset_version=opset,
        verbose=False,
        **options,
    )


def assert_fully_fused(session, layers):
    nodes = session._core.nodes()
    steps = Counter((op, *fused, count) for op, _, _, fused, count in nodes)
    assert steps["Attention", "mask", 1] == layers
    assert steps["Linear", "bias", 3] == layers
    assert steps["Linear", "bias", "Gelu", 1] == layers
    assert steps["Linear", "bias", "residual", 1] == 2 * layers
    assert steps["LayerNormalization", 1] == 2 * layers + 1
    assert not {op for op, *_ in nodes} & {
        "MatMul",
        "Transpose",
        "Softmax",
        "Erf",
        "Gelu",
        "ReduceMean",
    }
    assert session._core.near_misses() == []


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize(
    ("dynamo", "opset", "axes"),
    [
        (False, 14, "shared"),
        (False, 17, "unnamed"),
        (False, 20, "fixed"),
        (True, 20, "shared"),
        (True, 23, "shared"),
    ],
)
def test_bert_fuses_fully_in_float_and_in_int8(tmp_path, attention, dynamo, opset, axes):
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=99,
        hidden_size=96,
        num_hidden_layers=LAYERS,
        intermediate_size=160,
        attn_implementation=attention,
    )
    model = transformers.BertModel(config)
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    source, quantized = tmp_path / "float.onnx", tmp_path / "int8.onnx"
    export(model, source, dynamo, opset, axes)
    feeds = token_feeds([7, 3] if axes == "fixed" else [21, 5, 13], seed=1)
    assert_fully_fused(assert_matches_peer(source, feeds, 1e-4), LAYERS)

    sb.quantize_model(source, quantized)
    onnx.checker.check_model(quantized, full_check=True)
    session = sb.Session(quantized)
    assert_fully_fused(session, LAYERS)
    hidden = session.run(None, feeds)[0]
    assert cosine(hidden, peer_run(quantized, feeds)[0]).min() > 0.999
    if axes != "fixed":
        alone = session.run(None, {name: array[1:2, :5] for name, array in feeds.items()})[0]
        assert_same_bytes(alone[0], hidden[1, :5])

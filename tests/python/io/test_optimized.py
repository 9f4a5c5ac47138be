"""Files that ONNX Runtime's optimizers saved."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime.transformers.optimizer import optimize_model

import samebits as sb
from exported import assert_fully_fused
from support import assert_matches_peer, build, cosine, normal, operators, token_feeds


def microsoft(text, **constants):
    model = build(text, **constants)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model


def saved_operators(path):
    return {node.op_type for node in onnx.load(path).graph.node}


def test_optimized_minilm_is_fused_and_quantized_as_the_plain_one(minilm, tmp_path):
    source, output = tmp_path / "optimized.onnx", tmp_path / "int8.onnx"
    optimize_model(str(minilm), "bert", opt_level=0).save_model_to_file(str(source))
    assert {"Attention", "SkipLayerNormalization", "BiasGelu"} <= saved_operators(source)
    feeds = token_feeds([9, 4, 6], 30000)
    assert_fully_fused(assert_matches_peer(source, feeds, 1e-4), 6)
    report = sb.quantize_model(source, output)
    onnx.checker.check_model(output, full_check=True)
    assert report.output_bytes < 0.26 * report.input_bytes
    assert_fully_fused(session := sb.Session(output), 6)
    sb.quantize_model(
        minilm, tmp_path / "plain.onnx", cures=()
    )  # as the other, which has no tokenizer
    plain = sb.Session(tmp_path / "plain.onnx").run(None, feeds)[0]
    assert cosine(session.run(None, feeds)[0].ravel(), plain.ravel()) > 0.995


MASKS = {
    "ends": np.int32([5, 2]),
    "ends and starts": np.int32([5, 4, 0, 1]),
    "keys": np.int32([[1, 1, 1, 0, 0], [0, 1, 1, 1, 1]]),
    "pairs": np.int32(np.stack([np.tri(5), np.eye(5)])),
}


@pytest.mark.parametrize(
    ("mask", "settings"),
    [
        *((mask, "") for mask in MASKS),
        ("ends", ", unidirectional = 1"),
        ("keys", ", scale = 0.3, qkv_hidden_sizes = [6, 6, 12], mask_filter_value = -2.0"),
    ],
)
def test_attention_takes_each_form_of_mask(save, mask, settings):
    axes = ", ".join("abc"[: MASKS[mask].ndim])
    text = f"""(float[n, t, 7] x, int32[{axes}] mask, float[n, 2, t, t] extra) => (float[] y) {{
        y = com.microsoft.Attention<num_heads = 2{settings}>(x, w, b, mask, "", extra)
    }}"""
    feeds = {"x": normal(2, 5, 7), "mask": MASKS[mask], "extra": normal(2, 2, 5, 5)}
    session = assert_matches_peer(save(microsoft(text, w=normal(7, 24) / 3, b=normal(24))), feeds)
    assert "Attention" in operators(session)


@pytest.mark.parametrize(
    "body",
    [
        "y = com.microsoft.Gelu(x)",
        "y = com.microsoft.BiasGelu(x, g)",
        "y = com.microsoft.FastGelu(x)",
        "y = com.microsoft.FastGelu(x, g)",
        "y = com.microsoft.QuickGelu<alpha = 1.5>(x)",
        "y = com.microsoft.SkipLayerNormalization(x, z, g)",
        """n, "", "", s = com.microsoft.SkipLayerNormalization<epsilon = 0.1>(x, z, g, h, g)
           y = Mul(n, s)""",
        "y = com.microsoft.FusedMatMul<alpha = 0.5, transB = 1>(x, z)",
        "y = com.microsoft.FusedMatMul<transA = 1, transBatchA = 1, transBatchB = 1>(x, z)",
        "y = com.microsoft.MultiHeadAttention<num_heads = 2>(x, z, z, long, mask)",
        """a, p = com.microsoft.Attention<num_heads = 2, unidirectional = 1>(x, w, long)
           b, y = com.microsoft.Attention<num_heads = 2, unidirectional = 1>(a, w, long, "", p)""",
        """a, p = com.microsoft.Attention<num_heads = 2, unidirectional = 1>(x, w, long)
           y, q = com.microsoft.Attention<num_heads = 2, unidirectional = 1>(a, w, long, "", p)""",
        """e, lengths = com.microsoft.EmbedLayerNormalization(ids, mask, v, v, v, g, h, mask)
           y = com.microsoft.Attention<num_heads = 4>(e, w, long, lengths)""",
        """e, n, y = com.microsoft.EmbedLayerNormalization(ids, "", v, v, "", g, h, "", ids)""",
    ],
)
def test_each_operator_matches_onnx_runtime(save, body):
    text = f"""(float[b, t, 8] x, float[b, t, 8] z, int32[b, t] ids, int32[b, t] mask)
        => (float[] y) {{ {body} }}"""
    constants = {"g": normal(8), "h": normal(8, seed=1), "long": normal(24), "w": normal(8, 24) / 3}
    tokens = token_feeds([5, 3], 9)
    feeds = {"x": normal(2, 5, 8), "z": normal(2, 5, 8, seed=1)}
    feeds |= {"ids": np.int32(tokens["input_ids"]), "mask": np.int32(tokens["attention_mask"])}
    assert_matches_peer(save(microsoft(text, v=normal(9, 8), **constants)), feeds)


@pytest.mark.filterwarnings("ignore")
def test_a_network_that_a_session_saved_runs(tmp_path):
    torch.manual_seed(0)
    nn = torch.nn
    layers = [nn.Conv2d(3, 4, 3), nn.ReLU6(), nn.Conv2d(4, 4, 3), nn.Hardsigmoid(), nn.Flatten()]
    network, x = nn.Sequential(*layers, nn.Linear(16, 5), nn.LeakyReLU(0.2)), 9 * normal(2, 3, 6, 6)
    torch.onnx.export(
        network, (torch.from_numpy(x),), tmp_path / "a.onnx", input_names=["x"], dynamo=False
    )
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "b.onnx")
    onnxruntime.InferenceSession(tmp_path / "a.onnx", options)
    assert {"FusedConv", "FusedGemm"} <= saved_operators(tmp_path / "b.onnx")
    assert_matches_peer(tmp_path / "b.onnx", {"x": x})

"""Mixtures of experts: the fused node, the standard file, and experts that no data reaches."""

import numpy as np
import onnx
import pytest
import safetensors.numpy

import families
import samebits as sb
from families import IDS, assert_close, logits, peer_logits
from samebits import _core
from samebits.models.resolve import open_model
from support import DATA, SENTENCES, assert_same_bytes, operators, peer_run

ROUTER = "model.layers.0.block_sparse_moe.gate.weight"


def change_weights(folder, change):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    change(tensors)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")


def test_experts_that_are_saved_as_one_tensor(tmp_path):
    peer = families.save("qwen3-moe", tmp_path, save_original_format=False)
    assert any(
        "gate_up_proj" in x for x in safetensors.numpy.load_file(tmp_path / "model.safetensors")
    )
    assert_close(logits(sb.Session(tmp_path, threads=1)), peer_logits(peer))


def test_of_equal_scores_the_first_experts_win_and_no_other_is_read(tmp_path):
    families.save("mixtral", tmp_path)
    change_weights(tmp_path, lambda tensors: tensors[ROUTER].fill(0))
    expected = logits(sb.Session(tmp_path, threads=1))

    def spoil(tensors):
        for name, tensor in tensors.items():
            if ".0.block_sparse_moe.experts.2." in name or ".0.block_sparse_moe.experts.3." in name:
                tensor.fill(np.nan)

    change_weights(tmp_path, spoil)
    assert_same_bytes(logits(sb.Session(tmp_path, threads=3)), expected)
    assert np.isfinite(expected).all()


def unfused_logits(path):
    """A value inside an expert that is an output keeps the experts apart."""
    model = onnx.load(path)
    rows = [node.output[0] for node in model.graph.node if node.op_type == "ExpertRows"]
    model.graph.output.extend(onnx.helper.make_tensor_value_info(x, 1, None) for x in rows)
    onnx.save(model, apart := path.with_name("apart.onnx"))
    session = sb.Session(apart, threads=1)
    assert "Experts" not in operators(session)
    return logits(session)


@pytest.mark.parametrize(
    "options",
    [
        {"weights": "int8"},
        {"weights": "int4", "data": SENTENCES * 8},
        {"weights": "int4", "activations": "float", "data": SENTENCES * 8},
        {"weights": "trellis4", "cures": "none"},
        {"activations": "static", "data": SENTENCES},
    ],
    ids=lambda options: "-".join(x for x in options.values() if isinstance(x, str)),
)
def test_a_quantized_mixture_is_fused_and_standard(tmp_path, options):
    families.save("mixtral", tmp_path / "float", changes={"initializer_range": 0.05})
    report = sb.quantize_model(tmp_path / "float", out := tmp_path / "out", **options)
    assert report.kl_mean < 0.01
    assert {layer.reason for layer in report.layers if layer.name.endswith(".gate")} == {
        "it chooses the experts"
    }
    onnx.checker.check_model(out / "model.onnx", full_check=True)
    session = sb.Session(out, threads=3)
    assert operators(session).count("Experts") == 2
    assert_same_bytes(whole := logits(session), unfused_logits(out / "model.onnx"))
    decoder, state = sb.Generator(out, threads=1)._core, _core.DecoderState()
    fed = [decoder.feed(state, x.tolist(), len(x)) for x in np.split(IDS[0], [148, 149])]
    assert decoder.takes_batches or options["activations"] == "static"
    assert_same_bytes(np.concatenate(fed), whole)
    # With one token, two experts get no rows.
    one = IDS[:, :1]
    assert_close(
        peer_run(out / "model.onnx", families.feeds_for(session, one))[0][0], whole[:1], 0.03
    )


def test_the_float_file_gives_onnx_runtime_the_same_logits(tmp_path):
    families.save("qwen3-moe", tmp_path)
    open_model(tmp_path).graph().write(path := tmp_path / "written.onnx")
    session = sb.Session(path, threads=1)
    assert_close(peer_run(path, families.feeds_for(session))[0][0], logits(session))


def test_an_expert_that_the_data_never_reaches_is_quantized_too(tmp_path):
    families.save("mixtral", source := tmp_path / "float")
    change_weights(source, lambda tensors: tensors[ROUTER].fill(0))
    report = sb.quantize_model(source, tmp_path / "out", "int4", data=SENTENCES * 8, examine=True)
    own = {layer.name: layer for layer in report.layers}
    for part in ("gate", "up", "down"):
        reached, unreached = (own[f"model.layers.0.mlp.experts.{x}.{part}_proj"] for x in (0, 3))
        assert "gptq" in reached.cures and reached.snr_db > 15
        assert (unreached.weights, unreached.cures, unreached.bits) == ("int4", [], 4.5)
    static = sb.Rule(".*experts.*", weight_qtype="int8", act_qtype="int8", act_static_scale=True)
    with pytest.raises(sb.Error, match="may never reach"):
        sb.quantize_model(source, tmp_path / "static", data=SENTENCES, rules=static)


def test_shares_with_no_axis_are_refused(tmp_path):
    model = onnx.load(DATA / "decoder-experts-v1.onnx")
    for name, shape in (("one_share", []), ("any_sums", None)):
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, 1, shape))
    for node in (node for node in model.graph.node if node.op_type == "AddExpert"):
        node.input[0], node.input[2] = "any_sums", "one_share"
    onnx.save(model, path := tmp_path / "edited.onnx")
    feeds = families.feeds_for(sb.Session(DATA / "decoder-experts-v1.onnx"), np.array([[1, 2]]))
    feeds |= {"one_share": np.ones((), "f"), "any_sums": np.ones((1, 2, 256), "f")}
    with pytest.raises(sb.Error, match="AddExpert"):
        sb.Session(path).run(None, feeds)


def test_a_size_in_bits_covers_the_experts(tmp_path):
    families.save(
        "mixtral", tmp_path / "float", changes={"hidden_size": 128, "intermediate_size": 256}
    )
    report = sb.quantize_model(tmp_path / "float", tmp_path / "out", bits=6, cures="none")
    assert 5.5 < report.bits <= 6
    assert operators(sb.Session(tmp_path / "out", threads=1)).count("Experts") == 2

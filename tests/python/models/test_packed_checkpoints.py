"""GPTQ, AWQ and compressed-tensors checkpoints in, and compressed-tensors out."""

import compressed_tensors as ct
import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers
from compressed_tensors.quantization.utils import calculate_qparams

import families
import samebits as sb
from families import assert_close, change_config, logits, peer_logits
from samebits.models.resolve import open_model
from support import SENTENCES, assert_same_bytes, cosine

pytestmark = pytest.mark.filterwarnings("ignore")

SIZES = {"hidden_size": 128, "intermediate_size": 192, "initializer_range": 0.05}


def bit_stream(codes, bits):
    """Each column's codes in int32 words, one after another from the lowest bit on."""
    each = (codes.T[..., None] >> np.arange(bits)) & 1
    packed = np.packbits(each.reshape(len(each), -1).astype(np.uint8), axis=1, bitorder="little")
    return np.ascontiguousarray(np.ascontiguousarray(packed).view(np.int32).T)


def awq_words(codes):
    eights = codes.reshape(len(codes), -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]]
    return np.ascontiguousarray(bit_stream(eights.reshape(codes.shape).T, 4).T)


def save_packed(folder, settings):
    """Gives each projection random codes. Returns the float model that has their values."""
    peer = families.save("qwen2", folder, changes=SIZES)
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    bits, generator = settings["bits"], np.random.default_rng(0)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        outputs, inputs = tensors.pop(name).shape
        size = inputs if settings["group_size"] == -1 else settings["group_size"]
        groups = np.arange(inputs) // size
        groups = generator.permutation(groups) if settings.get("desc_act") else groups
        codes = generator.integers(0, 2**bits, (inputs, outputs))
        zeros = generator.integers(0, 2**bits, (groups.max() + 1, outputs))
        zeros = np.full_like(zeros, 2 ** (bits - 1)) if settings.get("sym") else zeros
        scales = (generator.uniform(0.05, 0.1, zeros.shape) / 2**bits).astype(np.float16)
        values = (codes - zeros[groups]).astype(np.float32) * scales[groups]
        peer.get_parameter(name).data = torch.tensor(values.T)
        if settings["quant_method"] == "awq":
            parts = {"qweight": awq_words(codes), "qzeros": awq_words(zeros)}
        else:
            stored = zeros if settings.get("checkpoint_format") == "gptq_v2" else zeros - 1
            parts = {"qweight": bit_stream(codes, bits), "g_idx": groups.astype(np.int32)}
            parts["qzeros"] = np.ascontiguousarray(bit_stream(stored.T, bits).T)
        tensors |= {
            name.replace("weight", key): x for key, x in (parts | {"scales": scales}).items()
        }
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    change_config(folder, quantization_config=settings)
    return peer


def assert_holds(folder, peer):
    """The peer's weights exactly, on integer kernels, and with the same bits in an ONNX file."""
    weights = open_model(folder).checkpoint.weights()
    for name, parameter in peer.named_parameters():
        if name.endswith("_proj.weight"):
            order = weights.input_order(name)
            expected = parameter.detach().numpy()
            np.testing.assert_array_equal(
                weights[name].dequantize(), expected if order is None else expected[:, order]
            )
    session = sb.Session(folder, threads=1)
    assert_close(whole := logits(session), peer_logits(peer), 0.03)
    layers = [node for node in session._core.nodes() if node[0] == "Linear" and "proj" in node[1]]
    assert all(node[2].startswith("int") for node in layers)
    assert_same_bytes(logits(sb.Session(folder, threads=3, backend="portable")), whole)
    assert sb.Generator(folder, threads=1)._core.takes_batches
    report = sb.quantize_model(folder, folder / "out")
    assert_same_bytes(logits(sb.Session(folder / "out", threads=1)), whole)
    assert report.output_bytes < report.input_bytes + 50_000


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64}


@pytest.mark.parametrize(
    "settings",
    [
        GPTQ | {"sym": True},
        GPTQ | {"desc_act": True, "group_size": 32},
        GPTQ | {"checkpoint_format": "gptq_v2", "group_size": -1},
        GPTQ | {"bits": 2, "group_size": 16},
        GPTQ | {"bits": 3, "group_size": 128},
        GPTQ | {"bits": 8},
        GPTQ | {"quant_method": "awq", "version": "gemm", "zero_point": True},
    ],
    ids=str,
)
def test_gptq_and_awq(tmp_path, caplog, settings):
    assert_holds(tmp_path, save_packed(tmp_path, settings))
    assert "has no use for" not in caplog.text


def transformers_reads(folder, kind="ForCausalLM"):
    model = getattr(transformers, f"AutoModel{kind}").from_pretrained(folder, dtype=torch.float32)
    model(torch.tensor([[5]]))  # which unpacks the weights
    return model


@pytest.mark.parametrize(
    ("weights", "activations"),
    [
        ({"num_bits": 4, "strategy": "group", "group_size": 64}, None),
        ({"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False}, None),
        ({"num_bits": 3, "strategy": "channel"}, None),
        (
            {"num_bits": 8, "strategy": "channel"},
            {"num_bits": 8, "strategy": "token", "dynamic": True},
        ),
    ],
    ids=str,
)
def test_what_the_compressed_tensors_library_writes(tmp_path, weights, activations):
    model = families.save("qwen2", tmp_path, changes=SIZES)
    scheme = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    config = ct.quantization.QuantizationConfig(config_groups={"a": scheme}, ignore=["lm_head"])
    ct.quantization.apply_quantization_config(model, config)
    for module in (x for x in model.modules() if hasattr(x, "weight_scale")):
        groups = module.weight.detach().reshape(*module.weight_scale.shape, -1)
        scale, zero = calculate_qparams(
            groups.amin(-1), groups.amax(-1), module.quantization_scheme.weights
        )
        module.weight_scale.data = scale
        if hasattr(module, "weight_zero_point"):
            module.weight_zero_point.data = zero
    compressor = ct.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    assert_holds(tmp_path, transformers_reads(tmp_path))


@pytest.mark.parametrize("weights", ["int4", "uint4", "int3", "int8"])
def test_transformers_loads_what_is_written(tmp_path, weights):
    families.save("llama", source := tmp_path / "float", changes=SIZES)
    rules = sb.Rule(".*down_proj", weight_qtype="int8") if weights == "uint4" else ()
    out = tmp_path / "packed"
    report = sb.quantize_model(
        source, out, weights, data=SENTENCES * 8, rules=rules, to="compressed-tensors"
    )
    assert report.kl_mean < 0.02 and report.layers[1].cures == ["gptq"] * (weights != "int8")
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template
    assert_holds(out, transformers_reads(out))


def test_an_encoder_and_a_mixture_are_written_too(tmp_path):
    peer = families.save("bert", tmp_path / "bert", "", {"initializer_range": 0.05})
    sb.quantize_model(tmp_path / "bert", out := tmp_path / "a", to="compressed-tensors")
    ids = torch.tensor(families.IDS)
    vectors = [
        x(ids).last_hidden_state[0].detach().numpy() for x in (peer, transformers_reads(out, ""))
    ]
    assert cosine(*vectors).min() > 0.999
    peer = families.save("qwen3-moe", tmp_path / "moe", changes={"initializer_range": 0.05})
    sb.quantize_model(tmp_path / "moe", out := tmp_path / "b", to="compressed-tensors")
    for written in (peer_logits(transformers_reads(out)), logits(sb.Session(out))):
        assert np.median(cosine(written, peer_logits(peer))) > 0.999


def test_experts_get_no_zero_points(tmp_path):
    families.save("mixtral", tmp_path / "float")
    with pytest.raises(ValueError, match="no zero points for experts; use int4"):
        sb.quantize_model(tmp_path / "float", tmp_path / "out", "uint4", to="compressed-tensors")


def test_the_source_is_never_overwritten(tmp_path):
    families.save("llama", tmp_path)
    with pytest.raises(ValueError, match=r"model\.safetensors"):
        sb.quantize_model(tmp_path, tmp_path, to="compressed-tensors")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "must be one of gptq, awq, compressed-tensors"),
        ({"checkpoint_format": "marlin"}, "must be one of gptq, gptq_v2"),
        ({"quant_method": "awq", "version": "gemv"}, "version is 'gemv'"),
        ({"quant_method": "awq"}, "cannot read the packed layer"),
        (
            {
                "quant_method": "compressed-tensors",
                "config_groups": {"a": {"weights": {"type": "float"}}},
            },
            "type is 'float'",
        ),
    ],
)
def test_a_packing_that_is_unknown_or_misnamed_is_refused(tmp_path, changes, message):
    save_packed(tmp_path, GPTQ)
    change_config(tmp_path, quantization_config=GPTQ | changes)
    with pytest.raises(sb.ModelError, match=message):
        sb.Session(tmp_path)


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("g_idx", lambda x: x * 3, "does not put 64 inputs in each group"),
        ("scales", lambda x: x[:1], "do not have"),
        ("scales", lambda x: x * np.inf, "must be finite"),
        ("qweight", lambda x: x.astype(np.int64), "qweight is int64"),
        ("qzeros", lambda x: x[:, :1].copy(), "qzeros have the shape"),
    ],
)
def test_parts_that_disagree_are_refused(tmp_path, part, change, message):
    save_packed(tmp_path, GPTQ)
    tensors = safetensors.numpy.load_file(path := tmp_path / "model.safetensors")
    name = f"model.layers.1.mlp.up_proj.{part}"
    safetensors.numpy.save_file(tensors | {name: change(tensors[name])}, path)
    with pytest.raises(sb.ModelError, match=rf"layers\.1\.mlp\.up_proj.*{message}"):
        sb.Session(tmp_path)

"""GGUF in and out, against the gguf package and transformers' reader."""

import hashlib
import json
import struct

import gguf
import numpy as np
import onnx
import pytest
import tokenizers
import transformers

import families
import samebits as sb
from families import IDS, assert_close, logits, peer_logits
from samebits.data.tokenizer import load_tokenizer
from samebits.models.gguf.container import TYPES
from samebits.models.resolve import open_model
from support import ROOT, SENTENCES, assert_one_message, assert_same_bytes, peer_run, samebits

pytestmark = pytest.mark.filterwarnings("ignore")

QUANTIZED = [name for name, kind in TYPES.items() if kind.size > 1]
# Where each type has its float16s.
HALVES = {
    "Q4_1": (0, 2),
    "Q5_1": (0, 2),
    "Q4_K": (0, 2),
    "Q5_K": (0, 2),
    "Q6_K": (208,),
    "MXFP4": (),
}
WIDE = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "initializer_range": 0.05,
}
TEXTS = [*SENTENCES, "  two  spaces\n\tand 12345 ünï 日本 🙂<end> x", "I'VE don't"]


def random_blocks(name, rows, columns):
    """Any bytes will do, but for the scales, which are made small."""
    generator = np.random.default_rng([rows, columns, TYPES[name].number])
    count = rows * columns // TYPES[name].size
    blocks = generator.integers(0, 256, (count, TYPES[name].bytes), np.uint8)
    for place in HALVES.get(name, (0,)):
        blocks[:, place : place + 2] = generator.normal(size=(count, 1)).astype("f2").view("u1")
    if name == "MXFP4":
        blocks[:, 0] = generator.integers(120, 130, count)
    largest = np.abs(gguf.dequantize(blocks, gguf.GGMLQuantizationType[name])).max()
    for place in HALVES.get(name, (0,)):
        halves = blocks[:, place : place + 2].copy().view("f2")
        blocks[:, place : place + 2] = (halves.astype("f4") / largest / 2).astype("f2").view("u1")
    if name == "MXFP4":
        blocks[:, 0] -= 6
    return blocks.reshape(rows, -1)


def write_llama(path, kind, architecture="llama", extra=(), **options):
    """A file as another tool writes it. Returns the values of its matrices."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    sizes = {
        "block_count": 1,
        "context_length": 200,
        "embedding_length": 256,
        "attention.head_count": 4,
    }
    for key, size in (sizes | {"attention.head_count_kv": 2, "feed_forward_length": 512}).items():
        writer.add_uint32(f"{architecture}.{key}", size)
    writer.add_vocab_size(257)
    writer.add_layer_norm_rms_eps(1e-5)
    layer = {
        "attn_q": (256, 256),
        "attn_k": (128, 256),
        "attn_v": (128, 256),
        "attn_output": (256, 256),
    }
    layer |= {"ffn_gate": (512, 256), "ffn_up": (512, 256), "ffn_down": (256, 512)}
    shapes = {"token_embd": (257, 256)} | {f"blk.0.{name}": shape for name, shape in layer.items()}
    values, own = {}, gguf.GGMLQuantizationType[kind]
    for name, shape in shapes.items():
        if kind in QUANTIZED:
            stored = random_blocks(kind, *shape)
        else:
            stored = gguf.quantize(np.random.default_rng(0).normal(0, 0.1, shape).astype("f4"), own)
        writer.add_tensor(f"{name}.weight", stored, raw_dtype=own)
        values[name] = gguf.dequantize(stored, own)
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm", *extra):
        writer.add_tensor(f"{name}.weight", np.full(256, 0.2, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return values


def transformers_reads(path):
    return transformers.AutoModelForCausalLM.from_pretrained(
        path.parent, gguf_file=path.name, dtype="float32", attn_implementation="eager"
    )


@pytest.mark.parametrize("kind", TYPES)
def test_each_type_has_the_gguf_packages_values_and_the_same_bits_everywhere(tmp_path, kind):
    values = write_llama(path := tmp_path / "model.gguf", kind)
    weights = open_model(path).checkpoint.weights()
    down = weights["model.layers.0.mlp.down_proj.weight"]
    np.testing.assert_array_equal(down.dequantize(), values["blk.0.ffn_down"])
    session = sb.Session(path, threads=1)
    expected = logits(session, IDS[:, :70])
    assert_close(expected, peer_logits(transformers_reads(path), IDS[:, :70]), 0.03)
    precisions = {node[2] for node in session._core.nodes() if node[0] == "Linear"}
    assert precisions == {kind.lower() if kind in QUANTIZED else "float32"}
    for backend in sb.backends():
        other = sb.Session(path, threads=3, backend=backend)
        assert_same_bytes(logits(other, IDS[:, :70]), expected)
        assert_same_bytes(logits(other, IDS[:, :1]), expected[:1])


@pytest.mark.parametrize("kind", QUANTIZED)
def test_a_quantized_file_goes_to_onnx_with_its_values_and_its_size(tmp_path, kind):
    values = write_llama(path := tmp_path / "model.gguf", kind)
    report = sb.quantize_model(path, out := tmp_path / "model.onnx")
    assert {layer.weights for layer in report.layers} == {kind.lower()}
    assert out.stat().st_size < path.stat().st_size + 40_000
    assert_same_bytes(
        logits(sb.Session(out, 1), IDS[:, :9]), logits(sb.Session(path, 1), IDS[:, :9])
    )
    model = onnx.load(out)
    decoded = next(
        node.output[0]
        for node in model.graph.node
        if "down_proj" in node.name and "Decode" in node.op_type
    )
    model.graph.output.append(onnx.helper.make_tensor_value_info(decoded, 1, [256, 512]))
    feeds = families.feeds_for(sb.Session(out, 1), IDS[:, :2])
    np.testing.assert_array_equal(peer_run(model, feeds)[-1], values["blk.0.ffn_down"])
    with pytest.raises(sb.ModelError, match=r"quantized already.*for weights"):
        sb.quantize_model(path, out, "int4")


def test_a_float_file_is_quantized_like_a_checkpoint_and_may_be_split(tmp_path):
    write_llama(whole := tmp_path / "whole.gguf", "BF16")
    assert sb.quantize_model(whole, tmp_path / "out.onnx", "int4").layers[1].weights == "int4"
    (folder := tmp_path / "split").mkdir()
    write_llama(folder / "model.gguf", "BF16", split_max_tensors=4)
    assert_same_bytes(logits(sb.Session(folder, 1)), logits(sb.Session(whole, 1)))
    (folder / "model-00002-of-00003.gguf").unlink()
    with pytest.raises(sb.ModelError, match=r"no file 'model-00002-of-00003\.gguf'"):
        sb.Session(folder)
    assert_same_bytes(
        logits(sb.Session(whole.rename(tmp_path / "sha256-1"), 1))[:1],
        logits(sb.Session(tmp_path / "sha256-1", 1), IDS[:, :1]),
    )


@pytest.mark.parametrize("kind", [*(name.lower() for name in QUANTIZED), "q4_k_m"])
def test_each_type_is_written_and_rounds_better_with_data(tmp_path, kind):
    families.save("llama", source := tmp_path / "float", changes=WIDE)
    plain = sb.quantize_model(
        source, tmp_path / "plain.gguf", kind, data=SENTENCES * 8, cures="none"
    )
    report = sb.quantize_model(source, path := tmp_path / "fitted.gguf", kind, data=SENTENCES * 8)
    assert report.kl_mean <= plain.kl_mean < 0.04
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(tmp_path / "plain.gguf").tensors}
    up = stored["blk.0.ffn_up.weight"]
    assert up.tensor_type.name == kind.upper().removesuffix("_M")
    assert stored["token_embd.weight"].tensor_type.name == ("Q8_0" if kind == "q8_0" else "Q6_K")
    exact = open_model(source).checkpoint.weights()["layers.0.mlp.up_proj.weight"].dequantize()
    error = np.square(gguf.dequantize(up.data, up.tensor_type) - exact).mean()
    # The package rounds to the simple types, and the others must beat those of their width.
    simple = {
        "q4_k": "Q4_1",
        "q4_k_m": "Q4_1",
        "q5_k": "Q5_1",
        "q6_k": "Q5_1",
        "iq4_nl": "Q4_0",
        "iq4_xs": "Q4_0",
    }
    peer = gguf.GGMLQuantizationType[simple.get(kind, kind.upper())]
    assert (
        error <= 1.001 * np.square(gguf.dequantize(gguf.quantize(exact, peer), peer) - exact).mean()
    )
    assert_close(logits(sb.Session(path, 1)), peer_logits(transformers_reads(path)), 0.03)


WRITTEN = [
    "gpt2",
    "llama3",
    "qwen2",
    "qwen3",
    "gemma2",
    "gemma3",
    "phi3",
    "phi4-mini",
    "smollm3",
    "olmo2",
    "granite-biased",
    "mixtral",
    "qwen3-moe",
]


@pytest.mark.parametrize("name", WRITTEN)
def test_each_family_is_written_and_read_again(tmp_path, name):
    peer = families.save(name, source := tmp_path / "float", changes={"vocab_size": 258})
    sb.quantize_model(source, path := tmp_path / "model.gguf", rules=sb.Rule())
    assert_close(logits(sb.Session(path, 1)), peer_logits(peer))
    messages = [{"role": "user", "content": SENTENCES[0]}]
    expected = sb.Generator(source, threads=1).generate(messages, max_tokens=8)
    assert sb.Generator(path, threads=1).generate(messages, max_tokens=8) == expected


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gemma2-27b", {}, "other settings for its score factor"),
        ("llama", {"hidden_act": "relu"}, "other settings for its activation"),
        ("qwen3-moe-mixed", {}, "other settings for its experts"),
        ("bert", {}, "GGUF is written for the language models"),
    ],
)
def test_a_model_that_gguf_cannot_describe_is_refused(tmp_path, name, changes, message):
    families.save(name, tmp_path / "float", "" if name == "bert" else "ForCausalLM", changes)
    with pytest.raises(sb.ModelError, match=message):
        sb.quantize_model(tmp_path / "float", tmp_path / "model.gguf")
    assert [path.name for path in tmp_path.iterdir()] == ["float"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "nf4"}, "for GGUF, weights is 'nf4'"),
        ({"bits": 4}, "bits is for ONNX"),
        ({"cures": "smooth"}, "takes gptq, or none"),
        ({"rules": sb.Rule(".*up_proj", weight_qtype="int4")}, "its types are q8_0"),
        ({"rules": sb.Rule(".*up_proj", weight_qtype="q4_k")}, "not a multiple of 256"),
        ({"rules": sb.Rule(r".*\.1\.up_proj")}, "one type for all of"),
        ({"to": "compressed-tensors"}, "needs a folder"),
    ],
)
def test_an_option_that_gguf_cannot_hold_is_refused(tmp_path, options, message):
    families.save("mixtral", tmp_path / "float")
    with pytest.raises(ValueError, match=message):
        sb.quantize_model(tmp_path / "float", tmp_path / "model.gguf", **options)


def test_ggufs_types_are_only_for_a_models_weights():
    with pytest.raises(ValueError, match="dtype is 'q4_k'"):
        sb.quantize(np.ones((1, 256), np.float32), "q4_k")
    with pytest.raises(ValueError, match="only for quantize_model"):
        sb.QtRule(weight_qtype="q4_0")


def trained_tokenizer(kind):
    models, steps = tokenizers.models, tokenizers.pre_tokenizers
    if kind == "pieces":
        core = tokenizers.Tokenizer(
            models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True)
        )
        core.pre_tokenizer = steps.Metaspace()
        special = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
        core.train_from_iterator(
            SENTENCES, tokenizers.trainers.BpeTrainer(vocab_size=380, special_tokens=special)
        )
        stored = json.loads(core.to_str())["model"]
        return transformers.LlamaTokenizer(
            stored["vocab"], [*map(tuple, stored["merges"])], legacy=True, add_bos_token=True
        )
    core = tokenizers.Tokenizer(models.BPE())
    core.pre_tokenizer = steps.Sequence([steps.Digits(True), steps.ByteLevel(False)])
    core.decoder = tokenizers.decoders.ByteLevel()
    core.train_from_iterator(
        TEXTS,
        tokenizers.trainers.BpeTrainer(vocab_size=380, initial_alphabet=steps.ByteLevel.alphabet()),
    )
    if kind == "digits":
        return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>")
    stored = json.loads(core.to_str())["model"]
    return transformers.Qwen2Tokenizer(stored["vocab"], [*map(tuple, stored["merges"])])


@pytest.mark.parametrize(
    ("kind", "name"), [("pieces", "default"), ("digits", "smollm"), ("qwen", "qwen2")]
)
def test_the_tokenizer_is_kept(tmp_path, kind, name):
    families.save("llama", source := tmp_path / "float", changes={"vocab_size": 400})
    (peer := trained_tokenizer(kind)).save_pretrained(source)
    sb.quantize_model(source, path := tmp_path / "model.gguf")
    assert gguf.GGUFReader(path).fields["tokenizer.ggml.pre"].contents() == name
    ours = load_tokenizer(open_model(path))
    for text in (text.strip() for text in TEXTS):
        assert (ids := ours.encode(text).ids) == peer(text).input_ids
        assert ours.decode(ids) == peer.decode(ids, skip_special_tokens=True)


def test_added_tokens_and_further_ends_are_written_as_llama_cpp_expects(tmp_path):
    peer = trained_tokenizer("pieces")
    peer.add_tokens(["▁▁▁▁"])
    peer.add_special_tokens({"pad_token": "<|endoftext|>"})
    peer.add_tokens([tokenizers.AddedToken("<|user|>", rstrip=True, special=True), "<no row>"])
    families.save("phi3", source := tmp_path / "float", changes={"vocab_size": len(peer) - 1})
    peer.save_pretrained(source)
    (source / "generation_config.json").write_text('{"eos_token_id": [2, 300]}')
    sb.quantize_model(source, path := tmp_path / "model.gguf")
    fields = {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}
    assert fields["tokenizer.ggml.tokens"][-3:] == ["    ", "<|endoftext|>", "<|user|>"]
    assert (fields["general.name"], fields["phi3.context_length"]) == ("phi3", 80)
    assert fields["tokenizer.ggml.eot_token_id"] == 300


def test_a_head_is_written_if_llama_cpp_looks_for_one(tmp_path):
    families.save("olmo2", tmp_path / "tied", changes={"tie_word_embeddings": True})
    sb.quantize_model(tmp_path / "tied", path := tmp_path / "model.gguf")
    assert "output.weight" in [tensor.name for tensor in gguf.GGUFReader(path).tensors]
    families.save("gemma2", tmp_path / "untied", changes={"tie_word_embeddings": False})
    with pytest.raises(sb.ModelError, match="one tensor for its table and its head"):
        sb.quantize_model(tmp_path / "untied", path)


def test_the_settings_have_the_size_of_the_table_which_transformers_needs():
    assert open_model(ROOT / "tests/data/decoder-v1.gguf").config()["vocab_size"] == 257


def test_a_file_is_timed_on_made_up_inputs():
    done = samebits("bench", ROOT / "tests/data/decoder-v1.gguf", "--seconds", "0", "--json")
    assert json.loads(done.stdout)["inputs"]["past_key_values.0.key"][2] == 0


@pytest.mark.parametrize(
    ("name", "digest"),
    [("decoder-v1.gguf", "f36dbdb6ad22e6ff"), ("compressed-v1", "b4e31890558a0305")],
)
def test_what_a_release_wrote_for_another_engine_gives_the_same_bytes(name, digest):
    actual = logits(sb.Session(ROOT / "tests/data" / name))
    assert hashlib.sha256(actual.tobytes()).hexdigest()[:16] == digest


def test_the_commands_take_and_give_gguf(tmp_path):
    families.save("llama", tmp_path / "float")
    done = samebits(
        "quantize",
        tmp_path / "float",
        "-o",
        path := tmp_path / "a.gguf",
        "--weights",
        "q4_k_m",
        "--cures",
        "none",
    )
    assert "q5_0" in done.stdout
    expected = sb.Generator(path).generate("a", max_tokens=5)
    sb.quantize_model(path, tmp_path / "onnx")
    assert sb.Generator(tmp_path / "onnx").generate("a", max_tokens=5) == expected
    assert sb.compare(tmp_path / "float", path).layers[1].weights == "q5_0"
    path.write_bytes(path.read_bytes()[:-100])
    assert_one_message(samebits("generate", path, "a"), "cut short")


def test_a_file_that_is_cut_anywhere_is_refused(tmp_path):
    write_llama(path := tmp_path / "model.gguf", "Q4_0")
    whole = path.read_bytes()
    for size in [*range(0, 1100, 7), len(whole) // 2, len(whole) - 1]:
        path.write_bytes(whole[:size])
        with pytest.raises(sb.ModelError, match=r"cut short|starts with"):
            sb.Session(path)


@pytest.mark.parametrize(
    ("after", "skipped", "value", "message"),
    [
        (b"GGUF", 0, struct.pack("<I", 1), "version is 1"),
        (b"GGUF", 4, struct.pack("<Q", 2**60), "a list of 1152921504606846976 tensors"),
        (b"GGUF", 20, struct.pack("<Q", 2**40), "a string at byte 32"),
        (b"token_embd.weight", 0, struct.pack("<I", 9), "9 axes"),
        (b"token_embd.weight", 4, struct.pack("<Q", 255), "whole blocks of 32"),
        (b"token_embd.weight", 12, struct.pack("<Q", 2**50), "cut short"),
        (b"token_embd.weight", 20, struct.pack("<I", 10), "type Q2_K; samebits reads F32, .*MXFP4"),
        (b"token_embd.weight", 24, struct.pack("<Q", 32), "overlaps"),
        (b"llama.block_count", 4, struct.pack("<I", 2), "no float tensor 'model.layers.1"),
    ],
)
def test_counts_and_offsets_that_disagree_are_refused(tmp_path, after, skipped, value, message):
    write_llama(path := tmp_path / "model.gguf", "Q4_0")
    stored = bytearray(path.read_bytes())
    place = stored.index(after) + len(after) + skipped
    stored[place : place + len(value)] = value
    path.write_bytes(stored)
    with pytest.raises(sb.ModelError, match=message):
        sb.Session(path)


def test_what_samebits_would_compute_differently_is_refused(tmp_path):
    path = tmp_path / "model.gguf"
    for options, message in [
        ({"architecture": "mamba"}, "is 'mamba'; it must be one of gemma2, .*llama"),
        ({"extra": ["blk.0.attn_sinks"]}, "attn_sinks.*no such tensor"),
        ({"extra": ["blk.0.attn_q_norm"]}, "do not use, such as .*q_norm"),
    ]:
        write_llama(path, "Q4_0", **options)
        with pytest.raises(sb.ModelError, match=message):
            sb.Session(path)
    write_llama(path, "Q4_0")
    stored, tensor = bytearray(path.read_bytes()), gguf.GGUFReader(path).tensors[4]
    stored[tensor.data_offset + 1] = 0x7E
    path.write_bytes(stored)
    with pytest.raises(sb.Error, match=r"o_proj.*infinity or NaN"):
        sb.Session(path)

"""Each family of language models against transformers, and against itself in the engine."""

import json

import numpy as np
import onnx
import pytest
import transformers

import families
import samebits as sb
from families import DECODERS, IDS, SHORT_CONTEXT, assert_close, change_config, logits, peer_logits
from samebits import _core
from samebits.models.resolve import open_model
from support import DATA, assert_same_bytes, peer_run


def log_softmax(rows):
    rows = rows.astype(np.float64) - rows.max(-1, keepdims=True)
    return rows - np.log(np.exp(rows).sum(-1, keepdims=True))


@pytest.mark.parametrize("name", DECODERS)
def test_logits_equal_transformers_and_do_not_depend_on_the_pieces(tmp_path, caplog, name):
    peer, session = families.save(name, tmp_path), sb.Session(tmp_path, threads=1)
    assert_close(logits(session, IDS[:, :30]), peer_logits(peer, IDS[:, :30]))
    assert_close(whole := logits(session), peer_logits(peer))
    generator = sb.Generator(tmp_path, threads=2)
    assert generator._core.takes_batches and generator.context_length == 300
    state, pieces = _core.DecoderState(), np.split(IDS[0], [67, 68, 131, 148, 149])
    fed = [generator._core.feed(state, piece.tolist(), len(piece)) for piece in pieces]
    assert_same_bytes(np.concatenate(fed), whole)
    assert "has no use for" not in caplog.text


@pytest.mark.parametrize(
    "name", ["gemma2", "gemma3", "phi3-long", "smollm3", "olmo2", "mixtral", "qwen3-moe"]
)
def test_the_keys_as_published_and_their_defaults(tmp_path, name):
    """transformers saves every key, and in its newest spelling."""
    families.save(name, tmp_path)
    family, settings = DECODERS[name]
    (tmp_path / "config.json").write_text(json.dumps(settings | {"model_type": family}))
    peer = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    assert_close(logits(sb.Session(tmp_path, threads=1)), peer_logits(peer))


def test_gemma3_with_images_is_read_as_its_text_model(tmp_path, caplog):
    vision = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    config = transformers.Gemma3Config(
        text_config=dict(DECODERS["gemma3-1b"][1]), vision_config=vision
    )
    peer = transformers.Gemma3ForConditionalGeneration(config).eval()
    peer.save_pretrained(tmp_path)
    assert_close(logits(sb.Session(tmp_path, threads=1)), peer_logits(peer))
    assert "has no use for" not in caplog.text


@pytest.mark.parametrize("name", ["gemma2", "gemma3", "phi4-mini", "granite"])
def test_a_written_file_is_standard_and_keeps_its_whole_context(tmp_path, name):
    families.save(name, tmp_path / "float")
    out = tmp_path / "out"
    assert (
        sb.quantize_model(tmp_path / "float", out, activations="float", cures="none").kl_mean < 0.01
    )
    open_model(tmp_path / "float").graph().write(path := tmp_path / "float.onnx")
    floats = sb.Session(path, threads=1)
    assert_close(peer_run(path, families.feeds_for(floats))[0][0], logits(floats))
    session, generator = sb.Session(out, threads=1), sb.Generator(out, threads=1)
    assert generator.context_length == 300 and generator._core.takes_batches
    assert_same_bytes(
        generator._core.feed(_core.DecoderState(), IDS[0].tolist(), 150), logits(session)
    )


def test_a_file_that_lacks_its_configurations_window_ends_there(tmp_path):
    families.save("mistral", tmp_path / "float", changes={"sliding_window": None})
    sb.quantize_model(tmp_path / "float", out := tmp_path / "out", cures="none")
    change_config(out, sliding_window=7)
    assert sb.Generator(out, threads=1).context_length == 7


def test_a_window_and_an_int8_cache_give_a_sessions_bytes(tmp_path):
    families.save("gemma2", tmp_path / "float")
    sb.quantize_model(tmp_path / "float", out := tmp_path / "out", cures="none", cache="int8")
    decoder, state = sb.Generator(out, threads=2)._core, _core.DecoderState()
    fed = [decoder.feed(state, x.tolist(), len(x)) for x in np.split(IDS[0], [75, 149])]
    assert_same_bytes(np.concatenate(fed), logits(sb.Session(out, threads=1)))


@pytest.mark.parametrize("draft", [None, "lookup", "itself"])
def test_longrope_gives_each_token_the_logits_of_the_text_before_it(tmp_path, draft):
    peer = families.save("phi3-long", tmp_path)
    prompts = [IDS[0, :count].tolist() for count in (SHORT_CONTEXT - 5, SHORT_CONTEXT, 70, 20)]
    generator = sb.Generator(tmp_path, draft=tmp_path if draft == "itself" else draft, threads=1)
    options = {"max_tokens": 12, "logprobs": 0, "logit_bias": {256: -100}}
    for prompt, result in zip(prompts, generator.complete(prompts, **options), strict=True):
        (alone,) = sb.Generator(tmp_path, threads=1).complete([prompt], **options)
        assert (alone.tokens, alone.logprobs) == (result.tokens, result.logprobs)
        text = prompt + result.tokens
        rows = [
            peer_logits(peer, np.array([text[:end]]))[-1] for end in range(len(prompt), len(text))
        ]
        expected = log_softmax(np.stack(rows))[np.arange(12), result.tokens]
        np.testing.assert_allclose(generator.score(prompt, result.tokens), expected, atol=1e-3)
        assert generator.verify(prompt, result.tokens, logit_bias={256: -100})


def edited_decoder(name, changed_op, change):
    """A stored file, in which a node's result is also true where `change`'s new one is."""
    model = onnx.load(DATA / name)
    nodes = [*model.graph.node]

    def add(op, *inputs, domain=""):
        names = [x if isinstance(x, str) else f"number_{x}" for x in inputs]
        model.graph.initializer.extend(
            onnx.numpy_helper.from_array(np.array(x), name)
            for x, name in zip(inputs, names, strict=True)
            if x != name
        )
        nodes.append(onnx.helper.make_node(op, names, [f"new_{len(nodes)}"], domain=domain))
        return nodes[-1].output[0]

    changed = next(node for node in nodes if node.op_type == changed_op)
    after = nodes[nodes.index(changed) + 1 :]
    del nodes[-len(after) :]
    output, changed.output[0] = changed.output[0], "old"
    other = change(nodes, changed, add)
    nodes += [onnx.helper.make_node("Or", ["old", other], [output]), *after]
    model.graph.CopyFrom(
        onnx.helper.make_graph(
            nodes, "edited", model.graph.input, model.graph.output, model.graph.initializer
        )
    )
    return model


def test_a_window_with_exceptions_is_not_taken_for_a_plain_one(tmp_path):
    def some_see_all(nodes, node, add):
        queries = next(own for own in nodes if node.input[1] in own.output).input[0]
        return add("Equal", add("Mod", queries, 64), 40)

    model = edited_decoder("decoder-capped-v1.onnx", "Greater", some_see_all)
    onnx.save(model, path := tmp_path / "edited.onnx")
    decoder, ids = _core.Decoder(_core.Graph.read(path), "", 256, 1, None), IDS % 32
    actual = decoder.feed(_core.DecoderState(), ids[0].tolist(), ids.size)
    assert_same_bytes(actual, logits(sb.Session(path), ids))


def test_with_several_short_contexts_the_first_is_the_end(tmp_path):
    def later(_, node, add):
        return add(node.op_type, node.input[0], 200, domain=node.domain)

    onnx.save(
        edited_decoder("decoder-long-v1.onnx", "IsLongContext", later), path := tmp_path / "e.onnx"
    )
    assert _core.Decoder(_core.Graph.read(path), "", 256, 1, None).context_length == 12


def test_an_unknown_family_is_refused_with_those_that_work(tmp_path):
    families.save("olmo2", tmp_path)
    change_config(tmp_path, model_type="rwkv", architectures=["RwkvForCausalLM"])
    with pytest.raises(sb.ModelError, match=r"model_type is 'rwkv'; it must be one of .*gemma2"):
        sb.Generator(tmp_path)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gemma2", {"attn_logit_softcapping": -1}, "attn_logit_softcapping is -1"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention is True"),
        ("phi3", {"rope_scaling": {"type": "su", "short_factor": [1]}}, "a list of 8 positive"),
        ("smollm3", {"no_rope_layers": [1]}, "for each of 4 layers"),
        ("mixtral", {"num_experts_per_tok": 5}, "at most the 4 experts"),
        ("mixtral", {"num_local_experts": 2**30}, "has 4 experts"),
        ("granite", {"num_hidden_layers": 2**30}, "at most 4096"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, name, changes, message):
    families.save(name, tmp_path)
    change_config(tmp_path, **changes)
    with pytest.raises(sb.ModelError, match=message):
        sb.Session(tmp_path)

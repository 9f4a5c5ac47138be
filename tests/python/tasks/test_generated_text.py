"""Decoding, stop texts and end tokens, against transformers."""

import json
import random
import shutil

import pytest
import tokenizers
import torch
import transformers
from tokenizers import decoders as steps

import decoders
import samebits as sb
from samebits.tasks.generated_text import Detokenizer, TextStream

WORDS = ["a", "b", " a", " b", " ", "\n", "é", "海", "🦆", "\ufffd", "<|turn|>", "<think>"]


def with_byte_fallback(*decoder):
    names = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "▁b"]
    vocabulary = {name: index for index, name in enumerate(names)}
    merges = [("▁", "a"), ("▁", "b")]
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
    core.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    core.decoder = steps.Sequence(list(decoder))
    return core


def with_byte_level():
    """Its longer tokens begin and end inside characters."""
    core = decoders.tokenizer().backend_tokenizer
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=264,
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(["é海é海é海 a b", "海é🦆"], trainer)
    return core


CORES = {
    "byte fallback": lambda: with_byte_fallback(
        steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)
    ),
    "metaspace": lambda: with_byte_fallback(steps.Metaspace(), steps.ByteFallback()),
    "byte level": with_byte_level,
}


@pytest.fixture(scope="module", params=CORES)
def peer(request):
    core = CORES[request.param]()
    core.add_special_tokens(["<|turn|>"])
    core.add_tokens(["<think>"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)


def pieces_of(peer, prompt, tokens, stops=()):
    stream, pieces = TextStream(Detokenizer(peer.backend_tokenizer), peer.encode(prompt), stops), []
    for token in tokens:
        pieces.append(stream.push(token))
        if stream.is_stopped:
            break
    return list(filter(None, [*pieces, stream.flush()]))


def continuation(peer, tokens, skip_special_tokens=True):
    """Decoded after a word, which keeps a first space."""
    return peer.decode([*peer.encode("a"), *tokens], skip_special_tokens=skip_special_tokens)[1:]


def some_text(rng, most):
    return "".join(rng.choices(WORDS, k=rng.randint(1, most)))


def test_the_pieces_add_up_to_transformers_text(peer):
    rng = random.Random(0)
    for _ in range(400):
        prompt, tokens = rng.choice("a🦆") + some_text(rng, 6), peer.encode(some_text(rng, 8))
        for _ in range(rng.randrange(3)):  # any id, also one that the tokenizer lacks
            tokens.insert(rng.randint(0, len(tokens)), rng.randrange(len(peer) + 30))
        tokens = tokens[: rng.randint(1, 20)]
        pieces = pieces_of(peer, prompt, tokens)
        assert "".join(pieces) == continuation(peer, tokens)


def test_only_the_start_of_the_whole_text_loses_its_space(peer):
    tokens = peer.encode(" a b")
    assert "".join(pieces_of(peer, "<|turn|>", tokens)) == peer.decode(tokens)
    assert "".join(pieces_of(peer, "b" + "<|turn|>" * 9, tokens)) == " a b"


def test_text_ends_at_the_token_that_completes_a_stop(peer):
    rng = random.Random(1)
    for _ in range(200):
        words = rng.choices([word for word in WORDS if word != "\ufffd"], k=8)
        tokens, first = peer.encode("".join(words)), rng.randrange(8)
        stop = "".join(words[first : first + rng.randint(1, 3)])
        count, spelled = next(
            (count, spelled)
            for count in range(len(tokens) + 1)
            for is_skipped in (False, True)
            if stop in (spelled := continuation(peer, tokens[:count], is_skipped))
        )
        rest = iter(tokens)
        text = "".join(pieces_of(peer, "a", rest, ["never", stop]))
        assert text == spelled.partition(stop)[0].replace("<|turn|>", "")
        assert list(rest) == tokens[count:]


def test_text_is_held_only_while_it_may_begin_a_stop(peer):
    tokens = [
        token for word in ("a", "b", "b", "a", "<|turn|>", "a") for token in peer.encode(word)
    ]
    assert pieces_of(peer, "a", tokens) == ["a", "b", "b", "a", "a"]
    assert pieces_of(peer, "a", tokens, ["aba"]) == ["abb", "a", "a"]
    assert pieces_of(peer, "a", tokens, ["a<|tu"]) == ["ab", "b"]
    assert pieces_of(peer, "a", tokens, ["turn"]) == ["a", "b", "b", "a"]


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    """Its folder, and the tokens that it writes if nothing ends them."""
    folder = tmp_path_factory.mktemp("gpt2")
    prompt = torch.tensor([decoders.tokenizer().encode("ok")])
    written = decoders.save("gpt2", folder).generate(prompt, max_new_tokens=24)[0, 2:].tolist()
    return folder, written


def name_ends(folder, in_generation_config, in_config, in_tokenizer):
    name = decoders.tokenizer().convert_ids_to_tokens(in_tokenizer)
    for file, change in [
        ("config.json", {"eos_token_id": in_config}),
        ("tokenizer_config.json", {"eos_token": name}),
    ]:
        (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | change))
    (folder / "generation_config.json").unlink(missing_ok=True)
    if in_generation_config is not None:
        (folder / "generation_config.json").write_text(json.dumps(in_generation_config))


def test_text_ends_at_the_ids_that_transformers_takes(gpt2):
    folder, written = gpt2
    second, third, fourth = list(dict.fromkeys(written))[2:5]
    texts = set()
    for own in [{"eos_token_id": fourth}, {"eos_token_id": [fourth, third]}, None]:
        name_ends(folder, own, second, 256)
        peer = transformers.AutoModelForCausalLM.from_pretrained(folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        theirs = peer.generate(torch.tensor([tokenizer.encode("ok")]), max_new_tokens=24)
        texts.add(text := sb.Generator(folder).generate("ok", 24))
        assert text == tokenizer.decode(theirs[0, 2:-1], skip_special_tokens=True)
    assert len(texts) == 3


def test_a_special_token_that_any_file_names_ends_the_text(gpt2, tmp_path):
    folder, written = shutil.copytree(gpt2[0], tmp_path / "copy"), gpt2[1]
    end = list(dict.fromkeys(written))[2]
    expected = decoders.tokenizer().decode(written[: written.index(end)])
    name_ends(folder, {"eos_token_id": 256}, 256, end)
    messages, variables = [{"role": "user", "content": ""}], {"chat_template": "{{ 'ok' }}"}
    assert sb.Generator(folder).generate(messages, template_variables=variables) == expected
    assert sb.Generator(folder).generate("ok") == expected
    name_ends(folder, {}, None, end)
    assert sb.Generator(folder).generate("ok") == expected
    name_ends(folder, {"eos_token_id": 256}, end, 256)
    special = {"pad_token": decoders.tokenizer().convert_ids_to_tokens(end)}
    (folder / "tokenizer_config.json").write_text(json.dumps(special))
    assert sb.Generator(folder).generate("ok") == expected


def test_settings_that_are_wrong_or_not_applied_are_named(gpt2, caplog):
    folder, _ = gpt2
    name_ends(folder, {"repetition_penalty": 1.1, "num_beams": 1, "temperature": 0.6}, 256, 256)
    generator = sb.Generator(folder)
    assert generator.generate("ok", 2) == generator.generate("ok", 2)
    assert caplog.messages == ["repetition_penalty in generation_config.json is not applied"]
    for wrong in ("</s>", [2, None], True, {}):
        name_ends(folder, {"eos_token_id": wrong}, 256, 256)
        with pytest.raises(sb.ModelError, match=r"in generation_config\.json, eos_token_id is"):
            sb.Generator(folder)

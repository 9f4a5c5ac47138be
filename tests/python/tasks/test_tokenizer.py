"""Tokenizers' files, varied at random, give the tokens that transformers gives."""

import json
import random

import pytest
import sentence_transformers
import transformers
from tokenizers import AddedToken, normalizers, pre_tokenizers

import decoders
import samebits as sb
import tiny
import vocabularies
from samebits.data.tokenizer import TextEncoder, classes, load_tokenizer, special_tokens
from samebits.models.model import Model
from samebits.runtime.session import Port
from samebits.tasks.generated_text import Detokenizer, TextStream

TEXTS = [
    "The Ferry leaves at 12345, café ΟΔΟΣ 日本 😀 cafe\u0301.",
    "  the  ferry's \n\n  123\tX ``aaaaaaaaaaa'' ",
    "the <s>the </s> the <mask> the [SEP] [MASK] the[CLS] <pad> <unk> <|endoftext|> the",
    "the <new> the<new>the <NEW> <more> the <extra_id_7> <s>NOTUSED <image> the",
    "",
]
OPTIONS = {
    "add_bos_token": [True, False],
    "add_eos_token": [True, False],
    "add_prefix_space": [True, False, None],
    "do_lower_case": [True, False],
    "extra_ids": [0, 3, 10],
    "keep_accents": [True, False],
    "legacy": [True, False, None],
    "split_by_punct": [True, False],
    "split_special_tokens": [True, False],
    "strip_accents": [True, False, None],
    "tokenize_chinese_chars": [True, False],
    "truncation_side": ["left", "right"],
    "bos_token": ["<s>", "[CLS]", "<new>"],
    "eos_token": ["</s>", "[SEP]", "<more>"],
    "cls_token": ["<s>", "[CLS]"],
    "sep_token": ["</s>", "[SEP]"],
    "pad_token": ["<pad>", "<new>", None],
    "mask_token": ["<mask>", {"__type": "AddedToken", "content": "<mask>", "lstrip": True}],
    "image_token": ["<image>"],
    "additional_special_tokens": [["<more>", "<new>"], []],
    "extra_special_tokens": [["<more>"], {"image_token": "<image>"}, {}],
}
MAP_OPTIONS = {
    "eos_token": ["<new>", {"content": "</s>", "rstrip": True, "normalized": False}],
    "mask_token": ["[MASK]", {"content": "<mask>", "lstrip": True, "normalized": True}],
    "additional_special_tokens": [["<image>"], ["<more>"]],
}
PORTS = [Port(name, "int64", ("b", "t")) for name in ("input_ids", "attention_mask")]


def some_of(options, rng, share=0.2):
    return {key: rng.choice(values) for key, values in options.items() if rng.random() < share}


def vocabulary_for(name):
    if name == "Llama":
        return vocabularies.byte_fallback()
    makers = {"WordPiece": "word_pieces", "BPE": "byte_pairs", "Unigram": "unigram"}
    core = getattr(vocabularies, makers[classes.CLASSES[name].model])()
    if name == "GPT2":  # with more steps than one, samebits keeps them all
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    return core


def write(folder, files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return Model(folder, folder)


def write_varied(folder, name, rng):
    core = vocabulary_for(name)

    def added(text, special):
        flags = dict.fromkeys(("lstrip", "rstrip", "single_word", "normalized"), (True, False))
        return AddedToken(text, special=special, **some_of(flags, rng))

    core.add_tokens([added(text, True) for text in vocabularies.SPECIAL if rng.random() < 0.7])
    core.add_tokens([added("<new>", rng.random() < 0.5)] * rng.randrange(2))
    if rng.random() < 0.2:
        core.enable_truncation(5, direction=rng.choice(["left", "right"]))
        core.enable_padding(length=40, pad_token="<pad>")
    stored = json.loads(core.to_str())
    stated = rng.choice([f"{name}Tokenizer", f"{name}TokenizerFast"] * 2 + [classes.GENERIC])
    config = {"tokenizer_class": stated, **some_of(OPTIONS, rng)}
    if core.padding:
        config.setdefault("pad_token", "<pad>")
    if stored["model"]["type"] == "BPE" and name != "Llama":  # these classes take no null
        config["add_prefix_space"] = bool(config.get("add_prefix_space"))
    files = {"config.json": {}, "tokenizer_config.json": config}
    if rng.random() < 0.5:
        listed = {t["id"]: {k: t[k] for k in t if k != "id"} for t in stored["added_tokens"]}
        config["added_tokens_decoder"] = {
            n: t | some_of({"lstrip": [True]}, rng) for n, t in listed.items()
        }
    files["special_tokens_map.json"] = some_of(MAP_OPTIONS, rng)
    if rng.random() < 0.3:
        files["added_tokens.json"] = {"<more>": core.get_vocab_size()}
    has_older_files = stated != classes.GENERIC and name != "Llama"
    if has_older_files and stored["model"]["type"] != "Unigram" and rng.random() < 0.3:
        folder.mkdir()
        core.model.save(str(folder))
    else:
        files["tokenizer.json"] = stored
    return write(folder, files)


def assert_same_tokens(model, peer, length=None):
    encoder, core = TextEncoder(model, PORTS, length), load_tokenizer(model)
    for texts in [*zip(TEXTS), TEXTS[:2], TEXTS[3:1:-1]]:
        ours = encoder.tokenize(*texts)
        cut = {"truncation": length is not None, "max_length": length}
        theirs = peer(*texts, **cut, return_token_type_ids=True)
        assert list(map(core.id_to_token, ours.ids)) == peer.convert_ids_to_tokens(theirs.input_ids)
        assert (ours.ids, ours.type_ids) == (theirs.input_ids, theirs.token_type_ids)
        assert core.decode(ours.ids) == peer.backend_tokenizer.decode(ours.ids)
    assert special_tokens(model) == peer.special_tokens_map


@pytest.mark.parametrize("name", sorted(classes.CLASSES))
def test_varied_files_give_the_tokens_of_transformers(tmp_path, name):
    for seed in range(20):
        rng = random.Random(f"{name} {seed}")
        model = write_varied(tmp_path / str(seed), name, rng)
        peer = transformers.AutoTokenizer.from_pretrained(model.folder)
        assert_same_tokens(model, peer, rng.choice([None, 11, 12]))


def test_the_class_is_chosen_as_transformers_chooses_it(tmp_path):
    usual = [*classes._USUAL_FOR.items(), *classes._FIXED_FOR.items()]
    cases = [(name, family) for name, families in usual for family in families.split()]
    for name, family in [*cases, ("Llama", "llama"), ("GPT2", "llama")]:
        stored = json.loads(vocabulary_for(name if name in classes.CLASSES else "Llama").to_str())
        rival = {"BPE": "Llama", "WordPiece": "MPNet", "Unigram": "XLMRoberta"}
        for stated in ({}, {"tokenizer_class": rival[stored["model"]["type"]] + "TokenizerFast"}):
            files = {"config.json": {"model_type": family}, "tokenizer_config.json": stated}
            model = write(tmp_path, files | {"tokenizer.json": stored})
            # A bare configuration spares the import of each family's module.
            config = transformers.PreTrainedConfig()
            config.model_type = family
            peer = transformers.AutoTokenizer.from_pretrained(
                tmp_path, config=config if stated else None
            )
            ids = TextEncoder(model, PORTS, None).tokenize(" ".join(TEXTS)).ids
            assert ids == peer(" ".join(TEXTS)).input_ids, (family, stated)


def test_steps_that_a_class_would_lose_are_kept(tmp_path):
    cased = vocabularies.word_pieces()
    cased.normalizer = normalizers.BertNormalizer(lowercase=False)
    like_smollm2 = {"tokenizer_config.json": {"tokenizer_class": "GPT2Tokenizer"}}
    for family, core, files in [
        ("bert", cased, {}),
        ("llama", vocabularies.byte_pairs(), like_smollm2),
    ]:
        core.add_special_tokens(vocabularies.SPECIAL)
        stored = {
            "config.json": {"model_type": family},
            "tokenizer.json": json.loads(core.to_str()),
        }
        encoder = TextEncoder(write(tmp_path / family, stored | files), PORTS, None)
        for text in TEXTS:
            assert encoder.tokenize(text).ids == core.encode(text).ids


@pytest.mark.parametrize(
    "settings",
    [
        {"do_lower_case": True},
        {"max_seq_length": 9},
        {"max_seq_length": 9, "tokenizer_args": {"model_max_length": 7, "truncation_side": "left"}},
        {"processor_kwargs": {"do_lower_case": True, "strip_accents": False}},
    ],
)
def test_sentence_transformers_settings_change_the_tokens_as_they_do_there(tmp_path, settings):
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=99, num_hidden_layers=1, **sizes)
    transformers.BertModel(config).save_pretrained(tmp_path)
    module = {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}
    files = {
        "tokenizer.json": json.loads(vocabularies.word_pieces().to_str()),
        "tokenizer_config.json": {"do_lower_case": False},
        "sentence_bert_config.json": settings,
        "modules.json": [module],
    }
    encoder = TextEncoder(write(tmp_path, files), PORTS, None)
    peer = sentence_transformers.SentenceTransformer(str(tmp_path), device="cpu")
    for text in TEXTS:
        assert encoder.tokenize(text).ids == peer.preprocess([text])["input_ids"][0].tolist()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"fast_tokenizer_files": ["tokenizer.4.0.json"]}, "fast_tokenizer_files is"),
        ({"tokenizer_class": "FunnelTokenizer", "do_lower_case": False}, "do_lower_case is False"),
        ({"tokenizer_class": "BertTokenizer", "cls_token": None}, "cls_token is None"),
        ({"tokenizer_class": "BertTokenizer", "do_lower_case": "no"}, "do_lower_case is 'no'"),
        ({"added_tokens_decoder": {"one": {"content": "a"}}}, "the key 'one'"),
        ({"truncation_side": "middle"}, "truncation_side is 'middle'"),
        ({"model_max_length": 2}, "limit a text to 2 tokens"),
    ],
)
def test_settings_that_are_wrong_or_not_implemented_are_refused_by_name(tmp_path, config, message):
    stored = json.loads(vocabularies.word_pieces().to_str())
    model = write(tmp_path, {"tokenizer.json": stored, "tokenizer_config.json": config})
    with pytest.raises(sb.ModelError, match=message):
        TextEncoder(model, PORTS, None)


def test_an_empty_file_of_merges_is_refused(tmp_path):
    vocabularies.byte_pairs().model.save(str(tmp_path))
    (tmp_path / "merges.txt").write_text("")
    with pytest.raises(sb.ModelError, match=r"merges\.txt' is empty"):
        load_tokenizer(write(tmp_path, {"config.json": {"model_type": "gpt2"}}))


def test_a_sentencepiece_model_alone_is_refused_with_advice(tmp_path):
    (tiny.encoder(tmp_path) / "tokenizer.json").rename(tmp_path / "spiece.model")
    with pytest.raises(sb.ModelError, match=r"from spiece\.model.*save_pretrained"):
        sb.Embedder(tmp_path)


def test_a_quantized_model_keeps_a_tokenizer_that_has_only_the_older_files(tmp_path):
    decoders.save("gpt2", source := tmp_path / "float")
    decoders.tokenizer().backend_tokenizer.model.save(str(source))
    (source / "tokenizer.json").unlink()
    write(source, {"tokenizer_config.json": {}, "added_tokens.json": {"<end>": 256}})
    sb.quantize_model(source, tmp_path / "int8")
    wanted = transformers.AutoTokenizer.from_pretrained(source)("Hi<end>").input_ids
    assert sb.Generator(tmp_path / "int8")._prompts.encode("Hi<end>", {}) == wanted


def damage(value, rng):
    """Replaces or removes one part, at any depth."""
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if isinstance(value[key], dict | list) and value[key] and rng.random() < 0.8:
        damage(value[key], rng)
    elif rng.random() < 0.2:
        del value[key]
    else:
        value[key] = rng.choice(
            [None, True, 0, -1, 2**32 - 1, 2**70, 0.5, "", "?", "\ud800", [], [1], {}]
        )


def try_damaged(folder, rng):
    """Whether the files were refused."""
    model = write_varied(folder, rng.choice(sorted(classes.CLASSES)), rng)
    path = rng.choice(
        sorted(folder.glob("*token*.json")) + sorted(folder.glob("tokenizer.json")) * 3
    )
    if content := json.loads(path.read_text()):
        damage(content, rng)
    write(folder, {path.name: content})
    try:
        encoder = TextEncoder(model, PORTS, None)
        ids = encoder.tokenize(*TEXTS[:2]).ids + encoder.tokenize(TEXTS[2]).ids
        "".join(map(TextStream(Detokenizer(load_tokenizer(model)), ids[:2], []).push, ids[2:9]))
    except sb.ModelError:
        return True
    return False


def test_a_panic_that_no_check_foresees_is_a_model_error_too(tmp_path):
    stored = json.loads(vocabularies.word_pieces().to_str())
    stored["decoder"] = {"type": "Strip", "content": "a", "start": 2, "stop": 2}
    core = load_tokenizer(write(tmp_path, {"tokenizer.json": stored}))
    with pytest.raises(sb.ModelError, match="cannot decode tokens"):
        TextStream(Detokenizer(core), [], []).push(core.token_to_id("a"))


def test_damaged_files_give_a_model_error_and_no_panic(tmp_path, capfd):
    refused = [try_damaged(tmp_path / str(seed), random.Random(seed)) for seed in range(200)]
    assert 50 < sum(refused) < 200
    assert "panicked" not in capfd.readouterr().err

"""A long text is tokenized piece by piece, and gets the tokens that it would get whole."""

import itertools
import json
import random

import pytest
from tokenizers import AddedToken

import vocabularies
from samebits.data.tokenizer import PiecewiseTokenizer, TextEncoder
from samebits.models.model import Model
from samebits.runtime.session import Port

KINDS = ("word_pieces", "byte_pairs", "byte_fallback", "unigram")
PARTS = [*vocabularies.WORDS, *"  \n\t.aa1日😀X\u0301\0", "ab", "<mask>", "</s>", "the ", " ferry"]
PORTS = [Port(name, "int64", ("b", "t")) for name in ("input_ids", "attention_mask")]


def tokenizer(kind):
    core = getattr(vocabularies, kind)()
    core.add_special_tokens([AddedToken("<mask>", lstrip=True), AddedToken("</s>", rstrip=True)])
    return core


def long_text(rng, size):
    """Words, and runs of one thing, some of which are longer than a window."""
    text = ""
    while len(text) < size:
        if rng.random() < 0.6:
            text += "".join(rng.choices(PARTS, k=rng.choice([1, 30, 900])))
        elif rng.random() < 0.3:
            text += "".join(rng.choices(["a", "ab"], k=rng.choice([30, 5000])))
        else:
            text += rng.choice(PARTS) * rng.randrange(rng.choice([200, 3000, 9000]))
    return text


@pytest.mark.parametrize("kind", KINDS)
def test_pieces_add_up_to_the_whole(kind):
    core = tokenizer(kind)
    ours = PiecewiseTokenizer(core)
    for seed in range(6):
        text = long_text(random.Random(seed), 20_000)
        whole = core.encode(text, add_special_tokens=False).ids
        assert list(ours.ids(text)) == whole
        assert (ours.first(text, 500), ours.last(text, 500)) == (whole[:500], whole[-500:])


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_long_pair_is_cut_as_the_library_cuts_it(tmp_path, side):
    core = tokenizer("word_pieces")
    core.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"truncation_side": side}))
    words = random.Random(0).choices(["the", "ferry", "leaves", "12", "Xy"], k=90)
    texts = [
        " ".join(words[count : 2 * count]) for count in (0, 2, 5, 6, 9, 10, 11, 12, 13, 30, 40)
    ]
    for length in (13, 14):
        encoder = TextEncoder(Model(tmp_path, tmp_path), PORTS, length)
        core.enable_truncation(length, direction=side)
        for pair in itertools.product(texts, repeat=2):
            assert encoder.tokenize(*pair).ids == core.encode(*pair).ids, pair


class Watched:
    """Notes the length of each text that the library is given, which decides time and memory."""

    def __init__(self, core):
        self.core, self.lengths = core, []

    def __getattr__(self, name):
        return getattr(self.core, name)

    def encode(self, text, **options):
        self.lengths.append(len(text))
        return self.core.encode(text, **options)


@pytest.mark.parametrize("kind", KINDS)
def test_only_an_end_of_a_huge_line_is_read(kind):
    watched = Watched(tokenizer(kind))
    ours, text = PiecewiseTokenizer(watched), "the ferry leaves at 12. " * 400_000
    assert len(ours.first(text, 512)) == len(ours.last(text, 512)) == 512
    assert sum(watched.lengths) < 50_000


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("part", ["a", " ", "\0"])
def test_no_call_of_the_library_is_long_enough_to_delay_an_interrupt(kind, part):
    core = tokenizer(kind)
    watched, text = Watched(core), part * (270_000 // len(part))
    ids = PiecewiseTokenizer(watched).first(text, 512)
    assert max(watched.lengths) <= 2**18
    if kind == "unigram":  # a run's length decides its first tokens, so a thread reads all of it
        assert ids == core.encode(text, add_special_tokens=False).ids[:512]


def test_a_huge_word_of_random_letters_is_not_read_whole():
    core = tokenizer("unigram")
    watched, text = Watched(core), "".join(random.Random(0).choices(["a", "ab"], k=40_000))
    whole = core.encode(text, add_special_tokens=False).ids
    assert list(PiecewiseTokenizer(watched).ids(text)) == whole
    assert max(watched.lengths) < 35_000

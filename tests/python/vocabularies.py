"""Tiny tokenizers of each published kind, as the library's objects."""

import struct

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

SPECIAL = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
WORDS = ["the", "The", "ferry", "leaves", "aaaaaaaa", "abab", "12", "123", "café", "οδος", "'s"]
LETTERS = sorted({*"".join(WORDS), *'FXy<>[]/|.,"45σΟ日'})


def _merges(words):
    """Each word is joined from its left. Runs of one letter also double, as in real ones."""
    doubled = [(word[:n], word[:n]) for word in words if len(set(word)) == 1 for n in (1, 2, 4)]
    joined = [(word[:n], word[n]) for word in words for n in range(1, len(word))]
    return list(dict.fromkeys(doubled + joined))


def _numbered(*pieces):
    return {piece: index for index, piece in enumerate(dict.fromkeys([*SPECIAL, *pieces]))}


def _charsmap():
    """sentencepiece's table of replacements, a double-array trie, with one entry: X becomes y."""
    trie = [0] * 512
    trie[ord("X")] = 256 << 10 | 1 << 8 | ord("X")
    trie[256 ^ ord("X")] = 1 << 31
    return struct.pack("<513I", 4 * len(trie), *trie) + b"y\0"


def word_pieces():
    vocabulary = _numbered(*WORDS, *LETTERS, *(f"##{letter}" for letter in LETTERS), "cafe")
    core = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    core.normalizer = normalizers.BertNormalizer()
    core.pre_tokenizer, core.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    core.post_processor = processors.BertProcessing(("[SEP]", 8), ("[CLS]", 7))
    return core


def byte_pairs():
    merges = _merges([*(p + w for w in WORDS if w.isascii() for p in ("Ġ", "")), "Ġ" * 8, "Ċ" * 8])
    vocabulary = _numbered(*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges))
    core = Tokenizer(models.BPE(vocabulary, merges))
    steps = [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    core.pre_tokenizer, core.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    core.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    return core


def byte_fallback():
    """As Llama 2 published it: the whole text is one word."""
    merges = _merges([*(p + word for word in WORDS for p in ("▁", "")), "▁" * 8])
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", *LETTERS, *map("".join, merges)]
    core = Tokenizer(
        models.BPE(_numbered(*pieces), merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    )
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    core.normalizer, core.decoder = normalizers.Sequence(steps), decoders.ByteFallback()
    core.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A <s>:1 $B:1", [("<s>", 0)])
    return core


def unigram():
    pieces = _numbered("▁", *LETTERS, "aa", "aaa", *(p + w for w in WORDS for p in ("▁", "")))
    scored = [(piece, 0.0 if piece in SPECIAL else -3 - n % 7 / 8) for piece, n in pieces.items()]
    core = Tokenizer(models.Unigram(scored, 3, False))
    core.normalizer = normalizers.Precompiled(_charsmap())
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    core.post_processor = processors.TemplateProcessing("$A </s>", "$A </s> $B", [("</s>", 2)])
    return core

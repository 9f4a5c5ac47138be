"""Between GGUF's vocabulary and the tokenizer's files of a Hugging Face folder."""

import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from samebits._base.errors import ModelError
from samebits.models.config import Config

_PREFIX = "tokenizer.ggml."
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
# By the name in tokenizer_config.json.
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
# A file names one end, and llama.cpp knows the usual ends of a turn by their spelling.
_ENDS = (
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<end_of_turn>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<eos>",
)
_SPACE = "▁"

_CONTRACTIONS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _words(digits: str) -> str:
    return (
        rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
    )


def _cased_words(ending: str, digits: str) -> str:
    cased = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{cased}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


class Splitting(NamedTuple):
    """How a text is cut into words before their bytes are merged."""

    pattern: str | None = None  # None for GPT-2's
    splits_digits: bool = False
    ignores_merges: bool = False  # for a word that is a token


# By tokenizer.ggml.pre. Of those that are equal, the first is written.
_SPLITTINGS = {
    **dict.fromkeys(("gpt-2", "olmo", "mpt", "phi-2"), Splitting()),
    **dict.fromkeys(("smollm", "refact", "starcoder"), Splitting(splits_digits=True)),
    **dict.fromkeys(
        ("llama-bpe", "llama3", "llama-v3", "falcon3"),
        Splitting(_words("{1,3}"), ignores_merges=True),
    ),
    **dict.fromkeys(("dbrx", "smaug-bpe"), Splitting(_words("{1,3}"))),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), Splitting(_words(""))),
    "tekken": Splitting(_cased_words("", ""), ignores_merges=True),
    "gpt-4o": Splitting(_cased_words(f"{_CONTRACTIONS}?", "{1,3}")),
}


def _replace(old: str, new: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _list_of(own: Config, key: str, kind: type, count: int | None = None) -> list[Any]:
    values: list[Any] = own.typed(key, (list,), "a list", [])
    if count not in (None, len(values)) or not all(type(value) is kind for value in values):
        raise own.wrong(key, f"a list of {kind.__name__}" + " for each token" * bool(count))
    return values


def _byte_stages(own: Config) -> dict[str, Any]:
    name = own.choice("pre", _SPLITTINGS)
    pattern, splits_digits, ignores_merges = _SPLITTINGS[name]
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    words = {
        "type": "Split",
        "pattern": {"Regex": pattern},
        "behavior": "Isolated",
        "invert": False,
    }
    steps = [
        *[{"type": "Digits", "individual_digits": True}] * splits_digits,
        *[words] * bool(pattern),
        to_bytes | {"use_regex": not pattern},
    ]
    merges = [merge.split(" ", 1) for merge in _list_of(own, "merges", str)]
    return {
        "normalizer": {"type": "NFC"} if "qwen" in name else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": to_bytes,
        "model": {"merges": merges, "ignore_merges": ignores_merges},
    }


def _piece_stages(own: Config, tokens: list[str], kinds: list[int]) -> dict[str, Any]:
    """SentencePiece joins the two neighbours that make the piece with the highest score."""
    scores = _list_of(own, "scores", float, len(tokens))
    pieces = {token for token, kind in zip(tokens, kinds, strict=True) if kind == _NORMAL}
    ranked = (tokens[at] for at in sorted(range(len(tokens)), key=lambda at: -scores[at]))
    merges = [
        (token[:cut], token[cut:])
        for token in filter(pieces.__contains__, ranked)
        for cut in range(1, min(len(token), 256))
        if token[:cut] in pieces and token[cut:] in pieces
    ]
    has_space = own.flag("add_space_prefix", True)
    spaces = [*[{"type": "Prepend", "prepend": _SPACE}] * has_space, _replace(" ", _SPACE)]
    texts = [_replace(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    texts += [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * has_space
    unknown = tokens[kinds.index(_UNKNOWN)] if _UNKNOWN in kinds else None
    return {
        "normalizer": {"type": "Sequence", "normalizers": spaces},
        "decoder": {"type": "Sequence", "decoders": texts},
        "model": {"merges": merges, "byte_fallback": True, "fuse_unk": True, "unk_token": unknown},
    }


def _template(tokens: list[str], before: list[int], after: list[int]) -> dict[str, Any]:
    def around(text: str) -> list[Any]:
        ends = [
            [{"SpecialToken": {"id": tokens[at], "type_id": 0}} for at in own]
            for own in (before, after)
        ]
        return [*ends[0], {"Sequence": {"id": text, "type_id": 0}}, *ends[1]]

    special = {
        tokens[at]: {"id": tokens[at], "ids": [at], "tokens": [tokens[at]]} for at in before + after
    }
    return {
        "type": "TemplateProcessing",
        "single": around("A"),
        "pair": around("A") + around("B"),
        "special_tokens": special,
    }


def read_vocabulary(metadata: Config) -> dict[str, Any]:
    """The contents of the tokenizer's JSON files and generation_config.json, by their names."""
    keys = {key.removeprefix(_PREFIX): x for key, x in metadata.items() if key.startswith(_PREFIX)}
    own = Config(keys, metadata.file, _PREFIX)
    kind = own.choice("model", ("gpt2", "llama", "none", "no_vocab"), "none")
    if kind not in ("gpt2", "llama"):
        return {}
    tokens = _list_of(own, "tokens", str)
    kinds = (
        _list_of(own, "token_type", int, len(tokens))
        if "token_type" in own
        else [_NORMAL] * len(tokens)
    )

    def id_of(role: str, usual: int | None = None) -> list[int]:
        number = own.typed(f"{role}_token_id", (int,), "a token's id", usual)
        return [number] if number is not None and 0 <= number < len(tokens) else []

    is_pieces = kind == "llama"
    usual = {"unknown": 0, "bos": 1, "eos": 2} if is_pieces else {}
    ids = {role: id_of(key, usual.get(key)) for role, key in _ROLES.items()}
    stored = _piece_stages(own, tokens, kinds) if is_pieces else _byte_stages(own)
    stored["model"] |= {
        "type": "BPE",
        "vocab": {tokens[at]: at for at in reversed(range(len(tokens)))},
    }
    # Phi-3's special tokens take the spaces that follow them, which no key says.
    name = f"{metadata['general.architecture']} {metadata.text('general.name')}".lower()
    strips = is_pieces and "phi3" in name.replace("-", "")
    plain = dict.fromkeys(("single_word", "lstrip", "normalized"), False)
    stored["added_tokens"] = [
        plain
        | {
            "id": at,
            "content": token,
            "special": kind != _USER_DEFINED,
            "rstrip": strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
        }
        for at, (token, kind) in enumerate(zip(tokens, kinds, strict=True))
        if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED) and token
    ]
    adds_start = own.flag("add_bos_token", is_pieces or stored["model"]["ignore_merges"])
    stored["post_processor"] = _template(
        tokens, ids["bos"] * adds_start, ids["eos"] * own.flag("add_eos_token")
    )
    templates = {
        key.partition("chat_template.")[2] or "default": metadata.text(key)
        for key in metadata
        if f"{key}.".startswith("tokenizer.chat_template.")
    }
    spelled = [token["id"] for token in stored["added_tokens"] if token["content"] in _ENDS]
    settings: dict[str, Any] = {f"{role}_token": tokens[at[0]] for role, at in ids.items() if at}
    if templates:
        listed = [{"name": name, "template": text} for name, text in templates.items()]
        settings["chat_template"] = templates["default"] if [*templates] == ["default"] else listed
    return {
        "tokenizer.json": stored,
        "tokenizer_config.json": settings | {"tokenizer_class": "PreTrainedTokenizerFast"},
        "generation_config.json": {
            "eos_token_id": ids["eos"] + id_of("eot") + id_of("eom") + spelled
        },
    }


def _splitting_of(stored: Mapping[str, Any]) -> str:
    whole = stored["pre_tokenizer"] or {"type": None}
    steps = {step["type"]: step for step in whole.get("pretokenizers", [whole])}
    own = Splitting(
        steps["Split"]["pattern"].get("Regex") if "Split" in steps else None,
        steps.get("Digits", {}).get("individual_digits", False),
        stored["model"].get("ignore_merges", False),
    )
    names = [name for name, known in _SPLITTINGS.items() if known[:2] == own[:2]]
    is_plain = "ByteLevel" in steps and not steps["ByteLevel"]["add_prefix_space"]
    if not names or not is_plain or len(steps) < len(whole.get("pretokenizers", ())):
        raise ModelError(
            "GGUF has no name for the way in which this tokenizer splits words; samebits writes "
            f"{', '.join(_SPLITTINGS)}, and SentencePiece's"
        )
    return next((name for name in names if _SPLITTINGS[name] == own), names[0])


def written_vocabulary(
    tokenizer: Any, size: int, special: Mapping[str, str], ends: Collection[int]
) -> dict[str, Any]:
    """The metadata for a tokenizers.Tokenizer, and a table of `size`."""
    stored = json.loads(tokenizer.to_str())
    model = stored["model"]
    if model["type"] != "BPE" or max(tokenizer.get_vocab(False).values(), default=size) >= size:
        raise ModelError(
            f"the tokenizer is a {model['type']} of {tokenizer.get_vocab_size()} tokens; GGUF "
            f"needs a BPE, of at most the model's {size}"
        )
    tokens, kinds = [f"[PAD{at}]" for at in range(size)], [_UNUSED] * size
    for token, at in tokenizer.get_vocab(False).items():
        is_byte = model["byte_fallback"] and len(token) == 6 and token.startswith("<0x")
        tokens[at], kinds[at] = token, _BYTE if is_byte else _NORMAL
    # Gemma 3 1B has a token for images, and no row for it.
    additions = {at: own for at, own in tokenizer.get_added_tokens_decoder().items() if at < size}
    for at, added in additions.items():
        is_unknown = model["byte_fallback"] and added.content == model["unk_token"]
        # llama.cpp finds and prints an added token as it is spelled.
        is_spelled = model["byte_fallback"] and not added.special
        tokens[at] = added.content.replace(_SPACE, " ") if is_spelled else added.content
        kinds[at] = _UNKNOWN if is_unknown else _CONTROL if added.special else _USER_DEFINED
    keys: dict[str, Any] = {"tokens": tokens, "token_type": kinds}
    plain, whole = (tokenizer.encode("a", add_special_tokens=adds) for adds in (False, True))
    if model["byte_fallback"]:
        ranks = {
            left + right: rank for rank, (left, right) in reversed([*enumerate(model["merges"])])
        }
        scores = [-float(ranks.get(token, len(model["merges"]))) for token in tokens]
        has_space = plain.tokens[0].startswith(_SPACE)
        keys |= {
            "model": "llama",
            "pre": "default",
            "scores": scores,
            "add_space_prefix": has_space,
        }
    else:
        merges = [" ".join(pair) for pair in model["merges"]]
        keys |= {"model": "gpt2", "pre": _splitting_of(stored), "merges": merges}
    keys["add_bos_token"] = whole.ids[0] != plain.ids[0]
    keys["add_eos_token"] = whole.ids[-1] != plain.ids[-1]
    for role, key in _ROLES.items():
        if (at := tokenizer.token_to_id(special.get(f"{role}_token", ""))) is not None:
            keys[f"{key}_token_id"] = at
    keys |= {"bos_token_id": whole.ids[0]} if keys["add_bos_token"] else {}
    others = [at for at in sorted(ends) if 0 <= at < size and at != keys.get("eos_token_id")]
    keys |= dict(zip(("eot_token_id", "eom_token_id"), others, strict=False))
    # This name alone makes llama.cpp's special tokens take the spaces that follow them.
    strips = any(added.rstrip for added in additions.values()) and "<|endoftext|>" in tokens
    name = {"general.name": "phi3"} if strips and model["byte_fallback"] else {}
    return name | {_PREFIX + key: value for key, value in keys.items()}

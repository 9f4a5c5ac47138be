"""The tokenizer classes of transformers, and how it chooses one.

Such a class takes only the vocabulary from tokenizer.json. It builds the stages around the
vocabulary itself, from the settings. Each function here describes one class's stages, in the
notation of tokenizer.json.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from samebits.data.tokenizer.settings import Settings, Token
from samebits.models.model import Model

Step = dict[str, Any]


class Stages(NamedTuple):
    normalizer: list[Step]
    pre_tokenizer: list[Step]
    decoder: list[Step]


class TokenizerClass(NamedTuple):
    model: str  # the type of its vocabulary
    # The second argument is sentencepiece's normalizer, if tokenizer.json has it.
    stages: Callable[[Settings, list[Step]], Stages]
    tokens: Mapping[str, Token | None]
    # What it makes of a text A and of a pair. With none, tokenizer.json decides.
    templates: tuple[str, str] | None = None
    extra_tokens: Callable[[Settings], list[Token]] = Settings.extra_tokens
    unknown_id: int | None = None  # of a Unigram model; with none, it is unk_token's
    has_byte_fallback: bool = False
    keeps_stored_templates: bool = False  # if tokenizer.json has any
    resets_special_tokens: bool = False  # to plain ones, whatever options the files give them


_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def _step(kind: str, **options: Any) -> Step:
    return {"type": kind, **options}


def _replace(old: str, new: str, notation: str = "String") -> Step:
    return _step("Replace", pattern={notation: old}, content=new)


def _metaspace(prepend: str, split: bool = True) -> Step:
    return _step("Metaspace", replacement="▁", prepend_scheme=prepend, split=split)


def _byte_level(settings: Settings, use_regex: bool = True) -> Step:
    prefix = settings.flag("add_prefix_space")
    return _step("ByteLevel", add_prefix_space=prefix, trim_offsets=True, use_regex=use_regex)


def _bert(settings: Settings, _: list[Step]) -> Stages:
    normalizer = _step(
        "BertNormalizer",
        clean_text=True,
        handle_chinese_chars=settings.flag("tokenize_chinese_chars", True),
        strip_accents=settings.optional_flag("strip_accents"),
        lowercase=settings.flag("do_lower_case", True),
    )
    decoder = _step("WordPiece", prefix="##", cleanup=True)
    return Stages([normalizer], [_step("BertPreTokenizer")], [decoder])


def _gpt2(settings: Settings, _: list[Step]) -> Stages:
    return Stages([], [_byte_level(settings)], [_byte_level(settings)])


def _gpt_neox(settings: Settings, _: list[Step]) -> Stages:
    return _gpt2(settings, [])._replace(normalizer=[_step("NFC")])


def _qwen2(settings: Settings, _: list[Step]) -> Stages:
    words = _step("Split", pattern={"Regex": _QWEN2_WORDS}, behavior="Isolated", invert=False)
    to_bytes = _byte_level(settings, use_regex=False)
    return Stages([_step("NFC")], [words, to_bytes], [to_bytes])


def _llama(settings: Settings, _: list[Step]) -> Stages:
    decoder = [_replace("▁", " "), _step("ByteFallback"), _step("Fuse")]
    prepend = "never"
    if settings.optional_flag("add_prefix_space") is not False:
        prepend = "always" if settings.flag("legacy") else "first"
        decoder.append(_step("Strip", content=" ", start=1, stop=0))
    return Stages([], [_metaspace(prepend, split=False)], decoder)


def _t5(_: Settings, charsmap: list[Step]) -> Stages:
    spaces = _metaspace("always")
    return Stages(charsmap, [_step("WhitespaceSplit"), spaces], [spaces])


def _xlm_roberta(settings: Settings, charsmap: list[Step]) -> Stages:
    spaces = _metaspace("always" if settings.flag("add_prefix_space", True) else "never")
    return Stages(charsmap, [_step("WhitespaceSplit"), spaces], [spaces])


def _albert(settings: Settings, charsmap: list[Step]) -> Stages:
    normalizer = [_replace("``", '"'), _replace("''", '"')]
    if not settings.flag("keep_accents"):
        normalizer += [_step("NFKD"), _step("StripAccents")]
    if settings.flag("do_lower_case", True):
        normalizer.append(_step("Lowercase"))
    return _xlm_roberta(settings, normalizer + charsmap)


def _deberta_v2(settings: Settings, charsmap: list[Step]) -> Stages:
    normalizer = [_step("Lowercase")] * settings.flag("do_lower_case")
    strip = _step("Strip", strip_left=False, strip_right=True)
    if charsmap:
        normalizer += [*charsmap, strip, _replace(" {2,}", " ", "Regex")]
    else:
        normalizer += [_replace(r"\s{2,}|[\n\r\t]", " ", "Regex"), _step("NFC"), strip]
    punctuation = [_step("Punctuation", behavior="Isolated")] * settings.flag("split_by_punct")
    spaces = _metaspace("always" if settings.flag("add_prefix_space", True) else "first")
    return Stages(normalizer, [*punctuation, spaces], [spaces])


def _with_unused(settings: Settings) -> list[Token]:
    return settings.extra_tokens(["<s>NOTUSED", "</s>NOTUSED", "<unk>NOTUSED"])


def _with_sentinels(settings: Settings) -> list[Token]:
    config = settings.holding("extra_ids")
    count = config.typed("extra_ids", (int,), "a number of tokens", 100)
    if count > 2**16:
        raise config.wrong("extra_ids", f"at most {2**16}")
    sentinels = [f"<extra_id_{number}>" for number in range(count)]
    return settings.extra_tokens(sentinels, joins_map=True)


def _tokens(**texts: str) -> dict[str, Token]:
    return {f"{role}_token": Token(text) for role, text in texts.items()}


_END = "<|endoftext|>"
_BERT_TOKENS = _tokens(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]")
_DEBERTA_TOKENS = _BERT_TOKENS | _tokens(bos="[CLS]", eos="[SEP]")
_LLAMA_TOKENS = _tokens(bos="<s>", eos="</s>", unk="<unk>")
_ROBERTA_TOKENS = _LLAMA_TOKENS | _tokens(sep="</s>", pad="<pad>", cls="<s>", mask="<mask>")
_GPT2_TOKENS = _tokens(bos=_END, eos=_END, unk=_END)
_SPACED_MASK = {"mask_token": Token("<mask>", lstrip=True)}

_BERT_TEMPLATES = ("cls A sep", "cls A sep B:1 sep:1")
_ROBERTA_TEMPLATES = ("cls A sep", "cls A sep sep B sep")
_XLM_TEMPLATES = ("bos A eos", "bos A eos eos B eos")

# By their names, less "Tokenizer" and "Fast".
CLASSES = {
    "Albert": TokenizerClass(
        "Unigram",
        _albert,
        _DEBERTA_TOKENS | _tokens(unk="<unk>", pad="<pad>"),
        _BERT_TEMPLATES,
        unknown_id=1,
        keeps_stored_templates=True,
    ),
    "Bert": TokenizerClass("WordPiece", _bert, _BERT_TOKENS, _BERT_TEMPLATES),
    "Camembert": TokenizerClass(
        "Unigram",
        _xlm_roberta,
        _ROBERTA_TOKENS | _SPACED_MASK,
        _XLM_TEMPLATES,
        extra_tokens=_with_unused,
    ),
    "Deberta": TokenizerClass("BPE", _gpt2, _DEBERTA_TOKENS, _ROBERTA_TEMPLATES),
    "DebertaV2": TokenizerClass("Unigram", _deberta_v2, _DEBERTA_TOKENS, _BERT_TEMPLATES),
    "GPT2": TokenizerClass("BPE", _gpt2, _GPT2_TOKENS | {"pad_token": None}),
    "GPTNeoX": TokenizerClass(
        "BPE", _gpt_neox, _GPT2_TOKENS | _tokens(pad="<|padding|>"), ("A", "A B:1")
    ),
    "Llama": TokenizerClass("BPE", _llama, _LLAMA_TOKENS, has_byte_fallback=True),
    "MPNet": TokenizerClass(
        "WordPiece",
        _bert,
        _ROBERTA_TOKENS | _SPACED_MASK | _tokens(unk="[UNK]"),
        _ROBERTA_TEMPLATES,
    ),
    "Qwen2": TokenizerClass(
        "BPE", _qwen2, _tokens(eos=_END, unk=_END, pad=_END), resets_special_tokens=True
    ),
    "Roberta": TokenizerClass("BPE", _gpt2, _ROBERTA_TOKENS, _ROBERTA_TEMPLATES),
    "T5": TokenizerClass(
        "Unigram",
        _t5,
        _tokens(eos="</s>", unk="<unk>", pad="<pad>"),
        ("A eos", "A eos B eos"),
        extra_tokens=_with_sentinels,
        unknown_id=2,
    ),
    "XLMRoberta": TokenizerClass(
        "Unigram", _xlm_roberta, _ROBERTA_TOKENS, _XLM_TEMPLATES, unknown_id=3
    ),
}
for _name in ("DistilBert", "Electra", "MobileBert", "SqueezeBert"):
    CLASSES[_name] = CLASSES["Bert"]
for _name in ("Bart", "Longformer"):
    CLASSES[_name] = CLASSES["Roberta"]

# The class that takes tokenizer.json as it is.
GENERIC = "TokenizersBackend"
# The model types whose class this is, unless the files name another.
_USUAL_FOR = {
    "Albert": "albert yoso",
    "Bert": "bert convbert distilbert electra ernie megatron-bert mobilebert nomic_bert "
    "squeezebert",
    "Camembert": "camembert",
    "Deberta": "deberta",
    "DebertaV2": "deberta-v2",
    "GPT2": "codegen dbrx gpt2 gpt_neo gptj jais2 opt phi starcoder2",
    "GPTNeoX": "gpt_neox mpt olmo olmoe",
    "MPNet": "mpnet",
    "Qwen2": "qwen2_moe qwen3 qwen3_moe qwen3_next",
    "Roberta": "bart data2vec-text ibert longformer mra roberta roberta-prelayernorm",
    "T5": "mt5 t5",
    "XLMRoberta": "gte jina_embeddings_v3 xlm-roberta xmod",
}
# The model types whose class this is, whatever the files name.
_FIXED_FOR = {
    "Qwen2": "qwen2",
    GENERIC: "bigbird_pegasus ernie4_5 ernie4_5_moe flex_olmo glm glm4 glm4_moe gpt_bigcode "
    "granite granitemoe granitemoehybrid granitemoeshared hyperclovax internlm2 internlm3 jamba "
    "minicpm3 ministral ministral3 mistral mixtral modernbert modernbert-decoder nemotron "
    "nystromformer olmo2 olmo3 persimmon phi3 phimoe stablelm umt5 xlm-roberta-xl",
}


def class_name(model: Model, settings: Settings) -> str:
    """The name of the class that AutoTokenizer chooses, which may be none of CLASSES."""
    config = model.config()
    family = config.text("model_type")
    usual, fixed = (
        next((name for name, families in table.items() if family in families.split()), "")
        for table in (_USUAL_FOR, _FIXED_FOR)
    )
    stated = settings.holding("tokenizer_class").text("tokenizer_class")
    stated = (stated or config.text("tokenizer_class")).removesuffix("Fast")
    name = fixed or stated.removesuffix("Tokenizer") or usual
    has_stored = model.has("tokenizer.json")
    has_settings = settings.overrides or model.has("tokenizer_config.json")
    if has_stored and not has_settings:
        # The class's settings are then unknown, and its defaults would lowercase a cased BERT.
        return GENERIC
    if name == "Llama" and has_stored:
        # Many models with a vocabulary of bytes name this class by mistake.
        return GENERIC if '"ByteLevel"' in model.text("tokenizer.json") else name
    return GENERIC if name in ("", "PreTrained") else name

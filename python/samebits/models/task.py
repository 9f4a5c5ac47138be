"""What a checkpoint's graph is for, as the files beside it say."""

from collections.abc import Callable
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from samebits.models.config import Config, read_config
from samebits.models.modules import list_modules

LANGUAGE_CLASSES = ("ForCausalLM", "LMHeadModel", "Gemma3ForConditionalGeneration")
# The tokenizers of transformers that give a model token types.
_TYPING_TOKENIZERS = ("Bert", "ConvBert", "Electra", "MobileBert", "SqueezeBert")


class Head(Enum):
    """Each value ends the names of transformers' classes that have that head."""

    SEQUENCE = "ForSequenceClassification"
    TOKENS = "ForTokenClassification"
    ANSWERS = "ForQuestionAnswering"
    LANGUAGE = "ForCausalLM"
    # A reranker's: the next token's logit for yes, less that for no.
    YES_OR_NO = "LogitScore"
    NONE = "Model"


class Task(NamedTuple):
    head: Head
    scored: tuple[int, ...] = ()  # the ids of yes, and of no if there is one
    takes_token_types: bool = False


def is_language_model(config: Config) -> bool:
    """Whether config.json names such a class, or none."""
    classes = config.texts("architectures") or LANGUAGE_CLASSES
    return any(name.endswith(LANGUAGE_CLASSES) for name in classes)


def _scored_tokens(root: Path, folder: str) -> tuple[int, ...]:
    config = read_config(root, f"{folder}/config.json".lstrip("/"))
    keys = ["true_token_id", *["false_token_id"] * (config.get("false_token_id") is not None)]
    for key in keys:
        if config.typed(key, (int,), "a token's id", -1) < 0:
            raise config.wrong(key, "a token's id")
    return tuple(config[key] for key in keys)


def _takes_token_types(config: Config, tokenizer: Config, has_tokenizer: bool) -> bool:
    is_bert = config.text("model_type") == "bert"
    has_types = config.text("model_type") in ("bert", "roberta", "xlm-roberta", "camembert")
    if not has_types or config.count("type_vocab_size", 2) < 2:
        return False
    if not has_tokenizer or tokenizer.get("model_input_names"):
        return not has_tokenizer or "token_type_ids" in tokenizer.texts("model_input_names")
    stated = tokenizer.text("tokenizer_class") or config.text("tokenizer_class")
    name = stated.removesuffix("Fast").removesuffix("Tokenizer")
    return name in _TYPING_TOKENIZERS if stated else is_bert


def read_task(
    is_decoder: bool, root: Path, read: Callable[[str], Config], has: Callable[[str], bool]
) -> Task:
    """`read` and `has` look among the model's own files, and `root` has sentence-transformers'."""
    config = read("config.json")
    modules = {module.kind: module for module in list_modules(root)} if is_decoder else {}
    if scoring := modules.get(Head.YES_OR_NO.value):
        return Task(Head.YES_OR_NO, _scored_tokens(root, scoring.folder))
    if is_decoder and is_language_model(config) and "Pooling" not in modules:
        return Task(Head.LANGUAGE)
    name = next(iter(config.texts("architectures")), "")
    heads = (Head.SEQUENCE, Head.TOKENS, Head.ANSWERS)
    head = next((head for head in heads if name.endswith(head.value)), Head.NONE)
    has_tokenizer = any(map(has, ("tokenizer.json", "vocab.txt", "vocab.json")))
    return Task(head, (), _takes_token_types(config, read("tokenizer_config.json"), has_tokenizer))

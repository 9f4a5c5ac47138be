"""What a language model's files say about writing text: its start, its end and its sampling."""

from itertools import chain
from typing import Any

from samebits._base.errors import log
from samebits.data.tokenizer import special_tokens
from samebits.models.config import Config
from samebits.models.model import Model

# The keys with which transformers writes another text even when it does not sample, each with the
# value that changes nothing.
_UNAPPLIED: dict[str, Any] = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "repetition_penalty": 1,
    "sequence_bias": [],
    "stop_strings": [],
    "suppress_tokens": [],
}


def _ids_in(config: Config, key: str) -> list[int]:
    stored = config.get(key)
    ids = stored if isinstance(stored, list) else [] if stored is None else [stored]
    if not all(type(token) is int for token in ids):
        raise config.wrong(key, "a token's id, or a list of ids")
    return ids


class GenerationConfig:
    """Ids come from generation_config.json, or else config.json, or else the tokenizer."""

    def __init__(self, model: Model, tokenizer: Any) -> None:
        own, texts = model.config("generation_config.json"), special_tokens(model)

        def of_tokenizer(role: str) -> list[int]:
            token = tokenizer.token_to_id(texts[role]) if role in texts else None
            return [] if token is None else [token]

        def stated(role: str) -> list[list[int]]:
            key = f"{role}_id"
            return [_ids_in(own, key), _ids_in(model.config(), key), of_tokenizer(role)]

        self.start = list(chain(*stated("bos_token")))[:1]
        ends = stated("eos_token")
        # Many fine-tunes name the end of a turn in only one file. An ordinary token in a later
        # file is a family's default, left over from another vocabulary.
        added = tokenizer.get_added_tokens_decoder()
        special = (token for token in chain(*ends) if token in added and added[token].special)
        self.ends = frozenset([*next(filter(None, ends), []), *special])
        self._own = own
        self._unapplied = [k for k, idle in _UNAPPLIED.items() if own.get(k) not in (None, idle)]

    def sampling(self) -> dict[str, Any]:
        """As keywords of Generator. What the file leaves out has transformers' default."""
        usual = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}
        keys = (usual if self._own.flag("do_sample") else {}) | {"repetition_penalty": 1.0}
        stated = {key: self._own.typed(key, (int, float), "a number") for key in keys}
        found = keys | {key: value for key, value in stated.items() if value is not None}
        return {
            key: None if key == "top_k" and not value else value for key, value in found.items()
        }

    def note_unapplied(self, has_penalty: bool) -> None:
        """Names, once, the settings by which transformers' greedy text would differ."""
        keys = [key for key in self._unapplied if key != "repetition_penalty" or not has_penalty]
        self._unapplied = []
        if keys:
            log.warning("%s in generation_config.json is not applied", " and ".join(keys))

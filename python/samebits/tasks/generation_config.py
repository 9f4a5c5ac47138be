"""What a language model's files say about writing text: where it starts and where it ends."""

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
        self._unapplied = [k for k, idle in _UNAPPLIED.items() if own.get(k) not in (None, idle)]

    def note_unapplied(self) -> None:
        """Names, once, the settings by which transformers' greedy text would differ."""
        keys, self._unapplied = self._unapplied, []
        if keys:
            log.warning("%s in generation_config.json is not applied", " and ".join(keys))

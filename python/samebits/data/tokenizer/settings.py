"""A tokenizer's settings and its special and added tokens, from the files beside its vocabulary."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from samebits._base.errors import ModelError
from samebits.models.config import Config
from samebits.models.model import Model
from samebits.models.modules import sentence_config

# In the order in which those that the vocabulary lacks get their ids.
_USUAL_NAMES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_EXTRA, _OLD_EXTRA = "extra_special_tokens", "additional_special_tokens"
_A_TOKEN = "a string, or an object with a content"


class Token(NamedTuple):
    """A text that is one token wherever it stands. The fields are those of an AddedToken."""

    content: str
    special: bool = True
    normalized: bool | None = None  # None: unless it is special
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


def _token(config: Config, key: str, is_special: bool = False) -> Token:
    if isinstance(config[key], str):
        return Token(config[key])
    if not isinstance(config[key], dict) or not isinstance(config[key].get("content"), str):
        raise config.wrong(key, _A_TOKEN)
    fields = config.section(key)
    return Token(
        fields["content"],
        is_special or fields.flag("special"),
        None if fields.get("normalized") is None else fields.flag("normalized"),
        *map(fields.flag, ("lstrip", "rstrip", "single_word")),
    )


def _items(config: Config, key: str) -> Config:
    """A list's items as an object, so that an error names the item."""
    items = enumerate(config.typed(key, (list,), "a list of tokens", []))
    return Config({f"{key}[{index}]": item for index, item in items}, config.file)


def _has_list(config: Config, key: str) -> bool:
    """An object under the same key holds named tokens instead."""
    return config.get(key) is not None and not isinstance(config[key], dict)


def _is_token(key: str, value: Any) -> bool:
    """Other keys end in _token too, such as the flag add_bos_token."""
    has_content = isinstance(value, str) or (isinstance(value, dict) and "content" in value)
    return key in _USUAL_NAMES or (key.endswith("_token") and has_content)


class Settings:
    """tokenizer_config.json, with what sentence-transformers and the older files lay over it."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._config = model.config("tokenizer_config.json")
        if model.has("tokenizer.json"):  # its post_processor decides these
            self._config.pop("add_bos_token", None)
            self._config.pop("add_eos_token", None)
        sentence = sentence_config(model.config)
        key = "tokenizer_args" if "tokenizer_args" in sentence else "processor_kwargs"
        self.overrides = sentence.section(key)
        # A config that lists the added tokens replaces the two older files.
        self._is_old = "added_tokens_decoder" not in self._config
        self._map = model.config("special_tokens_map.json") if self._is_old else Config({}, "")

    def holding(self, key: str) -> Config:
        """The file that decides a key."""
        files = (self.overrides, self._map)
        return next((config for config in files if key in config), self._config)

    def flag(self, key: str, default: bool = False) -> bool:
        """A null is false, whatever the default."""
        config = self.holding(key)
        return config.flag(key) if key in config else default

    def optional_flag(self, key: str) -> bool | None:
        return None if self.holding(key).get(key) is None else self.flag(key)

    def named_tokens(self, defaults: Mapping[str, Token | None]) -> dict[str, Token]:
        """The special tokens that have names, such as eos_token. A null removes a default."""
        named: dict[str, Token | None] = {name: defaults.get(name) for name in _USUAL_NAMES}
        for config in (self._config, self._map, self.overrides):
            sources = [(config, key) for key, value in config.items() if _is_token(key, value)]
            if isinstance(config.get(_EXTRA), dict):
                sources += [(config.section(_EXTRA), key) for key in config[_EXTRA]]
            for source, key in sources:
                is_null = source[key] is None
                named[key] = None if is_null else _token(source, key, config is self._map)
        return {name: token for name, token in named.items() if token is not None}

    def _listed(self, config: Config, key: str) -> list[Token]:
        items = _items(config, key)
        return [_token(items, item, config is self._map) for item in items]

    def extra_tokens(self, defaults: Iterable[str] = (), joins_map: bool = False) -> list[Token]:
        """The special tokens that have no names.

        A list in the files replaces the defaults, but with `joins_map` the map's list does not.
        """
        stated = [
            self._listed(config, key)
            for key in (_EXTRA, _OLD_EXTRA)
            for config in (self.overrides, self._config)
            if _has_list(config, key)
        ]
        tokens = next(filter(None, stated), [])
        if _has_list(self._map, _EXTRA):
            return tokens + self._listed(self._map, _EXTRA)
        if not stated and _has_list(self._map, _OLD_EXTRA):
            return self._listed(self._map, _OLD_EXTRA) + [
                Token(text) for text in defaults if joins_map
            ]
        return tokens if stated else [Token(text) for text in defaults]

    def added_tokens(self, stored: Config) -> list[Token]:
        """In the order of their ids. `stored` is tokenizer.json, or empty."""
        by_id: dict[int, Token] = {}
        if not self._is_old:
            listed = self._config.section("added_tokens_decoder")
            for key in listed:
                if not key.isdecimal() or len(key) > 10:
                    raise ModelError(
                        f"in {listed.file}, added_tokens_decoder has the key {key!r}; "
                        "its keys must be the tokens' ids"
                    )
                by_id[int(key)] = _token(listed, key)
        else:
            specials = [t for name, t in self.named_tokens({}).items() if name in _USUAL_NAMES]
            own = _EXTRA if self._config.get(_EXTRA) else _OLD_EXTRA
            for config, key in ((self._config, own), (self._map, _EXTRA)):
                specials += self._listed(config, key) if _has_list(config, key) else []
            special = {token.content for token in specials}
            ids = self._model.config("added_tokens.json")
            for text, number in ids.items():
                if type(number) is not int:
                    raise ids.wrong(text, "the token's id")
                by_id[number] = Token(text, text in special, text not in special)
            items = _items(stored, "added_tokens")
            for key in items:
                if type(number := items.section(key).get("id")) is not int:
                    raise items.section(key).wrong("id", "the token's id")
                by_id[number] = _token(items, key)
        return [by_id[number] for number in sorted(by_id)]

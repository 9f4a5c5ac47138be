"""The special tokens that a tokenizer's configuration names, such as eos_token."""

from typing import Any

from samebits.models.model import Model


def _named_in(config: dict[str, Any]) -> dict[str, Any]:
    named = {name: value for name, value in config.items() if name.endswith("_token")}
    extra = config.get("extra_special_tokens")
    return named | (extra if isinstance(extra, dict) else {})


def special_tokens(model: Model) -> dict[str, str]:
    """Each token's text, by its name."""
    config = model.config("tokenizer_config.json")
    named = _named_in(config)
    if "added_tokens_decoder" not in config:  # the older layout, in which the map decides
        named |= _named_in(model.config("special_tokens_map.json"))
    texts = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in named.items()
    }
    return {name: text for name, text in texts.items() if isinstance(text, str)}

"""A model's chat template, which runs in Jinja's sandbox."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from samebits._base.errors import InvalidTypeError, InvalidValueError, ModelError
from samebits.models.model import Model


def special_tokens(model: Model) -> dict[str, str]:
    """The texts of the special tokens, by their names, such as eos_token."""
    merged = model.config("special_tokens_map.json") | model.config("tokenizer_config.json")
    texts = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in merged.items()
        if name.endswith("_token")
    }
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def find_template(model: Model) -> str | None:
    if (model.folder / "chat_template.jinja").is_file():
        return model.text("chat_template.jinja")
    template = model.config("tokenizer_config.json").get("chat_template")
    if isinstance(template, list):
        named = (entry for entry in template if isinstance(entry, dict))
        template = next((e.get("template") for e in named if e.get("name") == "default"), None)
    return template if isinstance(template, str) else None


def _refuse(message: str) -> NoReturn:
    raise InvalidValueError(f"the model's chat template refuses these messages: {message}")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's tojson filter, which would escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def render_chat(template: str | None, messages: Sequence[Any], tokens: Mapping[str, str]) -> str:
    """The messages as one prompt, which ends where the assistant's reply begins."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    if template is None:
        raise ModelError("the model has no chat template; give the prompt as one string")
    if not messages:
        raise InvalidValueError("the list of messages is empty")
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not {"role", "content"} <= message.keys():
            raise InvalidTypeError(
                f"prompt[{index}] is {message!r}; it must have a role and a content"
            )
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    try:
        return environment.from_string(template).render(
            messages=messages, add_generation_prompt=True, raise_exception=_refuse, **tokens
        )
    except InvalidValueError:
        raise
    except Exception as error:  # a template can fail in any way that Python can
        raise ModelError(f"the model's chat template fails: {error}") from None

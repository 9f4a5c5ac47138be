"""A model's chat template, found and applied as transformers' apply_chat_template does."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime
from typing import Any

from samebits._base.errors import Error, InvalidValueError, ModelError, check_type, check_value
from samebits.data.messages import REASONING_KEYS, Message, as_messages, as_records, plain
from samebits.data.tokenizer import load_tokenizer, special_tokens
from samebits.models.model import Model

# Put after the text that is to be continued, to find where the template has printed its end.
_END_MARK = "SAMEBITS_CONTINUES_HERE"


def _find_templates(model: Model) -> dict[str, Any]:
    """Each template by its name. One that is no text is refused only if it is used."""
    own = "chat_template.jinja"
    files = {"default": model.folder / own} if model.has(own) else {}
    files |= {path.stem: path for path in model.folder.glob("additional_chat_templates/*.jinja")}
    if files:
        return {name: model.text(str(p.relative_to(model.folder))) for name, p in files.items()}
    stored = model.config("tokenizer_config.json").get("chat_template")
    if isinstance(stored, list) and all(isinstance(entry, dict) for entry in stored):
        return {str(entry.get("name")): entry.get("template") for entry in stored}
    if isinstance(stored, dict):
        return stored
    return {} if stored is None else {"default": stored}


def _control_tokens(model: Model, templates: str) -> list[str]:
    """The tokens that the model's files ask to have read as ordinary text inside a message."""
    config = model.config("tokenizer_config.json")
    if not config.get("sanitize_control_tokens"):
        return []
    listed = config.get("chat_control_tokens")
    controls = listed if isinstance(listed, list) else templates
    added = load_tokenizer(model).get_added_tokens_decoder().values()
    return [t.content for t in added if t.special or (t.content.strip() and t.content in controls)]


def _moment(pinned: Any) -> date:
    if pinned is None:
        return datetime.now()
    if isinstance(pinned, str):
        with suppress(ValueError):
            return datetime.fromisoformat(pinned)
    wanted = "a date, or a text such as '2025-01-31' or '2025-01-31T09:30'"
    check_value("strftime_now", pinned, isinstance(pinned, date), wanted)
    return datetime.fromisoformat(pinned.isoformat())


def _mark_end(message: Message, key: str) -> None:
    value = message.get(key)
    if isinstance(value, str):
        for alias in REASONING_KEYS if key in REASONING_KEYS else [key]:
            if message.get(alias) == value:
                message[alias] = f"{value}{_END_MARK} "
    elif isinstance(value, list | tuple):
        parts = [part for part in value if isinstance(part, dict) and "text" in part]
        if parts:
            _mark_end(parts[-1], "text")


def _before_mark(text: str, key: str) -> str:
    before, mark, after = text.rpartition(_END_MARK)
    if not mark:
        raise InvalidValueError(
            f"continue_final_message is set, but the last message has no text in '{key}' that the "
            "chat template prints"
        )
    # A template that trims the space after the mark would have trimmed the message's own.
    return before if after.startswith(" ") else before.rstrip()


def _run(source: str, variables: dict[str, Any]) -> str:
    from samebits.data.jinja_sandbox import compiled  # Jinja is slow to import

    try:
        return compiled(source).render(variables)
    except Error:
        raise
    except Exception as error:  # a template can fail in any way that Python can
        line = f" in line {error.lineno}" if hasattr(error, "lineno") else ""
        reason = str(error) or type(error).__name__
        raise ModelError(f"the model's chat template fails{line}: {reason}") from None


class ChatTemplate:
    """Turns messages into a model's text. It keeps nothing of the files, and may be shared."""

    def __init__(self, model: Model) -> None:
        self._templates = _find_templates(model)
        self._tokens = special_tokens(model)
        self._controls = _control_tokens(model, " ".join(map(str, self._templates.values())))

    @property
    def exists(self) -> bool:
        return "default" in self._templates

    @property
    def default(self) -> str:
        return self._source(None, has_tools=False)

    @property
    def sources(self) -> dict[str, str]:
        """Each template by its name."""
        return {name: self._source(name, has_tools=False) for name in self._templates}

    def _source(self, chosen: Any, has_tools: bool) -> str:
        """`chosen` is a template's name, or a template."""
        if chosen is None:
            if not self._templates:
                raise ModelError("the model has no chat template; give the prompt as one string")
            chosen = "tool_use" if has_tools and "tool_use" in self._templates else "default"
        check_type("chat_template", chosen, str, "a template, or the name of one")
        if chosen not in self._templates and "{" not in chosen:
            raise ModelError(
                f"the model has no chat template named '{chosen}'; set the template variable "
                f"chat_template to a template, or to one of {sorted(self._templates)}"
            )
        source = self._templates.get(chosen, chosen)
        if not isinstance(source, str):
            raise ModelError(
                f"in tokenizer_config.json, chat_template holds {source!r}; it must be a text, or "
                "a list of objects that each have a name and a template"
            )
        return source

    def _check_no_controls(self, given: dict[str, Any]) -> None:
        for token in self._controls:
            if json.dumps(token)[1:-1] in json.dumps(given, skipkeys=True):
                raise InvalidValueError(
                    f"the messages hold the token {token!r}, and sanitize_control_tokens in "
                    "tokenizer_config.json, which would make it ordinary text, is not supported"
                )

    def render(self, messages: Sequence[Any], variables: Mapping[str, Any] | None = None) -> str:
        """The messages as one text, which holds its own special tokens.

        `variables` go to the template. As in transformers, these have a meaning of their own:
        tools, documents, chat_template, add_generation_prompt and continue_final_message.
        strftime_now may be the date that the function of that name is to print.
        """
        given = dict(variables or {})
        for name in given:
            is_free = isinstance(name, str) and name not in ("messages", "sanitize_control_tokens")
            wanted = "a string, and neither messages nor sanitize_control_tokens"
            check_value("a template variable's name", name, is_free, wanted)
        source = self._source(given.pop("chat_template", None), given.get("tools") is not None)
        now = _moment(given.pop("strftime_now", None))
        continued = given.pop("continue_final_message", False)
        if continued and given.get("add_generation_prompt"):
            raise InvalidValueError("set add_generation_prompt or continue_final_message, not both")
        try:
            given = plain(given) | {
                "messages": as_messages(messages),
                "tools": as_records(given.get("tools"), "tools", "a JSON Schema, as a dictionary"),
                "documents": as_records(given.get("documents"), "documents", "a dictionary"),
            }
        except RecursionError:
            raise InvalidValueError("a message or a template variable contains itself") from None
        self._check_no_controls(given)
        key = continued if isinstance(continued, str) else "content"
        if continued:
            _mark_end(given["messages"][-1], key)
        defaults = {
            "add_generation_prompt": not continued,
            "strftime_now": lambda format: now.strftime(format),
        }
        text = _run(source, self._tokens | defaults | given)
        return _before_mark(text, key) if continued else text

"""A caller's messages and variables, as the plain data that a chat template is given."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from samebits._base.arrays import as_list
from samebits._base.errors import InvalidTypeError, InvalidValueError, check_type

Message = dict[str, Any]

# Interfaces name a model's reasoning in these ways. Templates read one of the first two.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# These may hold tool calls or their results in place of a content.
_ROLES_WITHOUT_CONTENT = ("assistant", "tool")


def plain(value: Any) -> Any:
    """A copy in JSON's types. An object's methods would lead a template out of its sandbox."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool):
        return value
    for kind, convert in ((str, str.__str__), (int, int), (float, float)):
        if isinstance(value, kind):
            return convert(value)
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(plain, value))
    if isinstance(value, type):
        return "<type>"
    if dataclasses.is_dataclass(value):
        return {key.name: plain(getattr(value, key.name)) for key in dataclasses.fields(value)}
    if callable(getattr(value, "model_dump", None)):  # pydantic's, such as the OpenAI client's
        return plain(value.model_dump())
    return f"<{type(value).__name__}>"


def _as_message(given: Any, name: str) -> Message:
    message = plain(given)
    has_role = isinstance(message, dict) and isinstance(message.get("role"), str)
    if not has_role or not ("content" in message or message["role"] in _ROLES_WITHOUT_CONTENT):
        raise InvalidTypeError(f"{name} is {given!r}; it must have a role and a content")
    if isinstance(given, Mapping) and isinstance(message.get("content"), str):
        check_type(f"{name}['content']", given["content"], str, "a string, or a list of parts")
    # Templates test whether a key is there, and would print a None.
    message = {key: value for key, value in message.items() if value is not None}
    if reasons := [message[key] for key in REASONING_KEYS if key in message]:
        return {"thinking": reasons[0]} | message | {"reasoning_content": reasons[0]}
    return message


def as_messages(messages: Sequence[Any]) -> list[Message]:
    if not messages:
        raise InvalidValueError("the list of messages is empty")
    return [_as_message(message, f"prompt[{index}]") for index, message in enumerate(messages)]


def as_records(records: Any, name: str, wanted: str) -> list[dict[str, Any]] | None:
    """Tools or documents."""
    if records is None:
        return None
    listed = as_list(records, name, "dictionaries")
    for index, record in enumerate(listed):
        check_type(f"{name}[{index}]", record, Mapping, wanted)
    return [plain(record) for record in listed]

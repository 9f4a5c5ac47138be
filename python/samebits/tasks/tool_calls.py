"""How a model writes calls of tools. Each family has its own way, which its chat template shows."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypedDict

from samebits._base.errors import Error, InvalidValueError, check_type, check_value
from samebits.data.messages import Message, as_messages, as_records

_NAMES, _TEXT = ("samebits_first", "samebits_second"), "SAMEBITS_TEXT"
_ARGUMENTS = {"samebits_key": 1}


class ToolCall(TypedDict):
    name: str
    arguments: Any


def _function_of(record: Mapping[str, Any]) -> Any:
    """OpenAI wraps a tool, a call and a choice in {"type": "function", "function": ...}."""
    return record.get("function", record)


def schemas_of(tools: Any, choice: Any) -> dict[str, Any]:
    """The JSON Schema of the arguments of each tool that `choice` allows, by the tool's name."""
    schemas: dict[str, Any] = {}
    for index, tool in enumerate(
        as_records(tools, "tools", "a JSON Schema, as a dictionary") or []
    ):
        function = _function_of(tool)
        name = function.get("name") if isinstance(function, dict) else None
        is_new = isinstance(name, str) and name.isprintable() and name and name not in schemas
        check_value(f"the name of tools[{index}]", name, is_new, "a text that no other tool has")
        parameters = function.get("parameters") or {"properties": {}}
        check_type(f"the parameters of tools[{index}]", parameters, dict, "a JSON Schema")
        # A function takes no argument that it does not name.
        closed = {"additionalProperties": False} if "properties" in parameters else {}
        schemas[str(name)] = {"type": "object"} | closed | parameters
    if not schemas:
        raise InvalidValueError(f"tool_choice is {choice!r}, and there are no tools")
    if choice in ("auto", "required"):
        return schemas
    chosen = _function_of(choice) if isinstance(choice, Mapping) else choice
    name = chosen.get("name") if isinstance(chosen, Mapping) else chosen
    wanted = f"auto, none, required or a tool's name: {', '.join(schemas)}"
    check_value("tool_choice", choice, isinstance(name, str) and name in schemas, wanted)
    return {str(name): schemas[str(name)]}


@dataclass(frozen=True)
class CallFormat:
    """Calls are: before, name, between, arguments, (again, name, between, arguments)*, after."""

    before: str
    between: str
    after: str
    again: str | None

    @property
    def opener(self) -> str:
        """Where the reply has this text, the calls begin: their first tag, or first word."""
        return str(re.findall(r"<\S+?>|\[\w+]|\S+", self.before)[0])

    def write(self, calls: Iterable[Mapping[str, Any]]) -> str:
        each = (f"{c.get('name')}{self.between}{json.dumps(c.get('arguments'))}" for c in calls)
        return self.before + (self.again or "").join(each) + self.after

    def read(self, text: str) -> list[ToolCall]:
        """Of a text that the grammar has held to this format."""
        calls: list[ToolCall] = []
        _, found, rest = text.partition(self.before)
        while found:
            name, _, rest = rest.partition(self.between)
            try:
                arguments, end = json.JSONDecoder().raw_decode(rest)
            except (ValueError, RecursionError):  # the opener stood in a string of a JSON answer
                return []
            calls.append(ToolCall(name=name, arguments=arguments))
            _, found, rest = rest[end:].partition(self.again) if self.again else ("", "", "")
        return calls


# Hermes' format, which most models have seen. It serves where the template has none.
COMMON_FORMAT = CallFormat(
    '<tool_call>\n{"name": "',
    '", "arguments": ',
    "}\n</tool_call>",
    '}\n</tool_call>\n<tool_call>\n{"name": "',
)


def find_format(
    render: Callable[[list[Message], dict[str, Any]], str],
    variables: Mapping[str, Any],
    ends: Iterable[str],
) -> CallFormat | None:
    """Has the template print calls with marked names, and reads what it puts around the marks."""

    def reply(**message: Any) -> str:
        messages = [{"role": "user", "content": "?"}, {"role": "assistant", **message}]
        own = {"add_generation_prompt": False, "continue_final_message": False}
        return render(messages, {**variables, **own})

    def pieces(count: int) -> list[str]:
        functions = [{"name": name, "arguments": _ARGUMENTS} for name in _NAMES[:count]]
        calls = [{"id": "123456789", "type": "function", "function": f} for f in functions]
        rest, found = reply(content="", tool_calls=calls), []
        for mark in (mark for name in _NAMES[:count] for mark in (name, json.dumps(_ARGUMENTS))):
            piece, rest = rest.split(mark, 1)
            found.append(piece)
        return [*found, rest]

    try:
        start, end = reply(content=_TEXT).split(_TEXT)
        head, between, after = pieces(1)
    except (Error, ValueError):
        return None
    shared = next((at for at, c in enumerate(head) if c != start[at : at + 1]), len(head))
    before = head[shared:].lstrip()
    after = min((after.partition(token)[0] for token in ends), key=len, default=after)
    again = None
    with suppress(Error, ValueError):  # some take one call at a time
        again = pieces(2)[2]
    is_usable = before and between
    return CallFormat(before, between, after.removesuffix(end), again) if is_usable else None


def with_tools_as_text(messages: Sequence[Any], tools: Any) -> list[Message]:
    """For a template that knows no tools: they, their calls and their results become text."""
    listed = "\n".join(json.dumps(_function_of(t)) for t in as_records(tools, "tools", "") or [])
    example = COMMON_FORMAT.write([{"name": "NAME", "arguments": {"ARGUMENT": "VALUE"}}])
    advice = (
        f"You can call these functions:\n{listed}\n\nTo call one, reply with:\n{example}\n\n"
        "If the request needs none of them, answer in plain text."
    )
    changed = as_messages(messages)
    for message in changed:
        content = message.get("content", "")
        check_type("a message's content", content, str, "a string, since the model has tools")
        if calls := as_records(message.pop("tool_calls", None), "tool_calls", "a dictionary"):
            message["content"] = content + COMMON_FORMAT.write(map(_function_of, calls))
        elif message["role"] == "tool":
            message.update(role="user", content=f"<tool_response>\n{content}\n</tool_response>")
    if changed[0]["role"] == "system":
        advice = f"{changed.pop(0)['content']}\n\n{advice}"
    return [{"role": "system", "content": advice}, *changed]

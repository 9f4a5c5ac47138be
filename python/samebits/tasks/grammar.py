"""Holds a reply to a JSON Schema, a regular expression or calls of tools, through llguidance."""

import json
import re
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

from llguidance import LLMatcher, LLTokenizer, regex_to_lark

from samebits._base.arrays import as_text
from samebits._base.errors import InvalidTypeError, InvalidValueError, ModelError, check_value
from samebits.tasks.reply_options import ReplyOptions
from samebits.tasks.tool_calls import CallFormat, schemas_of

_LONGEST_GRAMMAR = 2**18
# One space is allowed after a comma or a colon. With more, a model can write spaces for ever.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# The masks then follow from the grammar alone, and not from how llguidance would split a text.
_HEADER = '%llguidance {"no_forcing": true}\n'


def _json_rule(schema: Any, name: str) -> str:
    """`schema` is a dictionary, its JSON, or a pydantic model."""
    try:
        if callable(getattr(schema, "model_json_schema", None)):
            schema = schema.model_json_schema()
        schema = json.loads(schema) if isinstance(schema, str) else schema
        if not isinstance(schema, Mapping):
            raise InvalidTypeError(f"it is {type(schema).__name__}, and must be a dictionary")
        return "%json " + json.dumps({**schema, "x-guidance": _JSON_STYLE}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidValueError(f"{name} is no JSON Schema: {error}") from None


def _failure(matcher: LLMatcher) -> str:
    """Without the copy of the grammar that llguidance appends."""
    lines = (line.strip(" ^") for line in matcher.get_error().splitlines())
    kept = (line for line in lines if line and not re.match(r"\d* ?\|", line))
    return re.sub(r"^at \d+\(\d+\): ", "", " ".join(kept))[:500]


class Constraint:
    """One reply's place in a grammar."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy())

    def mask(self) -> bytes:
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise InvalidValueError(f"the grammar cannot be followed: {_failure(self._matcher)}")
        return mask

    def accept(self, token: int) -> bool:
        return self._matcher.consume_token(token)

    @property
    def is_complete(self) -> bool:
        """Nothing can follow."""
        return self._matcher.is_stopped() and not self._matcher.is_error()


class Grammars:
    """Compiles grammars for one tokenizer, which it reads at the first use."""

    def __init__(self, tokenizer: Any, ends: Collection[int]) -> None:
        self._tokenizer, self._ends = tokenizer, sorted(ends)

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        try:
            return LLTokenizer(self._tokenizer.to_str(), eos_token=self._ends or None)
        except ValueError as error:
            raise ModelError(f"llguidance cannot read the model's tokenizer: {error}") from None

    @cached_property
    def _marks(self) -> dict[str, int]:
        """The tokens that a grammar must name by id, since no text matches them."""
        added = self._tokenizer.get_added_tokens_decoder()
        return {t.content: id for id, t in added.items() if self._vocabulary.is_special_token(id)}

    def bytes_of(self, token: int) -> bytes:
        """Nothing for a token that only the model has."""
        is_known = token < self._vocabulary.vocab_size
        return self._vocabulary.decode_bytes([token]) if is_known else b""

    def _literal(self, text: str) -> str:
        marks = sorted((mark for mark in self._marks if mark in text), key=len, reverse=True)
        parts = re.split(f"({'|'.join(map(re.escape, marks))})", text) if marks else [text]
        each = (f"<[{self._marks[p]}]>" if p in marks else json.dumps(p) for p in parts if p)
        return " ".join(each) or '""'

    def _compile(self, rules: str, name: str) -> Constraint:
        is_short = len(rules) <= _LONGEST_GRAMMAR
        check_value(f"the length of {name}", len(rules), is_short, f"at most {_LONGEST_GRAMMAR}")
        matcher = LLMatcher(self._vocabulary, _HEADER + rules, log_level=0)
        matcher.compute_bitmask()
        if matcher.is_error():
            raise InvalidValueError(f"{name} cannot be used: {_failure(matcher)}")
        return Constraint(matcher)

    def compile(self, options: ReplyOptions, calls: CallFormat | None) -> Constraint | None:
        if options.regex is not None:
            if options.json_schema is not None or calls:
                raise InvalidValueError("regex does not go with json_schema or with tools")
            pattern = regex_to_lark(as_text(options.regex, "regex"), "")
            return self._compile(f"start: /{pattern}/", "regex")
        if calls:
            return self._compile(self._call_rules(options, calls), "tools")
        if options.json_schema is None:
            return None
        rule = _json_rule(options.json_schema, "json_schema")
        return self._compile(f"start: {rule}", "json_schema")

    def _call_rules(self, options: ReplyOptions, form: CallFormat) -> str:
        """With the choice "auto", the reply may also be any text, or JSON for its schema."""
        choice, answer = options.tool_choice, options.json_schema
        schemas, may_answer = schemas_of(options.tools, choice), choice == "auto"
        is_parallel = options.parallel_tool_calls and choice in ("auto", "required")
        quote = self._literal
        rules = {
            f"arguments{index}": _json_rule(schema, f"the parameters of {name}")
            for index, (name, schema) in enumerate(schemas.items())
        }
        rules["call"] = " | ".join(
            f"{quote(name + form.between)} arguments{index}" for index, name in enumerate(schemas)
        )
        more = f"({quote(form.again)} call)*" if form.again and is_parallel else ""
        rules["rest"] = f"call {more} {quote(form.after)}"
        rules["start"] = f"{quote(form.before)} rest"
        if may_answer and answer is not None:
            if form.before.startswith("{"):
                raise InvalidValueError(
                    "this model's calls are bare JSON, which an answer in JSON could be taken for; "
                    "give tools or json_schema, not both"
                )
            rules["answer"] = _json_rule(answer, "json_schema")
            rules["start"] += " | answer"
        elif may_answer and quote(form.before).startswith("<["):
            # Ordinary tokens may not spell the opener, which would begin a call unchecked.
            rules["ANY"] = r"/(?s:.*)/"
            rules["TEXT"] = f"ANY & ~(ANY {json.dumps(form.opener)} ANY)"
            rules["start"] = f"TEXT | TEXT? {rules['start']}"
        elif may_answer:
            rules |= {
                "TEXT": r"/(?s:.*)/",
                "opening[lazy]": f"TEXT {json.dumps(form.opener)}",
                "start": f"TEXT | opening {quote(form.before.removeprefix(form.opener))} rest",
            }
        return "\n".join(f"{name}: {rule}" for name, rule in rules.items())

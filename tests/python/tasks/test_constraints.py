"""Schemas, regular expressions and tools, on a model with random weights that knows none."""

import json
import re

import jsonschema
import pydantic
import pytest

import decoders
import samebits as sb
from samebits.tasks.reply_options import ReplyOptions

SHORT = {"type": "string", "maxLength": 6}
SCHEMA = {
    "type": "object",
    "properties": {
        "name": SHORT,
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["é", 'a"b', None]}, "maxItems": 3},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "find", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "now"}},
]
ASK = [{"role": "user", "content": "?"}]
# Each family's way to write calls.
CALLS = {
    "tags": "{% for c in calls %}<call>{{ c | tojson }}</call>{% endfor %}",
    "list": "[CALLS] {{ calls | tojson }}",
    "bare": '{% if calls[1] %}{{ raise_exception("one") }}{% endif %}'
    '{"name": "{{ calls[0].name }}", "parameters": {{ calls[0].arguments | tojson }}}',
}


def template(calls):
    return (
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% if m.tool_calls %}"
        "{% set calls = m.tool_calls | map(attribute='function') | list %}"
        + calls
        + "{% endif %}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}<assistant>{% endif %}"
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("constraints")
    decoders.save("llama", folder, sizes={"max_position_embeddings": 2000, "vocab_size": 300})
    tokenizer = decoders.tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["[CALLS]"]})
    tokenizer.add_tokens(["<call>", "</call>"])
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def generator(folder):
    return sb.Generator(folder)


def test_every_reply_that_ends_by_itself_fits_its_schema(generator):
    results = generator.complete([str(n) for n in range(100)], 200, 1.5, json_schema=SCHEMA)
    assert {result.finish_reason for result in results} == {"stop"}
    for result in results:
        jsonschema.validate(json.loads(result.text), SCHEMA)
    assert len({result.text for result in results}) > 90
    assert generator.generate("7", 200, temperature=1.5, json_schema=SCHEMA) == results[7].text
    assert generator.complete("7", 3, json_schema=json.dumps(SCHEMA)).finish_reason == "length"


def test_a_pydantic_model_is_a_schema(generator):
    class Vote(pydantic.BaseModel, extra="forbid"):
        agrees: bool

    assert Vote.model_validate_json(generator.generate("ok", json_schema=Vote)).agrees in (0, 1)


@pytest.mark.parametrize("regex", [r"[0-9]{2}/[a-c]{1,5}", "yes|no", "[é雨]{3}\n", r'"\\?x"'])
def test_a_reply_matches_its_regular_expression(generator, regex):
    for result in generator.complete(list("abcdefgh"), 64, 1.0, regex=regex):
        assert result.finish_reason == "stop" and re.fullmatch(regex, result.text)


@pytest.mark.parametrize("family", [*CALLS, "none"])
def test_calls_are_in_the_templates_own_format_and_fit_their_schemas(generator, family):
    variables = {"chat_template": template(CALLS.get(family, ""))}
    options = {"tools": TOOLS, "template_variables": variables, "temperature": 2.0}
    options["logit_bias"] = {256: 4}  # or the calls might go on until the context is full
    found = []
    for seed in range(12):
        result = generator.complete(ASK, 900, seed=seed, tool_choice="required", **options)
        assert result.finish_reason == "tool_calls"
        found.append(result.tool_calls)
        for call in result.tool_calls:
            jsonschema.validate(
                call["arguments"], SCHEMA if call["name"] == "find" else {"const": {}}
            )
    assert {call["name"] for calls in found for call in calls} == {"find", "now"}
    assert (max(map(len, found)) > 1) == (family != "bare")
    named = generator.complete(ASK, 900, tool_choice="now", **options)
    assert named.tool_calls == [{"name": "now", "arguments": {}}]
    if family in CALLS:
        reply = {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"function": named.tool_calls[0]}],
        }
        shown = generator._prompts.template.render([*ASK, reply], variables)
        assert f"<assistant>{generator._detokenizer.spell(named.tokens)}<end>" in shown


@pytest.mark.parametrize(("family", "opener"), [("tags", "<call>"), ("list", "[CALLS]")])
def test_the_model_may_answer_or_begin_a_call_by_itself(generator, family, opener):
    variables = {"chat_template": template(CALLS[family])}
    options = {"tools": TOOLS, "template_variables": variables, "parallel_tool_calls": False}
    token = generator._tokenizer.token_to_id(opener)
    answer = generator.complete(ASK, 20, logit_bias={token: -100}, **options)
    assert answer.text and not answer.tool_calls
    call = generator.complete(ASK, 900, logit_bias={token: 100}, **options)
    assert call.finish_reason == "tool_calls" and len(call.tool_calls) == 1
    reply = generator._replier(ReplyOptions.of(tool_choice="auto", **options))(ASK)
    spelled = decoders.tokenizer().convert_tokens_to_ids([*opener, "x"])
    assert not all(map(reply.constraint.accept, spelled))


def test_an_answer_in_json_is_not_taken_for_a_call(generator):
    quoted = '[CALLS] [{"name": "'
    options = {"tools": TOOLS, "json_schema": {"const": quoted}, "logit_bias": {257: -100}}
    variables = {"chat_template": template(CALLS["list"])}
    result = generator.complete(ASK, template_variables=variables, **options)
    assert (json.loads(result.text), result.finish_reason) == (quoted, "stop")
    variables = {"chat_template": template(CALLS["bare"])}
    with pytest.raises(ValueError, match="calls are bare JSON"):
        generator.complete(ASK, template_variables=variables, **options)


def test_a_call_that_begins_in_ordinary_text_is_held_to_its_format(generator):
    reply = generator._replier(ReplyOptions.of(tools=TOOLS, tool_choice="auto"))(ASK)
    good = 'Let me see. <tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
    for text, is_allowed in (
        (good, True),
        ("No <tool> here.", True),
        (good.replace("now", "x"), False),
    ):
        constraint = reply.constraint.copy()
        assert all(map(constraint.accept, decoders.tokenizer().encode(text))) == is_allowed
    assert reply.calls.read(good) == [{"name": "now", "arguments": {}}]
    assert '"name": "find"' in generator._detokenizer.spell(reply.prompt)


def test_bad_grammars_are_named(generator, tmp_path):
    (tmp_path / "other.json").write_text('{"type": "null"}')
    deep = {}
    for _ in range(3000):
        deep = {"items": deep}
    for options, message in [
        ({"json_schema": "{"}, "json_schema is no JSON Schema"),
        ({"json_schema": [1]}, "it is list, and must be a dictionary"),
        ({"json_schema": deep}, "json_schema"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 2}}, "cannot be used"),
        ({"json_schema": {"$ref": (tmp_path / "other.json").as_uri()}}, "cannot be used"),
        ({"json_schema": {"title": "x" * 300_000}}, "it must be at most 262144"),
        ({"regex": "(a"}, "regex cannot be used"),
        ({"regex": "a", "json_schema": {}}, "regex does not go with"),
        ({"tools": TOOLS, "tool_choice": "lose"}, "a tool's name: find, now"),
        ({"tools": TOOLS * 2}, r"the name of tools\[2\] is 'find'"),
        ({"tool_choice": "required"}, "there are no tools"),
    ]:
        with pytest.raises(sb.Error, match=message):
            generator.complete(ASK, **options)

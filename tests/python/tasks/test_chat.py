"""Chat templates and their files, against transformers' apply_chat_template."""

import dataclasses
import datetime
import json

import numpy as np
import pytest
import transformers

import decoders
import samebits as sb
from samebits.data.chat import ChatTemplate
from samebits.hub.layout import companions_in
from samebits.models.model import Model


@dataclasses.dataclass
class Turn:
    role: str
    content: str | None
    tool_calls: list | None = None


CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Å <b>", "day": 2}}}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Höhe & 'time'"}}]
QUESTION = {"role": "user", "content": "When? "}
CHATS = [
    [QUESTION],
    [{"role": "system", "content": ""}, QUESTION, {"role": "assistant", "content": "At "}],
    [QUESTION, {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "7"}],
    [QUESTION, {"role": "assistant", "content": None, "tool_calls": [CALL], "name": None}],
    [QUESTION, Turn("assistant", None, [CALL]), Turn("user", "So?")],
    [{"role": "user", "content": [{"type": "image", "image": object()}, {"text": "What?"}]}],
    [QUESTION, {"role": "assistant", "content": "7", "reasoning": "Hm", "score": np.float32(0.5)}],
    [QUESTION, {"role": "assistant", "content": "7", "thinking": "A", "reasoning_content": "B"}],
]
VARIABLES = [
    {},
    {"tools": TOOLS, "documents": [{"title": "Tides", "text": "At 7."}]},
    {"tools": [], "enable_thinking": np.False_, "eos_token": "!", "add_generation_prompt": False},
]
TEMPLATES = {
    "messages": "{% for m in messages %}{{ m | dictsort }}{{ m.content is defined }}{% endfor %}",
    "given": "{{ tools }} {{ documents }} {{ add_generation_prompt }} {{ enable_thinking }} "
    "{{ eos_token }} {{ bos_token is defined }} {{ continue_final_message is defined }}",
    "tojson": "{{ messages | tojson }}{{ tools | tojson(indent=2) }}{{ tools | tojson(true, 1) }}"
    "{{ messages | tojson(separators=(',', ':'), sort_keys=true, ensure_ascii=true) }}",
    "generation": "{% set a = 1 %}{% for m in messages %}\n  {%- generation -%}\n {% set a = 2 %}"
    "{{ loop.index }}{{ m.role }}{{ a }}\n  {% endgeneration %}\n{{ a }}{% endfor %}",
    "loops": "{% for m in messages %}{% if loop.first %}{% continue %}{% endif %}{{ m.role }}"
    "{% if m.tool_calls %}{% break %}{% endif %}{% endfor %}",
    "state": "{% set n = namespace({'a': 0}, self=1) %}{% for m in messages %}"
    "{% set n.a = n.a + n.self %}{% endfor %}{{ n.a }}{{ dict(a=1) }}{{ dict.fromkeys('ab') }}",
    "spaces": "  {% if true %}\r\n a\r\n\t{% endif %}\n{# note #}\n{{ 'b\\n' }}\n\n",
}


def both(folder, files=None, **config):
    """Our template and transformers' tokenizer, for the same files."""
    decoders.tokenizer().backend_tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>"} | config
    for name, content in {"tokenizer_config.json": config, **(files or {})}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return ChatTemplate(Model(folder, folder)), transformers.AutoTokenizer.from_pretrained(folder)


def assert_same_text(ours, peer, messages, variables):
    options = {"add_generation_prompt": "continue_final_message" not in variables} | variables
    expected = peer.apply_chat_template(messages, tokenize=False, **options)
    assert ours.render(messages, variables=variables) == expected


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_is_given_what_transformers_gives_it(tmp_path, name):
    ours, peer = both(tmp_path, {"chat_template.jinja": TEMPLATES[name]})
    for messages in CHATS:
        for variables in VARIABLES:
            assert_same_text(ours, peer, messages, variables)


@pytest.mark.parametrize("trim", ["", "| trim"])
def test_the_final_message_can_be_continued(tmp_path, trim):
    ours, peer = both(
        tmp_path,
        chat_template="{% for m in messages %}{{ m.thinking }}|{{ (m.content if m.content is string"
        f" else m.content[-1].text) {trim} }}}}<end>{{% endfor %}}{{{{ add_generation_prompt }}}}",
    )
    for messages, key in [(CHATS[1], True), (CHATS[5], True), (CHATS[6], "reasoning")]:
        assert_same_text(ours, peer, messages, {"continue_final_message": key})


NAMED = {"default": "{{ 1 }}", "tool_use": "{{ 2 }}", "rag": "{{ 3 }}"}
FILES = {
    "chat_template.jinja": "{{ 4 }}",
    "additional_chat_templates/tool_use.jinja": "{{ 5 }}",
    "additional_chat_templates/rag.jinja": "{{ 6 }}",
}


@pytest.mark.parametrize(
    ("stored", "files"),
    [
        (NAMED, {}),
        ([{"name": name, "template": text} for name, text in NAMED.items()], {}),
        (NAMED, {"chat_template.json": {"chat_template": "{{ 7 }}"}}),
        (NAMED, FILES),
        (None, FILES | {"additional_chat_templates/default.jinja": "{{ 8 }}"}),
    ],
)
def test_the_same_template_is_chosen(tmp_path, stored, files):
    ours, peer = both(tmp_path, files, chat_template=stored)
    for variables in [*VARIABLES, {"chat_template": "rag"}, {"chat_template": "{{ 9 }}"}]:
        assert_same_text(ours, peer, CHATS[0], variables)


def test_named_templates_are_fetched_and_copied_with_a_model(tmp_path):
    both(tmp_path, FILES)
    assert set(FILES) <= set(map(str, companions_in(tmp_path)))


@pytest.mark.parametrize("layout", [{}, {"added_tokens_decoder": {}}])
def test_special_tokens_come_from_the_same_files(tmp_path, layout):
    names = ("bos", "eos", "unk", "pad", "sep", "image", "audio", "add_bos")
    ours, peer = both(
        tmp_path,
        {"special_tokens_map.json": {"eos_token": {"content": "<stop>"}, "sep_token": "<sep>"}},
        chat_template="|".join(f"{{{{ {name}_token }}}}" for name in names),
        bos_token={"__type": "AddedToken", "content": "<go>"},
        pad_token=None,
        add_bos_token=True,
        image_token="<image>",
        extra_special_tokens={"audio_token": "<audio>"},
        **layout,
    )
    assert_same_text(ours, peer, CHATS[0], {})


def test_the_date_is_today_unless_it_is_pinned(tmp_path):
    ours, peer = both(tmp_path, chat_template="{{ strftime_now('%d %b %Y %H') }}")
    before = peer.apply_chat_template(CHATS[0], tokenize=False)
    assert ours.render(CHATS[0]) in (before, peer.apply_chat_template(CHATS[0], tokenize=False))
    for pinned, expected in [
        ("2024-02-29", "29 Feb 2024 00"),
        (datetime.date(2024, 2, 29), "29 Feb 2024 00"),
        ("2024-02-29T09:30", "29 Feb 2024 09"),
        (datetime.datetime(2024, 2, 29, 9), "29 Feb 2024 09"),
    ]:
        assert ours.render(CHATS[0], variables={"strftime_now": pinned}) == expected


def test_control_tokens_that_transformers_would_disarm_are_refused(tmp_path):
    ours, _ = both(
        tmp_path, chat_template="{{ messages[0].content }}", sanitize_control_tokens=True
    )
    assert ours.render(CHATS[0]) == "When? "
    with pytest.raises(sb.Error, match="'<end>', and sanitize_control_tokens"):
        ours.render([{"role": "user", "content": "a<end>"}])


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        (None, "has no chat template"),
        (7, "chat_template holds 7"),
        (["a"], r"chat_template holds \['a'\]"),
        ([{"name": "default"}], "chat_template holds None"),
        ({"rag": "a"}, r"no chat template named 'default'.*\['rag'\]"),
        ("\n{% generation %}", "fails in line 2"),
        ("{{ 1 | shout }}", "No filter named 'shout'"),
        ("{{ 1 / 0 }}", "fails: division by zero"),
        ("{{ missing | tojson }}", "fails: .*not JSON serializable"),
        ("{{ strftime_now(1) }}", "template fails"),
        ("{{ raise_exception('No system role') }}", "refuses these messages: No system role"),
    ],
)
def test_a_bad_template_is_an_error_when_it_is_used(tmp_path, stored, message):
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": stored}))
    template = ChatTemplate(Model(tmp_path, tmp_path))
    with pytest.raises(sb.Error, match=message):
        template.render(CHATS[0])


def test_bad_messages_and_variables_are_named(tmp_path):
    ours, _ = both(tmp_path, chat_template="{{ messages }}")
    endless = []
    endless.append(endless)
    for messages, variables, message in [
        ([], {}, "the list of messages is empty"),
        ([{"role": "user", "text": "a"}], {}, "must have a role and a content"),
        ([{"role": "user", "content": b"a"}], {}, r"prompt\[0\]\['content'\] is bytes"),
        (CHATS[0], {"tools": [len]}, r"tools\[0\] is builtin.*JSON Schema"),
        (CHATS[0], {"documents": "a"}, "documents is str"),
        (CHATS[0], {"messages": []}, "name is 'messages'"),
        (CHATS[0], {1: 2}, "name is 1"),
        (CHATS[0], {"a": endless}, "contains itself"),
        (CHATS[0], {"strftime_now": "today"}, "strftime_now is 'today'; it must be a date"),
        (CHATS[0], {"chat_template": "rga"}, "no chat template named 'rga'"),
        (CHATS[3], {"continue_final_message": True}, "has no text in 'content'"),
        (CHATS[0], {"continue_final_message": True, "add_generation_prompt": True}, "not both"),
    ]:
        with pytest.raises(sb.Error, match=message):
            ours.render(messages, variables=variables)

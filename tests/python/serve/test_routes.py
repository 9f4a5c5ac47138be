"""The server, through OpenAI's client, lm-eval and a browser."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import openai
import pydantic
import pytest
from lm_eval.api.instance import Instance
from lm_eval.models.openai_completions import LocalCompletionsAPI
from playwright.sync_api import expect, sync_playwright

import decoders
import samebits as sb
import tiny
from servers import KEY, NEVER_ENDS, save_chat_model, serving
from support import assert_same_bytes

# The client calls /v1/completions deprecated. Evaluations depend on it.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

ASK = [{"role": "user", "content": "Name a bird."}]
CHAT = {"model": "chat", "messages": ASK, "max_tokens": 30}
CITY = {"properties": {"city": {"enum": ["Oslo", "Köln"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    save_chat_model(folder / "chat")
    tiny.encoder(folder / "vectors")
    config = tiny.classifier(folder / "ranker", ["LABEL_0"]) / "config.json"
    classes = {"architectures": ["BertForSequenceClassification"]}
    config.write_text(json.dumps(json.loads(config.read_text()) | classes))
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serving(
        *(folder / name for name in ("chat", "vectors", "ranker")), "--draft", "lookup"
    ) as s:
        yield s


@pytest.fixture(scope="module")
def client(server):
    return server.client()


@pytest.fixture(scope="module")
def generator(folder):
    return sb.Generator(folder / "chat")


def test_a_chat_is_the_generators_whole_or_streamed(client, generator):
    options = CHAT | {"temperature": 0.9, "seed": 4, "n": 2, "logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**options, extra_body={"min_p": 0.01})
    assert (whole.system_fingerprint, whole.model) == (generator.fingerprint, "chat")
    *chunks, last = client.chat.completions.create(
        **options, stream=True, stream_options={"include_usage": True}, extra_body={"min_p": 0.01}
    )
    results = [generator.complete(ASK, 30, 0.9, seed, 2, min_p=0.01) for seed in (4, 5)]
    for choice, result in zip(whole.choices, results, strict=True):
        assert (choice.message.content, choice.finish_reason) == (result.text, result.finish_reason)
        entries = choice.logprobs.content
        assert [entry.logprob for entry in entries] == result.logprobs
        tops = [[top.logprob for top in entry.top_logprobs] for entry in entries]
        assert tops == [list(top.values()) for top in result.top_logprobs]
        assert b"".join(bytes(e.bytes) for e in entries).decode(errors="replace") == result.text
        pieces = [c.choices[0] for c in chunks if c.choices[0].index == choice.index]
        assert "".join(piece.delta.content for piece in pieces) == result.text
        assert [entry for piece in pieces for entry in piece.logprobs.content] == entries
        assert (pieces[0].delta.role, pieces[-1].finish_reason) == (
            "assistant",
            result.finish_reason,
        )
    for usage in (whole.usage, last.usage):
        assert usage.prompt_tokens == results[0].prompt_tokens
        assert usage.completion_tokens == sum(len(result.tokens) for result in results)
    assert last.usage.prompt_tokens_details.cached_tokens == results[0].prompt_tokens - 1


def test_answers_under_load_are_those_alone(client, generator):
    prompts = [f"{number} herons " * number for number in range(1, 25)]

    def ask(prompt):
        options = {"max_tokens": 40, "temperature": 0.7, "seed": 1, "logprobs": 0}
        (choice,) = client.completions.create(model="chat", prompt=prompt, **options).choices
        return choice.text, choice.logprobs.token_logprobs

    alone = [generator.complete(prompt, 40, 0.7, 1, 0) for prompt in prompts]
    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(ask, prompts)) == [(each.text, each.logprobs) for each in alone]


def test_content_parts_and_a_fresh_seed(client, generator):
    parts = [{"type": "text", "text": "Name"}, {"type": "text", "text": "a bird."}]
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    (choice,) = client.chat.completions.create(
        **CHAT | {"messages": messages}, temperature=1
    ).choices
    plain = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Name\na bird."},
    ]
    assert (
        choice.seed and choice.message.content == generator.complete(plain, 30, 1, choice.seed).text
    )


def test_a_response_format_is_kept(client):
    class Vote(pydantic.BaseModel):
        agrees: bool

    parsed = client.chat.completions.parse(**CHAT, response_format=Vote)
    assert isinstance(parsed.choices[0].message.parsed, Vote)
    closes = {"logit_bias": {str(decoders.tokenizer().encode("}")[0]): 100}}
    reply = client.chat.completions.create(
        **CHAT, response_format={"type": "json_object"}, **closes
    )
    assert json.loads(reply.choices[0].message.content) == {}


def test_a_tool_is_called_and_its_result_goes_back(client, generator):
    options = CHAT | {"tools": TOOLS, "max_tokens": 200}
    chosen = {"tool_choice": {"type": "function", "function": {"name": "weather"}}}
    (choice,) = client.chat.completions.create(**options, **chosen).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    jsonschema.validate(json.loads(call.function.arguments), CITY)
    chunks = [
        c.choices[0] for c in client.chat.completions.create(**options, **chosen, stream=True)
    ]
    assert not any(chunk.delta.content for chunk in chunks)
    assert chunks[-1].delta.tool_calls[0].function.arguments == call.function.arguments
    result = {"role": "tool", "tool_call_id": call.id, "content": "Rain."}
    after = client.chat.completions.create(**options | {"messages": [*ASK, choice.message, result]})
    function = {"name": "weather", "arguments": json.loads(call.function.arguments)}
    history = [*ASK, {"role": "assistant", "tool_calls": [{"function": function}]}, result]
    assert after.choices[0].message.content == generator.complete(history, 200, tools=TOOLS).text
    (cut,) = client.chat.completions.create(**options | {"max_tokens": 20}, **chosen).choices
    assert (cut.finish_reason, cut.message.content) == ("length", '<tool_call>\n{"name":')


def test_echo_scores_prompts_of_texts_or_tokens(client, generator):
    options = {"model": "chat", "echo": True, "logprobs": 1, "max_tokens": 0}
    first, second = client.completions.create(prompt=["Où?", "ok"], **options).choices
    assert (first.text, second.text, second.index) == ("Où?", "ok", 1)
    assert first.logprobs.tokens == ["O", r"bytes:\xc3", r"bytes:\xb9", "?"]
    assert first.logprobs.token_logprobs == [None, *generator.score("O", "ù?")]
    assert second.logprobs.text_offset == [0, 1]
    (same,) = client.completions.create(
        prompt=decoders.tokenizer().encode("Où?"), **options
    ).choices
    assert same == first
    ends = {"max_tokens": 1, "logit_bias": {"256": 100}}
    (ended,) = client.completions.create(prompt="ok", **options | ends).choices
    assert (ended.text, ended.logprobs.tokens) == ("ok", ["o", "k", "<end>"])


def test_lm_eval_gets_the_generators_scores_and_texts(server, folder, generator):
    model = LocalCompletionsAPI(
        base_url=f"{server.url}/v1/completions",
        model="chat",
        tokenizer=str(folder / "chat"),
        tokenizer_backend="huggingface",
        header={"Authorization": f"Bearer {KEY}"},
        batch_size=2,
    )
    greedy = next(
        (prompt, text)
        for prompt in map(str, range(99))
        if (text := generator.generate(prompt, 2)).isalpha() and text.isascii()
    )
    pairs = [("A heron", " waits"), ("Rain", " falls on the ferry"), greedy]
    scores = model.loglikelihood([Instance("loglikelihood", {}, pair, 0) for pair in pairs])
    assert scores == [(pytest.approx(sum(generator.score(*p))), p == greedy) for p in pairs]
    asked = Instance("generate_until", {}, ("A heron", {"until": ["e"], "max_gen_toks": 30}), 0)
    assert model.generate_until([asked]) == [generator.generate("A heron", 30, stop="e")]


def test_vectors_are_the_embedders_in_any_batch(client, folder):
    texts, embedder = tiny.texts(200), sb.Embedder(folder / "vectors")
    texts = [text for text in texts if not embedder._encoder.tokenize(text).was_truncated]

    def embed(given, **options):
        data = client.embeddings.create(model="vectors", input=given, **options).data
        return np.array([each.embedding for each in data], np.float32)

    expected = embedder.encode(texts)
    assert_same_bytes(embed(texts), expected)
    assert_same_bytes(embed(texts[:3], encoding_format="float"), expected[:3])
    with ThreadPoolExecutor(12) as pool:
        assert_same_bytes(np.concatenate(list(pool.map(embed, texts[:40]))), expected[:40])
    cut = embedder.encode(texts[:3], truncate_dim=8, normalize_embeddings=True)
    assert_same_bytes(embed(texts[:3], dimensions=8), cut)
    long = "the ferry " * 999
    with pytest.raises(openai.BadRequestError, match=r"input\[1\] makes more than the"):
        embed(["ok", long])
    assert_same_bytes(embed([long], extra_body={"truncate": True}), embedder.encode([long]))


def test_reranking_is_the_classifiers(server, folder):
    texts = ["the ferry", "a heron waits", "rain"]
    body = {"query": "when", "documents": texts, "top_n": 2, "return_documents": True}
    status, answer = server.ask("/v1/rerank", body)
    hits = sb.Classifier(folder / "ranker").rank("when", texts, 2, return_documents=True)
    found = [(r["index"], r["relevance_score"], r["document"]["text"]) for r in answer["results"]]
    assert (status, found) == (200, [tuple(hit.values()) for hit in hits])


def test_models_health_and_metrics(server, client):
    assert [model.id for model in client.models.list()] == ["chat", "vectors", "ranker"]
    assert client.models.retrieve("vectors").task == "embed"
    assert server.ask("/health", key="") == (200, {"status": "ok"})
    assert "/v1/rerank" in server.ask("/openapi.json")[1]["paths"]
    before = server.metric("samebits_tokens_total")
    usage = client.completions.create(model="chat", prompt="metrics", **NEVER_ENDS).usage
    cached = usage.prompt_tokens_details.cached_tokens
    server.wait_for("samebits_tokens_total", before + 7 + 16 + cached)


def test_every_route_that_uses_a_model_needs_the_key(server):
    paths = server.ask("/openapi.json")[1]["paths"]
    for path in paths.keys() - {"/health", "/metrics"}:
        for key in ("", KEY[:-1], "é"):
            status, answer = server.ask(path, {} if "post" in paths[path] else None, key=key)
            assert (status, answer["error"]["code"]) == (401, "invalid_api_key")
    with pytest.raises(openai.AuthenticationError):
        server.client("wrong").models.list()


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}]
BAD_CHATS = [
    ({"model": "../vectors"}, 404, "there is no model '../vectors'; this server has chat"),
    ({"model": "vectors"}, 400, "cannot generate"),
    ({"audio": {}}, 400, "does not implement the parameter 'audio'"),
    ({"messages": IMAGE}, 400, "messages.0.content.0.type is 'image_url'"),
    ({"messages": []}, 400, "messages is a list"),
    ({"messages": [{"role": "user", "content": "\ud800"}]}, 400, "surrogate"),
    ({"messages": [{"role": "user", "content": "x" * 100_001}]}, 400, "context holds 100000"),
    ({"temperature": -1}, 400, "temperature is -1"),
    ({"temperature": float("nan")}, 400, "temperature is nan"),
    ({"max_tokens": "9"}, 400, "max_tokens is '9'"),
    ({"max_tokens": 2**70}, 400, "does not fit in 64 bits"),
    ({"n": 257}, 400, "n is 257"),
    ({"logit_bias": {"300": 1}}, 400, "outside the model's vocabulary"),
    ({"top_logprobs": 1}, 400, "top_logprobs needs logprobs"),
    ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, 400, "cannot set chat_template"),
    ({"tool_choice": "required"}, 400, "there are no tools"),
    ({"response_format": {"type": "json_schema"}}, 400, "response_format has json_schema"),
    ({"regex": "x" * 300_000}, 400, "at most 262144"),
]


def test_bad_requests_get_openais_errors_and_harm_no_other(server, client, generator):
    running = client.completions.create(
        model="chat", prompt="ok", max_tokens=3000, stream=True, **NEVER_ENDS
    )
    cases = [("/v1/chat/completions", CHAT | change, *rest) for change, *rest in BAD_CHATS]
    for path, body, status, message in [
        *cases,
        ("/v1/completions", {"prompt": "ok", "suffix": "x"}, 400, "parameter 'suffix'"),
        ("/v1/completions", {"prompt": ["ok"] * 200, "n": 2}, 400, "a request may have 256"),
        ("/v1/completions", {}, 400, "the parameter 'prompt' is missing"),
        ("/v1/completions", b'{"prompt": ', 400, "the body must be a JSON object"),
        ("/v1/completions", b"[" * 100_000, 400, "body"),
        ("/v1/completions", b"\xff\xfe\xfd", 400, "body"),
        ("/v1/completions", iter([b" " * 2**20] * 8 + [b"{}"]), 413, "which is the limit"),
        ("/v1/embeddings", {"input": [[1, 2]]}, 400, "input.0 is a list"),
        ("/v1/embeddings", {"input": "ok", "dimensions": 99}, 400, "vectors have 32"),
        ("/v1/nothing", {}, 404, "Not Found"),
        ("/v1/embeddings", None, 405, "Not Allowed"),
    ]:
        found, answer = server.ask(path, body)
        assert (found, set(answer["error"])) == (status, {"message", "type", "param", "code"}), (
            answer
        )
        assert message in answer["error"]["message"]
    assert server.ask("/v1/completions", b"", **{"Content-Length": str(2**40)})[0] == 413
    text = "".join(chunk.choices[0].text for chunk in running)
    assert text == generator.generate("ok", 3000, logit_bias={256: -100})


ENDLESS = {"prompt": "ok", "max_tokens": 99_000, **NEVER_ENDS}


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_work(server, stream):
    connection = server.send("/v1/completions", ENDLESS | {"stream": stream, "n": 3})
    server.wait_for("samebits_running", 3)
    connection.close()
    server.wait_for("samebits_running", 0)
    assert server.metric("samebits_pages_in_use") == 0


def test_a_full_queue_refuses_at_once_and_recovers(server):
    for count, n in ((4, 256), (256, 1)):
        connections = [server.send("/v1/completions", ENDLESS | {"n": n}) for _ in range(count)]
        server.wait_for("samebits_waiting", count * n - 64)
        status, answer = server.ask("/v1/completions", {"prompt": "ok"})
        assert (status, answer["error"]["type"]) == (429, "rate_limit_error")
        for connection in connections:
            connection.close()
        server.wait_for("samebits_waiting", 0)
        server.wait_for("samebits_pages_in_use", 0)
    assert server.ask("/v1/completions", {"prompt": "ok"})[0] == 200


def test_the_page_chats_and_shows_text_as_text(server, generator):
    markup = "<img src=x onerror=alert(1)><b>bold</b>"
    requests, problems = [], []

    def constrain(route):
        requests.append(route.request.post_data_json)
        route.continue_(post_data=json.dumps(requests[-1] | {"regex": regexes.pop(0)}))

    regexes = [markup.replace("(", r"\(").replace(")", r"\)"), "[a-z]{9}", "(", "x{90000}"]
    with sync_playwright() as tool:
        page = tool.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.on("pageerror", lambda error: problems.append(error))
        page.route("**/chat/completions", constrain)
        page.goto(server.url)
        expect(page.get_by_role("status")).to_contain_text("API key")
        page.get_by_label("API key").fill(KEY)
        page.get_by_label("API key").press("Enter")
        expect(page.get_by_label("Model")).to_have_value("chat")
        for text, status in (("<i>Hi</i>", "Wrote"), ("More", "Wrote 9"), ("Bad", "regex cannot")):
            page.get_by_label("Message").fill(text)
            page.keyboard.press("Enter")
            expect(page.get_by_role("status")).to_contain_text(status)
        history = requests[1]["messages"]
        lines = [message["content"] for message in history]
        assert lines == ["<i>Hi</i>", markup, "More"]
        second = generator.generate(history, regex="[a-z]{9}")
        assert page.locator("#log p").all_text_contents() == [*lines, second]
        assert page.locator("#log p *").count() == 0
        page.get_by_role("button", name="Send").click()  # the refused message is still there
        expect(page.locator("#log p").last).to_contain_text("xxx")
        page.get_by_role("button", name="Stop").click()
        expect(page.get_by_role("button", name="Send")).to_be_visible()
        server.wait_for("samebits_running", 0)
        page.get_by_role("button", name="New chat").click()
        assert page.locator("#log p").count() == 0 and not problems

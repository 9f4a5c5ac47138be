"""What the server promises besides speed: the same answers, valid JSON, and flat memory."""

import http.client
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import jsonschema
import numpy as np

import http_servers
import samebits as sb
from http_servers import NEVER_ENDS, Body, Server
from serving_models import Files

Row = dict[str, Any]
_REQUESTS = 64
# The portable backend is so slow that it gets only the shortest ones.
_PORTABLE_REQUESTS = 4
_SOAK_SECONDS = 600
_SCHEMAS = [
    {
        "type": "object",
        "properties": {
            "topic": {"type": "string", "maxLength": 30},
            "year": {"type": "integer", "minimum": 1000, "maximum": 2100},
            "tone": {"enum": ["neutral", "warm", "critical"]},
        },
        "required": ["topic", "year", "tone"],
        "additionalProperties": False,
    },
    {"type": "array", "items": {"type": "string", "pattern": "^[a-z]{2,9}$"}, "maxItems": 4},
]


def _requests(ids: list[int]) -> list[Body]:
    """The prompts' lengths go from 10 to 1,000, and most are short. Every second one samples."""
    lengths = (10 * 100 ** (np.linspace(0, 1, _REQUESTS) ** 2)).round().astype(int)
    return [
        {"prompt": ids[index * 1000 :][:length], "max_tokens": 16, "logprobs": 1, "seed": index}
        | {"temperature": 0.8 * (index % 2)}
        for index, length in enumerate(lengths)
    ]


def _answers(server: Server, bodies: list[Body], clients: int, shuffle: int = 0) -> list[Any]:
    order = random.Random(shuffle).sample(range(len(bodies)), len(bodies))
    answers = dict(zip(order, server.ask_all([bodies[i] for i in order], clients), strict=True))
    return [answers[index]["choices"][0] for index in range(len(bodies))]


def _differences(alone: list[Any], others: list[Any]) -> Row:
    pairs = list(zip(alone, others, strict=False))
    return {
        "requests": len(pairs),
        "texts": sum(a["text"] != b["text"] for a, b in pairs),
        "logprobs": sum(a["logprobs"] != b["logprobs"] for a, b in pairs),
    }


def sameness(files: Files, smaller: Files | None, ids: list[int]) -> list[Row]:
    bodies, rows = _requests(ids), list[Row]()

    def add(server: str, how: str, alone: list[Any], others: list[Any]) -> None:
        rows.append(
            {"model": files.name, "server": server, "how": how} | _differences(alone, others)
        )

    with http_servers.ours(files.ours, "--cache-memory", "4GB") as server:
        alone = _answers(server, bodies, 1)
        add("samebits", "16 clients, warm cache", alone, _answers(server, bodies, 16, 1))
    small = 20 * sb.Generator(files.ours)._core.page_bytes
    runs: list[tuple[str, int, list[object], str | None]] = [
        ("16 clients, cold cache", 16, [], None),
        ("16 clients, a cache of 1,280 tokens", 16, ["--cache-memory", small], None),
        ("4 clients, `--draft lookup`", 4, ["--draft", "lookup"], None),
    ]
    if smaller:
        runs.append((f"4 clients, {smaller.name} as the draft", 4, ["--draft", smaller.ours], None))
    runs += [(f"16 clients, {backend}", 16, [], backend) for backend in sb.backends()[1:]]
    for shuffle, (how, clients, options, backend) in enumerate(runs, 2):
        own = bodies[:_PORTABLE_REQUESTS] if backend == "portable" else bodies
        with http_servers.ours(files.ours, *options, backend=backend) as server:
            add("samebits", how, alone, _answers(server, own, clients, shuffle))
    cold = [body | {"cache_prompt": False} for body in bodies]
    with http_servers.theirs(files.theirs, 16, 1024 + 256) as server:
        alone = _answers(server, cold, 1)
        add("llama-server", "16 clients, cold cache", alone, _answers(server, cold, 16, 2))
    return rows


def _described(text: str, number: int) -> Body:
    named = {"name": "answer", "schema": _SCHEMAS[number % 2]}
    return {
        "messages": [{"role": "user", "content": f"Describe this in JSON: {text}"}],
        "response_format": {"type": "json_schema", "json_schema": named},
        "temperature": 1,
        "seed": number,
        "max_tokens": 200,
    }


def schemas(files: Files, texts: list[str]) -> Row:
    with http_servers.ours(files.ours) as server:
        bodies = [_described(text[:60], number) for number, text in enumerate(texts[:100])]
        choices = [answer["choices"][0] for answer in server.ask_all(bodies, 16)]
    ended = [
        (n, c["message"]["content"]) for n, c in enumerate(choices) if c["finish_reason"] == "stop"
    ]
    valid = 0
    for number, text in ended:
        with suppress(ValueError):
            valid += jsonschema.Draft202012Validator(_SCHEMAS[number % 2]).is_valid(
                json.loads(text)
            )
    return {"model": files.name, "asked": len(choices), "ended": len(ended), "valid": valid}


def _hang_up(server: Server, body: Body, seconds: float) -> None:
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    headers = {"Content-Type": "application/json"}
    connection.request("POST", "/v1/completions", json.dumps(body), headers)
    time.sleep(seconds)
    connection.close()


def soak(models: list[Files], embedder: str, texts: list[str]) -> Row:
    """Eight clients: chats, schemas, vectors, and long requests that they leave."""
    end = time.monotonic() + _SOAK_SECONDS
    paths: list[Path] = [files.ours for files in models]

    def client(seed: int) -> list[str]:
        rng, done = random.Random(seed), []
        while time.monotonic() < end:
            text = rng.choice(texts)[: rng.choice([40, 200, 800])]
            model = {"model": rng.choice([*paths, paths[0], paths[0]]).name}
            done.append(kind := rng.choice(["chat", "schema", "vectors", "left"]))
            if kind == "left":
                body = {"prompt": text, "max_tokens": 4000, "stream": rng.random() < 0.5}
                _hang_up(server, body | model | NEVER_ENDS, rng.uniform(0, 3))
            elif kind == "vectors":
                server.ask({"input": rng.sample(texts, 4), "truncate": True})
            else:
                chat = {"messages": [{"role": "user", "content": text}], "max_tokens": 24, "n": 2}
                server.ask((chat if kind == "chat" else _described(text, len(done))) | model)
        return done

    options = ("--cache-memory", "200MB", "--draft", "lookup")
    with http_servers.ours(*paths, embedder, *options) as server, ThreadPoolExecutor(8) as pool:
        clients, memory = [pool.submit(client, seed) for seed in range(8)], []
        for _ in range(5):
            time.sleep(_SOAK_SECONDS / 5)
            memory.append(server.metric("process_resident_memory_bytes") / 1e6)
        done = [kind for each in clients for kind in each.result()]
        time.sleep(5)  # the last step of those who left
        pages = server.metric("samebits_pages_in_use")
    return {"requests": len(done), "left": done.count("left"), "memory": memory, "pages": pages}

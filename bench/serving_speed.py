"""How fast the server writes, beside llama.cpp's."""

import itertools
import json
import re
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

import http_servers
import llama_tools
import samebits as sb
from http_servers import NEVER_ENDS, Server
from samebits import _core
from serving_models import Files
from timing import Times, fastest, median, speedup

Row = dict[str, Any]
_CLIENTS, _PROMPT, _WRITTEN, _DEPTH, _CHAT = 16, 32, 64, 4096, 1700
_ENDLESS = {int(token): bias for token, bias in NEVER_ENDS["logit_bias"].items()}


def _in_turns(contenders: Mapping[str, Callable[[int], float]], rounds: int) -> Times:
    """Each contender is given the round's number, and returns its seconds."""
    times: Times = {name: [] for name in contenders}
    for number, (name, measure) in itertools.product(range(rounds), contenders.items()):
        time.sleep(0.2)  # the last one's threads still spin
        times[name].append(measure(number))
    return times


def _reading_seconds(size: int) -> Callable[[int], float]:
    """How long all the threads take to read this many bytes."""
    parts = np.array_split(np.ones(size // 8, np.int64), _core.num_threads())

    def read(_: int) -> float:
        with ThreadPoolExecutor(len(parts)) as pool:
            start = time.perf_counter()
            list(pool.map(np.max, parts * 3))
            return (time.perf_counter() - start) / 3

    return read


def _body(prompt: list[int]) -> http_servers.Body:
    return {"prompt": prompt, "max_tokens": _WRITTEN, "temperature": 0, **NEVER_ENDS}


def _asked(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


class SpeedBench:
    """`ids` are the tokens of a long text."""

    def __init__(self, files: Files, ids: list[int], rounds: int) -> None:
        self._files, self._ids, self._rounds = files, ids, min(rounds, 3)
        self._generator = sb.Generator(files.ours)

    def _text(self, start: int, count: int) -> str:
        return self._generator._detokenizer.decode(self._ids[start : start + count])

    def _row(self, work: str, times: Times) -> Row:
        row = {
            "model": self._files.name,
            "work": work,
            "rate": 1 / median(times["ours"]),
            "peer_rate": 1 / median(fastest(times, "theirs")),
            "vs_llama": speedup(times["ours"], fastest(times, "theirs")),
        }
        return row | (
            {"share": speedup(times["ours"], times["read"])[1]} if "read" in times else {}
        )

    def _one_client(self, pair: Mapping[str, Server], depth: int) -> Row:
        body = _body(self._ids[:depth])
        for server in pair.values():
            server.ask(body | {"max_tokens": 1})
        cache = self._generator._core.page_bytes * depth // 64
        timed = {name: lambda _, own=own: own.seconds_a_token([body]) for name, own in pair.items()}
        reading = {"read": _reading_seconds(self._files.sizes[0] + cache)}
        return self._row(
            f"1 client, after {depth:,} tokens", _in_turns(timed | reading, self._rounds)
        )

    def _many_clients(self, server: Server, number: int) -> float:
        starts = (10_000 + (number * _CLIENTS + client) * _PROMPT for client in range(_CLIENTS))
        return server.seconds_a_token([_body(self._ids[at : at + _PROMPT]) for at in starts])

    def _batched_bench(self, _: int) -> float:
        sizes = ("-npp", _PROMPT, "-ntg", _WRITTEN, "-npl", _CLIENTS, "-c", 4096)
        options = ("-t", _core.num_threads(), "-fa", "on", "--output-format", "jsonl")
        program = llama_tools.program("llama-batched-bench")
        printed = llama_tools.run(program, "-m", self._files.theirs, *sizes, *options)
        return float(1 / json.loads(printed.strip().splitlines()[-1])["speed_tg"])

    def _batch(self, _: int) -> float:
        prompts = [self._ids[at * _PROMPT :][:_PROMPT] for at in range(_CLIENTS)]
        self._generator.complete(prompts, 1)
        start = time.perf_counter()
        self._generator.complete(prompts, _WRITTEN, logit_bias=_ENDLESS)
        return (time.perf_counter() - start) / _CLIENTS / _WRITTEN

    def throughput(self) -> list[Row]:
        with http_servers.ours(self._files.ours) as mine:
            with http_servers.theirs(self._files.theirs, _CLIENTS, 256) as peer:
                pair = {"ours": mine, "theirs": peer}
                timed = {name: partial(self._many_clients, own) for name, own in pair.items()}
                rows = [self._row(f"{_CLIENTS} clients", _in_turns(timed, self._rounds))]
            one_slot = partial(http_servers.theirs, self._files.theirs, 1, _DEPTH + 256)
            with one_slot("on") as peer, one_slot("off") as plain:
                pair = {"ours": mine, "theirs": peer, "theirs, without flash attention": plain}
                rows += [self._one_client(pair, depth) for depth in (_PROMPT, _DEPTH)]
        times = _in_turns({"ours": self._batch, "theirs": self._batched_bench}, self._rounds)
        return [*rows, self._row(f"{_CLIENTS} sequences, against `llama-batched-bench`", times)]

    def _turns(self, server: Server) -> tuple[float, float]:
        """The seconds until the first token of a chat's first turn, and of its second."""
        messages, seconds = _asked(self._text(20_000, _CHAT - 30)), []
        for _ in range(2):
            body = {"messages": messages, "temperature": 0}
            seconds.append(server.seconds_a_token([body | {"max_tokens": 1, **NEVER_ENDS}]))
            reply = server.ask(body | {"max_tokens": 24})["choices"][0]["message"]["content"]
            question = {"role": "user", "content": "Say that again in one sentence, please."}
            messages = [*messages, {"role": "assistant", "content": reply}, question]
        return seconds[0], seconds[1]

    def second_turn(self) -> Row:
        with http_servers.ours(self._files.ours) as mine:
            first, second = self._turns(mine)
        with http_servers.theirs(self._files.theirs, 1, 2 * _CHAT) as peer:
            peer_first, peer_second = self._turns(peer)
        row = {"first": first, "second": second, "peer_first": peer_first}
        return {
            "model": self._files.name,
            **row,
            "peer_second": peer_second,
            "gain": first / second,
        }

    def _speculation(self, work: str, draft: Any, prompt: Any, **options: Any) -> Row:
        guessing = sb.Generator(self._files.ours, draft=draft)

        def seconds(generator: sb.Generator, _: int) -> float:
            start = time.perf_counter()
            written = len(generator.complete(prompt, 128, **options).tokens)
            return (time.perf_counter() - start) / written

        pair = {"plain": self._generator, "guessing": guessing}
        for generator in pair.values():
            generator.complete(prompt, 3, **options)
        times = _in_turns({name: partial(seconds, own) for name, own in pair.items()}, self._rounds)
        counts = guessing._engine.counts()
        return {
            "model": self._files.name,
            "work": work,
            "draft": draft if draft == "lookup" else "SmolLM2-360M",
            "rate": 1 / median(times["guessing"]),
            "gain": speedup(times["guessing"], times["plain"]),
            "right": counts["accepted"] / counts["guessed"],
        }

    def speculation(self, smaller: Files | None) -> list[Row]:
        # WikiText has spaces around its punctuation.
        spaced = " ".join(self._text(30_000, 160).split())
        fixing = _asked(f"Rewrite this text, fixing only its spacing and punctuation:\n\n{spaced}")
        clean = re.sub(r' (?=[,.\'])|" | @(?=-)|(?<=-)@ ', "", spaced.partition(" . ")[2])
        rewriting = _asked(f'Rewrite this text, replacing "song" with "track":\n\n{clean}')
        # The reply draws from eight tokens, and in the prompt a ninth follows any three of them.
        few = range(1000, 1008)
        decoys = [token for three in itertools.product(few, repeat=3) for token in (*three, 2000)]
        random = {"temperature": 10, "logit_bias": dict.fromkeys(few, 100), "top_k": 8}
        rows = [
            self._speculation("replacing a word in a text", "lookup", rewriting),
            self._speculation("fixing a text's spacing", "lookup", fixing),
            self._speculation("a prompt that misleads", "lookup", decoys, **random),
        ]
        if smaller:
            rows.append(self._speculation("replacing a word in a text", smaller.ours, rewriting))
        return rows

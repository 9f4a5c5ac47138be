"""`samebits serve` and `llama-server`, on the loopback address, behind one client."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

import llama_tools
from samebits import _core

Body = dict[str, Any]
# SmolLM2's two end tokens.
NEVER_ENDS = {"logit_bias": {"0": -100, "2": -100}}


@dataclass
class Server:
    port: int

    def _open(self, path: str, body: Body | None = None) -> bytes:
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"http://127.0.0.1:{self.port}{path}", data, headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            return bytes(answer.read())

    def ask(self, body: Body) -> Any:
        kind = "embeddings" if "input" in body else "completions"
        return json.loads(self._open(f"/v1/{'chat/' * ('messages' in body)}{kind}", body))

    def ask_all(self, bodies: Iterable[Body], clients: int) -> list[Any]:
        with ThreadPoolExecutor(clients) as pool:
            return list(pool.map(self.ask, bodies))

    def seconds_a_token(self, bodies: Sequence[Body]) -> float:
        """With a client for each body."""
        start = time.perf_counter()
        answers = self.ask_all(bodies, len(bodies))
        written: int = sum(answer["usage"]["completion_tokens"] for answer in answers)
        return (time.perf_counter() - start) / written

    def is_up(self) -> bool:
        with suppress(OSError):
            return bool(self._open("/health"))
        return False

    def metric(self, name: str) -> float:
        families = text_string_to_metric_families(self._open("/metrics").decode())
        return sum(s.value for family in families for s in family.samples if s.name == name)


@contextmanager
def _running(command: list[object], environment: dict[str, str]) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        server = Server(free.getsockname()[1])
    words = [str(word) for word in (*command, "--host", "127.0.0.1", "--port", server.port)]
    with subprocess.Popen(
        words, env=os.environ | environment, stderr=subprocess.DEVNULL
    ) as process:
        try:
            while not server.is_up():
                if process.poll() is not None:
                    raise SystemExit(f"this ended before it served: {' '.join(words)}")
                time.sleep(0.2)
            yield server
        finally:
            process.terminate()


def ours(*arguments: object, backend: str | None = None) -> AbstractContextManager[Server]:
    command = [sys.executable, "-m", "samebits", "serve", *arguments]
    return _running(command, {"SAMEBITS_BACKEND": backend} if backend else {})


def theirs(
    model: Path, slots: int, context: int, flash: str = "on"
) -> AbstractContextManager[Server]:
    """`context` is each slot's. Flash attention is its faster setting, except in long texts."""
    sizes = ["--parallel", slots, "--ctx-size", slots * context, "--threads", _core.num_threads()]
    command = [llama_tools.program("llama-server"), "--offline", "--model", model, *sizes]
    return _running([*command, "--flash-attn", flash, "--threads-http", 24], {})

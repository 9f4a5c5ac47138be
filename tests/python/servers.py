"""Runs `samebits serve` on a free port of the loopback address."""

import http.client
import json
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass

import openai
from prometheus_client.parser import text_string_to_metric_families

import decoders

KEY = "open-sesame"
NEVER_ENDS = {"logit_bias": {"256": -100}}


def save_chat_model(folder):
    """Its context is so long that a reply without an end goes on for minutes."""
    decoders.save("llama", folder, sizes={"max_position_embeddings": 100_000})
    return folder


@dataclass
class Server:
    process: subprocess.Popen
    port: int

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def client(self, key=KEY):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)

    def send(self, path, body=None, key=KEY, **headers):
        """Returns the connection, with the response unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        usual = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, usual | headers)
        return connection

    def ask(self, path, body=None, **options):
        response = self.send(path, body, **options).getresponse()
        return response.status, json.loads(response.read())

    def metric(self, name):
        families = text_string_to_metric_families(
            self.send("/metrics").getresponse().read().decode()
        )
        return sum(s.value for family in families for s in family.samples if s.name == name)

    def wait_for(self, name, value):
        deadline = time.monotonic() + 60
        while self.metric(name) != value:
            assert time.monotonic() < deadline, (name, self.metric(name))
            time.sleep(0.01)


@contextmanager
def serving(*arguments):
    command = [sys.executable, "-m", "samebits", "serve", "--port", "0", "--api-key", KEY]
    with subprocess.Popen(
        [*command, *map(str, arguments)], stderr=subprocess.PIPE, text=True
    ) as run:
        try:
            line = next(line for line in run.stderr if not line.startswith("note:"))
            assert " at http://127.0.0.1:" in line, line + run.stderr.read()
            yield Server(run, int(line.rpartition(":")[2]))
        finally:
            run.terminate()
            rest = run.communicate(timeout=60)[1]
        assert run.returncode == 0 and not rest, rest

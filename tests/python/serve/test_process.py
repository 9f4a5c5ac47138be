"""How the server starts and stops."""

import asyncio
import json
import socket

import pytest

from samebits.serve import create_app
from samebits.serve.batcher import Batcher
from servers import NEVER_ENDS, save_chat_model, serving
from support import assert_one_message, samebits


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("process") / "chat")


def test_sigterm_finishes_short_requests_and_cancels_long_ones(model):
    body = {"prompt": "ok", "max_tokens": 99_000, **NEVER_ENDS}
    with serving(model, "--threads", 1) as server:
        whole = server.send("/v1/completions", body)
        streamed = server.send("/v1/completions", body | {"stream": True}).getresponse()
        server.wait_for("samebits_running", 2)
        short = server.send(
            "/v1/completions", body | {"max_tokens": 200, "stream": True}
        ).getresponse()
        server.process.terminate()
        assert short.read().endswith(b"data: [DONE]\n\n")
        last = json.loads(streamed.read().split(b"data: ")[-1])
        assert "the server is stopping" in last["error"]["message"]
        assert whole.getresponse().status == 503
        server.process.wait(60)


def test_a_server_that_cannot_start_says_why(model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = samebits("serve", model, "--port", taken.getsockname()[1])
    assert_one_message(done, "Address already in use; choose another --host or --port")
    for arguments, message in [
        ({"models": [model, model]}, "two models are named 'chat'"),
        ({"models": []}, "a server needs at least one"),
        ({"models": model, "api_key": ""}, "the API key must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            create_app(**arguments)


def test_requests_for_vectors_share_batches_and_fail_alone():
    batches = []

    def invert(numbers):
        batches.append(numbers)
        return [10 / number for number in numbers]

    async def ask(*requests):
        batcher = Batcher(invert)
        return await asyncio.gather(*map(batcher.results, requests), return_exceptions=True)

    assert asyncio.run(ask([1], [2, 5], [10])) == [[10], [5, 2], [1]] and len(batches) == 1
    good, bad = asyncio.run(ask([1] * 100, [0]))
    assert good == [10] * 100 and isinstance(bad, ZeroDivisionError)

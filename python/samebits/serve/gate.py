"""What stands before the routes: the key, the limits, and the watch for a client that leaves."""

import asyncio
import hmac
import time
from contextlib import ExitStack

from starlette.datastructures import Headers
from starlette.routing import get_route_path  # type: ignore[attr-defined]
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from samebits.serve.errors import ApiError, as_api_error, event_of
from samebits.serve.metrics import Metrics

LARGEST_BODY = 8 * 2**20
MOST_REQUESTS = 256
_BODY_SECONDS = 60
# These use no model. Every other path needs the key, so that a new route cannot be forgotten.
_OPEN_PATHS = ("/", "/chat.js", "/health", "/metrics", "/openapi.json")
_CLIENT_LEFT = 499


class _Exchange:
    """One request's messages, and how far its response has got."""

    def __init__(self, receive: Receive, send: Send) -> None:
        self._receive, self._send = receive, send
        self._body: bytes | None = None
        self.status, self._has_ended = 0, False

    async def read_body(self, headers: Headers) -> None:
        too_large = ApiError(413, f"the body has over {LARGEST_BODY} bytes, which is the limit")
        if int(headers.get("content-length", 0)) > LARGEST_BODY:
            raise too_large
        body, has_more = bytearray(), True
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                while has_more:
                    message = await self._receive()
                    if message["type"] == "http.disconnect":
                        raise ApiError(_CLIENT_LEFT, "the client left")
                    body += message.get("body", b"")
                    has_more = message.get("more_body", False)
                    if len(body) > LARGEST_BODY:
                        raise too_large
        except TimeoutError:
            raise ApiError(408, f"the body took over {_BODY_SECONDS} seconds to come") from None
        self._body = bytes(body)

    async def receive(self) -> Message:
        """For the route, which is cancelled if the client leaves, and so need not be told."""
        body, self._body = self._body, None
        if body is None:
            await asyncio.Future()
        return {"type": "http.request", "body": body}

    async def client_left(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass

    async def send(self, message: Message) -> None:
        self.status = message.get("status", self.status)
        self._has_ended = message["type"] == "http.response.body" and not message.get("more_body")
        await self._send(message)

    async def fail(self, scope: Scope, error: ApiError) -> None:
        if not self.status:
            await error.response()(scope, self._receive, self.send)
        elif not self._has_ended:
            self.status = error.status
            await self.send({"type": "http.response.body", "body": event_of(error.body).encode()})


class Gate:
    """A route registers what must be freed with `scope["cleanup"]`, an ExitStack."""

    def __init__(
        self, app: ASGIApp, key: str | None, metrics: Metrics, stopping: asyncio.Event
    ) -> None:
        self._app, self._metrics, self._stopping = app, metrics, stopping
        self._key, self._requests = key, 0

    def _admit(self, headers: Headers) -> None:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if self._key is not None:
            is_right = hmac.compare_digest(given.strip().encode(), self._key.encode())
            if not is_right or scheme.lower() != "bearer":
                message = "the API key is missing or wrong; send 'Authorization: Bearer KEY'"
                raise ApiError(401, message, code="invalid_api_key")
        if self._requests >= MOST_REQUESTS:
            raise ApiError(429, f"the server has {MOST_REQUESTS} requests, its limit; try again")

    async def _run(self, scope: Scope, exchange: _Exchange) -> None:
        route = asyncio.ensure_future(self._app(scope, exchange.receive, exchange.send))
        stopping = asyncio.create_task(self._stopping.wait())
        tasks = [route, stopping, asyncio.create_task(exchange.client_left())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        if not route.cancelled():
            return route.result()
        if stopping in done:
            raise ApiError(503, "the server is stopping, and has cancelled this request")
        raise ApiError(_CLIENT_LEFT, "the client left")

    def _leave(self) -> None:
        self._requests -= 1

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or (
            get_route_path(scope) in _OPEN_PATHS and scope["method"] in ("GET", "HEAD")
        ):
            return await self._app(scope, receive, send)
        exchange, headers, start = _Exchange(receive, send), Headers(scope=scope), time.monotonic()
        try:
            with ExitStack() as scope["cleanup"]:
                self._admit(headers)
                self._requests += 1
                scope["cleanup"].callback(self._leave)
                await exchange.read_body(headers)
                await self._run(scope, exchange)
        except Exception as error:
            await exchange.fail(scope, as_api_error(error))
        # Only a route's own path is a label, so that requests cannot add labels without end.
        route = getattr(scope.get("route"), "path", "other")
        self._metrics.requests.labels(route, exchange.status).inc()
        self._metrics.request_seconds.labels(route).observe(time.monotonic() - start)

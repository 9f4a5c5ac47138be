"""The routes."""

import asyncio
import os
import time
from collections.abc import Iterable
from importlib.resources import files
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.responses import Response

from samebits import __version__
from samebits._base.arrays import PathArgument, as_list
from samebits._base.errors import InvalidValueError
from samebits.serve import bodies, completions
from samebits.serve.catalog import Catalog
from samebits.serve.encoders import RankingModel, VectorModel
from samebits.serve.errors import as_api_error, json_response
from samebits.serve.gate import Gate
from samebits.serve.metrics import Metrics
from samebits.serve.writer import Writer

# The page runs no script but its own file, and talks to no other host.
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; connect-src 'self'; "
    "style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
}


def _check_key(key: str | None) -> None:
    if key is not None and not (isinstance(key, str) and key and all("!" <= c <= "~" for c in key)):
        raise InvalidValueError("the API key must be one or more ASCII characters, with no spaces")


def _add_model_routes(app: FastAPI, catalog: Catalog) -> None:
    created = int(time.time())

    @app.post("/v1/chat/completions")
    async def chat_completions(body: bodies.ChatBody, request: Request) -> Response:
        return await completions.chat(catalog.choose(body.model, Writer), body, request["cleanup"])

    @app.post("/v1/completions")
    async def text_completions(body: bodies.CompletionBody, request: Request) -> Response:
        writer = catalog.choose(body.model, Writer)
        return await completions.complete(writer, body, request["cleanup"])

    @app.post("/v1/embeddings")
    async def embeddings(body: bodies.EmbeddingBody) -> Response:
        return await catalog.choose(body.model, VectorModel).embed(body)

    @app.post("/v1/rerank")
    async def rerank(body: bodies.RerankBody) -> Response:
        return await catalog.choose(body.model, RankingModel).rerank(body)

    @app.get("/v1/models")
    async def models() -> Response:
        data = [catalog.describe(model, created) for model in catalog.models.values()]
        return json_response({"object": "list", "data": data})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return json_response(catalog.describe(catalog.named(name), created))


def _add_open_routes(app: FastAPI, metrics: Metrics) -> None:
    html, script = (files(__package__).joinpath(n).read_bytes() for n in ("chat.html", "chat.js"))

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return Response(html, headers=_PAGE_HEADERS, media_type="text/html")

    @app.get("/chat.js", include_in_schema=False)
    async def page_script() -> Response:
        return Response(script, headers=_PAGE_HEADERS, media_type="text/javascript")

    @app.get("/health")
    async def health() -> Response:
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def prometheus() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)


async def _refuse(_: Request, error: Exception) -> Response:
    return as_api_error(error).response()


def create_app(
    models: PathArgument | Iterable[PathArgument],
    *,
    api_key: str | None = None,
    model_sampling: bool = False,
    draft: PathArgument | None = None,
    cache_memory: int | str | None = None,
    threads: int | None = None,
) -> FastAPI:
    """Loads the models, and returns what `samebits serve` runs, for any ASGI server."""
    _check_key(api_key)
    is_one = isinstance(models, str | os.PathLike)
    listed: list[Any] = (
        [models] if is_one else as_list(models, "models", "folders or Hugging Face names")
    )
    metrics = Metrics()
    catalog = Catalog(
        listed, metrics, threads, model_sampling, draft=draft, cache_memory=cache_memory
    )
    # FastAPI's own pages of documentation would load scripts from other hosts.
    app = FastAPI(title="samebits", version=__version__, docs_url=None, redoc_url=None)
    app.state.names, app.state.stopping = list(catalog.models), asyncio.Event()
    app.add_middleware(Gate, key=api_key, metrics=metrics, stopping=app.state.stopping)
    app.add_exception_handler(RequestValidationError, _refuse)
    app.add_exception_handler(HTTPException, _refuse)
    _add_model_routes(app, catalog)
    _add_open_routes(app, metrics)
    return app

"""OpenAI's interface to samebits' models, as an ASGI application. Needs `samebits[serve]`."""

try:
    import fastapi  # noqa: F401
    import prometheus_client  # noqa: F401
    import uvicorn  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "the server needs FastAPI and uvicorn: run pip install 'samebits[serve]'", name=error.name
    ) from None

from samebits.serve.app import create_app

__all__ = ["create_app"]

"""Failures, in OpenAI's shape and with its statuses."""

import json
import logging
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from samebits._base.errors import InvalidTypeError, InvalidValueError, ModelError
from samebits.tasks.reply import RunError

_LONGEST_MESSAGE = 1000
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def json_response(
    content: Any, status: int = 200, headers: dict[str, str] | None = None
) -> Response:
    return Response(json.dumps(content), status, headers, "application/json")


def event_of(content: Any) -> str:
    """One server-sent event. JSON has no line end that could break out of it."""
    return f"data: {json.dumps(content)}\n\n"


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message[:_LONGEST_MESSAGE])
        self.status, self.param, self.code = status, param and param[:_LONGEST_MESSAGE], code

    @property
    def body(self) -> dict[str, Any]:
        usual = "invalid_request_error" if self.status < 500 else "server_error"
        kind = _TYPES.get(self.status, usual)
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    def response(self) -> Response:
        return json_response(self.body, self.status, _HEADERS.get(self.status))


def _invalid(error: RequestValidationError) -> ApiError:
    # Of the ways in which a value could have fitted, the one that it followed furthest.
    first = max(error.errors(), key=lambda each: len(each["loc"]))
    names = [str(part) for part in first["loc"][1:] if "[" not in str(part)]
    param = ".".join(name for name in names if name not in ("str", "constrained-str"))
    if first["type"] == "json_invalid" or not param:
        wanted = "a JSON object, sent with 'Content-Type: application/json'"
        return ApiError(
            400, f"the body must be {wanted}: {first.get('ctx', {}).get('error', first['msg'])}"
        )
    if first["type"] == "extra_forbidden":
        message = f"samebits does not implement the parameter '{param}'; leave it out"
        return ApiError(400, message, param, "unsupported_parameter")
    if first["type"] == "missing":
        return ApiError(400, f"the parameter '{param}' is missing", param)
    value = first["input"]
    shown = f"a {type(value).__name__}" if isinstance(value, list | dict) else repr(value)[:60]
    return ApiError(400, f"{param} is {shown}: {first['msg']}", param)


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, RequestValidationError):
        return _invalid(error)
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, error.detail)
    if isinstance(error, RunError):
        return ApiError(500, str(error))
    if isinstance(error, InvalidValueError | InvalidTypeError):
        is_too_long = "the model's context holds" in error.reason
        return ApiError(400, str(error), code="context_length_exceeded" if is_too_long else None)
    if isinstance(error, ModelError):  # it cannot do what this request asks
        return ApiError(400, str(error))
    logging.getLogger("uvicorn.error").error("a request failed", exc_info=error)
    return ApiError(500, "the server failed on this request; its log has the cause")

"""Redirects JAX's products while a module runs that has no hook for them.

JAX's functions are replaced only for as long as such a call lasts, and other threads see no change.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import jax
import jax.numpy as jnp

# Takes a function's name, the function itself, and its arguments.
Handler = Callable[..., Any]

_PLACES = [
    *(
        (jax.lax, name)
        for name in ("dot_general", "conv_general_dilated", "conv_transpose", "ragged_dot")
    ),
    *((jnp, name) for name in ("einsum", "take", "dot")),
    # Where conv_transpose and dot_product_attention look for these two.
    *(
        (sys.modules[f.__globals__["__name__"]], f.__name__)
        for f in (jax.lax.conv_general_dilated, jnp.einsum)
    ),
]


class _Current(threading.local):
    handler: Handler | None = None


_current = _Current()
_lock = threading.Lock()
_originals: list[Any] = []
_users = 0


def _redirected(name: str, original: Any) -> Any:
    @wraps(original, updated=())
    def function(*arguments: Any, **options: Any) -> Any:
        if (handler := _current.handler) is None:
            return original(*arguments, **options)
        with intercepting(None):
            return handler(name, original, *arguments, **options)

    return function


def _count_user(change: int) -> None:
    global _users
    with _lock:
        if _users == 0:
            _originals[:] = [getattr(module, name) for module, name in _PLACES]
        _users += change
        if _users == (change > 0):
            for (module, name), original in zip(_PLACES, _originals, strict=True):
                setattr(module, name, _redirected(name, original) if _users else original)


@contextmanager
def intercepting(handler: Handler | None) -> Iterator[None]:
    """In the block, this thread's products go to `handler`. With None they are JAX's own."""
    former, _current.handler = _current.handler, handler
    if handler is not None:
        _count_user(1)
    try:
        yield
    finally:
        _current.handler = former
        if handler is not None:
            _count_user(-1)

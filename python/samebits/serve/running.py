"""Runs the application on uvicorn, until Ctrl-C or SIGTERM."""

import asyncio
import ipaddress
import signal
import socket
import sys

import uvicorn
from fastapi import FastAPI

from samebits._base.errors import InvalidValueError, log

# Running requests get this long to finish. Docker kills a container 10 seconds after its SIGTERM.
_GRACE_SECONDS = 5


def listening(host: str, port: int) -> socket.socket:
    """Before any model is loaded, so that a port in use is reported at once."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, TypeError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise InvalidValueError(
            f"cannot listen on '{host}', port {port}: {reason}; choose another --host or --port"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener


class _Server(uvicorn.Server):
    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        host, port = (sockets or [])[0].getsockname()[:2]
        names = ", ".join(self.config.app.state.names)  # type: ignore[union-attr]
        address = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        print(f"serving {names} at {address}", file=sys.stderr, flush=True)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        stopping = self.config.app.state.stopping  # type: ignore[union-attr]
        asyncio.get_running_loop().call_later(_GRACE_SECONDS, stopping.set)
        await super().shutdown(sockets)


def run_server(app: FastAPI, listener: socket.socket, has_key: bool) -> None:
    if not has_key and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        log.warning("anyone who can reach this address can use the models; see --api-key")
    config = uvicorn.Config(
        app, log_level="warning", timeout_graceful_shutdown=_GRACE_SECONDS + 2, lifespan="off"
    )
    server = _Server(config)
    # uvicorn raises the signal again once it has stopped, which must not end the process.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    server.run([listener])

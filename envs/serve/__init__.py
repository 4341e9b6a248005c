"""Publishes an environment as an OpenEnv server, which also speaks the plain HTTP that existing scripts expect."""

from __future__ import annotations

import importlib.util
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING

from envs.core import Environment
from envs.errors import BadInput, GymdeckError

if TYPE_CHECKING:
    import uvicorn

MAX_SESSIONS = 128
IDLE_SECONDS = 900.0


def listen(host: str, port: int) -> socket.socket:
    """A listening socket, or BadInput. Port 0 takes any free one."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=1024)
    except (OSError, OverflowError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise BadInput(f"Cannot listen on {host}:{port}: {cause}. Choose another --port or --host.") from None
    # Connections inherit it. Without it, each HTTP reply waits 40 ms between its head and its body.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def make_server(
    env: Environment,
    max_sessions: int = MAX_SESSIONS,
    idle_seconds: float = IDLE_SECONDS,
    token: str | None = None,
    on_ready: Callable[[], None] = lambda: None,
) -> uvicorn.Server:
    """A server to start with `run(sockets=[listen(...)])`. With `token`, every request but /health must bear it."""
    if importlib.util.find_spec("openenv") is None:
        raise GymdeckError("Serving needs the openenv library. In Gymdeck's folder, run: pip install -e '.[serve]'")
    import uvicorn

    from envs.serve.app import MAX_REQUEST_BYTES, create_app

    app = create_app(env, max_sessions, idle_seconds, token, on_ready)
    # A client may think for minutes between steps, and some cannot answer a ping meanwhile.
    config = uvicorn.Config(
        app, log_level="warning", ws_max_size=MAX_REQUEST_BYTES, ws_ping_timeout=None, timeout_graceful_shutdown=3
    )
    config.load()
    return uvicorn.Server(config)

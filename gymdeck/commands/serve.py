"""Publish a built-in environment, or your own, as an OpenEnv server."""

from __future__ import annotations

import argparse
import ipaddress
import math
import os
from contextlib import closing, suppress

from envs.errors import BadInput
from gymdeck.commands._shared import add_env_flags, open_env, safe, say


def configure(parser: argparse.ArgumentParser) -> None:
    from envs.serve import IDLE_SECONDS, MAX_SESSIONS

    parser.epilog = "With GYMDECK_SERVE_TOKEN set, clients must send it as a bearer token."
    parser.add_argument("env", metavar="ENV", help="Any environment but a server, as for `gymdeck check`")
    parser.add_argument("--host", default="127.0.0.1", help="Default: %(default)s, this machine only")
    parser.add_argument("--port", type=int, default=8000, help="Default: %(default)s. 0 takes any free port")
    parser.add_argument(
        "--max-sessions",
        type=int,
        default=MAX_SESSIONS,
        help="Sockets open at once, and as many HTTP episodes (default: %(default)s)",
    )
    parser.add_argument(
        "--idle-seconds", type=float, default=IDLE_SECONDS, help="Idle episodes then expire (default: %(default)g)"
    )
    add_env_flags(parser)


def run(args: argparse.Namespace) -> int:
    from envs import registry, serve

    if args.max_sessions < 1 or not 0 < args.idle_seconds < math.inf:
        raise BadInput("--max-sessions and --idle-seconds must be above 0.")
    if not 0 <= args.port < 2**16:
        raise BadInput(f"There is no port {args.port}. Choose another --port, from 0 to 65535.")
    if registry.kind_of(args.env) == "url":
        raise BadInput("That is a server already. Give a built-in's name, file.py:Class, a table or gym:ID.")
    token = os.environ.get("GYMDECK_SERVE_TOKEN", "").strip() or None
    _allow_more_open_files()
    announcement = ""
    with closing(open_env(args)) as env:
        # Building the server takes seconds, and a client that finds the port open expects an answer.
        server = serve.make_server(
            env, args.max_sessions, args.idle_seconds, token, lambda: print(announcement, flush=True)
        )
        with serve.listen(args.host, args.port) as listener, suppress(KeyboardInterrupt):
            host, port = listener.getsockname()[:2]
            if not token and not ipaddress.ip_address(host).is_loopback:
                say("Anyone who can reach this port can play. Set GYMDECK_SERVE_TOKEN to require a token.")
            url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
            announcement = safe(f"Serving {env.name} at {url} (Ctrl+C stops it)")
            server.run(sockets=[listener])
    return 0


def _allow_more_open_files() -> None:
    """A session holds a socket and may hold several files, and the usual limit is 1,024, or 256 on macOS."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        most = 10_240 if hard == resource.RLIM_INFINITY else min(hard, 65_536)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))

"""What of a run may be shown to others. A server's URL is often an open tunnel, and paths name their owner."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import PurePath
from typing import Any
from urllib.parse import urlsplit

from envs import registry
from training.config import RunConfig

SERVER = "SERVER_URL"
_TEACHER = "BASE_URL"
HIDDEN = "[hidden]"
_URL = re.compile(r"\b(?:https?|wss?)://[^\s\"'<>]*[^\s\"'<>.,;:)]", re.IGNORECASE)


def server_of(config: RunConfig) -> str | None:
    return config.env if registry.stored_kind(config.env) == "url" else None


def _teacher_url(config: RunConfig) -> str | None:
    found = _URL.search(config.warm_start_from or "")
    return found[0] if found else None


def hide_server(text: str, server: str | None) -> str:
    """`text` without the address, host or Space name of `server`. Other URLs stay."""
    if not server:
        return text
    names = {server.strip().rstrip("/")}
    with suppress(ValueError):
        parts = urlsplit(server.strip() if "://" in server else f"//{server.strip()}")
        space = re.match(r"/spaces/([^/]+/[^/]+)", parts.path) if parts.hostname else None
        if space or re.fullmatch(r"[\w-]+/[\w.-]+", server.strip()):
            repo = space[1] if space else server.strip()
            names |= {repo, re.sub(r"[/_.]", "-", repo) + ".hf.space"}
        else:
            # A loopback host gives nothing away, and an agent's commands are full of it.
            names |= {parts.netloc, parts.hostname or ""} - {"localhost", "127.0.0.1", "0.0.0.0", "::1"}
    either = "|".join(map(re.escape, sorted(filter(None, names), key=len, reverse=True)))
    return re.sub(rf"(?:\b[a-z]{{2,5}}://)?(?<!\w)(?:{either})(?!\w)", HIDDEN, text, flags=re.IGNORECASE)


def hide_address(text: str, server: str | None) -> str:
    """`text` without any URL, nor the bare host or Space name of `server`."""
    return hide_server(_URL.sub(HIDDEN, text), server)


def hide_private(text: str, config: RunConfig) -> str:
    """`text` without any URL, nor the host of the run's server or of its teacher."""
    return hide_server(hide_address(text, server_of(config)), _teacher_url(config))


def without_folder(text: str) -> str:
    return PurePath(text).name if os.path.isabs(text) else text


def each_text(data: Any, change: Callable[[str], str]) -> Any:
    """JSON `data` with `change` applied to every text in it."""
    if isinstance(data, dict):
        return {change(key): each_text(value, change) for key, value in data.items()}
    if isinstance(data, list):
        return [each_text(value, change) for value in data]
    return change(data) if isinstance(data, str) else data


def public_config(config: RunConfig) -> dict[str, Any]:
    """The settings with placeholders for the server and the teacher, and files by their names alone."""
    server, settings = server_of(config), config.model_dump(mode="json")
    settings["env"] = SERVER if server else without_folder(config.env)
    options = each_text(settings["env_options"], lambda text: hide_address(text, server))
    if registry.stored_kind(config.env) == "table" and isinstance(options.get("reward"), str):
        options["reward"] = without_folder(options["reward"])
    settings["env_options"] = options
    for name in ("model", "warm_start_from", "from_run"):
        settings[name] = settings[name] and without_folder(settings[name])
    if teacher := _teacher_url(config):
        settings["warm_start_from"] = str(config.warm_start_from).replace(teacher, _TEACHER)
    return settings

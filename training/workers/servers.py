"""Which servers live runs are using, so that a check or a demo does not reset an episode under one."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from envs import registry
from envs.core import key_of
from envs.errors import BadInput
from training.runs.reader import Run, Runs


def _register() -> Path:
    """The folder that lists live runs. There is one for each user, because a run's folder may be anywhere."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gymdeck" / "live"


def _address(spec: str) -> tuple[str, int | None] | None:
    """A server's host and port, which are the same for any scheme, any page of it, and a Space's wrapper page."""
    if registry.stored_kind(spec) != "url":
        return None
    from envs.remote.net import address

    try:
        url = address.normalise_url(spec)
    except BadInput:
        return None
    if space := address.space_id(url):
        return re.sub("[/_.]", "-", space.lower()) + ".hf.space", None
    parts = urlsplit(url)
    host = parts.hostname or ""
    return "localhost" if address.is_loopback(host) else host, parts.port


def register(run: Run) -> None:
    if _address(run.config.env):
        with suppress(OSError, RuntimeError):
            _register().mkdir(parents=True, exist_ok=True)
            (_register() / f"{run.id}-{key_of(run.path):x}").write_bytes(os.fsencode(run.path))


def _registered() -> list[Run]:
    live = []
    with suppress(OSError, RuntimeError):
        for entry in _register().iterdir():
            with suppress(OSError):
                if not (path := entry.read_bytes()):
                    continue
                run = Run(os.fsdecode(path))
                if run.status.live:
                    live.append(run)
                else:
                    entry.unlink()
    return live


def _has_room(run: Run) -> bool:
    """Whether the run's own check found that the server keeps several sessions apart. Until then, assume not."""
    check = (run.environment or {}).get("check")
    if not isinstance(check, dict):
        return False
    shared = any(warning.get("code") == "shared_state" for warning in check.get("warnings", ()))
    return not shared and check.get("sessions", 1) != 1


def run_using(spec: str, root: str | Path | None = None) -> Run | None:
    """The live run, if any, that another client of the server at `spec` would disturb. Contacts nothing."""
    address = _address(spec)
    if address is None:
        return None
    for run in filter(None, [Runs(root).live(), *_registered()]):
        if not run.damage and _address(run.config.env) == address and not _has_room(run):
            return run
    return None

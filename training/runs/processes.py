"""Naming processes so that a reused pid is never taken for one of ours, and ending them."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable
from contextlib import suppress

import psutil
from pydantic import BaseModel, ConfigDict

_SAME_MOMENT = 0.005


class Identity(BaseModel):
    """A pid and its start time. That time is stable since boot on Linux, and by the clock on other systems."""

    model_config = ConfigDict(frozen=True)

    pid: int
    born: float
    born_after_boot: float

    def process(self) -> psutil.Process | None:
        """The process, if it is still the same one and still runs."""
        try:
            process = psutil.Process(self.pid)
            now = _identify(process)
            apart = min(abs(now.born - self.born), abs(now.born_after_boot - self.born_after_boot))
            return process if apart < _SAME_MOMENT and process.status() != psutil.STATUS_ZOMBIE else None
        except (psutil.Error, ValueError, OverflowError):
            return None


def _identify(process: psutil.Process) -> Identity:
    born = process.create_time()
    return Identity(pid=process.pid, born=born, born_after_boot=born - psutil.boot_time())


def identify(pid: int) -> Identity:
    return _identify(psutil.Process(pid))


def _session_of(pid: int) -> int | None:
    try:
        return os.getsid(pid)
    except (OSError, AttributeError):
        return None


def family(known: Iterable[Identity]) -> list[Identity]:
    """Those of `known` that still run, their descendants, and the orphans in any session that one of them leads."""
    members = {process.pid: process for identity in known if (process := identity.process())}
    leaders = {pid for pid in members if _session_of(pid) == pid}
    for pid in psutil.pids() if leaders else ():
        if pid not in members and _session_of(pid) in leaders:
            with suppress(psutil.Error):
                members[pid] = psutil.Process(pid)
    for process in list(members.values()):
        with suppress(psutil.Error):
            if process.ppid() not in members:
                members |= {child.pid: child for child in process.children(recursive=True)}
    found = []
    for process in members.values():
        with suppress(psutil.Error):
            found.append(_identify(process))
    return found


def kill(known: Iterable[Identity]) -> None:
    """Ends the whole family of `known`, but never the caller, and waits until it is gone."""
    members = [member for member in family(known) if member.pid != os.getpid()]
    for member in members:
        if process := member.process():
            with suppress(psutil.Error):
                process.kill()
    deadline = time.monotonic() + 10
    while any(member.process() for member in members) and time.monotonic() < deadline:
        time.sleep(0.01)

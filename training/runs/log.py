"""train.log, which is kept to a bounded size and free of secrets, whatever a run prints."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

from envs.secret_options import without_secrets
from training.runs import files

MAX_BYTES = 8 * 2**20
_KEPT_START = 256 * 2**10
_KEPT_END = 2 * 2**20
_CUT = b"\n=== The log grew too long, and its middle was cut here. ===\n"


class WithoutSecrets:
    """An output stream that leaves out the secrets among the environment's options."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(without_secrets(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def trim(folder: Path) -> None:
    """Cuts the middle out of a log that has passed MAX_BYTES.

    The file is cut in place, because the worker and its children hold it open. They all append, so each goes on
    writing at the new end.
    """
    path = folder / files.LOG
    with suppress(OSError):
        if path.stat().st_size <= MAX_BYTES:
            return
        with path.open("a+b", buffering=0) as log:
            log.seek(-_KEPT_END, os.SEEK_END)
            end = log.read(_KEPT_END)
            log.truncate(_KEPT_START)
            log.write(_CUT + end)

"""Why a worker failed, and what to change."""

from __future__ import annotations

import errno
import re
import shutil
import signal
import socket
from contextlib import suppress
from pathlib import Path

from envs.errors import GymdeckError
from training.machine import hardware
from training.runs import files
from training.runs.status import Status

_RESUME = "Resume the run to continue from its last checkpoint."
OUT_OF_MEMORY = (
    "The worker ran out of memory. Free some, or resume with a lower token_budget or with activation_checkpointing "
    "on; or start again with load_in_4bit or a smaller model."
)
OUT_OF_DISK = f"The disk is full. Free some space, for example by deleting old runs. {_RESUME}"
FOLDER_MOVED = "The run's folder was moved or renamed while it was going, so its worker stopped."
RANK_FAILED = "Rank {rank} failed: {error}"

_MEMORY_WORDS = re.compile(r"out of memory|can't allocate memory|cannot allocate memory|bad_alloc|ALLOC_FAILED", re.I)
_DISK_WORDS = re.compile(r"no space left|disk quota exceeded|file too large|os error (27|28|122)\b", re.I)
_FULL_DISK_BYTES = 16 * 2**20
_LOG_BYTES = 16_384
ATTEMPT_MARK = "=== attempt"


def _disk_is_full(folder: Path) -> bool:
    try:
        return shutil.disk_usage(folder).free < _FULL_DISK_BYTES
    except OSError:
        return False


def _end_of_log(folder: Path) -> str:
    with suppress(OSError), (folder / files.LOG).open("rb") as log:
        log.seek(max(0, log.seek(0, 2) - _LOG_BYTES))
        return log.read().decode(errors="replace").rpartition(ATTEMPT_MARK)[2]
    return ""


def other_rank_error(folder: Path) -> str | None:
    """Only rank 0 writes the status, so another rank's failure is known from the log."""
    found = re.search(r"^Rank \d+ failed: .*", _end_of_log(folder), re.M)
    return found[0] if found else None


def explain_error(error: BaseException, folder: Path) -> str:
    """The message for an exception that ended a run."""
    if isinstance(error, GymdeckError):
        return str(error)
    cause: BaseException | None = error
    for _ in range(10):
        if cause is None:
            break
        if isinstance(cause, MemoryError) or _MEMORY_WORDS.search(str(cause)):
            return OUT_OF_MEMORY
        if getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or _DISK_WORDS.search(str(cause)):
            return OUT_OF_DISK
        cause = cause.__cause__ or cause.__context__
    if _disk_is_full(folder):  # torch.save reports a full disk as "unexpected pos".
        return OUT_OF_DISK
    return f"{type(error).__name__}: {str(error)[:2000]}\nThe traceback is in {files.LOG}. {_RESUME}"


def explain_death(status: Status, folder: Path, exit_code: int | None = None) -> str:
    """The message for a worker that ended without recording why. Only its parent knows `exit_code`."""
    worker, log = status.worker, _end_of_log(folder)
    if FOLDER_MOVED in log:
        return f"{FOLDER_MOVED} {_RESUME}"
    if worker is None or worker.host != socket.gethostname():
        return f"The worker is gone: its machine was restarted, or the folder was moved. {_RESUME}"
    if error := other_rank_error(folder):
        return error
    kills = hardware.oom_kills()
    was_oom_killed = kills is not None and worker.oom_kills is not None and kills > worker.oom_kills
    if was_oom_killed or (worker.free_memory is not None and worker.free_memory < 0.03):
        return OUT_OF_MEMORY
    if _disk_is_full(folder):
        return OUT_OF_DISK
    if crash := re.search(r"Fatal Python error: (.*)", log):
        if _MEMORY_WORDS.search(log):
            return OUT_OF_MEMORY
        return f"The worker crashed ({crash[1].strip()}). The traceback is in {files.LOG}. {_RESUME}"
    if exit_code is not None and exit_code >= 0:
        return f"The worker exited with status {exit_code} before the run was over. See {files.LOG}. {_RESUME}"
    how = ""
    with suppress(ValueError):
        how = f" ({signal.Signals(-exit_code).name})" if exit_code else ""
    return (
        f"The worker was killed{how}: by someone, by a restart, or by the system for want of memory. {_RESUME} "
        "If it happens again, lower token_budget or choose a smaller model."
    )

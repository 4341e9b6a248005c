"""The run folder and its worker process: write, read, start, stop, resume. Never imports torch."""

from training.runs.control import delete, resume, start, stop
from training.runs.episodes import EpisodeEntry
from training.runs.progress import remaining_seconds
from training.runs.reader import Run, Runs, default_root, list_runs
from training.runs.servers import run_using
from training.runs.status import Status
from training.runs.writer import RunWriter, Stopped, create

__all__ = [
    "EpisodeEntry",
    "Run",
    "RunWriter",
    "Runs",
    "Status",
    "Stopped",
    "create",
    "default_root",
    "delete",
    "list_runs",
    "remaining_seconds",
    "resume",
    "run_using",
    "start",
    "stop",
]

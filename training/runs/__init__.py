"""The run folder: its format, its reader and its writer. Never imports torch."""

from training.runs.episodes import EpisodeEntry
from training.runs.progress import remaining_seconds
from training.runs.reader import Run, Runs, default_root, list_runs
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
    "list_runs",
    "remaining_seconds",
]

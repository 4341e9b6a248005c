"""Where a run's trained weights are."""

from __future__ import annotations

from pathlib import Path

from envs.errors import BadInput
from training.runs.reader import Run


def trained_weights(run: Run) -> Path:
    """A run's final weights, or else its latest checkpoint. Never the base model in their place."""
    weights = run.adapter or next(reversed(run.checkpoints.values()), None)
    if weights is None:
        raise BadInput(f"The run {run.name} has saved no trained weights yet. Wait for a checkpoint, or resume it.")
    return weights


def weights_of(path: Path) -> Path:
    """The weights of the run in `path`. A folder of weights stands for itself."""
    path = path.expanduser()
    return trained_weights(Run(path)) if (path / "status.json").is_file() else path

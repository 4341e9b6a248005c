"""The one answer to "which are this run's weights?", for evaluation, the Demo, exports and later runs."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from envs.errors import BadInput
from training.runs import files
from training.runs.reader import Run


@dataclass(frozen=True)
class SavedWeights:
    folder: Path
    stage: Literal["final", "checkpoint", "warm_start"]
    step: int | None = None
    """The GRPO step of a checkpoint."""

    @property
    def label(self) -> str:
        labels = {"final": "final weights", "warm_start": "after the warm start, before GRPO"}
        return labels.get(self.stage, f"checkpoint at step {self.step}")


def find_weights(run: Run) -> SavedWeights | None:
    """The furthest that training has got. The base model is never given in their place."""
    if adapter := run.adapter:
        return SavedWeights(adapter, "final")
    if saved := run.checkpoints:
        return SavedWeights(saved[max(saved)], "checkpoint", max(saved))
    if "warm_start" in run.status.completed and any((run.path / "warm_start").glob("*.safetensors")):
        return SavedWeights(run.path / "warm_start", "warm_start")
    return None


def require_weights(run: Run) -> SavedWeights:
    if (found := find_weights(run)) is None:
        raise BadInput(f"The run {run.name} has saved no trained weights yet. Wait for a checkpoint, or resume it.")
    return found


def trained_weights(run: Run) -> Path:
    return require_weights(run).folder


def weights_of(path: Path) -> Path:
    """The weights of the run in `path`. A folder of weights stands for itself."""
    path = path.expanduser()
    return trained_weights(Run(path)) if (path / files.STATUS).is_file() else path

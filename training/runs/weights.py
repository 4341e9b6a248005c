"""The one answer to "which are this run's weights?", for evaluation, the Demo, exports and later runs."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from envs.errors import BadInput
from training.runs import files
from training.runs.reader import Run
from training.runs.trained import Outcome, Trained, outcome_of


@dataclass(frozen=True)
class SavedWeights:
    run: Run
    folder: Path
    stage: Literal["final", "checkpoint", "warm_start", "mid_warm_start"]
    step: int | None = None
    """The GRPO step of a checkpoint."""

    @property
    def held(self) -> Trained:
        """The run's steps that are in these weights."""
        return self.run.steps_in(self.folder, 0 if self.stage == "warm_start" else self.step)

    @property
    def outcome(self) -> Outcome:
        return outcome_of(self.held, bool(self.run.asked.from_run) or self.run.took_adapter)

    @property
    def label(self) -> str:
        labels = {
            "final": "final weights",
            "warm_start": "after the warm start, before GRPO",
            "mid_warm_start": "part of the way through the warm start",
        }
        label, held, taken = labels.get(self.stage, f"checkpoint at step {self.step}"), self.held, self.run.steps_taken
        if not held.changed:
            return f"{label}, {self.outcome}"
        if self.stage == "final" and held.grpo_steps < taken.grpo_steps:
            return f"{label}, from {f'GRPO step {held.grpo_steps}' if held.grpo_steps else 'the warm start'}"
        return label


def find_weights(run: Run) -> SavedWeights | None:
    """The furthest that training has got. The base model is never given in their place."""
    if adapter := run.adapter:
        return SavedWeights(run, adapter, "final")
    if saved := run.checkpoints:
        return SavedWeights(run, saved[max(saved)], "checkpoint", max(saved))
    if any((run.path / "warm_start").glob("*.safetensors")):
        return SavedWeights(run, run.path / "warm_start", "warm_start")
    if any((run.path / files.WARM_START_CHECKPOINT).glob("*.safetensors")):
        return SavedWeights(run, run.path / files.WARM_START_CHECKPOINT, "mid_warm_start")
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

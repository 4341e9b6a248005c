"""What an interrupted warm start leaves: weights that can be tried and exported, and the state to go on from."""

from __future__ import annotations

import shutil
from typing import Any

import torch

from training.job import Job
from training.runs import files
from training.runs.trained import Trained

_STATE = "optimizer.pt"


def save(job: Job, steps: int, state: dict[str, Any] | None) -> None:
    """With no `state`, as in a top fit, a resume does that work again."""
    folder = job.writer.path / files.WARM_START_CHECKPOINT
    states = job.ranks.each(lambda: state and state["own"])

    def write() -> None:
        draft = folder.with_name(f".{folder.name}")
        job.engine.policy.save(draft)
        files.write_json(draft / files.ENDED_ON, Trained(warm_start_steps=steps).model_dump())
        if state:
            torch.save(state | {"own": states}, draft / _STATE)
        shutil.rmtree(folder, ignore_errors=True)
        draft.rename(folder)

    job.ranks.first(write)


def load(job: Job) -> dict[str, Any] | None:
    """The state that was saved. Its `own` is what this rank had put there."""
    path = job.writer.path / files.WARM_START_CHECKPOINT / _STATE
    state = job.ranks.first(lambda: torch.load(path, "cpu", weights_only=True) if path.exists() else None)
    return state and state | {"own": state["own"][job.ranks.index]}


def take_weights(job: Job) -> None:
    job.take_weights(job.writer.path / files.WARM_START_CHECKPOINT)


def remove(job: Job) -> None:
    job.ranks.first(lambda: shutil.rmtree(job.writer.path / files.WARM_START_CHECKPOINT, ignore_errors=True))

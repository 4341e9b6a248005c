"""How much training is in a set of weights. That can be less than the run did, since it keeps the best ones."""

from __future__ import annotations

import filecmp
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, NonNegativeInt
from safetensors import SafetensorError, safe_open

from training.runs.records import StepRow

Outcome = Literal["trained", "untrained", "unchanged"]

ADAPTER_WEIGHTS = "adapter_model.safetensors"
_KEPT = re.compile(r"The weights of (?:(warm-start|GRPO) step (\d+)|the start) were kept.* at (warm-start|GRPO) step")


class Trained(BaseModel):
    """The steps of a run that are in some weights. With none, the weights are those that the run began with."""

    model_config = ConfigDict(frozen=True)

    warm_start_steps: NonNegativeInt = 0
    grpo_steps: NonNegativeInt = 0

    @property
    def changed(self) -> bool:
        return bool(self.warm_start_steps or self.grpo_steps)


def outcome_of(held: Trained, inherited: bool) -> Outcome:
    """The word for weights that hold these steps. Unchanged ones were `inherited`, and so trained before this run."""
    return "trained" if held.changed else "unchanged" if inherited else "untrained"


def from_notice(taken: Trained, kept_best: str) -> Trained:
    """For a run with no record of where it ended. `taken` is all its steps, and its notice may name earlier weights."""
    if not (kept := _KEPT.match(kept_best)):
        return taken
    if kept[1] == "GRPO":
        return Trained(warm_start_steps=taken.warm_start_steps, grpo_steps=int(kept[2]))
    return Trained(warm_start_steps=int(kept[2] or 0), grpo_steps=0 if kept[3] == "GRPO" else taken.grpo_steps)


def had_no_gradient(rows: Sequence[StepRow]) -> bool:
    """Groups of equal rewards give a gradient of zero, and one that is not finite is never applied."""
    return bool(rows) and all(row.skipped or row.grad_norm == 0 for row in rows)


def is_idle_adapter(weights: Path) -> bool:
    """Whether this file is a LoRA adapter that changes nothing, which is how each one starts."""
    try:
        with safe_open(weights, "numpy") as tensors:
            names = [name for name in tensors.keys() if ".lora_A." not in name]  # noqa: SIM118
            return bool(names) and all(".lora_B." in name and not tensors.get_tensor(name).any() for name in names)
    except (OSError, SafetensorError, TypeError):  # NumPy has no bfloat16, in which no run saves an adapter.
        return False


def is_copy_of_input(weights: Path, run: Path) -> bool:
    """Whether this file is the adapter that the run in `run` took over."""
    try:
        return any(filecmp.cmp(weights, taken, shallow=False) for taken in run.glob(f"inputs/*/*/{weights.name}"))
    except OSError:
        return False

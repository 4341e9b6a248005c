"""GRPO against the budget: how far it is, what rate that gives, when it validates, and when it ends."""

from __future__ import annotations

import math
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState

from training.job import Job
from training.job.budget import Allowance
from training.job.validation import Validator

_VALIDATE_AT = (0.2, 0.6)
"""Progress at which a point is measured. The last one comes after training."""
_WORTH_A_CURVE = 10
_WARM_UP_STEPS = 3
_FLAT_GROUPS = 48
"""Under `minutes`, GRPO ends once this many groups in a row have had nothing to compare."""
_DECAY = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}


class Pacing(TrainerCallback):
    def __init__(self, job: Job, allowance: Allowance, validator: Validator) -> None:
        self._job, self._allowance, self._validator = job, allowance, validator
        self._progress = 0.0
        self.projected_steps = job.config.steps
        self.rate: float | None = None
        """The step's learning rate where the budget sets it. Otherwise TRL's schedule does."""

    def is_over(self, step: int) -> bool:
        """Reads the clock after `step` steps. Another is taken only if most of it would fit."""
        config, used = self._job.config, self._allowance.reading(f"after step {step}")
        self._progress = min(1.0, max(step / config.steps, used))
        if step:
            self.projected_steps = max(step, round(step / self._progress))
        if step >= config.steps or step % config.iterations:
            return step >= config.steps
        return step > 0 and (used * (1 + 0.5 * config.iterations / step) >= 1 or self._has_nothing_to_learn(step))

    def on_step_begin(self, args: Any, state: TrainerState, control: TrainerControl, **more: Any) -> None:
        step, config = state.global_step, self._job.config
        measured = self._measured_steps()
        due = sum(mark <= self._progress for mark in _VALIDATE_AT) > len(measured)
        if due and step not in measured and config.steps >= _WORTH_A_CURVE:
            self._validator.measure("grpo", step)
        if self._allowance.limited:
            share = min((step + 1) / _WARM_UP_STEPS, _DECAY[config.lr_schedule](self._progress))
            self.rate = config.learning_rate * share

    def on_pre_optimizer_step(self, args: Any, state: TrainerState, control: TrainerControl, **more: Any) -> None:
        for group in more["optimizer"].param_groups if self.rate is not None else ():
            group["lr"] = self.rate

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **more: Any) -> None:
        control.should_training_stop = self.is_over(state.global_step)

    def _measured_steps(self) -> list[int]:
        run = self._job.writer.run
        return self._job.ranks.first(lambda: [row.step for row in run.validation() if row.phase == "grpo"])

    def _has_nothing_to_learn(self, step: int) -> bool:
        job, count = self._job, max(3, -(-_FLAT_GROUPS // self._job.config.groups))
        if not job.config.minutes:
            return False

        def all_flat() -> bool:
            # A resume has the row of this step already, and an unbroken run does not.
            shares = [row.flat_groups for row in job.writer.run.steps() if row.step < step and row.episodes][-count:]
            return len(shares) == count and all(share == 1 for share in shares)

        return job.ranks.first(all_flat)

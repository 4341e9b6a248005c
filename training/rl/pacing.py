"""GRPO against the budget: how far it is, what rate that gives, when it validates, and when it ends."""

from __future__ import annotations

import math
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState

from training.job import Job
from training.job.budget import Allowance
from training.job.validation import Validator
from training.rl.collector import Collector

_WORTH_A_POINT = 20
"""Training episodes already measure the policy, so GRPO is validated only halfway, if that is this many steps."""
_WARM_UP_STEPS = 5
"""Adam's first steps move every weight by the full rate, on the evidence of one batch."""
_FLAT_GROUPS = 96
"""Under `minutes`, GRPO ends once this many groups in a row have had nothing to compare."""
_DECAY = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "late": lambda progress: min(1.0, 3 * (1 - progress)),
}


class Pacing(TrainerCallback):
    def __init__(self, job: Job, allowance: Allowance, validator: Validator, collector: Collector) -> None:
        self._job, self._allowance, self._validator, self._collector = job, allowance, validator, collector
        self.progress = 0.0
        self.projected_steps = job.config.steps
        self.rate = 0.0

    def is_over(self, step: int) -> bool:
        """Reads the clock after `step` steps. Another is taken only if most of it would fit."""
        config, used = self._job.config, self._allowance.reading(f"after step {step}")
        self.progress = min(1.0, max(step / config.steps, used))
        if step:
            self.projected_steps = max(step, round(step / self.progress))
        if step >= config.steps or step % config.iterations:
            return step >= config.steps
        has_nothing_to_learn = bool(config.minutes) and self._collector.flat_streak >= _FLAT_GROUPS
        return step > 0 and (used * (1 + 0.5 * config.iterations / step) >= 1 or has_nothing_to_learn)

    def on_step_begin(self, args: Any, state: TrainerState, control: TrainerControl, **more: Any) -> None:
        job, step = self._job, state.global_step
        if self.progress >= 0.5 and job.budget.decide("halfway step", lambda: step) == step >= _WORTH_A_POINT:
            job.writer.rewind_validation("grpo", step - 1)
            self._validator.measure("grpo", step)
        warm_up = min(_WARM_UP_STEPS, 1 + job.config.steps // 8)
        self.rate = args.learning_rate * min((step + 1) / warm_up, _DECAY[job.config.lr_schedule](self.progress))

    def on_pre_optimizer_step(self, args: Any, state: TrainerState, control: TrainerControl, **more: Any) -> None:
        for group in more["optimizer"].param_groups:
            group["lr"] = self.rate

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **more: Any) -> None:
        control.should_training_stop = self.is_over(state.global_step)

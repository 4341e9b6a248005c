"""GRPO against the budget: how far it is, what rate that gives, when it validates, and when it ends."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState

from training.arena.budget import Allowance
from training.config import RunConfig
from training.rl.collector import Collector

MOST_STEPS = 1_000_000
_WORTH_A_POINT = 20
"""Training episodes already measure the policy, so GRPO is validated only halfway, if that is this many steps."""
_WARM_UP_STEPS = 5
"""Adam's first updates move every weight by the full rate, on one batch's evidence. A flat step is no update."""
_FLAT_GROUPS = 96
"""With no limit in steps, GRPO ends once this many groups in a row have had nothing to compare."""
_BOLD_STEPS = 50
"""A rate that finds a rule in these first steps can later throw a policy that has become sure of itself off a cliff."""


def rate_share(schedule: str, step: int, progress: float) -> float:
    """Of the peak rate, for the step that is counted from 1."""
    return {
        "constant": 1.0,
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "late": min(1.0, max(0.5, (_BOLD_STEPS / step) ** 0.5), 3 * (1 - progress)),
    }[schedule]


class Pacing(TrainerCallback):
    def __init__(
        self,
        config: RunConfig,
        expected_steps: int,
        allowance: Allowance,
        collector: Collector,
        validate: Callable[[int], object],
    ) -> None:
        self._config, self._allowance, self._collector, self._validate = config, allowance, collector, validate
        self._warm_up = min(_WARM_UP_STEPS, 1 + expected_steps // 8)
        self.progress = 0.0
        self.projected_steps = expected_steps
        self.rate = 0.0

    def is_over(self, step: int) -> bool:
        """Reads the clock after `step` steps. Another is taken only if most of it would fit the time.

        It must fit the requests whole, or the final test would go without.
        """
        config, used = self._config, self._allowance.reading(f"after step {step}")
        most = config.steps or MOST_STEPS
        self.progress = min(1.0, max(step / most, used))
        if step:
            self.projected_steps = max(step, round(step / self.progress))
        if step >= most or step % config.iterations:
            return step >= most
        has_nothing_to_learn = config.steps is None and self._collector.flat_streak >= _FLAT_GROUPS
        must_fit = 1.0 if math.isfinite(self._allowance.requests) else 0.5
        return step > 0 and (used * (1 + must_fit * config.iterations / step) >= 1 or has_nothing_to_learn)

    def on_step_begin(self, args: Any, state: TrainerState, control: TrainerControl, **more: Any) -> None:
        step, budget = state.global_step, self._allowance.budget
        if self.progress >= 0.5 and budget.decide("halfway step", lambda: step) == step >= _WORTH_A_POINT:
            self._validate(step)
        updates = max((int(held["step"]) for held in more["optimizer"].state.values()), default=0)
        share = min((updates + 1) / self._warm_up, rate_share(self._config.lr_schedule, step + 1, self.progress))
        self.rate = args.learning_rate * share

    def on_pre_optimizer_step(self, args: Any, state: TrainerState, control: TrainerControl, **more: Any) -> None:
        for group in more["optimizer"].param_groups:
            group["lr"] = self.rate

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **more: Any) -> None:
        control.should_training_stop = self.is_over(state.global_step)

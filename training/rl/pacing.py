"""Ends GRPO when its time is used up."""

from __future__ import annotations

import logging
import time
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState

from training.job import Job

_log = logging.getLogger(__name__)


class Pacing(TrainerCallback):
    def __init__(self, job: Job) -> None:
        self._job = job
        self._started = self._spent = 0.0

    def on_train_begin(self, args: Any, state: TrainerState, control: TrainerControl, **more: Any) -> None:
        self._spent = sum(self._job.writer.run.training_seconds())

    def on_step_begin(self, args: Any, state: TrainerState, control: TrainerControl, **more: Any) -> None:
        self._started = time.perf_counter()

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **more: Any) -> None:
        step, config = state.global_step, self._job.config
        self._spent += time.perf_counter() - self._started
        if config.train_minutes and step < config.steps and step % config.iterations == 0:
            control.should_training_stop = self._job.ranks.first(lambda: self._spent) >= 60 * config.train_minutes
            if control.should_training_stop:
                _log.info("train_minutes is used up after %d of %d steps", step, config.steps)

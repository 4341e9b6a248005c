"""What happens around each of TRL's steps: judging the gradient, writing the step's row, and saving."""

from __future__ import annotations

import json
import logging
import time
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState

from envs.errors import GymdeckError
from training.arena import Learner
from training.policy.loading import Policy
from training.report.model import success_name
from training.rl.collector import Batch, Collector
from training.rl.movement import Movement
from training.rl.pacing import Pacing
from training.runs import RunWriter
from training.runs.records import StepRow

_log = logging.getLogger(__name__)

_STATE_FILE = "rollout_state.json"
_MAX_BAD_GRADIENTS = {"fp16": 16}
"""The most in a row, which is 4 in other precisions. Loss scaling finds its scale by overflowing and halving it."""


class Diverged(GymdeckError):
    """The weights in memory are not worth saving."""


class GradientGuard(TrainerCallback):
    """Never lets a gradient that is not finite be applied, and ends the run after several in a row.

    A gradient of zero is not applied either. Adam would average it in, and take a rare one for a large one.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.bad_steps = 0

    def on_pre_optimizer_step(self, args: Any, state: TrainerState, control: TrainerControl, **more: Any) -> None:
        gradients = [parameter.grad for parameter in self._policy.trainable if parameter.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients)
        self.bad_steps = 0 if norm.isfinite() else self.bad_steps + 1
        if self.bad_steps or not norm:
            for parameter in self._policy.trainable:
                parameter.grad = None  # Adam leaves such a parameter, and its averages, alone.

    def on_log(self, args: Any, state: TrainerState, control: TrainerControl, **more: Any) -> None:
        if self.bad_steps >= _MAX_BAD_GRADIENTS.get(self._policy.precision, 4):
            raise Diverged(
                f"The gradient was not finite {self.bad_steps} steps in a row. None of them was applied, and the "
                "last good checkpoint is kept. Lower the learning rate, or use float32 or bf16."
            )


class StepLog(TrainerCallback):
    """Writes each step's row and episodes, and adds the row's figures to what the trackers get."""

    def __init__(
        self, writer: RunWriter, collector: Collector, guard: GradientGuard, pacing: Pacing, movement: Movement
    ) -> None:
        self._writer, self._collector, self._guard = writer, collector, guard
        self._pacing, self._movement = pacing, movement
        self._started = 0.0

    def on_step_begin(self, args: Any, state: TrainerState, control: TrainerControl, **more: Any) -> None:
        self._started, self._collector.batch = time.perf_counter(), Batch()

    def on_log(self, args: Any, state: TrainerState, control: TrainerControl, logs: Any = None, **more: Any) -> None:
        if "loss" not in logs:
            return
        step, seconds = state.global_step, time.perf_counter() - self._started
        writer, batch = self._writer, self._collector.batch
        level, success_average = self._collector.curriculum.standing()
        row = StepRow(
            step=step,
            loss=logs["loss"],
            seconds=seconds,
            update_seconds=seconds - batch.seconds,
            level=level,
            success_average=success_average,
            kl=logs.get("kl"),
            grad_norm=logs.get("grad_norm"),
            skipped=self._guard.bad_steps > 0,
            learning_rate=self._pacing.rate,
            **self._movement.figures,
            **batch.figures,
        )
        numbered = [(number, episode) for number, group in enumerate(batch.groups) for episode in group]
        writer.add_episodes("grpo", step, numbered)
        writer.add_step(row)
        if row.flat_groups is not None and row.flat_groups < 1:
            writer.withdraw_notice("no_signal")
        writer.progress(step, self._pacing.projected_steps)
        logs.update({name: value for name, value in row.model_dump().items() if isinstance(value, float)})
        state.log_history.clear()  # It would grow every checkpoint, and steps.jsonl has it all.
        shown = {"reward": row.reward, success_name(writer.config.env): row.fix_rate, "seconds": row.seconds}
        figures = ", ".join(f"{name} {value:.2f}" for name, value in shown.items() if value is not None)
        _log.info("Step %d: %s", step, figures)


class Checkpoints(TrainerCallback):
    """Says when TRL saves, and adds what an exact resume needs beside TRL's own state."""

    def __init__(
        self, learner: Learner, writer: RunWriter, collector: Collector, guard: GradientGuard, resumed: Path | None
    ) -> None:
        self._engine, self._ranks, self._writer = learner.engine, learner.arena.ranks, writer
        self._collector, self._guard = collector, guard
        self._state = json.loads((resumed / _STATE_FILE).read_text()) if resumed else None
        if self._state:
            collector.restore(self._state)
        self.saved_step: int | None = None

    def on_train_begin(self, args: Any, state: TrainerState, control: TrainerControl, **more: Any) -> None:
        self._engine.weights_changed()
        self._engine.restore(self._state["engine"] if self._state else None)
        if self._state:
            self.saved_step = state.global_step
        self._remember()

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **more: Any) -> None:
        step, config = state.global_step, self._writer.config
        self._remember()
        # A batch that is used for several updates is not in a checkpoint, so saves wait for its last update.
        due = step // config.save_every > (self.saved_step or 0) // config.save_every and step % config.iterations == 0
        control.should_save = (due and not self._guard.bad_steps) or control.should_training_stop

    def on_save(self, args: Any, state: TrainerState, control: TrainerControl, **more: Any) -> None:
        step = self.saved_step = state.global_step
        self._ranks.each(lambda: None)  # After this, every rank has written its random state.
        if state.is_world_process_zero:
            (Path(args.output_dir) / f"checkpoint-{step}" / _STATE_FILE).write_text(json.dumps(self._state))
            self._writer.checkpoint_saved(step)

    def _remember(self) -> None:
        """Keeps the state between two steps, because a stop can come in the middle of the next."""
        self._state = {**self._collector.state(), "engine": self._engine.state()}

"""The GRPO phase: draw problems, play groups, let TRL update, and write a row a step."""

from __future__ import annotations

import json
import logging
import time
from pathlib import Path
from typing import Any

import torch
from transformers import PrinterCallback, TrainerCallback, TrainerControl, TrainerState
from trl import GRPOConfig

from envs.core import Episode, key_of
from envs.errors import GymdeckError
from envs.tokens import Tokens
from training.config import RunConfig
from training.job import Job, without_tokens
from training.policy.loading import Policy
from training.rl.trl_bridge import EngineTrainer, Rollout
from training.rollout.curriculum import Curriculum
from training.rollout.groups import Group, comparable_rewards, figures, is_flat, mean
from training.runs import Stopped
from training.runs.records import StepRow

_log = logging.getLogger(__name__)

_STATE_FILE = "rollout_state.json"
_MAX_LOST_STEPS = 3
_MAX_BAD_GRADIENTS = {"fp16": 16}
"""In a row; 4 in other precisions. Loss scaling finds its scale by overflowing, and halves it each time."""


def grpo_arguments(config: RunConfig, policy: Policy, folder: Path, processes: int = 1) -> GRPOConfig:
    return GRPOConfig(
        output_dir=str(folder),
        seed=config.seed,
        max_steps=config.steps,
        num_generations=config.group_size,
        per_device_train_batch_size=config.groups // processes * config.group_size,
        num_iterations=config.iterations,
        learning_rate=config.learning_rate,
        lr_scheduler_type=config.lr_schedule,
        # Adam's first steps move every weight by the full rate, on the evidence of one batch.
        warmup_steps=min(config.steps // 12, 10),
        adam_beta1=config.momentum,
        max_grad_norm=config.max_grad_norm,
        beta=config.beta,
        epsilon=config.epsilon,
        loss_type=config.loss_type,
        scale_rewards=config.scale_rewards,
        temperature=config.temperature,
        max_completion_length=(config.max_new_tokens or 1) * (config.max_turns or 1),
        use_cpu=policy.device.type == "cpu",
        bf16=False,  # The engine sets its own precision. `fp16` is here for its loss scaling.
        fp16=policy.precision == "fp16" and policy.device.type != "cpu",
        activation_checkpointing=False,
        pad_to_multiple_of=None,
        dataloader_pin_memory=False,
        ddp_find_unused_parameters=False,
        save_on_each_node=False,
        save_strategy="no",
        logging_steps=1,
        logging_nan_inf_filter=False,
        disable_tqdm=True,
        report_to=list(config.report_to),
        run_name=config.wandb_run_name,
    )


def train(job: Job) -> None:
    """Run GRPO to its last step, from the last complete checkpoint if there is one."""
    writer, config = job.writer, job.config
    checkpoint = job.ranks.first(writer.latest_checkpoint)
    steps = _Steps(job, checkpoint)
    arguments = grpo_arguments(config, job.engine.policy, writer.path / "checkpoints", job.ranks.count)
    trainer = EngineTrainer(job.engine, arguments, steps.collect)
    # After TRL's own flow, and before the trackers, for which it adds figures to each step's log.
    trainer.callback_handler.callbacks.insert(1, steps)
    trainer.remove_callback(PrinterCallback)
    try:
        trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
    except _Diverged:
        raise
    except (Stopped, GymdeckError):
        if trainer.state.global_step != steps.saved:
            trainer.save_now()
        raise
    writer.update_config(config.model_copy(update={"steps": trainer.state.global_step}))


class _Diverged(GymdeckError):
    pass


class _Steps(TrainerCallback):
    def __init__(self, job: Job, checkpoint: Path | None) -> None:
        self._job, self._config, self._writer = job, job.config, job.writer
        self._agent = job.agent()
        self._curriculum = Curriculum(job.env, job.config)
        self._state = json.loads((checkpoint / _STATE_FILE).read_text()) if checkpoint else None
        self.saved: int | None = None
        self._lost_steps = self._bad_gradients = 0
        self._started = self._played = self._spent = 0.0
        self._row: dict[str, Any] = {}
        self._groups: list[tuple[int, Group]] = []

    def on_train_begin(self, args: Any, state: TrainerState, control: TrainerControl, **more: Any) -> None:
        self._job.engine.weights_changed()
        self._job.engine.restore(self._state["engine"] if self._state else None)
        if self._state:
            self._curriculum.restore(self._state["curriculum"])
            self.saved = state.global_step
        self._remember()
        self._writer.rewind("grpo", state.global_step)
        self._writer.begin("grpo", self._config.steps, state.global_step)
        self._spent = sum(self._writer.run.training_seconds())

    def on_step_begin(self, args: Any, state: TrainerState, control: TrainerControl, **more: Any) -> None:
        self._started = self._played = time.perf_counter()
        self._row, self._groups = {}, []

    def collect(self, step: int) -> list[Rollout]:
        job, repeatable = self._job, self._job.env.repeatable
        sampled_before = self._agent.seconds
        slots = range(self._config.groups)
        own: dict[int, Group] = {}

        def play(draws: list[tuple[int, int]]) -> list[Group]:
            """Each rank plays the slots that are its own. All ranks see every group."""
            mine = [(slot, redraw) for slot, redraw in draws if slot in job.ranks.share(slots)]

            def work() -> list[Group]:
                own.update(zip([slot for slot, _ in mine], self._play(step, mine), strict=True))
                return [[without_tokens(episode) for episode in own[slot]] for slot, _ in mine]

            return [group for groups in job.ranks.each(work) for group in groups]

        first = play([(slot, 0) for slot in slots])
        self._refuse_lasting_loss(first)
        self._groups = list(enumerate(first))
        flat = [slot for slot in slots if is_flat(first[slot], repeatable)]
        tokens = [_tokens(episode) for group in own.values() for episode in group if episode.turns]
        replaced = 0
        while flat := flat[: self._config.flat_retries - replaced]:
            fresh = play([(slot, replaced + 1) for slot in flat])
            self._groups += enumerate(fresh, len(self._groups))
            replaced += len(flat)
            flat = [slot for slot, group in zip(flat, fresh, strict=True) if is_flat(group, repeatable)]

        for group in first:
            if any(episode.reward is not None for episode in group):
                self._curriculum.record(group[0].problem.level, mean(episode.fixed for episode in group))
        self._played = time.perf_counter()
        self._row = figures(first, repeatable) | {
            "replaced_groups": replaced,
            "reply_tokens": mean(len(at.choices) for at in tokens),
            "entropy": mean(choice.entropy for at in tokens for choice in at.choices),
            "sampling_seconds": self._agent.seconds - sampled_before,
            "env_seconds": self._played - self._started - (self._agent.seconds - sampled_before),
        }
        nothing = Tokens((self._agent.chat.end_of_turn,))
        return [
            Rollout(nothing if reward is None else _tokens(episode), reward, is_flat(group, repeatable))
            for group in own.values()
            for episode, reward in zip(group, comparable_rewards(group, repeatable), strict=True)
        ]

    def on_pre_optimizer_step(self, args: Any, state: TrainerState, control: TrainerControl, **more: Any) -> None:
        parameters = self._job.engine.policy.trainable
        finite = bool(torch.nn.utils.get_total_norm([at.grad for at in parameters if at.grad is not None]).isfinite())
        self._bad_gradients = 0 if finite else self._bad_gradients + 1
        if not finite:
            for parameter in parameters:
                parameter.grad = None  # Adam leaves such a parameter, and its averages, alone.

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **more: Any) -> None:
        step, config = state.global_step, self._config
        self._remember()
        # A batch that is used for several updates is not in a checkpoint, so saves wait for its last one.
        due = step // config.save_every > (self.saved or 0) // config.save_every and step % config.iterations == 0
        self._spent += time.perf_counter() - self._started
        if config.train_minutes and step < config.steps and step % config.iterations == 0:
            control.should_training_stop = self._job.ranks.first(lambda: self._spent) >= 60 * config.train_minutes
            if control.should_training_stop:
                _log.info("train_minutes is used up after %d of %d steps", step, config.steps)
        control.should_save = (due and not self._bad_gradients) or control.should_training_stop

    def on_log(self, args: Any, state: TrainerState, control: TrainerControl, logs: Any = None, **more: Any) -> None:
        if "loss" not in logs:
            return
        step, now = state.global_step, time.perf_counter()
        level, success_average = self._curriculum.standing(step)
        row = StepRow(
            step=step,
            loss=logs["loss"],
            seconds=now - self._started,
            update_seconds=now - self._played,
            level=level,
            success_average=success_average,
            kl=logs.get("kl"),
            grad_norm=logs.get("grad_norm"),
            skipped=self._bad_gradients > 0,
            learning_rate=logs.get("learning_rate"),
            **self._row,
        )
        self._writer.add_episodes("grpo", step, [(at, episode) for at, group in self._groups for episode in group])
        self._writer.add_step(row)
        self._writer.progress(step)
        logs.update({name: value for name, value in row.model_dump().items() if isinstance(value, float)})
        state.log_history.clear()  # It would grow every checkpoint; steps.jsonl has it all.
        shown = {"reward": row.reward, "fix rate": row.fix_rate, "seconds": row.seconds}
        _log.info("Step %d: %s", step, ", ".join(f"{name} {at:.2f}" for name, at in shown.items() if at is not None))
        if self._bad_gradients >= _MAX_BAD_GRADIENTS.get(self._job.engine.policy.precision, 4):
            raise _Diverged(
                f"The gradient was not finite {self._bad_gradients} steps in a row. None of them was applied, and the "
                "last good checkpoint is kept. Lower the learning rate, or use float32 or bf16."
            )

    def on_save(self, args: Any, state: TrainerState, control: TrainerControl, **more: Any) -> None:
        self.saved = state.global_step
        self._job.ranks.each(lambda: None)  # Every rank has now written its random state.
        if state.is_world_process_zero:
            (Path(args.output_dir) / f"checkpoint-{self.saved}" / _STATE_FILE).write_text(json.dumps(self._state))
            self._writer.checkpoint_saved(self.saved)

    def _remember(self) -> None:
        """The state between two steps, kept because a stop can come in the middle of the next."""
        self._state = {"curriculum": self._curriculum.state(), "engine": self._job.engine.state()}

    def _play(self, step: int, draws: list[tuple[int, int]]) -> list[Group]:
        size, seed = self._config.group_size, self._config.seed
        entries = [
            (self._curriculum.draw(step, slot, redraw), key_of(seed, "grpo", step, slot, redraw, member))
            for slot, redraw in draws
            for member in range(size)
        ]
        episodes = self._job.play(self._agent, entries)
        return [episodes[start : start + size] for start in range(0, len(episodes), size)]

    def _refuse_lasting_loss(self, groups: list[Group]) -> None:
        lost = all(episode.reward is None for group in groups for episode in group)
        self._lost_steps = self._lost_steps + 1 if lost else 0
        if self._lost_steps >= _MAX_LOST_STEPS:
            raise GymdeckError(f"No episode could be scored for {self._lost_steps} steps. {groups[0][0].error}")


def _tokens(episode: Episode) -> Tokens:
    tokens = episode.turns[-1].reply.tokens
    assert tokens is not None
    return tokens

"""The GRPO phase: draw problems, play groups, let TRL update, and write a row a step."""

from __future__ import annotations

from pathlib import Path

from transformers import PrinterCallback
from trl import GRPOConfig

from envs.errors import GymdeckError
from training.config import RunConfig
from training.job import Job
from training.job.budget import Allowance, OutOfTime
from training.job.validation import Point, Validator
from training.policy.loading import Policy
from training.rl.callbacks import Checkpoints, Diverged, GradientGuard, OnlyTrain, StepLog
from training.rl.collector import Collector
from training.rl.movement import Movement
from training.rl.pacing import Pacing
from training.rl.recipe import Recipe
from training.rl.trl_bridge import EngineTrainer, Rollout
from training.runs import Stopped

_OVERRUN = 1.15
"""A step whose episodes outlast the allowance by this much is abandoned, and GRPO ends."""
_MAX_GRAD_NORM = 4.0
"""Few steps reach it. Clipping every step would make a rare large loss weigh no more than a small win."""


def grpo_arguments(config: RunConfig, policy: Policy, folder: Path, processes: int = 1) -> GRPOConfig:
    return GRPOConfig(
        output_dir=str(folder),
        seed=config.seed,
        max_steps=config.steps,
        num_generations=config.group_size,
        per_device_train_batch_size=config.groups // processes * config.group_size,
        num_iterations=config.iterations,
        learning_rate=config.learning_rate or 0.0,  # It is blank only in a rehearsal.
        lr_scheduler_type="constant",  # Pacing sets each step's rate, since the clock may be what ends the run.
        adam_beta1=config.momentum,
        adam_beta2=0.99,
        max_grad_norm=config.max_grad_norm or _MAX_GRAD_NORM,
        beta=config.beta,
        epsilon=config.epsilon,
        loss_type=config.loss_type,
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


def train(job: Job, allowance: Allowance, validator: Validator, recipe: Recipe) -> tuple[int, Point | None]:
    """Runs GRPO from the last complete checkpoint, if there is one, and leaves the best weights in the model.

    Gives the steps taken, and the validation point of those weights if they have one.
    """
    writer, config = job.writer, job.config
    step, resumed = job.ranks.first(lambda: next(reversed(writer.run.checkpoints.items()), (0, None)))
    collector, guard = Collector(job), GradientGuard(job)
    pacing, movement = Pacing(job, allowance, validator, collector), Movement(job, collector, recipe.max_kl)
    checkpoints = Checkpoints(job, collector, guard, movement, resumed)
    writer.rewind("grpo", step)
    is_over = pacing.is_over(step)
    writer.begin("grpo", pacing.projected_steps if step or not allowance.limited else None, step)

    def collect(step: int) -> list[Rollout]:
        with job.within(allowance, _OVERRUN):
            return collector.collect(step, pacing.progress)

    if is_over and resumed:
        job.take_weights(resumed)
    else:
        arguments = grpo_arguments(config, job.engine.policy, writer.path / "checkpoints", job.ranks.count)
        trainer = EngineTrainer(job.engine, arguments, collect)
        narrowing = [] if recipe.only is None else [OnlyTrain(job, recipe.only)]
        # These come after TRL's own flow, and before the trackers, to whose log StepLog adds figures.
        log = StepLog(job, collector, guard, pacing, movement)
        trainer.callback_handler.callbacks[1:1] = [*narrowing, pacing, log, guard, movement, checkpoints]
        trainer.remove_callback(PrinterCallback)
        step = _take_steps(trainer, checkpoints, resumed)
    if step < config.steps and not config.fit_to_minutes and (config.train_minutes or allowance.used > 0.8):
        limits = {"train_minutes": config.train_minutes, "minutes": config.minutes, "max_requests": job.env.metered}
        limit = " or ".join(name for name, is_set in limits.items() if is_set)
        writer.notice("cut_short", f"GRPO ended after {step:,} of {config.steps:,} steps. For more, raise {limit}.")
    if not step:
        return 0, None
    writer.rewind_validation("grpo", step - 1)
    return step, validator.settle(validator.measure("grpo", step))


def _take_steps(trainer: EngineTrainer, checkpoints: Checkpoints, resumed: Path | None) -> int:
    """Gives the last step that was taken."""
    try:
        trainer.train(resume_from_checkpoint=str(resumed) if resumed else None)
    except Diverged:
        raise
    except (Stopped, GymdeckError) as interruption:
        if trainer.state.global_step != checkpoints.saved_step:
            trainer.save_now()
        if not isinstance(interruption, OutOfTime):
            raise
    return trainer.state.global_step

"""The GRPO phase: draw problems, play groups, let TRL update, and write a row a step."""

from __future__ import annotations

from pathlib import Path

from transformers import PrinterCallback
from trl import GRPOConfig

from envs.errors import GymdeckError
from training.config import RunConfig
from training.job import Job
from training.job.budget import Allowance, OutOfTime
from training.job.validation import Validator
from training.policy.loading import Policy
from training.rl.callbacks import Checkpoints, Diverged, GradientGuard, StepLog
from training.rl.collector import Collector
from training.rl.fitted_top import adapt_to_top_fit
from training.rl.pacing import Pacing
from training.rl.trl_bridge import EngineTrainer, Rollout
from training.rl.trust_region import TrustRegion
from training.runs import Stopped

_OVERRUN = 1.15
"""A step whose episodes outlast the allowance by this much is abandoned, and GRPO ends."""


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


def train(job: Job, allowance: Allowance, validator: Validator) -> None:
    """Runs GRPO from the last complete checkpoint, if there is one, and leaves the best weights in the model."""
    writer, config = job.writer, job.config
    step, resumed = job.ranks.first(lambda: next(reversed(writer.run.checkpoints.items()), (0, None)))
    pacing = Pacing(job, allowance, validator)
    writer.rewind("grpo", step)
    is_over = pacing.is_over(step)
    writer.begin("grpo", pacing.projected_steps if step or not allowance.limited else None, step)
    if is_over and resumed:
        job.take_weights(resumed)
    else:
        step = _take_steps(job, pacing, allowance, resumed)
    if step:
        writer.rewind_validation("grpo", step - 1)
        validator.settle(validator.measure("grpo", step))
    if step < config.steps and not config.fit_to_minutes and (config.train_minutes or allowance.used > 0.8):
        limits = {"train_minutes": config.train_minutes, "minutes": config.minutes, "max_requests": job.env.metered}
        limit = " or ".join(name for name, is_set in limits.items() if is_set)
        writer.notice("cut_short", f"GRPO ended after {step:,} of {config.steps:,} steps. For more, raise {limit}.")


def _take_steps(job: Job, pacing: Pacing, allowance: Allowance, resumed: Path | None) -> int:
    """Gives the last step that was taken."""
    narrowing = adapt_to_top_fit(job)
    collector, guard = Collector(job), GradientGuard(job)
    trust = TrustRegion(job, collector)
    checkpoints = Checkpoints(job, collector, guard, trust, resumed)
    arguments = grpo_arguments(job.config, job.engine.policy, job.writer.path / "checkpoints", job.ranks.count)

    def collect(step: int) -> list[Rollout]:
        with job.within(allowance, _OVERRUN):
            return collector.collect(step)

    trainer = EngineTrainer(job.engine, arguments, collect)
    # These come after TRL's own flow, and before the trackers, to whose log StepLog adds figures.
    ours = [*narrowing, pacing, StepLog(job, collector, guard, pacing, trust), guard, trust, checkpoints]
    trainer.callback_handler.callbacks[1:1] = ours
    trainer.remove_callback(PrinterCallback)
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

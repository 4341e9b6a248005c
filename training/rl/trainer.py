"""The GRPO phase. In each step the collector plays groups and gives them advantages, and TRL makes the update."""

from __future__ import annotations

from pathlib import Path

from transformers import PrinterCallback
from trl import GRPOConfig

from envs.errors import GymdeckError
from training.arena import Learner
from training.arena.budget import OutOfTime
from training.config import RunConfig
from training.evaluation.validation import Point, Validator
from training.plan import shares
from training.plan.record import TAUGHT, CallLimit, Plan
from training.policy.loading import Policy
from training.rl.callbacks import Checkpoints, Diverged, GradientGuard, StepLog
from training.rl.collector import Collector
from training.rl.movement import Movement
from training.rl.pacing import MOST_STEPS, Pacing
from training.rl.top_only import train_top_only
from training.rl.trl_bridge import EngineTrainer, Rollout
from training.runs import RunWriter, Stopped

_OVERRUN = 1.08
"""A step whose episodes outlast the allowance by this much is abandoned, and GRPO ends."""


def grpo_arguments(config: RunConfig, policy: Policy, folder: Path, processes: int = 1) -> GRPOConfig:
    """The sizes and the rate are blank only in a rehearsal, which comes before the plan."""
    groups, size = config.groups or processes, config.group_size or 2
    return GRPOConfig(
        output_dir=str(folder),
        seed=config.seed,
        max_steps=config.steps or MOST_STEPS,
        num_generations=size,
        per_device_train_batch_size=groups // processes * size,
        num_iterations=config.iterations,
        learning_rate=config.learning_rate or 0.0,
        lr_scheduler_type="constant",  # Pacing sets each step's rate, since the clock may be what ends the run.
        adam_beta2=0.99,
        max_grad_norm=config.max_grad_norm,
        beta=config.beta or 0.0,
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


def reinforce(learner: Learner, validator: Validator, plan: Plan, writer: RunWriter) -> None:
    """Runs GRPO, and saves the best weights as the run's final ones."""
    warm_steps = learner.arena.ranks.first(writer.run.warm_start_steps_kept)
    step, kept = _train(learner, validator, plan, writer) if writer.config.reinforces else (0, None)
    if kept and not kept.label.startswith("GRPO"):
        writer.ended_on(kept.step, 0)
    else:
        writer.ended_on(warm_steps, kept.step if kept else step)
    learner.save(writer.path / "adapter")


def _train(learner: Learner, validator: Validator, plan: Plan, writer: RunWriter) -> tuple[int, Point | None]:
    """Goes on from the last complete checkpoint. Gives the steps taken, and the point of the weights that are kept."""
    arena, config = learner.arena, writer.config  # This has the rate for the weights that the warm start ended on.
    writer.begin("grpo")
    # Its last validation point comes after its steps.
    allowance = arena.budget.until("grpo", plan.ends["grpo"] - shares.VALIDATION_POINT * config.evaluates)
    step, resumed = arena.ranks.first(lambda: next(reversed(writer.run.checkpoints.items()), (0, None)))

    def collect(step: int) -> list[Rollout]:
        arena.env.at_step(step - 1, pacing.projected_steps)
        with arena.within(allowance, _OVERRUN):
            return collector.collect(step, pacing.progress)

    def validate(step: int) -> Point | None:
        writer.rewind_validation("grpo", step - 1)
        return validator.measure("grpo", step)

    collector, guard = Collector(learner, config, plan.measured.constant), GradientGuard(learner.engine.policy)
    pacing = Pacing(config, plan.expected_steps, allowance, collector, validate)
    movement, checkpoints = Movement(learner, collector), Checkpoints(learner, writer, collector, guard, resumed)
    writer.rewind("grpo", step)
    is_over = pacing.is_over(step)
    writer.begin("grpo", pacing.projected_steps, step)
    if is_over and resumed:
        learner.take_weights(resumed)
    else:
        arguments = grpo_arguments(config, learner.engine.policy, writer.path / "checkpoints", arena.ranks.count)
        is_fitted = (arena.budget.decided(TAUGHT) or plan.measured.taught) == "top_fit"
        if freezing := train_top_only(learner.engine) if is_fitted else []:
            writer.notice(
                "top_only",
                "GRPO trains the fitted top layer alone, since any change below would undo the fit. To have it train "
                "every layer, start from the base model with warm_start_steps 0.",
            )
        trainer = EngineTrainer(learner.engine, arguments, collect)
        # These come after TRL's own flow, and before the trackers, to whose log StepLog adds figures.
        log = StepLog(writer, collector, guard, pacing, movement)
        trainer.callback_handler.callbacks[1:1] = [*freezing, pacing, log, guard, movement, checkpoints]
        trainer.remove_callback(PrinterCallback)
        step = _take_steps(trainer, checkpoints, resumed)
    _say_what_ended_it(writer, step, plan.measured.meter)
    return step, validator.settle(validate(step)) if step else None


def _say_what_ended_it(writer: RunWriter, step: int, meter: CallLimit | None) -> None:
    config = writer.config
    writer.withdraw_notice("cut_short")
    limit = shares.limit_names(config, meter)
    if not step:
        writer.notice(
            "no_grpo", f"GRPO took no step: the budget ran out in its first. Raise {limit}, or lower max_turns."
        )
    elif config.steps and step < config.steps:
        writer.notice("cut_short", f"GRPO ended after {step:,} of {config.steps:,} steps. For more, raise {limit}.")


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

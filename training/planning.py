"""The phases that come before any training: loading the model, and making the plan."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

from envs.core import Environment
from envs.errors import BadInput
from training.arena import Learner
from training.config.resolve import changed, resolve
from training.machine import footprint
from training.plan.making import make_plan
from training.plan.record import Measurements, Plan, Taught
from training.policy import loading
from training.policy.adapter_files import holds_adapter
from training.policy.engine import Engine
from training.probe.measuring import measure
from training.runs import RunWriter
from training.runs.inputs import own_copy, taught_by, taught_in
from training.runs.reader import PLAN
from training.runs.shared import BEFORE_GRPO, SharedWork
from training.warm_start.choosing import choose, first_weights

_log = logging.getLogger(__name__)


def load(env: Environment, writer: RunWriter) -> Engine:
    """The model with the weights that the run begins with."""
    writer.begin("load")
    config = writer.config
    fit = footprint.fit(config)
    if not fit.fits:
        writer.notice("memory", fit.advice)
    policy = loading.load(
        config.model,
        config.precision,
        four_bit=config.load_in_4bit,
        full_finetune=config.full_finetune,
        progress=_log.info,
        adapter_like=first if (first := first_weights(env, config, writer.path)) and holds_adapter(first) else None,
    )
    checkpointing = fit.tight if config.activation_checkpointing is None else config.activation_checkpointing
    engine = Engine(
        loading.for_training(policy, config), config.engine, config.token_budget, checkpointing=checkpointing
    )
    if engine.fallback and config.was_given("engine"):
        raise BadInput(f"{engine.fallback.removesuffix(' Using the plain engine.')} Set engine to plain.")
    if engine.fallback:
        writer.notice("plain_engine", engine.fallback)
    if policy.chat().thinks and writer.run.asked.max_new_tokens is None:  # Its template always opens a thinking block.
        config = resolve(changed(config, {"max_new_tokens": None}), env, thinks=True)
    writer.update_config(changed(config, {"precision": policy.precision, "engine": engine.name}))
    if config.from_run:
        policy.take_weights(own_copy(writer.path, "from_run", config.from_run))
        engine.weights_changed()
    _log.info("%s on %s in %s, with the %s engine", config.model, policy.device, policy.precision, engine.name)
    writer.complete("load")
    return engine


def plan_once(learner: Learner, writer: RunWriter) -> Plan:
    """The run's plan. The first attempt measures and makes it, and leaves the config with the plan's values."""
    arena = learner.arena
    plan = arena.ranks.first(lambda: writer.run.plan) or _new_plan(learner, writer)
    arena.env.keep_judge_calls(round((arena.env.max_judge_calls or 0) * max(0.0, 1 - plan.ends["grpo"])))
    return plan


def _new_plan(learner: Learner, writer: RunWriter) -> Plan:
    arena, config = learner.arena, learner.arena.config
    writer.begin("plan")
    teacher, _ = choose(arena.env, config, writer.path)

    def probe() -> dict[str, Any]:
        # A run that an earlier release began has no plan, and may have had its warm start.
        is_taught = writer.completed("warm_start") and writer.run.warm_start(-1)
        taught = taught_by(writer.run) if is_taught else _taught(learner, writer.path)
        return measure(arena, learner.engine, teacher, taught, _dead_reward(writer)).model_dump(mode="json")

    def make() -> Plan:
        # In a sweep, one seed's runs share it, so that no accident of timing gives them different plans.
        work = SharedWork("the probe", BEFORE_GRPO, [config.reinforces, None in (config.groups, config.group_size)])
        measured = Measurements.model_validate(work.once(writer, arena.budget, probe))
        so_far = {"completed": tuple(writer.status.completed), "has_checkpoint": bool(writer.run.checkpoints)}
        return make_plan(config, measured.model_copy(update=so_far))

    plan = arena.ranks.first(make)
    for code, message in plan.notices.items():
        writer.notice(code, message)
    writer.update_config(changed(config, plan.settings))
    writer.write_json(PLAN, plan.model_dump(mode="json"))
    writer.complete("plan")
    return plan


def _dead_reward(writer: RunWriter) -> str | None:
    check = (writer.run.environment or {}).get("check", {})
    if any(reward["varies"] for reward in check.get("rewards", ())):
        return None
    warnings = {warning["code"]: warning["message"] for warning in check.get("warnings", ())}
    return warnings.get("never_pays") or warnings.get("never_varies")


def _taught(learner: Learner, run: Path) -> Taught:
    """How the weights were taught that the run begins with, or that its warm start takes over."""
    env, config = learner.arena.env, learner.arena.config
    if weights := first_weights(env, config, run):
        return taught_in(weights)
    parameters = learner.engine.policy.model.named_parameters()
    is_adapted = any(weight.any() for name, weight in parameters if ".lora_B." in name)
    return taught_in(Path(config.model).expanduser()) if is_adapted else "nothing"

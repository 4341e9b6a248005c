"""A run's first phase: open the environment, check it, and refuse what cannot work before any model is loaded."""

from __future__ import annotations

import logging
import math
from functools import partial
from pathlib import Path

from envs import registry
from envs.check import check
from envs.check.conclusions import SECONDS
from envs.core import Environment
from envs.errors import BadInput
from envs.serve.wire import describe_format
from training import publish
from training.config import RunConfig
from training.config.presets import PRESETS
from training.config.resolve import changed, resolve, shaped_like, usable_levels
from training.config.retired import upgrades
from training.config.settings import WHOLE_HISTORY
from training.evaluation.limits import expert_obstacle
from training.policy.adapter_files import adapter_base, adapter_settings, holds_adapter
from training.rollout.problems import caveats
from training.runs import Run, RunWriter, files, inputs
from training.runs.inputs import trained_history
from training.runs.reader import RESOLVED
from training.runs.shared import NO_MODEL, SharedWork
from training.warm_start.choosing import choose, first_weights
from training.warm_start.sources import read_once
from training.workers.ranks import Ranks

_log = logging.getLogger(__name__)

_SHARE_FOR_THE_CHECK = 0.1


def prepare(writer: RunWriter, ranks: Ranks, credential: str | None) -> Environment:
    """The run's environment, for the caller to close. The config is left resolved against it."""
    writer.begin("check")
    config = writer.config
    if config.push_to:
        ranks.first(lambda: publish.check_access(str(config.push_to), private=not config.push_public))

    def say(message: str) -> None:
        _log.info(message)
        writer.raise_if_stopped()

    opened: list[Environment] = []

    def connect(rank: int) -> None:
        if rank == ranks.index:
            opened.append(registry.load(*inputs.environment(config, writer.path), credential, say))
            _check_sessions(opened[0], ranks.count)

    try:
        for rank in range(ranks.count):  # In turn: finding out how many sessions a server has needs it to oneself.
            ranks.each(partial(connect, rank))
        env = opened[0]
        _keep_the_trained_format(writer, env)
        _hold_to_the_first_attempt(writer, env)
        writer.update_config(_resolved(writer, env))
        ranks.first(lambda: None if writer.completed("check") else _describe_once(writer, env))
    except BaseException:
        for env in opened:
            env.close()
        raise
    if env.sessions:
        env.sessions //= ranks.count
    writer.complete("check")
    return env


def _check_sessions(env: Environment, processes: int) -> None:
    if env.sessions is not None and env.sessions < processes:
        raise BadInput(
            f"This server plays {env.sessions} episode(s) at a time, too few to share between {processes} processes. "
            "Use fewer processes, or give the server more sessions."
        )


def _keep_the_trained_format(writer: RunWriter, env: Environment) -> None:
    """Weights that learned to write each tool call as one JSON object go on in that format."""
    config = writer.config
    weights = first_weights(env, config, writer.path) or Path(config.model).expanduser()
    if writer.run.has_json_actions if writer.run.environment else inputs.trained_on_json(weights, config.env):
        registry.keep_earlier_format(env)


def _hold_to_the_first_attempt(writer: RunWriter, env: Environment) -> None:
    """On a resume, refuses a server that has changed, and scores episodes as before, whatever probing found today."""
    stored = writer.run.environment
    if not stored or (not env.remote and "env_changed" in writer.run.notices):
        return
    if env.remote and stored.get("source_hash") and env.source_hash and stored["source_hash"] != env.source_hash:
        raise BadInput(
            "The server's tasks, actions or problems have changed since this run began, so its curves and scores would "
            f"mix two environments. Start a new run, or go on anyway: gymdeck resume {writer.path} --env-changed"
        )
    if inputs.held_out_other_rows(writer.run, env):
        cause = "This Gymdeck words the table's prompts otherwise, so rows that were trained on may now be test rows."
        if not stored.get(inputs.MAY_DIFFER):
            raise BadInput(f"{cause} Start a new run, or go on anyway: gymdeck resume {writer.path} --env-changed")
        writer.notice("env_changed", cause)
    for name in stored.keys() & {"invalid_reward", "forfeit_reward", "returns"}:
        setattr(env, name, stored[name])


def _resolved(writer: RunWriter, env: Environment) -> RunConfig:
    config = resolve(_upgraded(writer), env)
    if writer.config.levels is None and config.levels != usable_levels(env, None, config.task, "train"):
        levels = ", ".join(map(str, config.levels or ()))
        writer.notice(
            "levels", f"The environment advises level {levels} for a quick run. For others, list them in levels."
        )
    if config.from_run and inputs.held_out_other_rows(Run(config.from_run), env):
        raise BadInput(
            "The earlier run held out other rows of this table, so this run would be tested on rows that it has been "
            "trained on. Use that run's prompt and split options, or train from the base model."
        )
    source, origin = choose(env, config, writer.path)
    if source in ("sft", "dpo") and not writer.completed("warm_start"):
        read_once(Path(str(origin)), source, env.action_format)
    if (weights := first_weights(env, config, writer.path)) and holds_adapter(weights):
        config = _with_its_model(writer, shaped_like(config, adapter_settings(weights)), weights)
    if config.history is None and not writer.completed("check"):
        history = trained_history(weights or Path(config.model).expanduser(), config.env)
        if history is not None and history != WHOLE_HISTORY:
            writer.notice("history", f"history is {history}, as it was when these weights were trained.")
        config = changed(config, {"history": history})
    return config


def _upgraded(writer: RunWriter) -> RunConfig:
    """A run of a release that made no plan is about to get one, which must agree with what it has done so far."""
    run, config = writer.run, writer.config
    asked, resolved = (files.read_json(run.path / name) or {} for name in (files.CONFIG, RESOLVED))
    if "sources" in asked or run.plan:
        return config
    changes = upgrades(asked | resolved)
    writer.withdraw_notice("top_only")
    if run.checkpoints:
        changes |= {"groups": config.groups, "group_size": config.group_size}
    if rows := run.warm_start(-1):
        changes["warm_start"] = rows[0].source
    elif writer.completed("warm_start"):
        changes["warm_start_steps"] = 0
    if writer.completed("baselines"):
        history = WHOLE_HISTORY if config.history is None else config.history
        changes |= {"history": history, "fixed_fields": config.fixed_fields or {}}
    return changed(config, changes)


def _with_its_model(writer: RunWriter, config: RunConfig, adapter: Path) -> RunConfig:
    """An adapter brings its base model where none was given."""
    is_usual = config.model == RunConfig(**PRESETS[config.preset]).model and not config.was_given("model")
    if not is_usual or (base := adapter_base(adapter)) in ("", config.model):
        return config
    writer.notice("adapter_model", f"The model is {Path(base).name}, on which the adapter was trained.")
    return changed(config, {"model": base})


def _describe_once(writer: RunWriter, env: Environment) -> None:
    probed = [env.source_hash, env.prompt, env.invalid_reward, env.forfeit_reward, env.returns]
    SharedWork("the check", NO_MODEL, probed, leaves=["environment.json"]).once(
        writer, None, lambda: _describe(writer, env)
    )


def _describe(writer: RunWriter, env: Environment) -> None:
    config = writer.config
    seconds = min(SECONDS, 60 * (config.minutes or math.inf) * _SHARE_FOR_THE_CHECK)
    requests = (config.max_requests if env.metered and config.max_requests else math.inf) * _SHARE_FOR_THE_CHECK
    checked = check(env, max(seconds, 5), _log.info, writer.raise_if_stopped, config.max_context, requests=requests)
    lengths = config.max_turns or env.max_turns, config.max_observation_chars, config.max_new_tokens
    if obstacle := expert_obstacle(env, config.levels, config.task, *lengths):
        writer.notice("limits", obstacle)
    for warning in checked.warnings:
        writer.notice(warning.code, f"From the check before training: {warning.message}")
    for number, question in enumerate(env.questions):
        writer.notice(f"question_{number}", str(question))
    description = {
        "name": env.name,
        "prompt": env.prompt,
        "action_format": describe_format(env.action_format),
        "tasks": list(env.tasks),
        "levels": list(env.levels),
        "examples": _examples(env),
        "caveats": caveats(env, config.levels, config.task),
        "source_hash": env.source_hash,
        "invalid_reward": env.invalid_reward,
        "forfeit_reward": env.forfeit_reward,
        "returns": env.returns,
        "check": checked.model_dump(mode="json"),
    }
    writer.write_json("environment.json", description)


def _examples(env: Environment) -> list[str]:
    try:
        return env.examples()
    except BadInput:  # No test problems.
        return []

"""A run's first phase: open the environment, check it, and refuse what cannot work before any model is loaded."""

from __future__ import annotations

import logging
from functools import partial
from pathlib import Path

from envs import registry
from envs.check import check
from envs.core import Environment
from envs.errors import BadInput
from envs.serve.wire import describe_format
from training import publish
from training.config import RunConfig
from training.config.resolve import changed, resolve
from training.policy.loading import adapter_settings
from training.rollout.curriculum import Curriculum
from training.rollout.problems import caveats
from training.runs import RunWriter
from training.runs.weights import weights_of
from training.warm_start.sources import choose
from training.workers.ranks import Ranks

_log = logging.getLogger(__name__)


def prepare(writer: RunWriter, ranks: Ranks, credential: str | None) -> Environment:
    """The run's environment, for the caller to close. The config is left with every blank filled in."""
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
            opened.append(registry.load(config.env, config.env_options, credential, say))
            _check_sessions(opened[0], ranks.count)

    try:
        for rank in range(ranks.count):  # In turn: finding out how many sessions a server has needs it to oneself.
            ranks.each(partial(connect, rank))
        env = opened[0]
        writer.update_config(_resolved(config, env))
        ranks.first(lambda: None if writer.completed("check") else _describe(writer, env))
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


def _resolved(config: RunConfig, env: Environment) -> RunConfig:
    config = resolve(config, env)
    if config.warm_start_steps or config.warm_start == "adapter":
        source, origin = choose(env, config)
        if source == "adapter":
            config = changed(config, adapter_settings(weights_of(Path(str(origin)))))
    Curriculum(env, config)
    return config


def _describe(writer: RunWriter, env: Environment) -> None:
    config, checked = writer.config, check(env)
    for warning in checked.warnings:
        writer.notice(warning.code, f"From the check before training: {warning.message}")
    description = {
        "name": env.name,
        "prompt": env.prompt,
        "action_format": describe_format(env.action_format),
        "tasks": list(env.tasks),
        "levels": list(env.levels),
        "examples": _examples(env),
        "caveats": caveats(env, config.levels, config.task),
        "source_hash": env.source_hash,
        "check": checked.model_dump(mode="json"),
    }
    writer.write_json("environment.json", description)


def _examples(env: Environment) -> list[str]:
    try:
        return env.examples()
    except BadInput:  # No test problems.
        return []

"""A run from start to end: check, baselines, base model, warm start, GRPO, evaluation, report.

Each phase is marked complete in the run folder, and a resumed run passes over those.
"""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Callable
from contextlib import closing
from typing import Any

import transformers

from envs.errors import GymdeckError
from training import preflight, publish, report
from training.config.resolve import changed
from training.job import Job
from training.machine import footprint
from training.policy import loading
from training.policy.engine import Engine
from training.publish.tracking import tracking
from training.rl import trainer
from training.rollout import Agent, ScriptedAgent
from training.rollout.problems import evaluation_problems
from training.runs import RunWriter
from training.runs.records import Phase
from training.warm_start.phase import warm_start, warn_if_no_signal
from training.workers.ranks import Ranks

_log = logging.getLogger(__name__)

_LONG_WAIT = "long_wait"
_SLOW_TOKENS = 20_000
"""That a test may sample, before it takes some minutes on a CPU."""


def run(writer: RunWriter, credential: str | None = None) -> None:
    os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")
    transformers.logging.disable_progress_bar()
    _log_to_output(writer.writes)
    ranks = Ranks()
    with closing(preflight.prepare(writer, ranks, credential)) as env, tracking(writer):
        _train(Job(writer, env, _load(writer), ranks))
        writer.begin("report")
        ranks.first(lambda: report.write(writer, final=True))
        writer.complete("report")
    if writer.writes and writer.config.push_to:
        _push(writer, writer.config.push_to)


def _log_to_output(verbose: bool) -> None:
    logger = logging.getLogger("training")
    if not logger.handlers:
        handler = logging.StreamHandler(sys.stdout)
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
        logger.addHandler(handler)
    logger.setLevel(logging.INFO if verbose else logging.WARNING)


def _load(writer: RunWriter) -> Engine:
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
    )
    checkpointing = fit.tight if config.activation_checkpointing is None else config.activation_checkpointing
    engine = Engine(
        loading.for_training(policy, config), config.engine, config.token_budget, config.drafts, checkpointing
    )
    writer.update_config(changed(config, {"precision": policy.precision}))
    if engine.fallback:
        writer.notice("plain_engine", engine.fallback)
    _log.info("%s on %s in %s, with the %s engine", config.model, policy.device, policy.precision, engine.name)
    writer.complete("load")
    return engine


def _train(job: Job) -> None:
    writer, config, policy = job.writer, job.config, job.engine.policy
    warm, final = writer.path / "warm_start", writer.path / "adapter"

    def phase(name: Phase, work: Callable[[], Any]) -> None:
        if not job.ranks.first(lambda: writer.completed(name)):
            job.ranks.each(writer.raise_if_stopped)
            work()
            writer.complete(name)

    def baselines() -> None:
        for name, script in job.env.scripts.items():
            _score(job, "baselines", f"baseline:{name}", ScriptedAgent(script))

    def base_model() -> None:
        _warn_of_a_long_wait(job)
        _score(job, "base_model", "base_model")
        writer.withdraw_notice(_LONG_WAIT)

    def warm_up() -> None:
        if (config.warm_start_steps or config.warm_start == "adapter") and warm_start(job):
            job.ranks.first(lambda: policy.save(warm))
            _score(job, "warm_start", "warm_start_model")
        warn_if_no_signal(job)

    def grpo() -> None:
        if config.steps:
            trainer.train(job)
        job.ranks.first(lambda: policy.save(final))

    # The weights are as loaded until the first unfinished phase, which needs those that its forerunner left.
    done = job.ranks.first(lambda: [writer.completed("warm_start") and warm.is_dir(), writer.completed("grpo")])
    if any(done):
        policy.take_weights(final if done[1] else warm)
        job.engine.weights_changed()
    phase("baselines", baselines)
    phase("base_model", base_model)
    phase("warm_start", warm_up)
    phase("grpo", grpo)
    phase("evaluate", lambda: _score(job, "evaluate", "trained_model"))


def _warn_of_a_long_wait(job: Job) -> None:
    config = job.config
    tokens = config.eval_episodes * (config.max_turns or 1) * (config.max_new_tokens or 1)
    if job.engine.policy.device.type == "cpu" and job.env.action_format.schema is None and tokens > _SLOW_TOKENS:
        job.writer.notice(
            _LONG_WAIT,
            f"An untrained model tends to use all {config.max_turns} turns of {config.max_new_tokens} tokens, so on a "
            "CPU scoring it can take longer than training it. If the task needs less, stop, and lower max_turns or "
            "max_new_tokens.",
        )


def _score(job: Job, phase: Phase, key: str, agent: Agent | None = None) -> None:
    """Play the test problems, with the model as it is now unless an agent is given."""
    writer, config = job.writer, job.config
    if not config.eval_episodes:
        return
    entries = evaluation_problems(job.env, "test", config.levels, config.task, config.eval_episodes, config.seed)
    if phase != "warm_start":
        writer.begin(phase, len(entries))
    if agent is None:
        job.engine.restore(None)
        agent = job.agent(greedy=config.eval_greedy)
    episodes = job.play_shared(agent, entries, None if phase == "warm_start" else writer.progress)
    if all(episode.reward is None for episode in episodes):
        raise GymdeckError(f"No test episode could be scored. {episodes[0].error}")
    writer.rewind(key)
    writer.add_episodes(key, None, enumerate(episodes))
    job.ranks.first(lambda: report.write(writer))


def _push(writer: RunWriter, repo: str) -> None:
    try:
        _log.info("Pushed to %s", publish.push(writer.path, repo, private=not writer.config.push_public))
    except GymdeckError as error:
        writer.notice("push_failed", f"The run is finished and saved, but was not pushed. {error}")

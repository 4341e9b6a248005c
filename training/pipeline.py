"""A run from start to end: check, baselines, base model, warm start, GRPO, evaluation, report.

Each phase is marked complete in the run folder, and a resumed run passes over those. The shares of the budget that the
phases get are all here.
"""

from __future__ import annotations

import logging
import math
import os
import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

import transformers

from envs.core import Environment
from envs.errors import GymdeckError
from training import preflight, publish, rehearsal
from training.config import warm_start_seconds
from training.config.resolve import changed, resolve
from training.job import Job
from training.job.base_model import score_base_model
from training.job.baselines import score_baselines
from training.job.budget import Allowance, Budget
from training.job.survey import survey
from training.job.testing import allowance_for_test, score, scored_count, share_for_test, write_report
from training.job.trial import trial
from training.job.validation import Validator
from training.machine import footprint
from training.policy import loading
from training.policy.adapter_files import holds_adapter
from training.policy.engine import Engine
from training.publish.tracking import tracking
from training.rl import recipe, trainer
from training.runs import RunWriter
from training.runs.inputs import own_copy
from training.runs.records import Phase
from training.warm_start import checkpoint
from training.warm_start.choosing import first_weights
from training.warm_start.phase import WORTH_A_TRIAL, warm_start
from training.workers.ranks import Ranks

_log = logging.getLogger(__name__)

_BASELINES, _EARLIER_TEST, _TEST, _FURTHER_TEST = 0.015, 0.035, 0.055, 0.025
"""Shares of the whole budget."""
_WARM_START = 0.7
"""Of what is left for training. It leaves GRPO more than a quarter."""
_FIRST_BASELINE_EPISODES = 64
_WARM_STEPS = "steps in the warm-started weights"
_WITH_UPDATE = 2
"""An episode that is played and trained on costs this many times one that is only played."""


def run(writer: RunWriter, credential: str | None = None) -> None:
    os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")
    transformers.logging.disable_progress_bar()
    _log_to_output(writer.writes)
    rehearsal.require_device(writer.config)
    ranks = Ranks()
    with closing(preflight.prepare(writer, ranks, credential)) as env, tracking(writer):
        engine = _load(writer, env)
        job = Job(writer, env, engine, ranks, Budget(writer, env, ranks))
        rehearsal.rehearse(job)
        _Phases(job).run()
        writer.begin("report")
        write_report(job, final=True)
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


def _load(writer: RunWriter, env: Environment) -> Engine:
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
        loading.for_training(policy, config), config.engine, config.token_budget, config.drafts, checkpointing
    )
    if policy.chat().thinks and writer.run.asked.max_new_tokens is None:  # Its template always opens a thinking block.
        config = resolve(changed(config, {"max_new_tokens": None}), env, thinks=True)
    writer.update_config(changed(config, {"precision": policy.precision}))
    if engine.fallback:
        writer.notice("plain_engine", engine.fallback)
    _log.info("%s on %s in %s, with the %s engine", config.model, policy.device, policy.precision, engine.name)
    writer.complete("load")
    return engine


class _Phases:
    def __init__(self, job: Job) -> None:
        self._job, self._writer = job, job.writer
        self._survey = survey(job)
        self._validator = Validator(job, self._survey)
        self._warm, self._final = job.writer.path / "warm_start", job.writer.path / "adapter"

    def run(self) -> None:
        job, writer = self._job, self._writer
        self._phase("baselines", self._baselines)
        # The weights are as loaded until the first unfinished phase, which needs those that its forerunner left.
        warm, final = job.ranks.first(lambda: [self._is_warm_started(), writer.completed("grpo")])
        if warm or final:
            job.take_weights(self._final if final else self._warm)
        elif job.config.from_run:
            job.take_weights(own_copy(writer.path, "from_run", job.config.from_run))
        self._phase("base_model", self._base_model)
        self._phase("warm_start", self._warm_start)
        self._phase("grpo", self._grpo)
        self._validator.forget()
        self._phase("evaluate", self._evaluate)

    def _phase(self, name: Phase, work: Callable[[], None]) -> None:
        job, writer = self._job, self._writer
        if not job.ranks.first(lambda: writer.completed(name)):
            job.ranks.each(writer.raise_if_stopped)
            if job.config.eval_episodes or name in ("warm_start", "grpo"):
                work()
            writer.complete(name)

    def _test(self, key: str, share: float, most: int | None = None, seed_offset: int = 0) -> None:
        job = self._job
        if job.config.eval_episodes:
            # What the model's own episodes have taken is a better guide than what random play suggests.
            found = replace(self._survey, seconds=self._validator.seconds_an_episode(), token_seconds=0.0)
            score(job, found, key, allowance_for_test(job, key, share), most=most, seed_offset=seed_offset)
            write_report(job)

    def _baselines(self) -> None:
        config = self._job.config
        self._writer.begin("baselines")
        most = _FIRST_BASELINE_EPISODES if config.fit_to_minutes else config.eval_episodes
        score_baselines(self._job, self._survey, "at first", _BASELINES, most)
        write_report(self._job)

    def _base_model(self) -> None:
        self._writer.begin("base_model")
        score_base_model(self._job, self._survey, self._validator, _EARLIER_TEST)

    def _is_warm_started(self) -> bool:
        has_ended = self._writer.completed("warm_start") or self._job.budget.has_decided(_WARM_STEPS)
        return has_ended and self._warm.is_dir()

    def _warm_start(self) -> None:
        job, config = self._job, self._job.config
        if not (config.warm_start_steps or first_weights(job.env, config, self._writer.path, of_warm_start=True)):
            return
        if job.ranks.first(self._is_warm_started):
            self._writer.begin("warm_start")
        else:
            start = self._validator.first_point("base_model") if config.eval_episodes else None
            # Its last validation point and its test come after its allowance.
            its_own = self._validator.share_for_a_point() + share_for_test(job, _EARLIER_TEST) * bool(config.steps)
            keeping = self._share_for_the_end() + its_own * bool(config.eval_episodes)
            share = _WARM_START if config.steps else 1.0
            allowance = job.budget.rest("warm start", share, keeping, warm_start_seconds(config))
            steps = warm_start(job, self._survey, self._validator, allowance, start)
            if steps is not None:
                job.ranks.first(lambda: job.engine.policy.save(self._warm))
                # An earlier attempt's episodes are dropped, since a server may have led it to other weights.
                self._writer.rewind("warm_start_model")
            self._writer.ended_on(job.budget.decide(_WARM_STEPS, lambda: steps or 0), 0)
        checkpoint.remove(job)
        if job.ranks.first(self._is_warm_started):
            self._test("warm_start_model", _EARLIER_TEST)

    def _grpo(self) -> None:
        job, writer, budget = self._job, self._writer, self._job.budget
        warm_steps = budget.decide(_WARM_STEPS, lambda: writer.run.steps_taken.warm_start_steps)
        steps = 0
        if job.config.steps:
            writer.begin("grpo")
            left = 60 * (job.config.train_minutes or math.inf) - job.ranks.first(writer.run.training_seconds)[0]
            allowance = budget.rest("grpo", 1.0, self._share_for_the_end(), left)
            if self._size_steps(allowance):
                warm = job.config.from_run is not None or job.ranks.first(self._is_warm_started)
                steps, kept = trainer.train(job, allowance, self._validator, recipe.settle(job, warm))
                if kept and not kept.label.startswith("GRPO"):
                    warm_steps, steps = kept.step, 0
                elif kept:
                    steps = kept.step
        writer.ended_on(warm_steps, steps)
        job.ranks.first(lambda: job.engine.policy.save(self._final))

    def _size_steps(self, allowance: Allowance) -> bool:
        """False, with a notice, if not even one step would fit."""
        job, seconds = self._job, self._validator.seconds_an_episode()
        if job.config.steps >= WORTH_A_TRIAL or job.config.fit_to_minutes:
            weights = "the warm start" if job.ranks.first(self._is_warm_started) else "the start"
            tried = trial(job, self._survey, weights, seconds)
            if job.config.fit_to_minutes:
                recipe.fit_step(job, self._survey, tried, allowance)
            if tried.groups >= 4 and not tried.promising:
                job.writer.notice(
                    "no_signal",
                    f"In {tried.groups} trial groups no episode did better than another, so GRPO will probably learn "
                    "little. Stop, and try more warm_start_steps, another warm_start (expert, search, explore, a "
                    "teacher, an earlier run's adapter, or sft or dpo on a file), an easier level, or a larger model.",
                )
        episodes = job.config.groups * job.config.group_size
        # A fitted step of more than a pair is known to fit, since its episodes' shared tokens were counted.
        may_not_fit = job.config.minutes and not (job.config.fit_to_minutes and job.config.group_size > 2)
        if may_not_fit and allowance.share_of(seconds, self._survey.requests) * episodes * _WITH_UPDATE > 1:
            job.writer.notice(
                "no_grpo",
                f"GRPO took no step: the budget had no room left for {episodes} episodes. Raise minutes or "
                "max_requests, or lower max_turns.",
            )
            return False
        return True

    def _evaluate(self) -> None:
        job, config = self._job, self._job.config
        self._writer.begin("evaluate")
        self._test("trained_model", _TEST * self._share_for_a_test() / share_for_test(job, _TEST))
        count = scored_count(job, "trained_model")
        if config.fit_to_minutes and count:
            score_baselines(job, self._survey, "at last", _BASELINES, count)
        for name, offset in job.env.test_sets.items():
            self._test(f"trained_model@{name}", _FURTHER_TEST, count or None, offset)

    def _share_for_a_test(self) -> float:
        """Its usual share, or what a single episode takes if that is more."""
        job = self._job
        if not job.config.eval_episodes:
            return 0.0
        return max(share_for_test(job, _TEST), min(1.2 * self._share_for_an_episode(), 0.25))

    def _share_for_an_episode(self) -> float:
        """Of the time or of the requests, whichever is more."""
        return self._job.budget.share_here(1.0).share_of(self._validator.seconds_an_episode(), self._survey.requests)

    def _share_for_the_end(self) -> float:
        job = self._job
        further = share_for_test(job, _FURTHER_TEST) * len(job.env.test_sets)
        the_rest = (_BASELINES + further) * bool(job.config.eval_episodes)
        return self._share_for_a_test() + self._validator.share_for_a_point() + the_rest


def _push(writer: RunWriter, repo: str) -> None:
    try:
        _log.info("Pushed to %s", publish.push(writer.path, repo, private=not writer.config.push_public))
    except GymdeckError as error:
        writer.notice("push_failed", f"The run is finished and saved, but was not pushed. {error}")

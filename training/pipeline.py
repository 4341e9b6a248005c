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
from contextlib import closing, suppress

import transformers

from envs.core import Environment
from envs.errors import GymdeckError
from training import preflight, publish, rehearsal
from training.config import warm_start_seconds
from training.config.resolve import changed, resolve
from training.job import Job, validation
from training.job.baselines import score_baselines
from training.job.budget import Budget, OutOfTime
from training.job.survey import survey
from training.job.testing import allowance_for_test, entries_for_test, score, scored_count, share_for_test, write_report
from training.job.validation import Point, Validator
from training.machine import footprint
from training.policy import loading
from training.policy.adapter_files import holds_adapter
from training.policy.engine import Engine
from training.publish.tracking import tracking
from training.rl import trainer
from training.rl.sizing import fit_groups
from training.runs import RunWriter
from training.runs.records import Phase
from training.warm_start.choosing import first_weights, own_copy
from training.warm_start.phase import WORTH_A_TRIAL, warm_start
from training.warm_start.signal import warn_if_no_signal
from training.workers.ranks import Ranks

_log = logging.getLogger(__name__)

_BASELINES, _BASE_TEST, _TEST, _FURTHER_TEST = 0.015, 0.025, 0.055, 0.025
"""Shares of the whole budget."""
_WARM_START = 0.72
"""Of what is left for training. It leaves GRPO more than a quarter."""
_FIRST_BASELINE_EPISODES = 64
_LEAST_BATCH, _ONE_BATCH = 20, 48
_LONG_WAIT = "long_wait"
_SLOW_TOKENS = 20_000
"""Above this many sampled tokens, an evaluation takes minutes on a CPU."""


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
        self._phase("base_model", self._base_model)
        # The weights are as loaded until the first unfinished phase, which needs those that its forerunner left.
        warm, final = job.ranks.first(
            lambda: [writer.completed("warm_start") and self._warm.is_dir(), writer.completed("grpo")]
        )
        if warm or final:
            job.take_weights(self._final if final else self._warm)
        elif job.config.from_run:
            job.take_weights(own_copy(writer.path, "from_run", job.config.from_run))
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
            score(job, self._survey, key, allowance_for_test(job, key, share), most=most, seed_offset=seed_offset)
            write_report(job)

    def _baselines(self) -> None:
        config = self._job.config
        self._writer.begin("baselines")
        most = _FIRST_BASELINE_EPISODES if config.fit_to_minutes else config.eval_episodes
        score_baselines(self._job, self._survey, "at first", _BASELINES, most)
        write_report(self._job)

    def _base_model(self) -> None:
        self._writer.begin("base_model")
        _warn_of_a_long_wait(self._job)
        if self._base_model_in_one_batch():
            return
        self._test("base_model", _BASE_TEST)
        self._point("base_model")
        self._writer.withdraw_notice(_LONG_WAIT)

    def _base_model_in_one_batch(self) -> bool:
        """An untrained model writes free text until it is cut off, and on a CPU one episode takes as long as twenty.

        So where that would use up the time, its test and validation problems are played side by side.
        """
        job, config, budget, name = self._job, self._job.config, self._job.budget, "first point of base_model"
        if budget.has_decided("base model in one batch") and budget.has_decided(name):
            return True
        allowance = budget.share("base model", _BASE_TEST + validation.SHARE)
        count = self._survey.episodes_in(allowance, written_tokens=config.max_new_tokens or 0)
        if job.env.action_format.schema is not None or count >= _ONE_BATCH:
            return False
        budget.decide("base model in one batch", lambda: True)
        # What costs time is the number of forward calls, so a batch is at least this large where the server allows it.
        half = max(1, max(count, min(_LEAST_BATCH, self._survey.episodes_in(allowance))) // 2)
        tests, episodes = entries_for_test(job, min(half, config.eval_episodes)), []
        with suppress(OutOfTime), job.within(allowance, 4):
            episodes = job.play_shared(job.agent(config.eval_greedy), tests + self._validator.entries(half))
        self._writer.rewind("base_model")
        self._writer.rewind_validation("base_model", -1)
        self._writer.add_episodes("base_model", None, enumerate(episodes[: len(tests)]))
        seconds = (budget.spent - allowance.start) / max(1, len(episodes))
        point = self._validator.record("base_model", 0, episodes[len(tests) :], seconds)
        budget.decide(name, lambda: point and vars(point))
        write_report(job)
        return True

    def _point(self, phase: validation.Phase) -> Point | None:
        """The validation point of the weights before any training. It is measured only once."""
        budget, name = self._job.budget, f"first point of {phase}"
        point = None
        if not budget.has_decided(name):
            self._writer.rewind_validation(phase, -1)
            point = self._validator.measure(phase, 0)
        stored = budget.decide(name, lambda: point and vars(point))
        return Point(**stored) if stored else None

    def _warm_start(self) -> None:
        job, config = self._job, self._job.config
        if config.from_run:
            self._writer.begin("warm_start")
            self._test("baseline:earlier_run", _TEST)
        start = self._point("warm_start" if config.from_run else "base_model") if config.eval_episodes else None
        if config.warm_start_steps or first_weights(job.env, config, self._writer.path, of_warm_start=True):
            keeping = self._share_for_the_end() + self._share_for_a_test() * bool(config.steps)
            share = _WARM_START if config.steps else 1.0
            allowance = job.budget.rest("warm start", share, keeping, warm_start_seconds(config))
            if warm_start(job, self._survey, self._validator, allowance, start):
                job.ranks.first(lambda: job.engine.policy.save(self._warm))
                # An earlier attempt's episodes are dropped, since a server may have led it to other weights.
                self._writer.rewind("warm_start_model")
                self._test("warm_start_model", _TEST if config.steps else _BASE_TEST)
        if config.steps >= WORTH_A_TRIAL and not config.minutes:
            warn_if_no_signal(job)

    def _grpo(self) -> None:
        job, config = self._job, self._job.config
        if config.steps:
            left = 60 * (config.train_minutes or math.inf) - job.ranks.first(self._writer.run.training_seconds)[0]
            allowance = job.budget.rest("grpo", 1.0, self._share_for_the_end(), left)
            if fit_groups(job, self._survey, allowance, self._validator.seconds_an_episode()):
                trainer.train(job, allowance, self._validator)
        job.ranks.first(lambda: job.engine.policy.save(self._final))

    def _evaluate(self) -> None:
        job, config = self._job, self._job.config
        self._writer.begin("evaluate")
        # Under a time limit, as many problems as the warm-started model had, so that every one makes a pair.
        paired = config.fit_to_minutes and config.steps and scored_count(job, "warm_start_model")
        self._test("trained_model", _TEST * (1.5 if paired else 1), paired or None)
        count = scored_count(job, "trained_model")
        if config.fit_to_minutes and count:
            score_baselines(job, self._survey, "at last", _BASELINES, count)
        for name, offset in job.env.test_sets.items():
            self._test(f"trained_model@{name}", _FURTHER_TEST, count or None, offset)

    def _share_for_a_test(self) -> float:
        """Its usual share, or what a single episode takes if that is more."""
        job, budget = self._job, self._job.budget
        if not job.config.eval_episodes:
            return 0.0
        one = max(self._validator.seconds_an_episode() / budget.seconds, self._survey.requests / budget.max_requests)
        return max(share_for_test(job, _TEST), min(1.2 * one, 0.25))

    def _share_for_the_end(self) -> float:
        job = self._job
        further = share_for_test(job, _FURTHER_TEST) * len(job.env.test_sets)
        return self._share_for_a_test() + (validation.SHARE + _BASELINES + further) * bool(job.config.eval_episodes)


def _warn_of_a_long_wait(job: Job) -> None:
    config = job.config
    tokens = config.eval_episodes * (config.max_turns or 1) * (config.max_new_tokens or 1)
    on_cpu, free_text = job.engine.policy.device.type == "cpu", job.env.action_format.schema is None
    if on_cpu and free_text and tokens > _SLOW_TOKENS and not config.minutes:
        job.writer.notice(
            _LONG_WAIT,
            f"An untrained model tends to use all {config.max_turns} turns of {config.max_new_tokens} tokens, so on a "
            "CPU scoring it can take longer than training it. If the task needs less, stop, and lower max_turns or "
            "max_new_tokens. Or set minutes, which bounds every phase.",
        )


def _push(writer: RunWriter, repo: str) -> None:
    try:
        _log.info("Pushed to %s", publish.push(writer.path, repo, private=not writer.config.push_public))
    except GymdeckError as error:
        writer.notice("push_failed", f"The run is finished and saved, but was not pushed. {error}")

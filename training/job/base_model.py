"""Scoring the untrained model, whose episodes cost more than any other's: it uses every turn and every token."""

from __future__ import annotations

from contextlib import suppress

from training.job import validation
from training.job.budget import Allowance, OutOfTime
from training.job.job import Job
from training.job.survey import Survey
from training.job.testing import allowance_for_test, entries_for_test, score, write_report
from training.job.validation import Validator
from training.policy.fields import list_actions

_LEAST_BATCH, _ONE_BATCH = 12, 48
_WRITING = 2
"""A token that is sampled costs at least this many times one that is read."""
_OVERRUN = 4.0
_LONG_WAIT = "long_wait"
_SLOW_TOKENS = 20_000
"""Above this many sampled tokens, an evaluation takes minutes on a CPU."""


def score_base_model(job: Job, found: Survey, validator: Validator, share: float) -> None:
    """Gives it a test with this share of the budget, and the first point of the validation curve.

    In a run that goes on from another, the weights are that run's, and are scored under its name.
    """
    _warn_of_a_long_wait(job)
    allowance = job.budget.share("base model", share + validation.SHARE)
    count = found.episodes_in(allowance, written_tokens=_WRITING * (job.config.max_new_tokens or 0))
    if not validator.affordable:
        advice = "Raise minutes or max_requests, or lower max_turns."
        job.writer.notice("no_validation", f"Episodes cost too much for a validation curve to fit the budget. {advice}")
    is_brief = list_actions(job.env.action_format, job.config.fixed_fields) is not None
    if job.config.from_run or is_brief or count >= _ONE_BATCH or not validator.affordable:
        key = "baseline:earlier_run" if job.config.from_run else "base_model"
        score(job, found, key, allowance_for_test(job, key, share))
        validator.first_point("base_model")
    elif not validator.has_first_point("base_model"):
        # What costs time is the number of forward calls, so the batch is not made small unless the server is slow.
        _in_one_batch(job, validator, allowance, max(count, min(_LEAST_BATCH, found.episodes_in(allowance))))
    job.writer.withdraw_notice(_LONG_WAIT)
    write_report(job)


def _in_one_batch(job: Job, validator: Validator, allowance: Allowance, count: int) -> None:
    """Plays test and validation problems side by side, since on a CPU one rambling episode takes as long as many."""
    config, third = job.config, max(1, count // 3)  # The test gets the rest, since the verdict depends on it.
    tests, episodes = entries_for_test(job, min(max(1, count - third), config.eval_episodes)), []
    entries = tests + validator.entries(third)
    with suppress(OutOfTime), job.within(allowance, _OVERRUN):
        episodes = job.play_shared(job.agent(config.eval_greedy), entries)
    if not episodes:
        advice = "Raise minutes, or score it afterwards with `gymdeck eval`."
        job.writer.notice("no_base_score", f"The base model's episodes took too long, so it has no score. {advice}")
    job.writer.rewind("base_model")
    job.writer.add_episodes("base_model", None, enumerate(episodes[: len(tests)]))
    seconds = (job.budget.spent - allowance.start) / len(entries)  # An abandoned batch shared its time too.
    validator.first_point("base_model", lambda: validator.record("base_model", 0, episodes[len(tests) :], seconds))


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

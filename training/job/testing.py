"""Scoring agents on the test problems, within the run's budget. Finished episodes are kept across a resume."""

from __future__ import annotations

from dataclasses import replace

from envs.core import Agent
from envs.errors import GymdeckError
from training import report
from training.job.budget import Allowance
from training.job.job import Entry, Job
from training.job.survey import Survey
from training.report.model import TRAINED, phase_label
from training.rollout.problems import evaluation_problems

_MOST_TURNS = 20_000
"""A test that is fitted to the time stops here, because its transcripts are all stored."""
_UNFITTED = 2.5
"""A number of test problems that the user gave may take this many times the usual share of the time."""
_FIRST_BATCH = 64


def first_batch(found: Survey, allowance: Allowance) -> int:
    """How many of a model's episodes to risk before their cost is known. Small batches are slow, so it is not timid."""
    return max(1, min(_FIRST_BATCH, int(0.75 * found.episodes_in(allowance))))


def share_for_test(job: Job, share: float) -> float:
    return share * (1 if job.config.fit_to_minutes else _UNFITTED)


def allowance_for_test(job: Job, name: str, share: float) -> Allowance:
    return job.budget.share(f"test of {name}", share_for_test(job, share), assured=name == TRAINED)


def scored_count(job: Job, key: str) -> int:
    return job.ranks.first(lambda: len(job.writer.run.episodes(key)))


def entries_for_test(job: Job, most: int | None = None) -> list[Entry]:
    config = job.config
    count, may_end_early = most or config.eval_episodes, bool(config.minutes)
    return evaluation_problems(job.env, "test", config.levels, config.task, count, config.seed, mixed=may_end_early)


def score(
    job: Job,
    found: Survey,
    key: str,
    allowance: Allowance,
    agent: Agent | None = None,
    most: int | None = None,
    seed_offset: int = 0,
) -> None:
    """Stores episodes under `key` until there are `most`. The agent is the model as it is now, unless one is given."""
    writer, config = job.writer, job.config
    entries = entries_for_test(job, most)
    entries = [(replace(problem, seed=problem.seed + seed_offset), draws) for problem, draws in entries]
    done, turns, is_model = scored_count(job, key), 0, agent is None
    if is_model:
        job.engine.restore(None)
    # Under a limit the number of problems is not known beforehand, and the warm start has a count of its own.
    shows_progress = writer.status.phase != "warm_start" and not allowance.limited
    if shows_progress:
        writer.progress(done, len(entries))
    progress = (lambda count, done=done: writer.progress(done + count)) if shows_progress else None
    first = first_batch(found if is_model else replace(found, token_seconds=0.0), allowance)
    player = agent or job.agent(greedy=config.eval_greedy)
    for batch in job.play_while_affordable(player, entries[done:], allowance, first, progress):
        if not done and len(batch) >= min(len(entries), 4) and all(episode.reward is None for episode in batch):
            raise GymdeckError(f"No test episode could be scored. {batch[0].error}")
        writer.add_episodes(key, None, enumerate(batch, done))
        done, turns = done + len(batch), turns + sum(len(episode.turns) for episode in batch)
        if config.fit_to_minutes and most is None and turns > _MOST_TURNS:
            break
        if is_model and not allowance.limited:
            job.engine.restore(None)  # A resume starts here with no cache or drafts, and must round the same way.
    if is_model and done < (1 if config.fit_to_minutes else len(entries)):
        writer.notice(
            "few_tests",
            f"The budget ran out with {done} of the test episodes finished: {phase_label(key)}. To measure more, raise "
            "minutes or max_requests, lower max_turns, or use `gymdeck eval`.",
        )


def write_report(job: Job, final: bool = False) -> None:
    job.ranks.first(lambda: report.write(job.writer, final=final))

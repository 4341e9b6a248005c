"""Whether GRPO has anything to work with, judged without the test split."""

from __future__ import annotations

from collections.abc import Sequence

from envs.core import Agent, Episode, Problem, key_of
from training.job import Job
from training.job.baselines import constant_found
from training.job.validation import Point
from training.report.statistics import paired
from training.rollout import ScriptedAgent
from training.rollout.constant import ConstantAgent
from training.rollout.groups import is_flat, mean
from training.rollout.problems import balanced_problems, evaluation_problems, first_problem

_LEAST_FIX_RATE = 0.25
_GROUPS, _GROUP_SIZE = 8, 4


def needs_no_warm_start(job: Job, point: Point | None) -> bool:
    """Whether the model of this validation point beats blind play and often succeeds."""
    config = job.config
    if point is None or (point.fix_rate is not None and point.fix_rate < _LEAST_FIX_RATE):
        return False
    entries = evaluation_problems(
        job.env, "validation", config.levels, config.task, len(point.rewards), config.seed, mixed=True
    )
    return _beats_blind_play(job, entries, point.rewards)


def _beats_blind_play(job: Job, entries: Sequence[tuple[Problem, int]], rewards: Sequence[float | None]) -> bool:
    """Random play is not enough, since any valid reply beats it where it often breaks a rule."""
    rivals: list[Agent] = [ScriptedAgent(job.env.scripts["random"])]
    if text := constant_found(job):
        rivals.append(ConstantAgent(text))
    return all(_beats(job, rival, entries, rewards) for rival in rivals)


def _beats(job: Job, rival: Agent, entries: Sequence[tuple[Problem, int]], rewards: Sequence[float | None]) -> bool:
    chance = [episode.reward for episode in job.play_shared(rival, entries)]
    pairs = [
        (by_chance, own)
        for by_chance, own in zip(chance, rewards, strict=True)
        if by_chance is not None and own is not None
    ]
    return bool(pairs) and paired([by_chance for by_chance, _ in pairs], [own for _, own in pairs]).verdict == "better"


def warn_if_no_signal(job: Job) -> None:
    if evidence := _why_no_signal(job):
        job.writer.notice(
            "no_signal",
            f"{evidence}, so GRPO will probably learn little. Stop, and try more warm_start_steps, another warm_start "
            "(expert, search, explore, a teacher, an earlier run's adapter, or sft or dpo on a file), an easier level, "
            "or a larger model.",
        )


def _why_no_signal(job: Job) -> str | None:
    """Plays a few groups, stopping at the first that could teach something."""
    config, env, agent = job.config, job.env, job.agent()
    problems = balanced_problems(env, "train", config.levels, config.task, _GROUPS, first_problem(config, "signal"))
    varied, played = False, list[Episode]()
    for slot, problem in enumerate(problems):
        group = job.play_shared(
            agent, [(problem, key_of(config.seed, "signal", slot, member)) for member in range(_GROUP_SIZE)]
        )
        success, flat = mean(episode.fixed for episode in group), is_flat(group, env.repeatable)
        if success or (success is None and not flat):
            return None
        varied, played = varied or not flat, played + group
    # Where success is unknown, a model that has mastered the task has flat groups too, and needs no other warm start.
    entries, rewards = [(episode.problem, episode.key) for episode in played], [episode.reward for episode in played]
    if all(episode.fixed is None for episode in played) and _beats_blind_play(job, entries, rewards):
        return None
    tried = f"In {_GROUPS} trial groups of {_GROUP_SIZE} episodes"
    return f"{tried} the model never succeeded" if varied else f"{tried}, no episode did better than another"

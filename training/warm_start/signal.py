"""Whether GRPO has anything to work with, judged without the test split."""

from __future__ import annotations

from collections.abc import Sequence

from envs.core import Episode, key_of
from training.job import Job
from training.report.statistics import paired
from training.rollout import ScriptedAgent
from training.rollout.groups import is_flat, mean
from training.rollout.problems import balanced_problems, evaluation_problems, first_problem

_PROBLEMS = 24
_FIRST_LOOK = 8
_LEAST_FIX_RATE = 0.25
_GROUPS, _GROUP_SIZE = 8, 4


def needs_no_warm_start(job: Job) -> bool:
    """Whether the model already beats random play and often succeeds. Rewards that merely vary are not enough."""
    config, agent = job.config, job.agent()
    entries = evaluation_problems(job.env, "validation", config.levels, config.task, _PROBLEMS, config.seed)
    model = job.play_shared(agent, entries[:_FIRST_LOOK])
    if mean(episode.fixed for episode in model) == 0:
        return False
    model += job.play_shared(agent, entries[_FIRST_LOOK:])
    fix_rate = mean(episode.fixed for episode in model)
    return (fix_rate is None or fix_rate >= _LEAST_FIX_RATE) and _beats_random(job, model)


def _beats_random(job: Job, model: Sequence[Episode]) -> bool:
    chance = job.play_shared(ScriptedAgent(job.env.scripts["random"]), [(at.problem, at.key) for at in model])
    pairs = [
        (a.reward, b.reward)
        for a, b in zip(chance, model, strict=True)
        if a.reward is not None and b.reward is not None
    ]
    return bool(pairs) and paired([a for a, _ in pairs], [b for _, b in pairs]).verdict == "better"


def why_no_signal(job: Job) -> str | None:
    """Plays a few groups, stopping at the first that could teach something."""
    config, env, agent = job.config, job.env, job.agent()
    problems = balanced_problems(env, "train", config.levels, config.task, _GROUPS, first_problem(config, "signal"))
    varied, played = False, list[Episode]()
    for at, problem in enumerate(problems):
        group = job.play_shared(agent, [(problem, key_of(config.seed, "signal", at, n)) for n in range(_GROUP_SIZE)])
        success, flat = mean(episode.fixed for episode in group), is_flat(group, env.repeatable)
        if success or (success is None and not flat):
            return None
        varied, played = varied or not flat, played + group
    # Where success is unknown, a model that has mastered the task has flat groups too, and needs no other warm start.
    if all(episode.fixed is None for episode in played) and _beats_random(job, played):
        return None
    tried = f"In {_GROUPS} trial groups of {_GROUP_SIZE} episodes"
    return f"{tried} the model never succeeded" if varied else f"{tried}, no episode did better than another"

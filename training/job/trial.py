"""A few groups that are played and not trained on. They show what a group costs, and whether it can teach."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import pairwise
from statistics import fmean

from envs.core import Episode, key_of
from training.job.baselines import constant_found
from training.job.budget import OutOfTime
from training.job.job import Job
from training.job.survey import Survey
from training.policy.agent import reply_choices, token_rows
from training.policy.fields import list_actions
from training.policy.window import shared_length
from training.rollout import ScriptedAgent
from training.rollout.constant import ConstantAgent
from training.rollout.groups import Group, comparable_rewards, mean
from training.rollout.problems import balanced_problems, first_problem

SIZE = 4
_GROUPS = 8
_ENOUGH = 2
"""Promising groups, after which no more are played."""
_SHARE = 0.025


@dataclass(frozen=True)
class Trial:
    groups: int = 0
    promising: int = 0
    """Groups in which one episode did better than another, or all did better than blind play."""
    first_tokens: float = 0.0
    """What the model reads and writes in a group's first episode, beyond the prompt."""
    further_tokens: float = 0.0
    """What each other episode adds. It is little where episodes meet the same observations."""
    calls: float = 0.0
    """The choices in a group's longest episode. Each takes a forward pass, however many episodes share it."""
    few_actions: bool = False

    @property
    def has_signal(self) -> bool:
        return self.promising >= max(1, min(_ENOUGH, self.groups / 4))

    def tokens(self, group_size: int) -> float:
        """Among a few actions, further episodes mostly repeat earlier ones, and more so as the policy settles."""
        others = (SIZE - 1) * math.log(group_size, SIZE) if self.few_actions else group_size - 1
        return self.first_tokens + others * self.further_tokens


def trial(job: Job, found: Survey, weights: str, seconds_an_episode: float) -> Trial:
    """Of the model as it is. It is played once for each name of `weights`."""
    name = f"trial of {weights}"
    if not job.budget.has_decided(name):
        job.engine.restore(None)
    return Trial(**job.budget.decide(name, lambda: asdict(_played(job, found, seconds_an_episode))))


def _played(job: Job, found: Survey, seconds_an_episode: float) -> Trial:
    """This runs on rank 0 alone."""
    config, env, agent = job.config, job.env, job.agent()
    allowance = job.budget.share_here(_SHARE)
    problems = balanced_problems(
        env, "train", config.levels, config.task, _GROUPS, first_problem(config, "trial"), True
    )
    affordable = 1 / max(allowance.share_of(seconds_an_episode, found.requests) * SIZE, 1e-9)
    groups, promising, at_once = list[Group](), 0, _ENOUGH if affordable >= 1 else int(affordable >= 0.3)
    with suppress(OutOfTime), job.within(allowance, 4.0):
        while at_once and promising < _ENOUGH and allowance.used < 1 and (some := problems[len(groups) :][:at_once]):
            entries = [(one, key_of(config.seed, "trial", one, member)) for one in some for member in range(SIZE)]
            episodes = job.play(agent, entries)
            fresh = [episodes[start : start + SIZE] for start in range(0, len(episodes), SIZE)]
            groups, promising = groups + list(fresh), promising + sum(_is_promising(job, group) for group in fresh)
    if not groups:
        return Trial()
    prompt = shared_length([agent.chat.opening(env.prompt, start) for start in "AB"])
    first = fmean(_distinct_tokens([episode], prompt) for group in groups for episode in group)
    further = (fmean(_distinct_tokens(group, prompt) for group in groups) - first) / (SIZE - 1)
    calls = fmean(max(sum(map(len, reply_choices(episode))) for episode in group) for group in groups)
    return Trial(
        len(groups), promising, first, further, calls, list_actions(env.action_format, config.fixed_fields) is not None
    )


def _is_promising(job: Job, group: Group) -> bool:
    """A model that has mastered the task has equal rewards too, and needs no other teacher."""
    if len(set(comparable_rewards(group)) - {None}) > 1:
        return True
    own, text = mean(episode.reward for episode in group), constant_found(job)
    rival = ConstantAgent(text) if text else ScriptedAgent(job.env.scripts["random"])
    blind = mean(one.reward for one in job.play(rival, [(episode.problem, episode.key) for episode in group]))
    return (own is not None and blind is not None and own > blind + 1e-9) or all(episode.fixed for episode in group)


def _distinct_tokens(episodes: Sequence[Episode], prompt: int) -> int:
    """The nodes of these episodes' token tree, beyond the prompt."""
    rows = sorted(
        {row.ids[prompt : row.choices[-1].position] for one in episodes for row in token_rows(one) if row.choices}
    )
    return sum(map(len, rows)) - sum(map(shared_length, pairwise(rows)))

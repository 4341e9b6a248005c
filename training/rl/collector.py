"""Plays the groups of one GRPO step, on problems that the curriculum draws."""

from __future__ import annotations

import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from envs.core import key_of
from envs.errors import GymdeckError
from envs.tokens import Tokens
from training.job import Job, without_tokens
from training.policy.agent import token_rows
from training.policy.window import shared_length
from training.rl.trl_bridge import Rollout
from training.rollout.curriculum import Curriculum
from training.rollout.groups import Group, comparable_rewards, figures, is_flat, mean

_MAX_LOST_STEPS = 3
_SAMPLE_TOKENS = 500


@dataclass
class Batch:
    """What was played for a step. It stays empty for a step that updates on the previous step's episodes."""

    groups: list[Group] = field(default_factory=list)
    """Those of all ranks: first draws, and then their replacements."""
    figures: dict[str, Any] = field(default_factory=dict)
    """Fields of the step's row."""
    seconds: float = 0.0


class Collector:
    def __init__(self, job: Job) -> None:
        self._job, self._config = job, job.config
        self._agent = job.agent()
        self._lost_steps = 0
        self.curriculum = Curriculum(job.env, job.config)
        self.batch = Batch()
        self.sample: tuple[list[Tokens], float] = [], 0.0
        """Some of this rank's latest rows, by which an update's size is judged, and the replies in them."""

    def collect(self, step: int) -> list[Rollout]:
        """This rank's episodes for the step."""
        job, repeatable = self._job, self._job.env.repeatable
        started, sampled_before = time.perf_counter(), self._agent.seconds
        slots = range(self._config.groups)
        own: dict[int, Group] = {}

        def play(draws: list[tuple[int, int]]) -> list[Group]:
            """Each rank plays the slots that are its own. All ranks see every group."""
            mine = [(slot, redraw) for slot, redraw in draws if slot in job.ranks.share(slots)]

            def work() -> list[Group]:
                own.update(zip([slot for slot, _ in mine], self._play(step, mine), strict=True))
                return [[without_tokens(episode) for episode in own[slot]] for slot, _ in mine]

            return [group for groups in job.ranks.each(work) for group in groups]

        first = play([(slot, 0) for slot in slots])
        self._refuse_lasting_loss(first)
        flat = [slot for slot in slots if is_flat(first[slot], repeatable)]
        played = [episode for group in own.values() for episode in group if episode.turns]
        choices = [[choice for row in token_rows(episode) for choice in row.choices] for episode in played]
        replacements: list[Group] = []
        while flat := flat[: self._config.flat_retries - len(replacements)]:
            fresh = play([(slot, len(replacements) + 1) for slot in flat])
            replacements += fresh
            flat = [slot for slot, group in zip(flat, fresh, strict=True) if is_flat(group, repeatable)]

        for group in first:
            if any(episode.reward is not None for episode in group):
                self.curriculum.record(group[0].problem.level, mean(episode.fixed for episode in group))
        seconds, sampling = time.perf_counter() - started, self._agent.seconds - sampled_before
        row = figures(first, repeatable) | {
            "replaced_groups": len(replacements),
            "reply_tokens": mean(map(len, choices)),
            "entropy": mean(choice.entropy for episode in choices for choice in episode),
            "sampling_seconds": sampling,
            "env_seconds": seconds - sampling,
        }
        self.batch = Batch(first + replacements, row, seconds)
        self.sample = _sample(own.values()) if self._config.max_kl else self.sample
        rollouts = []
        for group in own.values():
            for episode, reward in zip(group, comparable_rewards(group, repeatable), strict=True):
                *earlier, last = [Tokens((self._agent.chat.end_of_turn,))] if reward is None else token_rows(episode)
                rollouts.append(Rollout(last, reward, is_flat(group, repeatable), tuple(earlier)))
        return rollouts

    def _play(self, step: int, draws: list[tuple[int, int]]) -> list[Group]:
        size, seed = self._config.group_size, self._config.seed
        entries = [
            (self.curriculum.draw(step, slot, redraw), key_of(seed, "grpo", step, slot, redraw, member))
            for slot, redraw in draws
            for member in range(size)
        ]
        episodes = self._job.play(self._agent, entries)
        return [episodes[start : start + size] for start in range(0, len(episodes), size)]

    def _refuse_lasting_loss(self, groups: list[Group]) -> None:
        lost = all(episode.reward is None for group in groups for episode in group)
        self._lost_steps = self._lost_steps + 1 if lost else 0
        if self._lost_steps >= _MAX_LOST_STEPS:
            raise GymdeckError(f"No episode could be scored for {self._lost_steps} steps. {groups[0][0].error}")


def _sample(groups: Iterable[Group]) -> tuple[list[Tokens], float]:
    """A few distinct rows from all the groups, and about how many replies they hold."""
    episodes = [episode for members in zip(*groups, strict=True) for episode in members if episode.turns]
    by_episode = [
        [(row, len(episode.turns) / len(rows)) for row in rows] for episode in episodes if (rows := token_rows(episode))
    ]
    sample: dict[tuple[int, ...], tuple[Tokens, float]] = {}
    tokens = 0
    for row, replies in (pair for column in zip_longest(*by_episode) for pair in column if pair):
        if row.choices and row.ids not in sample:
            shared = max((shared_length([row.ids, ids]) for ids in sample), default=len(row.ids) // 2)
            sample[row.ids], tokens = (row, replies), tokens + len(row.ids) - shared
            if tokens > _SAMPLE_TOKENS:
                break
    return [row for row, _ in sample.values()], sum(replies for _, replies in sample.values())

"""A scripted expert's lessons: whole episodes, the way back from a mistake, and first turns alone."""

from __future__ import annotations

import random
from collections.abc import Mapping, Sequence
from dataclasses import replace

from envs.attempt import scripted_reply
from envs.core import Agent, Episode, Problem, Reply, Script, key_of
from training.arena import Arena
from training.rollout import ScriptedAgent
from training.rollout.problems import SEEDS, balanced_problems, first_problem
from training.warm_start.lessons import Lesson, lessons_of

_OPENINGS, _DETOURS = 1.6, 0.35
"""For each example: further first turns, which meet many wordings cheaply, and the chance that it opens wrongly."""
_NEAR_MISSES = 0.5


class _Corrected:
    """The student plays until its first departure from the expert, who then takes over (DAgger).

    So the student learns the way back from its own mistakes, in states that the expert's episodes never reach.
    """

    def __init__(self, student: Agent, expert: Script) -> None:
        self._student, self._expert = student, expert
        self._corrections: dict[int, tuple[int, str]] = {}

    def reply(self, episodes: Sequence[Episode]) -> list[Reply | None]:
        replies: list[Reply | None] = [scripted_reply(self._expert, episode) for episode in episodes]
        trusted = [number for number, episode in enumerate(episodes) if episode.key not in self._corrections]
        for number, own in zip(trusted, self._student.reply([episodes[number] for number in trusted]), strict=True):
            episode, right = episodes[number], replies[number]
            if own and right and own.text.strip() != right.text.strip():
                self._corrections[episode.key] = len(episode.turns), right.text
                replies[number] = own
        return replies

    def corrections(self, episode: Episode) -> list[str | None]:
        turn, text = self._corrections.get(episode.key, (-1, None))
        return [text if number == turn else None for number in range(len(episode.turns))]


class _Misreading:
    """Stands in for a student that misreads some problems, at none of the cost of sampling one."""

    def __init__(self, first_replies: Mapping[Problem, Reply]) -> None:
        self._first_replies = first_replies

    def reply(self, episodes: Sequence[Episode]) -> list[Reply | None]:
        return [None if episode.turns else self._first_replies.get(episode.problem) for episode in episodes]


class Demonstrator:
    def __init__(self, arena: Arena, levels: Sequence[int] | None, task: str | None, branches: bool = False) -> None:
        """With `branches`, it also shows further first turns, and the way back from a wrong one."""
        self._arena, self._levels, self._task, self._branches = arena, levels, task, branches
        self._expert = arena.env.scripts["expert"]

    def lessons(self, step: int, problems: Sequence[Problem], student: Agent | None = None) -> list[Lesson]:
        """This rank's lessons for a step. The mistakes are the student's own, if it is given."""
        arena, config = self._arena, self._arena.config
        corrected = _Corrected(student or self._misreading(problems), self._expert)
        lessons = []
        for episode in self._play(corrected, problems):
            corrections = corrected.corrections(episode)
            # An expert that follows a fixed script finds no way back from a detour, and what it does then is wrong.
            if not student and any(corrections) and not episode.fixed:
                episode = replace(episode, turns=episode.turns[:1])
            if episode.reward is not None:
                lessons += lessons_of(episode, config.history, corrections[: len(episode.turns)])
        count = int(_OPENINGS * config.warm_start_batch) * self._branches
        further = self._problems(count, first_problem(config, "openings") + (step - 1) * count)
        for episode in self._openings(arena.ranks.share(further)):
            lessons += lessons_of(episode, config.history)
        return lessons

    def _misreading(self, problems: Sequence[Problem]) -> Agent:
        """Opens a share of the problems as the expert opens some other one. One of the same task is a near miss."""
        config, others = self._arena.config, dict[Problem, Problem]()
        for problem in problems:
            rng = random.Random(key_of(config.seed, "detour", problem))
            if self._branches and rng.random() < _DETOURS:
                seed = rng.randrange(SEEDS)
                near = self._arena.env.problem(seed, "train", problem.level, problem.task)
                others[problem] = near if rng.random() < _NEAR_MISSES else self._problems(1, seed)[0]
        opened = zip(others, self._openings(list(others.values())), strict=True)
        return _Misreading({problem: episode.turns[0].reply for problem, episode in opened if episode.turns})

    def _problems(self, count: int, first: int) -> list[Problem]:
        return balanced_problems(self._arena.env, "train", self._levels, self._task, count, first, mixed=True)

    def _openings(self, problems: Sequence[Problem]) -> list[Episode]:
        return self._play(ScriptedAgent(self._expert), problems, max_turns=1)

    def _play(self, agent: Agent, problems: Sequence[Problem], max_turns: int | None = None) -> list[Episode]:
        entries = [(problem, key_of(self._arena.config.seed, "expert", problem)) for problem in problems]
        return self._arena.play(agent, entries, max_turns=max_turns)

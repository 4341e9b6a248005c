"""Which Problem each group gets."""

from __future__ import annotations

import random
from typing import Any

from envs.core import Environment, Problem, key_of
from training.config import RunConfig
from training.config.resolve import usable_levels
from training.rollout.problems import SEEDS, balanced_problems, first_problem

_MIX = (0.20, 0.65, 0.15)
"""The adaptive curriculum's chances of the level below, the current one and the one above."""
_PROMOTE_AT, _DEMOTE_AT = 0.70, 0.35
_ALPHA = 0.1
"""A group's weight in an average."""
_WAIT = {"quick": 20, "gpu": 50}
"""Groups between changes of level."""
_CANDIDATES = 32
"""A redraw chooses among this many problems, so that a rare task stays rare beside an equally useful one."""
_UNTRIED = (0.25, 0.5)
"""A task begins with the weight of half a group, which had an even chance to teach."""


class Curriculum:
    def __init__(self, env: Environment, config: RunConfig) -> None:
        self._env, self._config = env, config
        self._levels = usable_levels(env, config.levels, config.task, "train")
        pool_size, first = config.train_problems or 0, first_problem(config, "grpo")
        self._pool = balanced_problems(env, "train", self._levels, config.task, pool_size, first)
        self.progress = 0.0
        """The share of GRPO that is over, by which a schedule unlocks its levels."""
        self._rung = 0
        self._since_change = 0
        self._averages = [0.0] * len(self._levels)
        self._counts = [0] * len(self._levels)
        self._blind = False
        self._lessons: dict[str, tuple[float, float]] = {}
        """For each task, its recent groups that taught something, and all its recent groups."""

    def draw(self, step: int, slot: int, redraw: int = 0) -> Problem:
        """The problem for one group of a step. First draws have consecutive seeds, and so walk through the tasks.

        A redraw stands in for a group that taught nothing, so it favours the tasks whose groups lately did teach.
        """
        config = self._config
        rng = random.Random(key_of(config.seed, "level", step, slot, redraw))
        if self._adapts:
            rung = self._rung + rng.choices((-1, 0, 1), _MIX)[0]
            level = self._levels[min(max(rung, 0), len(self._levels) - 1)]
        else:
            level = rng.choice(self._unlocked)
        if not redraw:
            return self._problem(first_problem(config, "grpo") + (step - 1) * (config.groups or 1) + slot, level)
        candidates = [self._problem(rng.randrange(SEEDS), level) for _ in range(_CANDIDATES)]
        lessons = [self._lessons.get(problem.task, _UNTRIED) for problem in candidates]
        return rng.choices(candidates, [max(taught / played, _ALPHA) ** 2 for taught, played in lessons])[0]

    def _problem(self, seed: int, level: int) -> Problem:
        if self._pool:
            pool = [problem for problem in self._pool if problem.level == level] or self._pool
            return pool[seed % len(pool)]
        return self._env.problem(seed, "train", level, self._config.task)

    def record_lesson(self, task: str, has_taught: bool) -> None:
        taught, played = self._lessons.get(task, _UNTRIED)
        self._lessons[task] = (1 - _ALPHA) * taught + has_taught, (1 - _ALPHA) * played + 1

    def record(self, level: int, success: float | None) -> None:
        """Count one group, by the share of its episodes that were fixed. None where the environment cannot tell."""
        if success is None:
            self._blind = not any(self._counts)
            return
        self._blind = False
        rung = self._levels.index(level)
        self._counts[rung] += 1
        # A plain mean until there are 1/alpha groups, so that the average does not start from an invented value.
        self._averages[rung] += max(_ALPHA, 1 / self._counts[rung]) * (success - self._averages[rung])
        self._since_change += 1
        if self._adapts and self._since_change >= _WAIT[self._config.preset] and self._counts[self._rung]:
            average = self._averages[self._rung]
            if average >= _PROMOTE_AT and self._rung + 1 < len(self._levels):
                self._rung, self._since_change = self._rung + 1, 0
            elif average <= _DEMOTE_AT and self._rung > 0:
                self._rung, self._since_change = self._rung - 1, 0

    def standing(self) -> tuple[int, float | None]:
        """The current level (without adapting, the highest in use) and its success average."""
        rung = self._rung if self._adapts else len(self._unlocked) - 1
        return self._levels[rung], self._averages[rung] if self._counts[rung] else None

    def state(self) -> dict[str, Any]:
        return {
            "rung": self._rung,
            "since_change": self._since_change,
            "averages": list(self._averages),
            "counts": list(self._counts),
            "blind": self._blind,
            "lessons": dict(self._lessons),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._rung, self._since_change, self._blind = state["rung"], state["since_change"], state["blind"]
        self._averages, self._counts = list(state["averages"]), list(state["counts"])
        self._lessons = dict(state.get("lessons", {}))

    @property
    def _adapts(self) -> bool:
        # With no word of success there is nothing to adapt to, and the first level must not become the only one.
        return self._config.curriculum == "adaptive" and not self._blind

    @property
    def _unlocked(self) -> tuple[int, ...]:
        if self._config.curriculum != "schedule":
            return self._levels
        return self._levels[: 1 + int(self.progress * len(self._levels))]

"""Which Problem each group gets."""

from __future__ import annotations

import random
from collections.abc import Sequence
from typing import Any

from envs.core import Environment, Problem, Split, key_of
from envs.errors import BadInput, unknown
from training.config import RunConfig

_SEEDS = 2**30


def usable_levels(env: Environment, levels: Sequence[int] | None, task: str | None, split: Split) -> tuple[int, ...]:
    """Those of `levels` (default: all) that have problems of this task in this split."""
    if task is not None and task not in env.tasks:
        raise unknown("task", task, env.tasks)
    for level in levels or ():
        if level not in env.levels:
            raise unknown("level", level, env.levels)
    return tuple(
        level
        for level in sorted(set(levels or env.levels))
        if (tasks := env.tasks_in(split, level)) and (task is None or task in tasks)
    )


def spread(
    env: Environment, split: Split, levels: Sequence[int] | None, task: str | None, count: int, first: int = 0
) -> list[Problem]:
    """Problems number `first` onwards of an endless list that gives every level and every task an equal share."""
    usable = usable_levels(env, levels, task, split)
    if not usable:
        raise BadInput(f"{env.name} has no {split} problems for this task and these levels. Choose others.")
    return [env.problem(at // len(usable), split, usable[at % len(usable)], task) for at in range(first, first + count)]


def first_problem(config: RunConfig, purpose: str) -> int:
    """Where in that list a phase of this run starts, so that phases and seeds train on different problems."""
    return key_of(config.seed, purpose) % _SEEDS


class Curriculum:
    def __init__(self, env: Environment, config: RunConfig) -> None:
        self._env, self._config = env, config
        self._levels = usable_levels(env, config.levels, config.task, "train")
        if config.curriculum == "schedule" and len(config.unlock_steps) != len(self._levels) - 1:
            raise BadInput(
                f"The schedule curriculum needs one unlock step for each level after the first: "
                f"{len(self._levels) - 1} for levels {list(self._levels)}. Set unlock_steps."
            )
        pool_size, first = config.train_problems or 0, first_problem(config, "grpo")
        self._pool = spread(env, "train", self._levels, config.task, pool_size, first)
        self._rung = 0
        self._since_change = 0
        self._averages = [0.0] * len(self._levels)
        self._counts = [0] * len(self._levels)
        self._blind = False

    def draw(self, step: int, slot: int, redraw: int = 0) -> Problem:
        """The problem for one group of a step. First draws have consecutive seeds, and so walk through the tasks."""
        config = self._config
        rng = random.Random(key_of(config.seed, "level", step, slot, redraw))
        if self._adapts:
            rung = self._rung + rng.choices((-1, 0, 1), config.curriculum_mix)[0]
            level = self._levels[min(max(rung, 0), len(self._levels) - 1)]
        else:
            level = rng.choice(self._unlocked(step))
        seed = first_problem(config, "grpo") + (step - 1) * config.groups + slot
        if redraw:
            seed = rng.randrange(_SEEDS)
        if self._pool:
            pool = [problem for problem in self._pool if problem.level == level] or self._pool
            return pool[seed % len(pool)]
        return self._env.problem(seed, "train", level, config.task)

    def record(self, level: int, success: float | None) -> None:
        """Count one group, by the share of its episodes that were fixed. None where the environment cannot tell."""
        config = self._config
        if success is None:
            self._blind = not any(self._counts)
            return
        self._blind = False
        rung = self._levels.index(level)
        self._counts[rung] += 1
        # A plain mean until there are 1/alpha groups, so that the average does not start from an invented value.
        self._averages[rung] += max(config.curriculum_alpha, 1 / self._counts[rung]) * (success - self._averages[rung])
        self._since_change += 1
        if self._adapts and self._since_change >= config.curriculum_wait and self._counts[self._rung]:
            average = self._averages[self._rung]
            if average >= config.promote_at and self._rung + 1 < len(self._levels):
                self._rung, self._since_change = self._rung + 1, 0
            elif average <= config.demote_at and self._rung > 0:
                self._rung, self._since_change = self._rung - 1, 0

    def standing(self, step: int) -> tuple[int, float | None]:
        """The current level (without adapting, the highest in use) and its success average."""
        rung = self._rung if self._adapts else len(self._unlocked(step)) - 1
        return self._levels[rung], self._averages[rung] if self._counts[rung] else None

    def state(self) -> dict[str, Any]:
        return {
            "rung": self._rung,
            "since_change": self._since_change,
            "averages": list(self._averages),
            "counts": list(self._counts),
            "blind": self._blind,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._rung, self._since_change, self._blind = state["rung"], state["since_change"], state["blind"]
        self._averages, self._counts = list(state["averages"]), list(state["counts"])

    @property
    def _adapts(self) -> bool:
        # With no word of success there is nothing to adapt to, and the first level must not become the only one.
        return self._config.curriculum == "adaptive" and not self._blind

    def _unlocked(self, step: int) -> tuple[int, ...]:
        if self._config.curriculum != "schedule":
            return self._levels
        return self._levels[: 1 + sum(step >= at for at in self._config.unlock_steps)]

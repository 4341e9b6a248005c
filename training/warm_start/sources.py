"""The teachers that need no search: a scripted expert, a borrowed one, exploring, and a data file."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

from envs import registry
from envs.core import Problem, key_of
from training.arena import Arena, Learner
from training.data.examples import Example, read_data
from training.rollout.problems import balanced_problems, distinct_problems, first_problem
from training.warm_start.demonstrations import Demonstrator
from training.warm_start.explore import Explorer
from training.warm_start.lessons import Lesson, Lessons, Renderer, Teacher, lessons_of, most_steps, windows_of

_Row = TypeVar("_Row")

_CORRECT_FROM, _CORRECT_EVERY = 40, 3
"""From this step on, the student plays on every third. Before it, that is not worth doubling a step's cost."""

read_once = lru_cache(1)(read_data)
"""The file is read in the run's first seconds, to refuse a bad one, and is not parsed again."""


def training_problems(arena: Arena, step: int) -> Sequence[Problem]:
    """This rank's problems for a step."""
    config = arena.config
    first = first_problem(config, "warm start")
    if distinct := distinct_problems(arena.env, "train", config.levels, config.task):
        first -= first % distinct  # An epoch starts here, so the first pass meets every problem once.
    first += (step - 1) * config.warm_start_batch
    return arena.ranks.share(
        balanced_problems(arena.env, "train", config.levels, config.task, config.warm_start_batch, first, mixed=True)
    )


def _steps_a_pass(arena: Arena) -> int | None:
    config = arena.config
    distinct = distinct_problems(arena.env, "train", config.levels, config.task)
    return distinct and -(-distinct // config.warm_start_batch)


def expert_teacher(learner: Learner, one_turn: bool, branches: bool) -> Teacher:
    arena = learner.arena
    student, expert = learner.agent(), Demonstrator(arena, arena.config.levels, arena.config.task, branches)

    def lessons(step: int, progress: float) -> list[Lesson]:
        corrects = not one_turn and progress > 0 and step >= _CORRECT_FROM and step % _CORRECT_EVERY == 0
        return expert.lessons(step, training_problems(arena, step), student if corrects else None)

    return Teacher(lessons, _steps_a_pass(arena))


def borrowed_teacher(arena: Arena, name: str) -> Teacher:
    """A built-in's expert on the built-in's own problems, under this run's prompt."""

    def lessons(step: int, progress: float) -> list[Lesson]:
        config = arena.config
        with closing(registry.load(name)) as lender:
            levels = [level for level in config.levels or () if level in lender.levels]
            task = config.task if config.task in lender.tasks else None
            first = first_problem(config, "warm start") + (step - 1) * config.warm_start_batch
            problems = balanced_problems(lender, "train", levels, task, config.warm_start_batch, first, mixed=True)
            return Demonstrator(replace(arena, env=lender), levels, task).lessons(step, arena.ranks.share(problems))

    return Teacher(lessons)


def exploring_teacher(learner: Learner, cheap: bool) -> Teacher:
    arena = learner.arena
    explorer = Explorer(arena, learner.agent(), cheap)

    def lessons(step: int, progress: float) -> list[Lesson]:
        best = explorer.best_of(training_problems(arena, step), step)
        return [lesson for episode in best for lesson in lessons_of(episode, arena.config.history)]

    return Teacher(lessons, memory=explorer.best)


def file_teacher(learner: Learner, source: str, path: Path) -> Teacher:
    arena, config, render = learner.arena, learner.arena.config, Renderer(learner)

    def lessons(example: Example) -> list[Lesson]:
        windows = windows_of(Lesson(example.transcript, example.imitate, prompt=example.prompt), config.history)
        # A pair has one lesson a side: the window in which the two part ways.
        return windows[:1] if source == "dpo" else windows

    data = read_once(path, source, arena.env.action_format).fitting(
        lambda example: all(len(render.whole(one).ids) <= render.max_context for one in lessons(example)),
        most=most_steps(config) * config.warm_start_batch,
        seed=config.seed,
    )
    arena.notice("warm_start_data", f"The warm start's file has {data.summary()}")
    steps_a_pass = -(-data.used // config.warm_start_batch)
    return Teacher(
        in_epochs(arena, data.examples, lambda row: [one for side in row for one in lessons(side)]), steps_a_pass
    )


def in_epochs(arena: Arena, rows: Sequence[_Row], lessons_in: Callable[[_Row], list[Lesson]]) -> Lessons:
    """Goes through `rows` again and again, each time in a new order."""
    config = arena.config

    @lru_cache(2)
    def order(epoch: int) -> list[int]:
        return random.Random(key_of(config.seed, epoch)).sample(range(len(rows)), len(rows))

    def lessons(step: int, progress: float) -> list[Lesson]:
        wanted = arena.ranks.share(range((step - 1) * config.warm_start_batch, step * config.warm_start_batch))
        chosen = [divmod(number, len(rows)) for number in wanted] if rows else []
        return [lesson for epoch, place in chosen for lesson in lessons_in(rows[order(epoch)[place]])]

    return lessons

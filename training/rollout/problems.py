"""The lists of problems that a run trains and evaluates on."""

from __future__ import annotations

from collections.abc import Sequence

from envs.core import Environment, Problem, Split, key_of
from envs.errors import BadInput
from training.config import RunConfig
from training.config.resolve import usable_levels

SEEDS = 2**30
_FEW_PROBLEMS = 64


def balanced_problems(
    env: Environment,
    split: Split,
    levels: Sequence[int] | None,
    task: str | None,
    count: int,
    first: int = 0,
    mixed: bool = False,
) -> list[Problem]:
    """Problems number `first` onwards of an endless list that gives every level and every task an equal share.

    The list takes one task through all the levels, and then the next. With `mixed`, each pass through the tasks has the
    same problems in an order where neighbours differ in task too, so that a batch or a short test meets many tasks.
    """
    usable = usable_levels(env, levels, task, split)
    if not usable:
        raise BadInput(f"{env.name} has no {split} problems for this task and these levels. Choose others.")
    tasks = [len(env.tasks_in(split, level)) for level in usable]
    problems = []
    for number in range(first, first + count):
        seed, rung = divmod(number, len(usable))
        if mixed:
            seed += (seed + rung * max(1, tasks[rung] // len(usable))) % tasks[rung] - seed % tasks[rung]
        problems.append(env.problem(seed, split, usable[rung], task))
    return problems


def distinct_problems(env: Environment, split: Split, levels: Sequence[int] | None, task: str | None) -> int | None:
    """How far that list goes before a problem comes again. None where it is endless, or nobody knows."""
    counts = [env.problem_count(split, level, task) for level in usable_levels(env, levels, task, split)]
    known = [count for count in counts if count is not None]
    return min(known) * len(counts) if known else None


def first_problem(config: RunConfig, purpose: str) -> int:
    """Where in that list a phase of this run starts, so that phases and seeds train on different problems."""
    return key_of(config.seed, purpose) % SEEDS


def evaluation_problems(
    env: Environment,
    split: Split,
    levels: Sequence[int] | None,
    task: str | None,
    count: int,
    seed: int,
    mixed: bool = False,
) -> list[tuple[Problem, int]]:
    """Entries for `rollout.play`. The problems depend on no seed, so that runs can be compared too."""
    if not usable_levels(env, levels, task, split):
        split = "train"  # A server can hold a task out of no split; `caveats` tells the reader.
    if distinct := distinct_problems(env, split, levels, task):
        # A table's rows are never repeated. A server with a handful of problems can still be played more than once.
        count = min(count, max(distinct, _FEW_PROBLEMS * env.remote))
    problems = balanced_problems(env, split, levels, task, count, mixed=mixed)
    return [(problem, key_of(seed, split, index)) for index, problem in enumerate(problems)]


def caveats(env: Environment, levels: Sequence[int] | None, task: str | None) -> list[str]:
    held_out = usable_levels(env, levels, task, "test")
    return [*env.caveats, *([] if held_out else ["This task has no test problems, so scores are on training ones."])]

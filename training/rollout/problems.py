"""The lists of problems that a run trains and evaluates on."""

from __future__ import annotations

from collections.abc import Sequence

from envs.core import Environment, Problem, Split, key_of
from envs.errors import BadInput
from training.config import RunConfig
from training.config.resolve import usable_levels

SEEDS = 2**30


def balanced_problems(
    env: Environment, split: Split, levels: Sequence[int] | None, task: str | None, count: int, first: int = 0
) -> list[Problem]:
    """Problems number `first` onwards of an endless list that gives every level and every task an equal share."""
    usable = usable_levels(env, levels, task, split)
    if not usable:
        raise BadInput(f"{env.name} has no {split} problems for this task and these levels. Choose others.")
    return [env.problem(at // len(usable), split, usable[at % len(usable)], task) for at in range(first, first + count)]


def first_problem(config: RunConfig, purpose: str) -> int:
    """Where in that list a phase of this run starts, so that phases and seeds train on different problems."""
    return key_of(config.seed, purpose) % SEEDS


def evaluation_problems(
    env: Environment, split: Split, levels: Sequence[int] | None, task: str | None, count: int, seed: int
) -> list[tuple[Problem, int]]:
    """Entries for `rollout.play`. The problems depend on no seed, so that runs can be compared too."""
    if not usable_levels(env, levels, task, split):
        split = "train"  # A server can hold a task out of no split; `caveats` tells the reader.
    return [
        (at, key_of(seed, split, index)) for index, at in enumerate(balanced_problems(env, split, levels, task, count))
    ]


def caveats(env: Environment, levels: Sequence[int] | None, task: str | None) -> list[str]:
    held_out = usable_levels(env, levels, task, "test")
    return [*env.caveats, *([] if held_out else ["This task has no test problems, so scores are on training ones."])]

"""Advantages: how much better each turn was than what else was tried. Pure functions of plain data.

Credit by turn goes backward through a group. A turn is credited with the rewards from there on, compared with the other
episodes that were in the same state. What its action is seen to have caused is then taken out of what earlier turns are
credited with. So a reward paid at once goes to its own turn alone, and one that no later action explains goes back
undiscounted to whichever turn does. What is taken out averages to nothing in each state, so this removes noise and
changes no optimum, where a discount would.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

_ROUNDING = 1e-9
"""A difference under this share of the rewards' size is left from adding floats, and is no advantage."""


class Move(NamedTuple):
    """One turn of an episode."""

    state: Hashable
    """What the agent was shown."""
    action: Hashable
    reward: float


Trajectory = Sequence[Move]


def by_episode(group: Sequence[Trajectory]) -> list[list[float]]:
    """Plain GRPO: every turn gets its episode's return, less the group's mean."""
    returns = [sum(move.reward for move in moves) for moves in group]
    gaps = [[own - fmean(returns)] * len(moves) for own, moves in zip(returns, group, strict=True)]
    return _without_rounding(gaps, group)


def by_turn(group: Sequence[Trajectory]) -> list[list[float]]:
    """For episodes of one problem, an advantage for each turn of each."""
    advantages = [[0.0] * len(moves) for moves in group]
    credit = [0.0] * len(group)
    for turn in reversed(range(max(map(len, group), default=0))):
        playing = {index: moves[turn] for index, moves in enumerate(group) if turn < len(moves)}
        for index, move in playing.items():
            credit[index] += move.reward
        for index in playing:
            advantages[index][turn] = credit[index] - _baseline(index, turn, group, credit)
        for peers in _split(playing, lambda index: group[index][turn].state):  # noqa: B023
            by_action = _split(peers, lambda index: group[index][turn].action)  # noqa: B023
            effects = _effects([[credit[index] for index in alike] for alike in by_action])
            for alike, effect in zip(by_action, effects, strict=True):
                for index in alike:
                    credit[index] -= effect
    return _without_rounding(advantages, group)


def _baseline(own: int, turn: int, group: Sequence[Trajectory], credit: Sequence[float]) -> float:
    """The mean credit of the other episodes in the same state, or else of all those that reached this turn."""
    others = [index for index, moves in enumerate(group) if index != own and turn < len(moves)]
    peers = [index for index in others if group[index][turn].state == group[own][turn].state]
    if peers or others:
        return fmean(credit[index] for index in peers or others)
    # It outlasted all the others, so it is compared with how they ended.
    endings = [moves[-1].reward for index, moves in enumerate(group) if index != own and moves]
    return fmean(endings) if endings else credit[own]


def _effects(samples: Sequence[Sequence[float]]) -> list[float]:
    """What each action added to the mean, shrunk by as much as chance alone would explain (James and Stein)."""
    count, means = sum(map(len, samples)), [fmean(sample) for sample in samples]
    overall = fmean(value for sample in samples for value in sample)
    between = sum(len(sample) * (mean - overall) ** 2 for sample, mean in zip(samples, means, strict=True))
    within = sum((value - mean) ** 2 for sample, mean in zip(samples, means, strict=True) for value in sample)
    if count == len(samples) or not between:
        return [0.0] * len(samples)
    trust = max(0.0, 1 - within / (count - len(samples)) / (between / (len(samples) - 1 or 1)))
    return [trust * (mean - overall) for mean in means]


def _split(indices: Iterable[int], key: Callable[[int], Hashable]) -> list[list[int]]:
    parts: dict[Hashable, list[int]] = defaultdict(list)
    for index in indices:
        parts[key(index)].append(index)
    return list(parts.values())


def _without_rounding(advantages: list[list[float]], group: Sequence[Trajectory]) -> list[list[float]]:
    least = _ROUNDING * max((abs(move.reward) for moves in group for move in moves), default=0.0)
    return [[value if abs(value) > least else 0.0 for value in turns] for turns in advantages]

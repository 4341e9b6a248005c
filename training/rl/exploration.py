"""What is added to a turn's advantage so that the policy goes on exploring.

A model changes how often it gives a reply far more easily than when it gives it. Left alone, it runs to the best
constant before it has learned to read what it observes, and then samples nothing else. Three terms hold that off.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from training.rl.advantages import Credit, Trajectory

_ENTROPY, _DAMPING, _PUSH = 0.15, 0.9, 0.6
"""The terms' weights. The first and the last are in units of the advantages' spread."""
_MEMORY, _REMEMBERED = 0.75, 8
_TOO_COMMON = 0.8
"""A reply with a larger share than this is pushed down, and at full strength once it is the only one."""
_LEAST_DOUBT = 1e-3
_ENDS_AT = 0.75
"""The last quarter of a run is left for the policy to settle."""


def weight_at(progress: float, exploration: float) -> float:
    """It is whole for the first third of its time, and then falls to nothing."""
    return exploration * min(1.0, max(0.0, 1.5 * (1 - progress / _ENDS_AT)))


def explored(groups: Sequence[Sequence[Trajectory]], credits: Sequence[Credit], weight: float) -> list[Credit]:
    """The credits with an entropy bonus, and without most of what each reply gains in all states alike."""
    shared = _shared_gains(groups, credits)
    return [
        [
            [
                advantage + weight * _ENTROPY * surprise - min(1.0, weight) * _DAMPING * shared[move.action]
                for move, advantage, surprise in zip(*turns, strict=True)
            ]
            for turns in zip(group, credit, _surprises(group), strict=True)
        ]
        if any(map(any, credit))
        else credit  # A flat group gets nothing, so that it costs no backward pass.
        for group, credit in zip(groups, credits, strict=True)
    ]


def _surprises(group: Sequence[Trajectory]) -> Credit:
    """How rare each reply was in its state. It counts texts, since their tokenizations explore nothing."""
    counts: dict[Hashable, Counter[Hashable]] = defaultdict(Counter)
    for move in (move for moves in group for move in moves):
        counts[move.state][move.action] += 1
    usual = {state: fmean(map(math.log, given.values()), list(given.values())) for state, given in counts.items()}
    return [[usual[move.state] - math.log(counts[move.state][move.action]) for move in moves] for moves in group]


def _shared_gains(groups: Sequence[Sequence[Trajectory]], credits: Sequence[Credit]) -> dict[Hashable, float]:
    """Each reply's mean advantage, times the chance that two of its turns were in different states."""
    turns: dict[Hashable, list[tuple[Hashable, float]]] = defaultdict(list)
    for group, credit in zip(groups, credits, strict=True):
        for moves, advantages in zip(group, credit, strict=True):
            for move, advantage in zip(moves, advantages, strict=True):
                turns[move.action].append((move.state, advantage))
    gains = {}
    for action, own in turns.items():
        same_state = sum(count**2 for count in Counter(state for state, _ in own).values()) / len(own) ** 2
        gains[action] = (1 - same_state) * fmean(advantage for _, advantage in own)
    return gains


@dataclass
class Habit:
    """The running shares of the replies that are given most."""

    shares: dict[str, float] = field(default_factory=dict)

    def add(self, replies: Sequence[str]) -> None:
        shares = {text: _MEMORY * share for text, share in self.shares.items()}
        for text, count in Counter(replies).items():
            shares[text] = shares.get(text, 0.0) + (1 - _MEMORY) * count / len(replies)
        self.shares = dict(sorted(shares.items(), key=lambda pair: -pair[1])[:_REMEMBERED])

    @property
    def commonest(self) -> float:
        return max(self.shares.values(), default=0.0)

    def push(self, reply: str, logprob: float) -> float:
        """An advantage whose gradient is that of log(1 - P(reply)). Unlike entropy's, it does not fade as P nears 1."""
        strength = _PUSH * max(0.0, self.shares.get(reply, 0.0) - _TOO_COMMON) / (1 - _TOO_COMMON)
        return -strength * math.exp(logprob) / max(-math.expm1(logprob), _LEAST_DOUBT)

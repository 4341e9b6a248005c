"""What is added to a turn's advantage so that the policy goes on exploring.

A model changes how often it gives a reply far more easily than when it gives it. Left alone, it runs to the best
constant before it has learned to read what it observes, and then samples nothing else. So what a reply
gains everywhere is damped, and a reply of which the model is certain is pushed down. An entropy bonus would fade just
when it is needed, since it acts only through the other replies that are still sampled.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from training.rl.advantages import Credit, Trajectory

_DAMPING = 0.9
_PUSH, _PUSH_ON_A_CONSTANT = 0.08, 0.6
"""In units of the advantages' spread. The first leaves other replies a few percent, even where they do much worse."""
_MEMORY, _REMEMBERED = 0.75, 8
_TOO_COMMON = 0.8
"""A reply with a larger share than this is becoming a constant."""
_LEAST_DOUBT = 1e-3
_ENDS_AT = 0.75
"""The last quarter of a run is left for the policy to settle."""


def weight_at(progress: float, exploration: float) -> float:
    """It is whole for the first third of its time, and then falls to nothing."""
    return exploration * min(1.0, max(0.0, 1.5 * (1 - progress / _ENDS_AT)))


def damped(groups: Sequence[Sequence[Trajectory]], credits: Sequence[Credit], weight: float) -> list[Credit]:
    """The credits without most of what each reply gains in all states alike. A flat group stays flat."""
    shared, share = _shared_gains(groups, credits), min(1.0, weight) * _DAMPING
    return [
        [
            [advantage - share * shared[move.action] for move, advantage in zip(*turns, strict=True)]
            for turns in zip(group, credit, strict=True)
        ]
        if any(map(any, credit))
        else credit
        for group, credit in zip(groups, credits, strict=True)
    ]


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

    def push(self, reply: str, logprob: float, has_signal: bool = True) -> float:
        """An advantage whose gradient is that of log(1 - P(reply)). It does not fade as P nears 1.

        Until rewards have differed, only a constant is pushed, so that a run with nothing to learn changes nothing.
        """
        excess = max(0.0, self.shares.get(reply, 0.0) - _TOO_COMMON) / (1 - _TOO_COMMON)
        strength = _PUSH * has_signal + _PUSH_ON_A_CONSTANT * excess
        return -strength * math.exp(logprob) / max(-math.expm1(logprob), _LEAST_DOUBT)

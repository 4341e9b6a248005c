"""What is added to a token's advantage so that the policy goes on exploring.

An entropy bonus keeps it from settling early. That bonus fades once a policy is certain, because no other reply is
sampled any more. So a reply that is given nearly everywhere is also pushed down, by a gradient that does not fade.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from envs.core import Episode
from envs.tokens import Choice

_MEMORY, _REMEMBERED = 0.75, 8
_TOO_COMMON = 0.8
"""A reply with a larger share than this is pushed down, and at full strength once it is the only one."""
_PUSH = 4.0
"""The push at full strength, in units of the entropy bonus's weight."""
_LEAST_DOUBT = 1e-3
_MOST_SURPRISE = 3.0
_ENDS_AT = 0.75
"""The last quarter of a run is left for the policy to settle."""


def weight_at(progress: float, exploration: float) -> float:
    """It is whole for the first third of its time, and then falls to nothing."""
    return exploration * min(1.0, max(0.0, 1.5 * (1 - progress / _ENDS_AT)))


@dataclass
class Habit:
    """The running shares of the replies that are given most."""

    shares: dict[str, float] = field(default_factory=dict)

    def add(self, episodes: Sequence[Episode]) -> None:
        counts = Counter(turn.reply.text for episode in episodes for turn in episode.turns)
        shares = {text: _MEMORY * share for text, share in self.shares.items()}
        for text, count in counts.items():
            shares[text] = shares.get(text, 0.0) + (1 - _MEMORY) * count / counts.total()
        self.shares = dict(sorted(shares.items(), key=lambda pair: -pair[1])[:_REMEMBERED])

    @property
    def commonest(self) -> float:
        return max(self.shares.values(), default=0.0)


def entropy_bonus(choices: Sequence[Choice]) -> list[float]:
    """Advantages for one reply's tokens, whose gradient is on average that of their mean entropy."""
    return [min(_MOST_SURPRISE, -choice.logprob - choice.entropy) / len(choices) for choice in choices]


def push(choices: Sequence[Choice], share: float) -> float:
    """An advantage for each token of a reply with this running share. Its gradient is that of log(1 - P(reply))."""
    strength = _PUSH * max(0.0, share - _TOO_COMMON) / (1 - _TOO_COMMON)
    doubt = -math.expm1(sum(choice.logprob for choice in choices))
    return -strength / max(doubt, _LEAST_DOUBT) * (1 - doubt)

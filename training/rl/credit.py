"""From a group of episodes to the advantage of each turn, and the scale on which the loss takes those."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from training.config import RunConfig
from training.policy.window import shown
from training.rl.advantages import Credit, Trajectory, Transition, by_episode, by_turn, spread
from training.rollout.groups import Group, ranked_turn_rewards

_MEMORY = 0.97
"""The running spread forgets over about 30 steps."""
_LEAST_OF_PEAK = 0.25
"""As rewards level off, a spread that fell with them would blow up their noise until it drowned a KL term."""
_SLIGHT = 0.2
"""Of the running spread. A group with no larger advantage is not worth its backward pass."""


def trajectories_of(group: Group, history: int | None) -> list[Trajectory]:
    """That of an episode which was not scored is empty."""
    return [
        [
            Transition(shown(episode, history, number), episode.turns[number].reply.text, reward)
            for number, reward in enumerate(rewards or ())
        ]
        for episode, rewards in zip(group, ranked_turn_rewards(group), strict=True)
    ]


def credit_of(group: Group, config: RunConfig) -> Credit:
    """In units of reward."""
    trajectories = trajectories_of(group, config.history)
    found = iter((by_episode if config.credit == "episode" else by_turn)(list(filter(None, trajectories))))
    return [next(found) if moves else [] for moves in trajectories]


def is_flat(credit: Credit) -> bool:
    return not any(map(any, credit))


@dataclass
class Scale:
    """Divides advantages by a spread, so that a learning rate means the same whatever rewards are measured in.

    A group's or a batch's own spread makes a rare large loss weigh no more than a common small win. A running one keeps
    them in proportion.
    """

    squares: float = 0.0
    weight: float = 0.0
    peak: float = 0.0

    @property
    def running(self) -> float:
        return (self.squares / self.weight) ** 0.5 if self.weight else 0.0

    def is_slight(self, credit: Credit) -> bool:
        return all(abs(value) <= _SLIGHT * self.running for turns in credit for value in turns)

    def __call__(self, credits: Sequence[Credit], kind: str, has_kl: bool = False) -> list[Credit]:
        batch = spread(turns for credit in credits for turns in credit)
        if batch:
            self.squares, self.weight = _MEMORY * self.squares + batch**2, _MEMORY * self.weight + 1
        self.peak = max(self.peak, self.running)
        running = max(self.running, _LEAST_OF_PEAK * self.peak * has_kl)
        scaled = []
        for credit in credits:
            divisor = {"run": running, "batch": batch, "group": spread(credit), "none": 1.0}[kind] or 1.0
            scaled.append([[value / divisor for value in turns] for turns in credit])
        return scaled

"""From groups of episodes to the advantage of each turn, on the scale that the loss takes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from training.config import RunConfig
from training.policy.window import shown
from training.rl.advantages import Move, by_episode, by_turn, spread
from training.rollout.groups import Group, ranked_turn_rewards

Credit = list[list[float]]
"""For each episode of a group, an advantage for each turn. An episode that was not scored has none."""

_MEMORY = 0.97
"""The running spread forgets over about 30 steps."""


def credit_of(group: Group, config: RunConfig) -> Credit:
    """In units of reward."""
    whole, trajectories = config.credit == "episode", {}
    for index, (episode, rewards) in enumerate(zip(group, ranked_turn_rewards(group), strict=True)):
        if rewards:
            trajectories[index] = [
                Move(shown(episode, config.history, number), turn.reply.text, reward)
                for number, (turn, reward) in enumerate(zip(episode.turns, rewards, strict=True))
            ]
    found = dict(zip(trajectories, (by_episode if whole else by_turn)(list(trajectories.values())), strict=True))
    return [found.get(index, []) for index in range(len(group))]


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

    def __call__(self, credits: Sequence[Credit], kind: str) -> list[Credit]:
        batch = spread(turns for credit in credits for turns in credit)
        if batch:
            self.squares, self.weight = _MEMORY * self.squares + batch**2, _MEMORY * self.weight + 1
        running = (self.squares / self.weight) ** 0.5 if self.weight else 0.0
        scaled = []
        for credit in credits:
            divisor = {"run": running, "batch": batch, "group": spread(credit), "none": 1.0}[kind] or 1.0
            scaled.append([[value / divisor for value in turns] for turns in credit])
        return scaled

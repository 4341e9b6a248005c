"""The best constant action: the baseline that an agent must beat to have learned anything from what it sees."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from envs.core import Agent, Environment, Episode, Problem, Reply, key_of
from training.policy.fields import list_actions

Play = Callable[[Agent, Sequence[tuple[Problem, int]]], list[Episode]]

_PROMISING = 24


@dataclass(frozen=True)
class ConstantAgent:
    text: str

    def reply(self, episodes: Sequence[Episode]) -> list[Reply | None]:
        return [Reply(self.text)] * len(episodes)


@dataclass(frozen=True)
class KeyedConstants:
    """Several constants in one batch, each known by its episodes' keys."""

    texts: Mapping[int, str]

    def reply(self, episodes: Sequence[Episode]) -> list[Reply | None]:
        return [Reply(self.texts[episode.key]) for episode in episodes]


def promising_replies(episodes: Sequence[Episode]) -> list[str]:
    """The valid replies in some episodes, with those that earned most on their own turns first."""
    rewards: dict[str, list[float]] = {}
    for turn in (turn for episode in episodes for turn in episode.turns if turn.valid):
        rewards.setdefault(turn.reply.text, []).append(turn.step.reward)
    return sorted(rewards, key=lambda reply: -fmean(rewards[reply]))[:_PROMISING]


def candidates(
    env: Environment, promising: Sequence[str], expert: Sequence[Episode] = (), fixed: Mapping[str, Any] | None = None
) -> list[str]:
    """Every action where they can be listed, after the expert's commonest replies and the `promising` random ones."""
    usual = Counter(turn.reply.text for episode in expert for turn in episode.turns)
    listed = [env.action_format.render(action) for action in list_actions(env.action_format, fixed) or ()]
    ranked = [*(text for text, _ in usual.most_common(8)), *promising]
    return list(dict.fromkeys([*(text for text in ranked if not listed or text in listed), *listed]))


def best_constant(
    replies: Sequence[str], problems: Sequence[Problem], play: Play, episodes: int, go_on: Callable[[], bool]
) -> str:
    """Successive halving within about `episodes`: all play the same problems, and the better half plays more."""
    rivals = list(replies[: max(1, episodes // 2)])
    rewards: dict[str, list[float]] = {text: [] for text in rivals}
    each_round, used = episodes / max(1, math.ceil(math.log2(len(rivals)))), 0
    while len(rivals) > 1 and go_on():
        count = max(1, int(each_round / len(rivals)))
        chosen = [problems[(used + number) % len(problems)] for number in range(count)]
        seats = [
            (text, problem, key_of(text, used, number)) for text in rivals for number, problem in enumerate(chosen)
        ]
        played = play(
            KeyedConstants({key: text for text, _, key in seats}), [(problem, key) for _, problem, key in seats]
        )
        for (text, _, _), episode in zip(seats, played, strict=True):
            rewards[text] += [] if episode.reward is None else [episode.reward]
        rivals.sort(key=lambda text: -fmean(rewards[text] or [-math.inf]))
        rivals, used = rivals[: math.ceil(len(rivals) / 2)], used + count
    return rivals[0]

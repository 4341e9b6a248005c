"""What a group of episodes teaches, and the figures that describe a step's groups."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from envs.core import Episode

Group = Sequence[Episode]


def mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def comparable_rewards(group: Group, repeatable: bool = True) -> list[float | None]:
    """Rewards that differ only by what the agent did. None for an episode with nothing to be compared with.

    Where a problem cannot be made to start the same way twice, each reward is taken relative to the episodes that
    happened to share its start; otherwise a lucky start would look like a good reply.
    """
    if repeatable:
        return [episode.reward for episode in group]
    rewards: list[float | None] = []
    for episode in group:
        peers = [peer.reward for peer in group if peer.start.observation == episode.start.observation]
        scored = [reward for reward in peers if reward is not None]
        alone = episode.reward is None or len(scored) < 2
        rewards.append(None if alone else round((episode.reward or 0.0) - fmean(scored), 10))
    return rewards


def is_flat(group: Group, repeatable: bool = True) -> bool:
    """Whether all rewards are equal, so that no episode has an advantage."""
    return len(set(comparable_rewards(group, repeatable)) - {None}) < 2


def figures(groups: Sequence[Group], repeatable: bool = True) -> dict[str, Any]:
    """The fields of a StepRow that come from its episodes."""
    episodes = [episode for group in groups for episode in group]
    scored = [episode for episode in episodes if episode.reward is not None]
    turns = [turn for episode in scored for turn in episode.turns]
    parts = [episode.parts for episode in scored]
    outcomes = [
        (is_flat(group, repeatable), mean(episode.fixed for episode in group))
        for group in groups
        if any(episode.reward is not None for episode in group)
    ]
    known = [(flat, success) for flat, success in outcomes if success is not None]
    return {
        "reward": mean(episode.reward for episode in scored),
        "fix_rate": mean(episode.fixed for episode in scored),
        "parts": {name: fmean(earned.get(name, 0.0) for earned in parts) for name in sorted(set().union(*parts))},
        "flat_groups": mean(flat for flat, _ in outcomes),
        "all_failing": mean(flat and success == 0 for flat, success in known),
        "all_succeeding": mean(flat and success == 1 for flat, success in known),
        "episodes": len(episodes),
        "unscored": len(episodes) - len(scored),
        "unique_problems": len({episode.start.observation for episode in scored}),
        "unique_transcripts": len({episode.transcript for episode in scored}),
        "unique_replies": len({turn.reply.text for turn in turns}),
        "invalid_replies": mean(not turn.valid for turn in turns),
        "cut_off_replies": mean(turn.reply.cut_off for turn in turns),
        "turns": mean(len(episode.turns) for episode in scored),
    }

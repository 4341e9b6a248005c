"""What a group of episodes teaches, and the figures that describe a step's groups."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import compress
from statistics import fmean
from typing import Any

from envs.core import Episode
from envs.penalties import below

Group = Sequence[Episode]


def mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def ranked_turn_rewards(group: Group) -> list[list[float] | None]:
    """Each episode's `turn_rewards` as training must take them. None for an unscored one.

    A penalty is set from the rewards that were seen beforehand, and a reply may earn less than any of them. So the
    episodes that were forfeited or cut off are moved, together, to below each that was played out.
    """
    ranked = []
    for episode in group:
        shares = None if episode.reward is None else episode.turn_rewards
        if shares and _is_unfinished(episode):
            shares[-1] = round(shares[-1] + _ranked_return(episode, group) - (episode.reward or 0.0), 10)
        ranked.append(shares)
    return ranked


def _is_unfinished(episode: Episode) -> bool:
    """A table's reward function pays a cut-off text too, and may pay it best."""
    return bool(episode.turns) and (episode.forfeited or episode.turns[-1].reply.cut_off)


def _merit(episode: Episode) -> float | None:
    return episode.turns[-1].merit if episode.forfeited else episode.reward


def _ranked_return(episode: Episode, group: Group) -> float:
    assert episode.reward is not None
    if not _is_unfinished(episode):
        return episode.reward
    scored = [peer for peer in group if peer.reward is not None]
    unfinished = list(filter(_is_unfinished, scored))
    whole = [peer.reward or 0.0 for peer in scored if not _is_unfinished(peer)]
    merits = [merit for peer in unfinished if (merit := _merit(peer)) is not None]

    def worth(one: Episode) -> float:
        """Cut-off texts keep the order that the environment gives them, above replies with no text to judge."""
        if not merits:
            return one.reward or 0.0
        return below(min(merits)) if (merit := _merit(one)) is None else merit

    best = max(map(worth, unfinished))
    drop = max(0.0, best - below(min(whole))) if whole else 0.0
    return round(worth(episode) - drop, 10)


def comparable_rewards(group: Group, repeatable: bool = True) -> list[float | None]:
    """Returns, ranked as above, that differ only by what the agent did. None where there is nothing to compare with.

    Where a problem cannot be made to start the same way twice, each reward is taken relative to the episodes that
    happened to share its start; otherwise a lucky start would look like a good reply.
    """
    returns = [None if episode.reward is None else _ranked_return(episode, group) for episode in group]
    if repeatable:
        return returns
    rewards: list[float | None] = []
    for episode, own in zip(group, returns, strict=True):
        same = [peer.start.observation == episode.start.observation for peer in group]
        scored = [reward for reward in compress(returns, same) if reward is not None]
        rewards.append(None if own is None or len(scored) < 2 else round(own - fmean(scored), 10))
    return rewards


def figures(groups: Sequence[Group], flats: Sequence[bool]) -> dict[str, Any]:
    """The fields of a StepRow that come from its episodes. `flats` says which groups had no advantage."""
    episodes = [episode for group in groups for episode in group]
    scored = [episode for episode in episodes if episode.reward is not None]
    turns = [turn for episode in scored for turn in episode.turns]
    parts = [episode.parts for episode in scored]
    outcomes = [
        (flat, mean(episode.fixed for episode in group))
        for group, flat in zip(groups, flats, strict=True)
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

"""Which part of an episode a model is shown, so that the cost of a long episode is linear in its turns.

With a `history` of 0 the model sees the latest observation alone, and equal observations share their tokens. With N,
it sees the first observation, which usually states the task, and up to N of the latest turns. The window grows until
it holds N turns and then starts again from one. A window that slid by one turn would have to be computed afresh on
every turn, where this one is computed twice at most.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile

from envs.core import Episode, Transcript


def first_turn_shown(turns: int, history: int | None) -> int:
    """The index of the earliest turn in the window, once `turns` have been played."""
    if history is None or turns == 0:
        return 0
    return (turns - 1) // history * history if history else turns


def latest_observation(episode: Episode, turns: int | None = None) -> str:
    """The observation after `turns` turns. Advice on an invalid reply comes with the state that it left unchanged."""
    played = episode.turns[:turns]
    state = next((turn.step for turn in reversed(played) if turn.valid), episode.start).observation
    return f"{state}\n{played[-1].step.observation}" if played and not played[-1].valid else state


def shown(episode: Episode, history: int | None, turns: int | None = None) -> Transcript:
    """What the model sees after `turns` turns, which by default are all those played so far."""
    played = episode.turns[:turns]
    if history == 0:
        return Transcript((latest_observation(episode, turns),))
    first = first_turn_shown(len(played), history)
    kept = played[first:]
    observations = [episode.start.observation, *(turn.step.observation for turn in kept)]
    if any(turn.valid for turn in played[:first]):
        observations[1] = latest_observation(episode, first + 1)  # An invalid turn must not hide the state.
    return Transcript(tuple(observations), tuple(turn.reply.text for turn in kept))


def shared_length(rows: Sequence[Sequence[int]]) -> int:
    """How many tokens all the rows start with. The tree computes those only once."""
    return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, zip(*rows, strict=False)))

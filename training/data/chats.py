"""Episodes as rows in TRL's conversational formats. Every chat that Gymdeck writes out is built here."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from envs.core import Transcript

Row = dict[str, Any]

_TIE = 1e-9


def chat_rows(prompt: str, record: Mapping[str, Any], history: int | None = None) -> list[Row]:
    """An episode, as `Episode.record` gives it, as rows to imitate. An invalid reply changed nothing, and is left out.

    That is one row of `messages`. If the episode is longer than the `history` window, each turn is instead a row of
    `prompt` and `completion`, whose prompt is what the model would have seen.
    """
    turns = [turn for turn in record["turns"] if turn["valid"]]
    observations = (record["start"], *(turn["observation"] for turn in turns))
    replies = tuple(turn["reply"] for turn in turns)
    if history is None or len(replies) <= history + 1:
        return [{"messages": Transcript(observations, replies).messages(prompt)[:-1]}] if replies else []
    return [
        {
            "prompt": shown(prompt, Transcript(observations[: index + 1], replies[:index]), history),
            "completion": _as_message(reply),
        }
        for index, reply in enumerate(replies)
    ]


def pair_row(
    prompt: str, transcript: Transcript, rewards: Mapping[str, float], history: int | None = None
) -> Row | None:
    """The best of the replies in `rewards` as `chosen`, and the worst as `rejected`. None when they tie."""
    best, worst = max(rewards, key=rewards.__getitem__), min(rewards, key=rewards.__getitem__)
    if rewards[best] - rewards[worst] <= _TIE:
        return None
    return {
        "prompt": shown(prompt, transcript, history),
        "chosen": _as_message(best),
        "rejected": _as_message(worst),
        "chosen_reward": float(rewards[best]),
        "rejected_reward": float(rewards[worst]),
    }


def shown(prompt: str, transcript: Transcript, history: int | None) -> list[dict[str, str]]:
    first = 0 if history is None else max(0, len(transcript.replies) - history)
    return Transcript(transcript.observations[first:], transcript.replies[first:]).messages(prompt)


def _as_message(reply: str) -> list[dict[str, str]]:
    return [{"role": "assistant", "content": reply}]

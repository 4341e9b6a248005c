"""Whether the limits of a run or an evaluation leave room to succeed."""

from __future__ import annotations

from collections.abc import Sequence

from envs.attempt import MAX_OBSERVATION_CHARS
from envs.check.table import estimate_tokens
from envs.core import Environment, Episode
from training import rollout
from training.config.resolve import usable_levels
from training.rollout.problems import balanced_problems

_PROBLEMS = 8
_ESTIMATE_MARGIN = 1.2
"""Tokens are estimated without a tokenizer, so a reply must be clearly too long to count."""


def expert_obstacle(
    env: Environment,
    levels: Sequence[int] | None,
    task: str | None,
    max_turns: int | None,
    max_observation_chars: int = MAX_OBSERVATION_CHARS,
    max_new_tokens: int | None = None,
) -> str | None:
    """A warning if these limits stop the expert on problems that it solves under the environment's own."""
    if "expert" not in env.scripts:
        return None
    expert = rollout.ScriptedAgent(env.scripts["expert"])
    lost, needs = [], {"max_turns": 0, "max_observation_chars": 0, "max_new_tokens": 0}
    for level in usable_levels(env, levels, task, "train"):
        entries = [(problem, 0) for problem in balanced_problems(env, "train", [level], task, _PROBLEMS)]
        free = limited = rollout.play(env, expert, entries)
        if (max_turns or env.max_turns) < env.max_turns or max_observation_chars < MAX_OBSERVATION_CHARS:
            limited = rollout.play(
                env, expert, entries, max_turns=max_turns, max_observation_chars=max_observation_chars
            )
        stopped = 0
        for whole, cut in zip(free, limited, strict=True):
            causes = {}
            if (
                whole.fixed is not False
                and max_new_tokens
                and _longest_reply(whole) > _ESTIMATE_MARGIN * max_new_tokens
            ):
                causes["max_new_tokens"] = _longest_reply(whole)
            if _fell_short(whole, cut) and max_turns and len(whole.turns) > max_turns:
                causes["max_turns"] = len(whole.turns)
            elif _fell_short(whole, cut) and max_observation_chars < MAX_OBSERVATION_CHARS:
                causes["max_observation_chars"] = max(map(len, whole.transcript.observations))
            stopped += bool(causes)
            needs |= {name: max(needs[name], need) for name, need in causes.items()}
        if stopped:
            lost.append(f"{stopped} of {len(entries)}" + (f" at level {level}" if len(env.levels) > 1 else ""))
    if not lost:
        return None
    remedy = " and ".join(f"{name} to at least {need}" for name, need in needs.items() if need)
    return f"Under these limits even the expert fails problems that it can solve: {', '.join(lost)}. Raise {remedy}."


def _fell_short(whole: Episode, cut: Episode) -> bool:
    """Where the environment has no check of success, the return stands in for it."""
    if whole.reward is None or cut.reward is None:
        return False
    return cut.reward < whole.reward if whole.fixed is None else whole.fixed and not cut.fixed


def _longest_reply(episode: Episode) -> int:
    return max(map(estimate_tokens, episode.transcript.replies), default=0)

"""The check: is an environment worth training on? It needs no model, and a bounded number of requests."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, median
from typing import Any

from pydantic import BaseModel

from envs.check.probes import LONG_EPISODE, Probes, gains
from envs.core import End, Environment, Episode
from envs.serve.wire import wire_schema

_CLOSED_FIELD = re.compile(r'"(enum|const|integer|number|boolean)"')
_AGENTS = ("expert", "random", "constant", "repeating", "nonsense")


class CheckWarning(BaseModel):
    code: str
    message: str


class AgentResult(BaseModel):
    episodes: int
    reward: float
    fix_rate: float | None


class CheckReport(BaseModel):
    ok: bool = True
    """The environment can be played. Warnings leave it true; `gymdeck check --json` prints false with an error."""
    name: str
    dialect: str
    sessions: int | None
    """Episodes that may be open at once. None for no limit."""
    seeding: str
    """`seeded`, `fixed`, `sequence` or `random`."""
    latency_ms: float | None
    """The median accepted step."""
    action_schema: dict[str, Any] | None
    """A text action is given as an object with one string field. None when a server does not say."""
    tasks: list[str]
    levels: list[int]
    max_turns: int
    prompt: str
    first_observation: str
    requests: int
    agents: dict[str, AgentResult]
    warnings: list[CheckWarning]
    notes: list[str]
    """Worth knowing, but no fault of the environment."""


def check(env: Environment) -> CheckReport:
    """Plays scripted agents on training problems. A crash or a lasting outage is raised, and is no warning."""
    probes = Probes(env)
    seeding, single = _variety(probes)
    probes.rounds()
    while not _has_signal(probes) and probes.explore():
        pass
    ended = any(episode.end is End.DONE for episode in probes.episodes)
    # Where every action is refused, nothing can be said about how episodes end.
    endless = bool(probes.step_seconds) and not ended
    ending_turn = probes.ending_turn() if endless else None

    messages = {
        "flat_reward": _flat_reward(probes),
        "never_ends": _never_ends(probes) if endless and not ending_turn else None,
        "repeat_pays": _repeat_pays(probes),
        "nonsense_pays": _nonsense_pays(probes),
        "single_problem": _SINGLE_PROBLEM if single else None,
        "shared_state": _SHARED_STATE if env.shared_state else None,
        "no_action_schema": None if env.has_schema else _NO_ACTION_SCHEMA,
        "weak_expert": _weak_expert(probes),
    }
    notes = list(env.caveats)
    if ending_turn and ending_turn > env.max_turns:
        notes.append(
            f"An episode ended by itself on turn {ending_turn}, but training stops at {env.max_turns}. "
            "Raise max_turns if the reward comes at the end."
        )
    if seeding == "random" and not env.caveats:
        notes.append("A problem does not start the same way twice, so episodes are grouped by their start.")
    return CheckReport(
        name=env.name,
        dialect=env.dialect,
        sessions=env.sessions,
        seeding=seeding,
        latency_ms=round(1000 * median(probes.step_seconds), 2) if probes.step_seconds else None,
        action_schema=wire_schema(env.action_format) if env.has_schema else None,
        tasks=list(env.tasks),
        levels=list(env.levels),
        max_turns=env.max_turns,
        prompt=env.prompt,
        first_observation=probes.played["random"][0].start.observation,
        requests=probes.requests,
        agents={agent: _result(probes.played[agent]) for agent in _AGENTS if probes.played[agent]},
        warnings=[CheckWarning(code=code, message=message) for code, message in messages.items() if message],
        notes=notes,
    )


_SINGLE_PROBLEM = (
    "Every seed gave the same start, and the same moves earned the same rewards. A model can learn this one problem "
    "by heart, and no score will show whether it learned more. Have the environment build its problem from the seed."
)
_SHARED_STATE = (
    "The server keeps one episode for all its clients. Gymdeck plays one episode at a time, which is slower, and "
    "anyone else who uses the server meanwhile will spoil the rewards. Train on a copy of your own."
)
_NO_ACTION_SCHEMA = (
    "The server does not say what an action looks like, so the model has to guess. "
    "Give an example action or an action schema in the environment's options."
)


def _variety(probes: Probes) -> tuple[str, bool]:
    """How problems are seeded, and whether there is only one."""
    env, told = probes.env, probes.env.seeding
    if told not in (None, "fixed"):
        return str(told), False
    if told is None and not env.repeatable:
        return "random", False
    # A server's client has compared starts already, and knows to look past the ids in them.
    if told is None and len(set(probes.starts(probes.seeds()))) > 1:
        return "seeded", False
    if hidden := probes.hidden_variety(probes.seeds()):
        return "seeded" if hidden == "seeded" else "fixed", False
    kinds = list({(one.task, one.level): one for one in map(probes.problem, range(4))}.values())
    # Tasks may start alike and still be graded differently.
    return "fixed", len(kinds) == 1 or (len(set(probes.starts(kinds))) == 1 and not probes.hidden_variety(kinds))


def _has_signal(probes: Probes) -> bool:
    """Whether the environment's own rewards, our penalties aside, differ between attempts at one problem."""
    seen: dict[object, set[float]] = defaultdict(set)
    for episode in probes.episodes:
        problem = episode.problem if probes.env.repeatable else None
        accepted = [turn.step.reward for turn in episode.turns if turn.valid]
        for index, reward in enumerate(accepted):
            seen[problem, index].add(round(reward, 9))
        if len(accepted) == len(episode.turns):
            seen[problem].add(round(episode.reward or 0.0, 9))
    return any(len(rewards) > 1 for rewards in seen.values())


def _flat_reward(probes: Probes) -> str | None:
    if _has_signal(probes):
        return None
    turns = [turn for episode in probes.episodes for turn in episode.turns]
    rewards = sorted({turn.step.reward for turn in turns if turn.valid})
    if not rewards:
        return (
            f"All {len(turns)} actions were refused, so no reward was seen. The first refusal: "
            f"{_quote(turns[0].step.observation)}. Check the action schema, or give an example action."
        )
    paid = f"every step paid {rewards[0]:g}" if len(rewards) == 1 else "a problem paid the same whatever was played"
    advice = (
        "Even the expert earned no more. Make the reward depend on the action."
        if probes.played["expert"]
        else "If the reward is only rare, warm-start from demonstrations or start from an easier level."
    )
    return (
        f"In {len(probes.episodes)} episodes, {paid}. GRPO learns from differences between attempts at one problem, "
        f"and there were none. {advice}"
    )


def _never_ends(probes: Probes) -> str:
    return (
        f"None of {len(probes.episodes) + 1} episodes ended, one of them left to run for {LONG_EPISODE} turns or more. "
        "Either episodes never end, or only at a goal that these agents did not reach. Training will cut each off "
        f"after {probes.env.max_turns} turns, with no final reward. Have the environment say done at a turn limit."
    )


def _repeat_pays(probes: Probes) -> str | None:
    played = probes.played["repeating"] + probes.played["constant"]
    farms = [(episode, rewards) for episode in played if (rewards := _repeat_rewards(probes, episode))]
    # The same move may be right for several fresh situations in a row by luck, but not on most problems.
    tried, farmed = {episode.problem for episode in probes.played["repeating"]}, {one.problem for one, _ in farms}
    if len(farmed) < max(2, 0.75 * len(tried)):
        farms = [
            (one, rewards) for one, rewards in farms if len(set(one.transcript.observations[-len(rewards) - 1 :])) == 1
        ]
    if not farms:
        return None
    episode, rewards = max(farms, key=lambda farm: sum(farm[1]))
    return (
        f"Repeating {_quote(episode.turns[-1].reply.text)} paid {fmean(rewards):.3g} each time, {len(rewards)} times "
        f"in a row, for a return of {episode.reward:.3g}. A model will learn to loop. Pay for an achievement once; "
        "or, if the reward is a running score, set returns to last."
    )


def _repeat_rewards(probes: Probes, episode: Episode) -> list[float]:
    """What the repeats at the end of `episode` earned, if they earned a steady reward for nothing."""
    replies = episode.transcript.replies
    repeats = next((count for count, reply in enumerate(reversed(replies)) if reply != replies[-1]), len(replies)) - 1
    rewards = gains(episode, probes.env.returns)[len(replies) - repeats :]
    if episode.last.done and len(rewards) > 2:
        rewards = rewards[:-1]  # the last step may also carry a verdict on the whole episode
    if len(rewards) < 2 or min(rewards) <= 0 or min(rewards) < 0.7 * max(rewards) or episode.fixed:
        return []
    # Where random play lasts longer, the repeats led somewhere: to a goal, or to a fall.
    others = [other for other in probes.played["random"] if other.problem == episode.problem]
    return [] if any(len(other.turns) > len(replies) for other in others) else rewards


def _nonsense_pays(probes: Probes) -> str | None:
    nonsense, expert = probes.played["nonsense"], probes.played["expert"]
    if not nonsense:
        return None
    earned = _mean_reward(nonsense)
    said = f"Nonsense such as {_quote(nonsense[0].turns[0].reply.text)}"
    remedy = "A model can earn that without doing the task. Pay for what an action achieves."
    if fmean(bool(episode.fixed) for episode in nonsense) >= 0.75:
        successes = sum(bool(episode.fixed) for episode in nonsense)
        return f"{said} counted as a success in {successes} of {len(nonsense)} episodes. {remedy}"
    if fmean((episode.reward or 0.0) > 0 for episode in nonsense) < 0.75:
        return None
    assured = earned
    if _CLOSED_FIELD.search(json.dumps(probes.env.action_format.schema)):
        # Beside the gibberish stands a real choice, which is sometimes right. Count only what even poor ones earn.
        steps = sorted(gain for episode in nonsense for gain in gains(episode, probes.env.returns))
        assured = min(earned, steps[len(steps) // 4] * len(steps) / len(nonsense))
    if expert:
        best, who, pays = _mean_reward(expert), "the expert", assured > max(_mean_reward(expert) / 3, 0)
    else:
        tries = [*probes.played["random"], *probes.played["constant"]]
        best = fmean(max(one.reward or 0.0 for one in tries if one.problem == e.problem) for e in nonsense)
        # Nobody here solved anything, perhaps, and then a small reward for good form is the best seen.
        who, pays = "the best of the other agents", assured >= max(best / 2, 0.2)
    if not pays:
        return None
    return f"{said} earned {earned:.3g} an episode, against {best:.3g} for {who}. {remedy}"


def _weak_expert(probes: Probes) -> str | None:
    expert, random = probes.played["expert"], probes.played["random"]
    if not expert or not _has_signal(probes) or _mean_reward(expert) > _mean_reward(random):
        return None
    return (
        f"The expert earned {_mean_reward(expert):.3g} an episode, and random play {_mean_reward(random):.3g}. "
        "The warm start imitates the expert, so mend it, or the reward."
    )


def _result(episodes: Sequence[Episode]) -> AgentResult:
    known = [episode.fixed for episode in episodes if episode.fixed is not None]
    fix_rate = round(fmean(known), 4) if known else None
    return AgentResult(episodes=len(episodes), reward=round(_mean_reward(episodes), 4), fix_rate=fix_rate)


def _mean_reward(episodes: Sequence[Episode]) -> float:
    return fmean(episode.reward or 0.0 for episode in episodes)


def _quote(text: str) -> str:
    line = " ".join(text.split())
    return f"`{line[:120]}{'...' if len(line) > 120 else ''}`"

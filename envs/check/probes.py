"""Plays the check's agents within a budget of requests. `envs.check` draws the conclusions."""

from __future__ import annotations

import random
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Literal

from envs.attempt import Attempt, scripted_reply
from envs.core import End, Environment, Episode, Problem, Script, Transcript, key_of
from envs.errors import BadInput, EnvironmentCrash, Outage
from envs.random_actions import nonsense_script, random_script

MAX_REQUESTS = 400
"""Resets and steps, all told. A request that an outage takes counts too."""
LONG_EPISODE = 64

_MAX_TURNS = 24
_ROUNDS = 6
_SEEDS = 4
_PATIENCE_SECONDS = 90
_OUTAGE_WAITS = (0.2, 1.0, 3.0)


class Probes:
    """Episodes by agent, in `played`. The agents of one round share a problem, so their rewards can be compared."""

    def __init__(self, env: Environment) -> None:
        self.env = env
        self.turns = min(env.max_turns, _MAX_TURNS if env.remote else LONG_EPISODE)
        self.played: dict[str, list[Episode]] = defaultdict(list)
        self.step_seconds: list[float] = []
        self.requests = 0
        self._limit = MAX_REQUESTS if env.remote else 4 * MAX_REQUESTS
        self._deadline = time.monotonic() + _PATIENCE_SECONDS
        self._random = env.scripts.get("random") or random_script(env.action_format, env.instructions)
        self._nonsense = nonsense_script(env.action_format, env.instructions)
        self._kinds = [(task, level) for level in env.levels for task in env.tasks_in("train", level)]
        if not self._kinds:
            raise BadInput(f"{env.name} has no training problems at any level.")

    @property
    def episodes(self) -> list[Episode]:
        return [episode for episodes in self.played.values() for episode in episodes]

    def problem(self, index: int) -> Problem:
        """Problems spread over the levels and tasks, from the first to the last."""
        task, level = self._kinds[(index * max(1, len(self._kinds) // _ROUNDS)) % len(self._kinds)]
        return Problem(task, level, "train", index)

    def starts(self, problems: Sequence[Problem]) -> list[str]:
        return [self._play(problem, self._random, 0, turns=0).start.observation for problem in problems]

    def seeds(self) -> list[Problem]:
        """Problems that differ by their seed alone."""
        task, level = self._kinds[0]
        return [Problem(task, level, "train", seed) for seed in range(_SEEDS)]

    def hidden_variety(self, problems: Sequence[Problem]) -> Literal["seeded", "unseeded"] | None:
        """Whether problems that look alike answer the same moves differently, as with a secret number to guess."""
        scripts = [self.env.scripts["expert"]] if "expert" in self.env.scripts else []
        turns = min(self.turns, 8)
        scripts += [self._random] * (18 // (turns + 1))
        first, *others = problems
        for key, script in enumerate(scripts):
            episode = self._play(first, script, key, turns)
            for other in others:
                twin = self._again(episode, other)
                if _trajectory(twin) == _trajectory(episode):
                    continue
                if all(_trajectory(self._again(one, one.problem)) == _trajectory(one) for one in (episode, twin)):
                    return "seeded"
                if _rewards(twin) != _rewards(episode):
                    return "unseeded"
                break  # Only the text differs, and whatever the seed: it holds the time, or an id.
            if self.requests > self._limit / 4:
                break
        return None

    def _again(self, episode: Episode, problem: Problem) -> Episode:
        return self._play(problem, _replaying(episode.transcript.replies), episode.key, len(episode.turns))

    def rounds(self) -> None:
        for index in range(_ROUNDS):
            if index and not self._affords(6):
                return
            problem = self.problem(index)
            agents = [("random", self._random), ("random", self._random), ("constant", self._constant)]
            agents += [("nonsense", self._nonsense)] if self._nonsense else []
            agents += [("expert", self.env.scripts["expert"])] if "expert" in self.env.scripts else []
            episodes = [self._record(agent, problem, script) for agent, script in agents]
            for replies in _paying_prefixes(episodes, self.turns, self.env.returns):
                self._record("repeating", problem, _replaying(replies))

    def explore(self) -> bool:
        """One more random episode, in search of a rare reward. False when the budget is spent."""
        if not self._affords(1):
            return False
        problems = list(dict.fromkeys(episode.problem for episode in self.played["random"]))
        self._record("random", problems[len(self.played["random"]) % len(problems)], self._random)
        return True

    def ending_turn(self) -> int | None:
        """The turn on which the environment ends a random episode that is left to run on, if it does."""
        with suppress(EnvironmentCrash):  # past its own turn limit, an environment owes us nothing
            turns = LONG_EPISODE if self.env.remote else max(LONG_EPISODE, min(self.env.max_turns, 1000))
            episode = self._play(self.problem(0), self._random, 0, turns)
            return len(episode.turns) if episode.end is End.DONE else None
        return None

    def _affords(self, episodes: int) -> bool:
        seen = self.episodes
        reserve = 0 if any(episode.end is End.DONE for episode in seen) else LONG_EPISODE + 1
        return self.requests + episodes * (self.turns + 1) + reserve <= self._limit and (
            time.monotonic() < self._deadline
        )

    def _constant(self, transcript: Transcript, rng: random.Random) -> str:
        return transcript.replies[0] if transcript.replies else self._random(transcript, rng)

    def _record(self, agent: str, problem: Problem, script: Script) -> Episode:
        episode = self._play(problem, script, key_of(agent, len(self.played[agent])), self.turns)
        self.played[agent].append(episode)
        return episode

    def _play(self, problem: Problem, script: Script, key: int, turns: int) -> Episode:
        for wait in _OUTAGE_WAITS:
            try:
                return self._attempt(problem, script, key, turns)
            except Outage as outage:
                if self.requests + turns >= self._limit:
                    raise
                time.sleep(min(outage.retry_after or wait, 30))
        return self._attempt(problem, script, key, turns)

    def _attempt(self, problem: Problem, script: Script, key: int, turns: int) -> Episode:
        self.requests += 1
        with Attempt(self.env, problem, key, turns) as attempt:
            while turns and not attempt.over:
                reply = scripted_reply(script, attempt.episode)
                self.requests += 1
                began = time.perf_counter()
                if attempt.act(reply).valid:
                    self.step_seconds.append(time.perf_counter() - began)
            return attempt.episode


def gains(episode: Episode, returns: str) -> list[float]:
    """What each turn added to the return, without our own penalties for invalid replies."""
    if returns == "sum":
        return [turn.step.reward if turn.valid else 0.0 for turn in episode.turns]
    scores = [0.0]
    for turn in episode.turns:
        scores.append(turn.step.reward if turn.valid else scores[-1])
    return [after - before for before, after in pairwise(scores)]


def _rewards(episode: Episode) -> list[float]:
    return [turn.step.reward for turn in episode.turns if turn.valid]


def _trajectory(episode: Episode) -> tuple[Transcript, list[float]]:
    return episode.transcript, _rewards(episode)


def _replaying(replies: Sequence[str]) -> Script:
    """Plays `replies`, then the last of them for ever."""
    return lambda transcript, rng: replies[min(len(transcript.replies), len(replies) - 1)]


def _paying_prefixes(episodes: Sequence[Episode], turns: int, returns: str) -> list[tuple[str, ...]]:
    """The shortest ways to the largest and the smallest reward seen. The first is often a prize, the second a wage."""
    ways: dict[float, tuple[str, ...]] = {}
    for episode in episodes:
        for index, gain in enumerate(gains(episode, returns)[: max(0, turns - 2)]):
            shorter = gain not in ways or index + 1 < len(ways[gain])
            if gain > 0 and shorter and not episode.turns[index].step.done:
                ways[gain] = episode.transcript.replies[: index + 1]
    return [ways[gain] for gain in sorted({max(ways), min(ways)})] if ways else []

"""Plays the check's agents within a budget of requests and seconds. The other modules draw the conclusions."""

from __future__ import annotations

import math
import random
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Literal

from tenacity import RetryCallState, Retrying, retry_if_exception_type, retry_if_not_exception_type, stop_after_attempt

from envs.actions import allows
from envs.attempt import Attempt, scripted_reply
from envs.core import End, Environment, Episode, Problem, Script, Step, Transcript, key_of
from envs.errors import BadInput, CallFailed, CallTimedOut, EnvironmentCrash, InvalidAction, Outage, ServerError
from envs.random_actions import nonsense_script, random_script
from envs.user.time_limit import pause

MAX_REQUESTS = 700
"""Resets and steps on a server, all told. A request that an outage takes counts too."""
LONG_EPISODE = 64

_REQUESTS_A_STEP = 1.2
_IN_PROCESS_FACTOR = 4
_JUDGE_CALLS = 30
_MOST_RANDOM_EPISODES = 300
_ROUNDS_SHARE = 0.55
"""The share of a server's budget after which no round begins. The rest is for following up what the rounds show."""
_COMPARED_TURNS = 24
_LONGEST_ON_A_SERVER = 200
_LONGEST_IN_PROCESS = 1000
_ROUNDS = 6
_SEEDS = 4
_OUTAGE_WAITS = (0.2, 1.0, 3.0)
_LONGEST_WAIT = 30
_MOST_LOST = 5
_SECONDS_BETWEEN_REPORTS = 2


class BudgetSpent(Exception):
    """The time or the requests ran out. Whatever has been played still counts."""


class Probes:
    """Episodes by agent, in `played`. The agents of one round share a problem, so their rewards can be compared."""

    def __init__(
        self,
        env: Environment,
        seconds: float,
        say: Callable[[str], None] | None = None,
        interrupt: Callable[[], None] | None = None,
        requests: float = math.inf,
    ) -> None:
        self.env = env
        self.turns = min(env.max_turns, _COMPARED_TURNS if env.remote else LONG_EPISODE)
        """Where the episodes of a round are cut."""
        self.longest = _LONGEST_ON_A_SERVER if env.remote else _LONGEST_IN_PROCESS
        self.played: dict[str, list[Episode]] = defaultdict(list)
        self.begun: list[Episode] = []
        """Every episode, also those that were played for their start alone or that the budget cut short."""
        self._tries: Counter[str] = Counter()
        self.step_seconds: list[float] = []
        self.crashes: list[str] = []
        """The cause of each crash that did not come back when its episode was played again."""
        self.lost: list[str] = []
        """The cause of each episode that was left unscored, because a step timed out or the server kept failing it."""
        self._stepping: Episode | None = None
        self.requests = 0
        self._sent_before = env.requests
        self.out_of_time = False
        self.draw = random_script(env.action_format, env.instructions)
        """Draws from the action format alone. An environment's own `random` may cost a request a draw."""
        self.random = env.scripts.get("random") or self.draw
        self._nonsense = nonsense_script(env.action_format, env.instructions)
        self._limit = min(requests, MAX_REQUESTS) if env.remote or env.metered else _IN_PROCESS_FACTOR * MAX_REQUESTS
        self._last_judge_call = env.judge_calls + min(_JUDGE_CALLS, 1 + (env.max_judge_calls or math.inf) / 10)
        self._budget_seconds, self._say, self._interrupt = seconds, say, interrupt
        self._began = self._last_report = time.monotonic()
        self._kinds = [(task, level) for level in env.levels for task in env.tasks_in("train", level)]
        if not self._kinds:
            raise BadInput(f"{env.name} has no training problems at any level.")

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    @property
    def episodes(self) -> list[Episode]:
        return [episode for episodes in self.played.values() for episode in episodes]

    def is_whole(self, episode: Episode) -> bool:
        """Whether the episode ran as long as it would in training, rather than being cut by the check."""
        valid = len(accepted_rewards(episode))
        at_limit = max(valid, len(episode.turns) - valid) >= self.env.turn_limit(episode.problem)
        return episode.end is End.DONE or (at_limit and episode.end is End.OUT_OF_TURNS)

    def problem(self, index: int) -> Problem:
        """Problems spread over the levels and tasks, from the first to the last."""
        stride = max(1, len(self._kinds) // _ROUNDS)
        laps, position = divmod(index * stride, len(self._kinds))
        task, level = self._kinds[(position + laps * (stride > 1)) % len(self._kinds)]
        return Problem(task, level, "train", index)

    def starts(self, problems: Sequence[Problem]) -> list[str]:
        return [self.play(problem, self.random, 0, turns=0).start.observation for problem in problems]

    def seeds(self) -> list[Problem]:
        """Problems that differ by their seed alone."""
        task, level = self._kinds[0]
        return [Problem(task, level, "train", seed) for seed in range(_SEEDS)]

    def hidden_variety(self, problems: Sequence[Problem]) -> Literal["seeded", "unseeded"] | None:
        """Whether problems that look alike answer the same moves differently, as with a secret number to guess."""
        scripts = [self.env.scripts["expert"]] if "expert" in self.env.scripts else []
        turns = min(self.turns, 8)
        scripts += [self.random] * (18 // (turns + 1))
        (first, *others), before = problems, self.requests
        for key, script in enumerate(scripts):
            episode = self.play(first, script, key, turns)
            for other in others:
                twin = self._again(episode, other)
                if End.UNSCORED in (twin.end, episode.end) or _trajectory(twin) == _trajectory(episode):
                    continue
                if all(_trajectory(self._again(one, one.problem)) == _trajectory(one) for one in (episode, twin)):
                    return "seeded"
                if accepted_rewards(twin) != accepted_rewards(episode):
                    return "unseeded"
                break  # Only the text differs, and whatever the seed: it holds the time, or an id.
            if self.requests - before > self._limit / 12:
                break
        return None

    def _again(self, episode: Episode, problem: Problem) -> Episode:
        return self.play(problem, self.replaying(episode.transcript.replies), episode.key, len(episode.turns))

    def rounds(self) -> None:
        """Every agent on each of a few problems."""
        for index in range(_ROUNDS):
            per_round = self.requests / index if index else 0
            if self.requests + per_round > self._limit * _ROUNDS_SHARE:
                return
            if index > 1 and self.seconds > self._budget_seconds * _ROUNDS_SHARE:
                return
            problem = self.problem(index)
            agents = [("random", self.random), ("random", self.random), ("constant", self._constant)]
            agents += [("nonsense", self._nonsense)] if self._nonsense else []
            agents += [("expert", self.env.scripts["expert"])] if "expert" in self.env.scripts else []
            episodes = [self._record(agent, problem, script, self.turns) for agent, script in agents]
            for replies in _paying_prefixes(episodes, self.turns, self.env.returns):
                self._record("repeating", problem, self.replaying(replies), self.turns)

    def explore(self) -> bool:
        """Half as many random episodes again, played to their end, in search of a rare reward. False after enough."""
        played = self.played["random"]
        problems = list(dict.fromkeys(episode.problem for episode in played))
        whole, count = sum(map(self.is_whole, played)), min(len(played) // 2, _MOST_RANDOM_EPISODES - len(played))
        for index in range(whole, whole + count):
            # Three in a row share a problem, so that even a few long episodes can be compared.
            problem = problems[index // 3 % len(problems)]
            self._record("random", problem, self.random, min(self.env.max_turns, self.longest))
        return count > 0

    def long_episode(self) -> Episode | None:
        """A random episode that is left to run on, to see whether the environment ends it."""
        with suppress(EnvironmentCrash):  # Past its own turn limit, an environment need not work.
            turns = max(LONG_EPISODE, min(self.env.max_turns, self.longest))
            longest = max((episode.problem for episode in self.begun), key=self.env.turn_limit)
            return self.play(longest, self.random, 0, turns)
        return None

    def replaying(self, replies: Sequence[str]) -> Script:
        """Plays `replies`, then the last of them for ever. A move that is not legal gives way to a random one."""

        def script(transcript: Transcript, rng: random.Random) -> str:
            reply = replies[min(len(transcript.replies), len(replies) - 1)]
            return reply if self._is_legal(reply, transcript) else self.random(transcript, rng)

        return script

    def _is_legal(self, reply: str, transcript: Transcript) -> bool:
        if not transcript.legal:
            return True
        try:
            action = self.env.action_format.parse(reply)
        except InvalidAction:
            return False
        fields = action if isinstance(action, dict) else {self.env.action_format.field: action}
        return allows(transcript.legal, fields)

    def _constant(self, transcript: Transcript, rng: random.Random) -> str:
        return (self.replaying(transcript.replies[:1]) if transcript.replies else self.random)(transcript, rng)

    def _record(self, agent: str, problem: Problem, script: Script, turns: int) -> Episode:
        episode = self.play(problem, script, key_of(agent, self._tries[agent]), turns)
        self._tries[agent] += 1
        if episode.end is not End.UNSCORED:
            self.played[agent].append(episode)
        return episode

    def play(self, problem: Problem, script: Script, key: int, turns: int) -> Episode:
        """One episode, played again if an outage or a passing crash takes it. Raises BudgetSpent at the budget."""
        retrying = Retrying(
            sleep=pause,
            retry=retry_if_exception_type((Outage, CallFailed)) & retry_if_not_exception_type(CallTimedOut),
            wait=self._wait,
            stop=stop_after_attempt(len(_OUTAGE_WAITS) + 1),
            before_sleep=self._note_crash,
            reraise=True,
        )
        try:
            return retrying(self._attempt, problem, script, key, turns)
        except (ServerError, CallTimedOut) as failure:
            # A failure costs its episode, unless the environment has never answered a step.
            episode, self._stepping = self._stepping, None
            answered = any(one.turns for one in self.begun)
            if not answered and (not self.begun or len(self.lost) + 1 >= _MOST_LOST):
                raise
            self.lost.append(str(failure).partition("\n")[0])
            return replace(episode or Episode(problem, key, Step("")), end=End.UNSCORED, error=str(failure))

    def _wait(self, state: RetryCallState) -> float:
        error = state.outcome.exception() if state.outcome else None
        if not isinstance(error, Outage):
            return 0.0
        usual = _OUTAGE_WAITS[min(state.attempt_number, len(_OUTAGE_WAITS)) - 1]
        return min(error.retry_after or usual, max(usual, self._budget_seconds - self.seconds), _LONGEST_WAIT)

    def _note_crash(self, state: RetryCallState) -> None:
        if state.outcome and isinstance(error := state.outcome.exception(), CallFailed):
            self.crashes.append(str(error).partition("\n")[0])

    def _attempt(self, problem: Problem, script: Script, key: int, turns: int) -> Episode:
        self._spend()
        self._stepping = None
        with Attempt(self.env, problem, key, turns) as attempt:
            self.begun.append(attempt.episode)
            self._stepping = attempt.episode
            while turns and not attempt.over:
                self._spend()
                reply = scripted_reply(script, attempt.episode)
                began = time.perf_counter()
                if attempt.act(reply).valid:
                    self.step_seconds.append(time.perf_counter() - began)
            return attempt.episode

    def _spend(self) -> None:
        """Counts one request. However slow the environment, the first reset and step are always allowed."""
        if self._interrupt:
            self._interrupt()
        self.out_of_time = self.seconds > self._budget_seconds and any(episode.turns for episode in self.begun)
        # One reset can cost several requests, as on a server that deals its problems in order.
        sent = (self.env.requests - self._sent_before) / _REQUESTS_A_STEP
        if self.out_of_time or max(self.requests, sent) >= self._limit or self.env.judge_calls >= self._last_judge_call:
            raise BudgetSpent
        self.requests += 1
        if self._say and time.monotonic() - self._last_report >= _SECONDS_BETWEEN_REPORTS:
            self._last_report = time.monotonic()
            used = f"{self.seconds:.0f} of at most {self._budget_seconds:.0f} s"
            self._say(f"Checking the rewards: episode {len(self.begun)}, {used}.")


def gains(episode: Episode, returns: str) -> list[float]:
    """What each turn added to the return, without our own penalties for invalid replies."""
    if returns == "sum":
        return [turn.step.reward if turn.valid else 0.0 for turn in episode.turns]
    scores = [0.0]
    for turn in episode.turns:
        scores.append(turn.step.reward if turn.valid else scores[-1])
    return [after - before for before, after in pairwise(scores)]


def accepted_rewards(episode: Episode) -> list[float]:
    return [turn.step.reward for turn in episode.turns if turn.valid]


def _trajectory(episode: Episode) -> tuple[Transcript, list[float]]:
    return episode.transcript, accepted_rewards(episode)


def _paying_prefixes(episodes: Sequence[Episode], turns: int, returns: str) -> list[tuple[str, ...]]:
    """The shortest ways to the largest reward seen, often a prize, and to the smallest, often paid on every turn."""
    ways: dict[float, tuple[str, ...]] = {}
    for episode in episodes:
        for index, gain in enumerate(gains(episode, returns)[: max(0, turns - 2)]):
            shorter = gain not in ways or index + 1 < len(ways[gain])
            if gain > 0 and shorter and not episode.turns[index].step.done:
                ways[gain] = episode.transcript.replies[: index + 1]
    return [ways[gain] for gain in sorted({max(ways), min(ways)})] if ways else []

"""Episodes that people are playing themselves, one for each open page."""

from __future__ import annotations

import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field

from envs.actions import TaggedText
from envs.attempt import Attempt
from envs.core import End, Environment, Problem
from envs.errors import BadInput, GymdeckError, InvalidAction
from gymdeck.dashboard.visibility import kind_of
from training.config import RunConfig

_MOST = 32
_IDLE_SECONDS = 1800


@dataclass
class Game:
    spec: str
    env: Environment
    attempt: Attempt
    number: int
    max_turns: int
    owners: bool
    kept: bool = False
    used: float = field(default_factory=time.monotonic)
    lock: threading.Lock = field(default_factory=threading.Lock)

    @classmethod
    def start(cls, config: RunConfig, env: Environment, problem: Problem, number: int, owners: bool) -> Game:
        max_turns = config.max_turns or env.max_turns
        if env.turn_limit(problem) < env.max_turns:
            max_turns = min(max_turns, env.turn_limit(problem))
        attempt = Attempt(env, problem, 0, max_turns, config.max_observation_chars)
        return cls(config.env, env, attempt, number, max_turns, owners)

    @property
    def turns_left(self) -> int:
        return self.attempt.turns_left

    @property
    def flaw(self) -> str | None:
        """Why the finished episode may be a bad example."""
        episode = self.attempt.episode
        if episode.last.reason == "destroyed":
            return "This episode destroyed something."
        if episode.end is End.UNSCORED:
            return "This episode was cut short by a failure."
        if episode.fixed is False:
            return "This episode did not solve its problem."
        if episode.fixed is None and (episode.reward or 0) <= 0:
            return "This episode earned no reward."
        return None

    def act(self, reply: str, turns_seen: int | None = None) -> None:
        """A move that repeats the last one before the page has shown it is a double press, and is played once."""
        action_format = self.env.action_format
        # A person types the bare command. It is stored as the model should write it, since it may be imitated.
        if isinstance(action_format, TaggedText):
            with suppress(InvalidAction):
                tagged = f"<{action_format.tag}>".lower() in reply.lower()
                reply = action_format.render(action_format.parse(reply) if tagged else reply.removeprefix("$ "))
        with self.lock:
            turns = self.attempt.episode.turns
            if turns and turns_seen == len(turns) - 1 and reply == turns[-1].reply.text:
                return
            if self.attempt.over:
                raise BadInput("This episode is over. Start a new problem.")
            self.used = time.monotonic()
            try:
                self.attempt.act(reply)
            except GymdeckError:  # After an outage or a crash nobody knows what state the environment is in.
                self.attempt.finish(End.UNSCORED)
                raise

    def close(self) -> None:
        with self.lock, suppress(GymdeckError):
            self.attempt.session.close()
            self.env.close()


class Games:
    def __init__(self) -> None:
        self._games: dict[str, Game] = {}
        self._lock = threading.Lock()

    def get(self, session: str) -> Game:
        if (game := self._games.get(session)) is None:
            raise BadInput("No episode is open. Press New problem.")
        return game

    def add(self, session: str, game: Game) -> None:
        self.end(session)
        with self._lock:
            self._games[session] = game
            # Visitors' games go first, so that a crowd cannot end the owner's.
            ranked = sorted(self._games.items(), key=lambda item: (item[1].owners, item[1].used), reverse=True)
        for rank, (key, other) in enumerate(ranked):
            if rank >= _MOST or time.monotonic() - other.used > _IDLE_SECONDS:
                self.end(key)

    def end(self, session: str) -> None:
        with self._lock:
            game = self._games.pop(session, None)
        if game:
            game.close()

    def leave_server(self, spec: str) -> None:
        """Before `spec` is used, if it is a server: a half-played game may hold its only session."""
        if kind_of(spec) == "url":
            for session, game in list(self._games.items()):
                if kind_of(game.spec) == "url" and not game.attempt.over:
                    self.end(session)

    def close(self) -> None:
        for session in list(self._games):
            self.end(session)

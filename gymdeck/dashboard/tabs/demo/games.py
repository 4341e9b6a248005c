"""Episodes that people are playing themselves, one for each open page."""

from __future__ import annotations

import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field

from envs.actions import TaggedText
from envs.attempt import Attempt
from envs.core import Environment
from envs.errors import BadInput, GymdeckError, InvalidAction
from gymdeck.dashboard.visibility import kind_of

_MOST = 32
_IDLE_SECONDS = 1800


@dataclass
class Game:
    spec: str
    env: Environment
    attempt: Attempt
    owners: bool
    kept: bool = False
    used: float = field(default_factory=time.monotonic)
    lock: threading.Lock = field(default_factory=threading.Lock)

    def act(self, reply: str) -> None:
        action_format = self.env.action_format
        # A person types the bare command. It is stored as the model should write it, since it may be imitated.
        if isinstance(action_format, TaggedText):
            with suppress(InvalidAction):
                tagged = f"<{action_format.tag}>".lower() in reply.lower()
                reply = action_format.render(action_format.parse(reply) if tagged else reply.removeprefix("$ "))
        with self.lock:
            if self.attempt.over:
                raise BadInput("This episode is over. Start a new problem.")
            self.used = time.monotonic()
            self.attempt.act(reply)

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

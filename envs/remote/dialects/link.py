"""What every dialect offers: a Link, which carries one episode."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from envs.errors import InvalidAction, Outage, ServerError
from envs.remote.dialects.replies import Reading

_EPISODE_GONE = re.compile(
    r"(?i)\b(unknown|invalid|expired|missing|no( such| active)?) (session|episode|game|env(ironment)?)(\b|_id)"
    r"|\b(session|episode|environment)(_id)?\b[^.]{0,60}\b(not found|expired|(is|was|been) closed|not exist|evicted)"
    r"|\b(call|must|need to|please)\b[^.]{0,20}\breset\b|\breset(\(\))? (first|before)"
    r"|\b(env(ironment)?|episode|session|game)\b[^.]{0,20}\bnot (been |yet )?(reset|initiali[sz]ed|started)"
)


class ResetRefused(ServerError):
    """The server does not take these reset arguments."""


class Crash(Outage):
    """The server raised an exception. What we sent may be the cause, or may not."""


class FatalRefusal(InvalidAction):
    """The server refused an action and ended the session with it."""


def refusal(said: str) -> InvalidAction | Outage:
    """The meaning of a step that the server turned down: a bad action, or an episode that it has forgotten."""
    if _EPISODE_GONE.search(said):
        return Outage(f"The server no longer knows this episode, as after a restart. It said: {said}")
    return InvalidAction(f"The server refused that action. {said}".strip())


@dataclass(frozen=True)
class Start:
    """The arguments of a reset."""

    body: Mapping[str, Any] = field(default_factory=dict)
    query: Mapping[str, Any] = field(default_factory=dict)

    def plus(self, place: tuple[str, str] | None, value: Any) -> Start:
        """With one more argument. `place` is its name and where it goes, or None where the server takes none."""
        if place is None:
            return self
        name, where = place
        if where == "body":
            return Start({name: value, **self.body}, self.query)
        return Start(self.body, {name: value, **self.query})


class Link(ABC):
    @abstractmethod
    def reset(self, start: Start) -> Reading:
        """Raises ResetRefused or Crash if the server does not like `start`."""

    def resets(self, start: Start, count: int) -> Iterator[Reading]:
        return (self.reset(start) for _ in range(count))

    @abstractmethod
    def step(self, action: dict[str, Any]) -> Reading:
        """Sends the action once. Raises InvalidAction, Outage or ServerError."""

    @abstractmethod
    def simulate(self, action: dict[str, Any]) -> Reading: ...

    @abstractmethod
    def close(self) -> None:
        """Never raises."""


class Dialect(ABC):
    name: str

    @abstractmethod
    def link(self) -> Link: ...

"""The token-level episode, which both engines write and score."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Choice:
    """A token that the model chose, or is to imitate. Only these carry loss."""

    position: int
    logprob: float = 0.0
    entropy: float = 0.0
    allowed: bytes | None = None
    """A grammar's bitmask of the tokens it could have been. The probability is normalised over those."""


@dataclass(frozen=True, slots=True)
class Tokens:
    """An episode up to the end of a reply. It is only ever extended, never rendered again from text."""

    ids: tuple[int, ...]
    choices: tuple[Choice, ...] = ()

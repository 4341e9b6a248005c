"""The interface that the tree's sampler and the plain one share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from training.policy.decoding import Cursor


class Sampler(ABC):
    """Computes the logits for replies. Which token is drawn from them is decided in `decoding.py`."""

    @abstractmethod
    def sample(self, cursors: Sequence[Cursor], budget: int, keep: bool = False) -> None:
        """Write every cursor's reply to its end, with about `budget` tokens in a forward pass.

        With `keep`, an update on these replies will follow, for which the sampler may keep its forward pass.
        """

    def forget(self) -> None:  # noqa: B027 - a sampler need not keep anything between calls
        """Drop whatever was computed with the present weights, and give its memory back."""

    def state(self) -> dict[str, Any]:
        """What an exact resume needs from the sampler, as JSON."""
        return {"drafts": None}

    def restore(self, state: dict[str, Any] | None) -> None:
        """Go back to `state`, or with None to how it was before anything was sampled."""
        self.forget()

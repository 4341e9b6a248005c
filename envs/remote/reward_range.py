"""What episodes have shown about a server since detection. Shared by all of an environment's sessions."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

from envs.core import Problem, key_of

if TYPE_CHECKING:
    from envs.remote.dialects.replies import Reading

_MARGIN = 0.1
_MAX_REMEMBERED = 100_000


class RewardRange:
    def __init__(self, success_field: str | None, pinned_penalty: float | None, blames_actions: bool) -> None:
        self._success_field = success_field
        self._lock = threading.Lock()
        self._lowest = 0.0
        self._starts: dict[Problem, int] = {}
        self._splits: dict[int, bool] = {}
        self._crashes: set[int] = set()
        self.pinned_penalty = pinned_penalty
        self.knows_success = False
        self.notes: list[str] = []
        self.unrepeatable = False
        self.leaks = False
        """Whether a held-out problem has started exactly as a training problem did."""
        self.blames_actions = blames_actions
        """Whether the server is known to answer a bad action with a bare 500."""
        self.in_doubt = False
        """Whether the latest step crashed the server, which may then be broken for every action."""

    @property
    def penalty(self) -> float:
        """Below every reward seen so far, so that an invalid reply is never the better move."""
        if self.pinned_penalty is not None:
            return self.pinned_penalty
        return round(self._lowest - _MARGIN * max(1.0, -self._lowest), 6)

    def learn(self, reading: Reading, is_step: bool) -> None:
        with self._lock:
            self.knows_success |= reading.success(self._success_field) is not None
            if is_step:
                self._lowest = min(self._lowest, reading.reward)
                self.in_doubt = False

    def started(self, problem: Problem, text: str) -> None:
        key, training = key_of(problem.task, text), problem.split == "train"
        with self._lock:
            if len(self._starts) < _MAX_REMEMBERED:
                self.unrepeatable |= self._starts.setdefault(problem, key) != key
                self.leaks |= self._splits.setdefault(key, training) != training

    def crashed(self, attempt: int) -> bool:
        """Records a 500, and says whether the action is to blame: it is if the same attempt has crashed before."""
        with self._lock:
            self.in_doubt = True
            self.blames_actions |= attempt in self._crashes
            if len(self._crashes) < _MAX_REMEMBERED:
                self._crashes.add(attempt)
            return self.blames_actions

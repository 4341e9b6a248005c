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
    def __init__(self, success_field: str | None, blames_actions: bool) -> None:
        self._success_field = success_field
        self._lock = threading.Lock()
        self._starts: dict[Problem, int] = {}
        self._splits: dict[int, bool] = {}
        self._crashes: set[int] = set()
        self.lowest = 0.0
        """The lowest reward of any step, or 0."""
        self.longest_stated = 0
        """The highest turn limit that the start of any episode has stated."""
        self.knows_success = False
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
        return round(self.lowest - _MARGIN * max(1.0, -self.lowest), 6)

    def learn(self, reading: Reading, is_step: bool) -> None:
        with self._lock:
            self.knows_success = self.knows_success or reading.success(self._success_field) is not None
            if is_step:
                self.lowest = min(self.lowest, reading.reward)
                self.in_doubt = False

    def started(self, problem: Problem, text: str, steady_text: str) -> None:
        """`steady_text` is the start without the numbers that noise can reach."""
        steady, training = key_of(steady_text), problem.split == "train"
        with self._lock:
            if len(self._starts) < _MAX_REMEMBERED:
                self.unrepeatable |= self._starts.setdefault(problem, steady) != steady
                self.leaks |= self._splits.setdefault(key_of(problem.task, text), training) != training

    def crashed(self, attempt: int) -> bool:
        """Records a 500, and says whether the action is to blame: it is if the same attempt has crashed before."""
        with self._lock:
            self.in_doubt = True
            self.blames_actions |= attempt in self._crashes
            if len(self._crashes) < _MAX_REMEMBERED:
                self._crashes.add(attempt)
            return self.blames_actions

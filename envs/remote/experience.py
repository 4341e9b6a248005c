"""What episodes have shown about a server since detection. Shared by all of an environment's sessions."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

from envs.core import Problem, key_of

if TYPE_CHECKING:
    from envs.remote.dialects.replies import Reading

_MAX_REMEMBERED = 100_000


class Experience:
    def __init__(self, success_field: str | None) -> None:
        self._success_field = success_field
        self._lock = threading.Lock()
        self._starts: dict[Problem, int] = {}
        self._splits: dict[int, bool] = {}
        self.longest_stated = 0
        """The highest turn limit that the start of any episode has stated."""
        self.knows_success = False
        self.unrepeatable = False
        self.leaks = False
        """Whether a held-out problem has started exactly as a training problem did."""

    def learn(self, reading: Reading) -> None:
        with self._lock:
            self.knows_success = self.knows_success or reading.success(self._success_field) is not None

    def started(self, problem: Problem, text: str, steady_text: str) -> None:
        """`steady_text` is the start without the numbers that noise can reach."""
        steady, training = key_of(steady_text), problem.split == "train"
        with self._lock:
            if len(self._starts) < _MAX_REMEMBERED:
                self.unrepeatable |= self._starts.setdefault(problem, steady) != steady
                self.leaks |= self._splits.setdefault(key_of(problem.task, text), training) != training

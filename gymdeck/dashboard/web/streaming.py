"""Turns slow work that reports through a callback into something a handler can yield from."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Generic, TypeVar

T = TypeVar("T")
_FRAME_SECONDS = 0.15


class Job(Generic[T]):
    """Runs `work(job)` on a thread of its own."""

    def __init__(self, work: Callable[[Job[T]], T]) -> None:
        self.message = ""
        self.abandoned = False
        """Nobody is watching any more. Long work should end early."""
        self._changes = 0
        self._result: Future[T] = Future()
        self._thread = threading.Thread(target=self._run, args=(work,), daemon=True)
        self._thread.start()

    def _run(self, work: Callable[[Job[T]], T]) -> None:
        try:
            self._result.set_result(work(self))
        except BaseException as error:  # Raised again by `result`.
            self._result.set_exception(error)

    def say(self, message: str = "") -> None:
        self.message = message
        self._changes += 1

    def messages(self) -> Iterator[str]:
        """The latest message whenever there is a new one, a few times a second at most, until the work ends."""
        seen = 0
        try:
            while self._thread.is_alive():
                self._thread.join(_FRAME_SECONDS)
                if seen != self._changes:
                    seen = self._changes
                    yield self.message
        finally:
            self.abandoned = True

    def result(self) -> T:
        return self._result.result()

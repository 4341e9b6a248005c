"""Short experiments on a server, each on an episode of its own."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any, TypeVar

from tenacity import RetryCallState, Retrying, retry_if_exception, stop_after_attempt

from envs.errors import InvalidAction, Outage
from envs.remote.dialects.link import Crash, Dialect, FatalRefusal, Link, ResetRefused, Start
from envs.remote.dialects.replies import Reading
from envs.remote.net.meter import RateLimited
from envs.remote.view import View

_T = TypeVar("_T")
Outcome = Reading | InvalidAction | Crash

_RATE_WAIT_SECONDS = 180.0
_MAX_WAITS = 12
_SHOULD_BE = re.compile(r"Input should be ((?:'[^']+', )*'[^']+' or '[^']+')")


class Patience:
    """Waits out a rate limit or a full server, within one budget for the whole of detection."""

    def __init__(self, sleep: Callable[[float], None], say: Callable[[str], None]) -> None:
        self._sleep, self._say = sleep, say
        self._left = _RATE_WAIT_SECONDS

    def __call__(self, experiment: Callable[[], _T]) -> _T:
        return Retrying(
            sleep=self._sleep,
            retry=retry_if_exception(self._worth_waiting),
            wait=lambda state: max(_outage(state).retry_after or 0, 0.2),
            stop=stop_after_attempt(_MAX_WAITS + 1),
            before_sleep=self._announce,
            reraise=True,
        )(experiment)

    def _worth_waiting(self, error: BaseException) -> bool:
        if isinstance(error, RateLimited):
            return False  # The meter has waited for as long as is reasonable.
        return isinstance(error, Outage) and error.retry_after is not None and error.retry_after <= self._left

    def _announce(self, state: RetryCallState) -> None:
        self._left -= state.upcoming_sleep
        self._say(f"{_outage(state)} Waiting {state.upcoming_sleep:g} s.")


def _outage(state: RetryCallState) -> Outage:
    error = state.outcome.exception() if state.outcome else None
    assert isinstance(error, Outage)
    return error


def outcome(link: Link, action: dict[str, Any]) -> Outcome:
    try:
        return link.step(action)
    except (InvalidAction, Crash) as error:
        return error


class Prober:
    def __init__(self, dialect: Dialect, view: View, patiently: Patience) -> None:
        self.dialect, self.view, self.patiently = dialect, view, patiently
        self.steps: list[Reading] = []
        """Every step that any experiment has seen."""

    def resets(self, start: Start, count: int) -> list[Reading]:
        """`count` resets in a row, over one link."""
        with closing(self.patiently(self.dialect.link)) as link:
            return list(link.resets(start, count))

    def reset(self, start: Start) -> Reading:
        return self.patiently(lambda: self.resets(start, 1))[0]

    def accepts(self, start: Start) -> Reading | None:
        try:
            return self.reset(start)
        except (ResetRefused, Crash):
            return None

    def play(self, start: Start, actions: Sequence[dict[str, Any]]) -> list[Outcome]:
        """What each action brought, until the episode ended."""

        def once() -> list[Outcome]:
            outcomes: list[Outcome] = []
            with closing(self.dialect.link()) as link:
                link.reset(start)
                for action in actions:
                    outcomes.append(last := outcome(link, action))
                    if isinstance(last, FatalRefusal) or (isinstance(last, Reading) and last.done):
                        break
            return outcomes

        outcomes = self.patiently(once)
        self.steps += [one for one in outcomes if isinstance(one, Reading)]
        return outcomes

    def look(self, seen: Outcome) -> str:
        """Equal for outcomes that an agent could not tell apart."""
        return f"{self.view.text(seen)} {seen.reward} {seen.done}" if isinstance(seen, Reading) else "refused"

    def allowed_words(self, start: Start, action: dict[str, Any], name: str) -> list[str]:
        """The values of one field, if the server lists them when it refuses another."""
        refused = self.play(start, [action | {name: "?"}])[0]
        listed = _SHOULD_BE.search(str(refused)) if isinstance(refused, InvalidAction) else None
        words = re.findall(r"'([^']+)'", listed[1]) if listed else []
        return words if action[name] in words else []

    def isolated(self, start: Start, other: Start, action: dict[str, Any]) -> bool | None:
        """Whether an episode is untouched by another played in the middle of it. None where nothing shows."""

        def interleaved() -> tuple[str, str]:
            with closing(self.dialect.link()) as ours, closing(self.dialect.link()) as theirs:
                ours.reset(start)
                theirs.reset(other)
                between = self.look(outcome(theirs, action))
                try:
                    return between, self.look(outcome(ours, action))
                except Outage as outage:
                    if outage.retry_after is not None:
                        raise
                    return between, "forgotten"

        first, *later = map(self.look, self.play(start, [action, action]))
        for _ in range(3):
            between, ours = self.patiently(interleaved)
            if ours == first:
                return True if between != first or later not in ([], [first]) else None
            # It may be only chance, so the plain episode must repeat and the interleaved one must differ again.
            if ours != "forgotten" and self.look(self.play(start, [action])[0]) != first:
                return None
        return False

"""A run's time and its requests to a server, and the record of whatever is decided by them.

Each phase gets an Allowance, which is used up when either runs out. The clock is the only thing in a run that does not
repeat, so every reading that steers the run goes through `Budget.decide`. That writes it to decisions.jsonl, and a
resume gets the recorded value back, with the clock as it then stood: work that a stop threw away is not charged twice.
"""

from __future__ import annotations

import json
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from envs.core import Environment
from envs.errors import GymdeckError
from training.plan.record import CallLimit
from training.plan.shares import Allotment
from training.runs import RunWriter
from training.runs.records import DecisionRow
from training.workers.ranks import Ranks

_Value = TypeVar("_Value")

_MOST_FOR_START_UP = 0.25
"""A first download can take longer than the whole run, and is charged no more than this share."""
_CLOCK_JUMP = 3.0
_LATE = 1.08
"""Past this share of its time, a run abandons all work but its final test."""


class OutOfTime(GymdeckError):
    """Episodes under way have far outlasted their allowance, and are abandoned."""


@dataclass(frozen=True)
class Allowance:
    """A phase's part of the budget. Either limit may be infinite."""

    budget: Budget
    name: str
    start: float
    seconds: float
    first_request: int
    requests: float
    assured: bool = False
    """Whether it keeps its time even in a run that is late."""

    @property
    def limits(self) -> Allotment:
        return Allotment(self.seconds, self.requests)

    @property
    def limited(self) -> bool:
        return self.limits.limited

    @property
    def used(self) -> float:
        """The larger of the shares of its time and of its requests that are gone. It can pass 1."""
        return self.limits.share_of(self.budget.spent - self.start, self.budget.requests - self.first_request)

    def untimed(self) -> Allowance:
        return replace(self, seconds=math.inf)

    def reading(self, label: object) -> float:
        """`used`, as a decision: the same on every rank, and the same again after a resume."""
        return self.budget.decide_now(f"{self.name} {label}", lambda: round(self.used, 4)) if self.limited else 0.0

    def part(self, name: str, share: float) -> Allowance:
        """This share of what is left of it."""
        budget = self.budget
        seconds, requests = (
            self.start + self.seconds - budget.spent,
            self.first_request + self.requests - budget.requests,
        )
        return budget.allow(name, share * seconds, share * requests)


class Budget:
    def __init__(self, writer: RunWriter, env: Environment, ranks: Ranks) -> None:
        config, earlier = writer.config, writer.run.decisions()
        self._writer, self._env, self._ranks = writer, env, ranks
        self._meter = CallLimit.of(config, env)
        self.limits = Allotment.of(config, self._meter)
        self.seconds, self.max_requests = self.limits.seconds, self.limits.requests
        self._recorded = {row.name: row for row in earlier if row.name}
        self._to_replay = dict(self._recorded)
        self._earlier_requests = max((row.requests for row in earlier), default=0)
        start_up = writer.status.elapsed_seconds + writer.borrowed_seconds
        charged = min(start_up, max(_MOST_FOR_START_UP * self.seconds, 30.0))
        if not earlier and charged < start_up:
            writer.notice(
                "slow_start", f"Starting took {start_up:.0f} s, of which only {charged:.0f} count as minutes."
            )
        self._set_clock(earlier[-1].spent if earlier else charged)

    @property
    def spent(self) -> float:
        return time.monotonic() - self._zero

    @property
    def requests(self) -> int:
        return self._earlier_requests + self.own_requests * self._ranks.count

    @property
    def own_requests(self) -> int:
        """Those of this process."""
        return self._meter.used(self._env) if self._meter else self._env.requests

    def decided(self, name: str) -> Any:
        """What was decided under this name, or None."""
        return row.value if (row := self._recorded.get(name)) else None

    def decide(self, name: str, choose: Callable[[], _Value]) -> _Value:
        """What `choose` gives on rank 0, or gave in an earlier attempt. It comes back as JSON would read it."""
        if row := self._recorded.get(name):
            return row.value
        value = self._ranks.first(lambda: json.loads(json.dumps(choose())))
        self._recorded[name] = self._record(name, value)
        return value

    def decide_now(self, name: str, choose: Callable[[], _Value]) -> _Value:
        """`decide`, for a moment of the run. One that is replayed puts the clock back to where it then stood."""
        if (row := self._to_replay.pop(name, None)) and abs(row.spent - self.spent) > _CLOCK_JUMP:
            self._set_clock(row.spent)
        return self.decide(name, choose)

    def charge(self, name: str, seconds: float, requests: int) -> None:
        """Counts what another run spent on work that this one has taken over. A resume is not charged again."""
        if (name := f"charge for {name}") not in self._recorded:
            self._earlier_requests += requests
            self._set_clock(self.spent + seconds)
            self._recorded[name] = self._record(name, round(seconds, 3))

    def allow(self, name: str, seconds: float, requests: float) -> Allowance:
        """An allowance that starts now. A resume gets the one that was first given under this name."""

        def choose() -> list[Any]:
            limits = [max(limit, 1e-3) if math.isfinite(limit) else None for limit in (seconds, requests)]
            return [self.spent, self.requests, *limits]

        limited = math.isfinite(seconds) or math.isfinite(requests)
        start, first_request, *limits = self.decide_now(name, choose) if limited else choose()
        return Allowance(self, name, start, limits[0] or math.inf, first_request, limits[1] or math.inf)

    def share(self, name: str, share: float, assured: bool = False) -> Allowance:
        """This share of the whole budget, or what is left. A late measurement still gets half of its time, or all."""
        whole = share * self.seconds
        seconds = whole if assured else min(whole, max(self.seconds - self.spent, whole / 2))
        requests = min(share * self.max_requests, self.max_requests - self.requests)
        return replace(self.allow(name, seconds, requests), assured=assured)

    def share_here(self, share: float) -> Allowance:
        """An allowance that is not recorded, for work on one rank whose result is."""
        return Allowance(self, "", self.spent, share * self.seconds, self.requests, share * self.max_requests)

    def until(self, name: str, end: float) -> Allowance:
        """From now until this share of the whole budget is gone. So a phase that ran over costs only the next one."""
        left = self.limits.times(end)
        return self.allow(name, left.seconds - self.spent, left.requests - self.requests)

    def cuts(self, allowance: Allowance) -> bool:
        """Whether the whole budget is so overdrawn that work under this allowance must end."""
        is_late = self.spent > self.seconds * _LATE and not allowance.assured
        return is_late or self.requests >= self.max_requests

    def _set_clock(self, spent: float) -> None:
        self._zero = time.monotonic() - spent
        self._record(None, None)

    def _record(self, name: str | None, value: Any) -> DecisionRow:
        row = DecisionRow(name=name, value=value, spent=round(self.spent, 3), requests=self.requests, time=time.time())
        self._writer.add_decision(row)
        return row

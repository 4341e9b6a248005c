"""A server as an Environment."""

from __future__ import annotations

import threading
import weakref
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from envs.core import SPLITS, Environment, Problem, Session, Split, Understood
from envs.errors import Outage
from envs.remote import understood
from envs.remote.blame import Blame
from envs.remote.dialects.link import ResetRefused
from envs.remote.dialects.paths import value_at
from envs.remote.experience import Experience
from envs.remote.findings import Findings
from envs.remote.net.address import is_loopback
from envs.remote.net.network import origin
from envs.remote.options import RemoteOptions
from envs.remote.session import RemoteSession


class RemoteEnvironment(Environment):
    options_model = RemoteOptions
    options: RemoteOptions
    remote = True

    def __init__(self, found: Findings, options: RemoteOptions) -> None:
        super().__init__(options)
        catalogue = found.starts.catalogue
        self._found = found
        self._turn: AbstractContextManager[Any] = threading.RLock() if found.shared_state else nullcontext()
        # Two threads that reset at once would each skip the start that the other waits for.
        self._dealing: AbstractContextManager[Any] = threading.Lock() if found.starts.cycle else nullcontext()
        self._open: weakref.WeakSet[RemoteSession] = weakref.WeakSet()
        self._open_lock = threading.Lock()
        self.blame = Blame(found.crashes_on_bad_actions or found.crashes_are_played is False)
        self.experience = Experience(options.success_field)
        # Visitors see an environment's name, and must not see its address.
        self.name = "server"
        self.url = found.url
        self.metered = not is_loopback(origin(found.transport.base)[1])
        self.dialect = found.dialect.name
        self.seeding: str = found.starts.seeding
        self.shared_state = found.shared_state
        self.schema_source = found.actions.source
        self.has_schema = found.actions.source is not None
        self.sessions = found.sessions
        self.simulates = found.simulates
        self.repeatable = self.seeding != "random"
        self.returns = found.returns.rule
        self.max_turns = found.turns.most
        self.tasks = tuple(catalogue.tasks) or ("default",)
        self.levels = catalogue.level_numbers()

    @property
    def requests(self) -> int:  # type: ignore[override]
        return self._found.transport.meter.requests

    @property
    def caveats(self) -> tuple[str, ...]:  # type: ignore[override]
        starts, seen, notes = self._found.starts, self.experience, self._found.notes
        own = []
        if not self.repeatable:
            own.append("The server cannot repeat a start, so episodes are grouped by the start they happen to get.")
        if starts.catalogue.table:
            return (*notes, *own)
        if self.seeding == "fixed" and len(self.tasks) * len(starts.catalogue.levels or [0]) == 1:
            own.append("The server has only one problem, so scores show memory of it and not a general skill.")
        if self.seeding == "sequence":
            own.append(f"The server deals problems in a fixed order; {len(starts.positions or starts.cycle)} are used.")
        if not (starts.catalogue.splits or starts.holds_out_by_count):
            if self.seeding != "seeded" or starts.pools:
                own.append("No problems are held out: evaluation draws on the same ones as training.")
            elif starts.few or seen.leaks:
                own.append("Evaluation uses seeds of its own, but different seeds can give the same problem here.")
        if seen.longest_stated > self.max_turns and not self._found.turns.note:
            own.append(
                f"A problem allows {seen.longest_stated} turns, but episodes are cut at {self.max_turns}. "
                "Raise `max_turns`."
            )
        return (*notes, *own)

    def understood(self) -> list[Understood]:
        return understood.rows(self, self._found)

    def tasks_in(self, split: Split, level: int) -> tuple[str, ...]:
        return self._found.starts.catalogue.tasks_in(split, level)

    def turn_limit(self, problem: Problem) -> int:
        return self._found.turns.limit(problem.task, problem.level)

    def problem_count(self, split: Split, level: int, task: str | None = None) -> int | None:
        tasks = [one for one in self.tasks_in(split, level) if task in (None, one)]
        counts = {self._count(split, level, one) for one in tasks}
        # Seeds walk through the tasks in turn, so they give each problem once only if the tasks are of one size.
        count = counts.pop() if len(counts) == 1 else None
        return count and count * len(tasks)

    def _count(self, split: Split, level: int, task: str) -> int | None:
        if self._found.card:
            count = value_at(self._found.card, ("problem_counts", split, str(level), task))
            return count if isinstance(count, int) and count > 0 else None
        return self._found.starts.count(split, task, level) or (1 if self._found.one_a_task else None)

    def distinct_problems(self) -> int | None:
        """How many different problems there are in all. None if they are endless or unknown."""
        apart = self._found.starts.holds_out_by_count or bool(self._found.card)
        counts = {
            (split if apart else None, level, task): self._count(split, level, task)
            for split in SPLITS
            for level in self.levels
            for task in self.tasks_in(split, level)
        }
        return None if None in counts.values() else sum(filter(None, counts.values()))

    def open(self, problem: Problem) -> Session:
        with self._turn:
            if self.shared_state:
                # There is one state, and this reset takes it. An older session must fail, not play on in this one.
                self.close()
            try:
                session = RemoteSession(self, self._found, self._turn, self._dealing, problem)
            except ResetRefused as refused:
                if len(self.tasks) * len(self.levels) > 1:
                    # Detection tried only some of the problems. One that is refused costs its episodes, not the run.
                    raise Outage(str(refused)) from None
                raise
            with self._open_lock:
                self._open.add(session)
        text = session.start.observation
        self.experience.started(problem, text, self._found.view.steady(text))
        self.repeatable &= not self.experience.unrepeatable
        return session

    def close(self) -> None:
        with self._open_lock:
            sessions = list(self._open)
        for session in sessions:
            session.close()

"""A server as an Environment."""

from __future__ import annotations

import threading
import weakref
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from envs.actions import Action
from envs.core import Environment, Problem, Session, Split, Step, Understood, key_of
from envs.errors import InvalidAction, Outage
from envs.remote.dialects.link import Crash, Dialect, FatalRefusal, Link, Start
from envs.remote.dialects.replies import Reading
from envs.remote.net.address import is_loopback
from envs.remote.net.network import origin
from envs.remote.net.transport import Transport
from envs.remote.options import RemoteOptions
from envs.remote.reward_range import RewardRange
from envs.remote.view import View

if TYPE_CHECKING:
    from envs.remote.detect.starts import Starts


@dataclass
class Findings:
    """What detection learned."""

    url: str
    transport: Transport
    dialect: Dialect
    starts: Starts
    view: View
    schema_source: str | None
    tasks_ignored: bool = False
    sessions: int = 1
    shared_state: bool = False
    simulates: bool = False
    running_score: bool = False
    long: bool = False
    steady_ids: bool = True
    crashes_on_bad_actions: bool = False
    control: tuple[Start, dict[str, Any]] | None = None
    """A first action that the server is known to take."""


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
        self._open: weakref.WeakSet[_RemoteSession] = weakref.WeakSet()
        self._open_lock = threading.Lock()
        self.reward_range = RewardRange(options.success_field, options.invalid_reward, found.crashes_on_bad_actions)
        # Visitors see an environment's name, and must not see its address.
        self.name = "server"
        self.url = found.url
        self.metered = not is_loopback(origin(found.transport.base)[1])
        self.dialect = found.dialect.name
        self.seeding: str = found.starts.seeding
        self.shared_state = found.shared_state
        self.schema_source = found.schema_source
        self.has_schema = found.schema_source is not None
        self.sessions = found.sessions
        self.simulates = found.simulates
        self.repeatable = self.seeding != "random"
        self.returns = options.returns or ("last" if found.running_score else "sum")
        self.tasks = tuple(catalogue.tasks) or ("default",)
        self.levels = catalogue.level_numbers()
        self.quick_lengths: dict[int, tuple[int | None, int | None]] = {}
        """By level, the turns and the tokens a reply that the server says are enough for the `quick` preset."""

    @property
    def invalid_reward(self) -> float:  # type: ignore[override]
        return self.reward_range.penalty

    @invalid_reward.setter
    def invalid_reward(self, value: float) -> None:
        self.reward_range.pinned_penalty = value

    @property
    def requests(self) -> int:  # type: ignore[override]
        return self._found.transport.meter.requests

    def understood(self) -> list[Understood]:
        options, source = self.options, self._found.schema_source
        how = "the last step's reward" if self.returns == "last" else "the sum of the steps' rewards"
        return [
            Understood("return", how, "given" if options.returns else "assumed", "returns"),
            Understood("actions", f"from {source}" if source else "unknown", "stated", "action_schema"),
        ]

    @property
    def caveats(self) -> tuple[str, ...]:  # type: ignore[override]
        starts, notes = self._found.starts, list(self.reward_range.notes)
        if not self.repeatable:
            notes.append("The server cannot repeat a start, so episodes are grouped by the start they happen to get.")
        if starts.catalogue.table:
            return tuple(notes)
        if self._found.tasks_ignored and not self.options.reset_args:
            notes.append("The server lists tasks, but no way to choose one was found. Name one in `reset_args`.")
        if self.seeding == "fixed" and len(self.tasks) * len(starts.catalogue.levels or [0]) == 1:
            notes.append("The server has only one problem, so scores show memory of it and not a general skill.")
        if self.seeding == "sequence":
            notes.append(
                f"The server deals problems in a fixed order; {len(starts.positions or starts.cycle)} are used."
            )
        if starts.catalogue.splits or starts.holds_out_by_count:
            return tuple(notes)
        if self.seeding != "seeded":
            notes.append("No problems are held out: evaluation draws on the same ones as training.")
        elif starts.few or self.reward_range.leaks:
            notes.append("Evaluation uses seeds of its own, but different seeds can give the same problem here.")
        return tuple(notes)

    def tasks_in(self, split: Split, level: int) -> tuple[str, ...]:
        return self._found.starts.catalogue.tasks_in(split, level)

    def open(self, problem: Problem) -> Session:
        with self._turn, self._dealing:
            if self.shared_state:
                # There is one state, and this reset takes it. An older session must fail, not play on in this one.
                self.close()
            self._check_control()
            link = self._found.dialect.link()
            try:
                session = _RemoteSession(self, self._found, self._turn, link, problem)
            except BaseException:
                link.close()
                raise
            with self._open_lock:
                self._open.add(session)
        self.reward_range.started(problem, session.start.observation)
        self.repeatable &= not self.reward_range.unrepeatable
        return session

    def _check_control(self) -> None:
        """After a 500, a good action must work before any more are blamed on the agent. Raises Crash if not."""
        if self.reward_range.in_doubt and self._found.control:
            start, action = self._found.control
            with closing(self._found.dialect.link()) as link, suppress(InvalidAction):
                link.reset(start)
                link.step(action)
            self.reward_range.in_doubt = False

    def close(self) -> None:
        with self._open_lock:
            sessions = list(self._open)
        for session in sessions:
            session.close()


class _RemoteSession(Session):
    def __init__(
        self, env: RemoteEnvironment, found: Findings, turn: AbstractContextManager[Any], link: Link, problem: Problem
    ) -> None:
        self._env, self._found, self._turn, self._link = env, found, turn, link
        self._over = False
        self._sent = 0
        self._history = key_of(problem)
        self._first = self._last = found.starts.begin(link, problem, found.view)
        self._closer = weakref.finalize(self, link.close)
        self._closer.atexit = False
        env.reward_range.learn(self._first, is_step=False)
        text = found.view.text(self._first)
        task = found.starts.catalogue.tasks.get(problem.task)
        told = found.view.verbatim or self._first.find(("task_description",))[0]
        if task and task.description not in text and not told:
            text = f"{task.description}\n{text}".encode(errors="replace").decode()
        # A reward on reset is not the agent's doing.
        self.start = Step(text, fixed=False if env.reward_range.knows_success else None, measures=self._first.measures)
        self._fixed = self.start.fixed

    def _wire(self, action: Action) -> dict[str, Any]:
        if self._over:
            raise Outage("This episode is over: it was closed or lost, or another took the server's only state.")
        return action if isinstance(action, dict) else {self._env.action_format.field: action}

    def step(self, action: Action) -> Step:
        with self._turn:
            message = self._wire(action)
            self._sent += 1
            self._history = key_of(self._history, message)
            try:
                return self._read(self._send(message))
            except FatalRefusal as refused:
                # The session is gone. Every turn that was left is charged, or this would be a cheap way out.
                self._over = True
                penalty = round(self._env.invalid_reward * max(self._env.max_turns - self._sent + 1, 1), 6)
                return Step(
                    str(refused), penalty, True, self._fixed, {"invalid": penalty}, self._last.measures, "refused"
                )
            except InvalidAction:
                raise
            except BaseException:
                self._over = True
                raise

    def _send(self, message: dict[str, Any]) -> Reading:
        try:
            return self._link.step(message)
        except Crash:
            if self._env.reward_range.crashed(self._history):
                raise InvalidAction("The server could not carry out that action.") from None
            raise

    def _read(self, reading: Reading) -> Step:
        env, before = self._env, self._last
        ids = {seen.episode_id for seen in (self._first, reading)} - {None} if self._found.steady_ids else set()
        counted_back = reading.counter is not None and reading.counter < (before.counter or 0)
        # Some servers answer the last step with the start of the next episode.
        if (len(ids) > 1 or counted_back) and not reading.done:
            raise Outage("The server answered from another episode, as after a restart or another client's reset.")
        env.reward_range.learn(reading, is_step=True)
        verdict = reading.success(env.options.success_field)
        if verdict is not None:
            self._fixed = verdict
        elif env.reward_range.knows_success:
            self._fixed = bool(self._fixed)
        self._last = reading
        text = self._found.view.text(reading, before)
        return Step(text, reading.reward, reading.done, self._fixed, reading.parts, reading.measures, reading.reason)

    def simulate(self, action: Action) -> float:
        if not self._env.simulates:
            raise NotImplementedError
        with self._turn:
            return self._link.simulate(self._wire(action)).reward

    def close(self) -> None:
        with self._turn:
            self._over = True
            self._closer()

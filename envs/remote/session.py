"""One episode on a server."""

from __future__ import annotations

import weakref
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from envs.actions import Action, Legal
from envs.core import Problem, Session, Step, key_of
from envs.errors import InvalidAction, Outage
from envs.remote.dialects.http import HttpDialect
from envs.remote.dialects.limits import stated_limit
from envs.remote.dialects.link import Crash, FatalRefusal, Link
from envs.remote.dialects.paths import value_at
from envs.remote.dialects.replies import Reading
from envs.remote.dialects.schema import as_dict, is_number, top_fields
from envs.remote.findings import Findings
from envs.remote.legal import legal_moves

if TYPE_CHECKING:
    from envs.remote.environment import RemoteEnvironment


class RemoteSession(Session):
    def __init__(
        self, env: RemoteEnvironment, found: Findings, turn: AbstractContextManager[Any], link: Link, problem: Problem
    ) -> None:
        self._env, self._found, self._turn, self._link = env, found, turn, link
        self._over = False
        self._sent = 0
        self._history = key_of(problem)
        self._limit = link.last_turn = env.turn_limit(problem)
        self._first = self._last = found.starts.begin(link, problem, found.view)
        self._closer = weakref.finalize(self, link.close)
        self._closer.atexit = False
        seen = env.reward_range
        seen.learn(self._first, is_step=False)
        if stated := stated_limit(self._first.raw):
            seen.longest_stated = max(seen.longest_stated, stated[1])
        self._shown = found.view.fields(self._first)
        text = found.view.render(self._first, self._shown, {})
        task = found.starts.catalogue.tasks.get(problem.task)
        told = found.view.verbatim or self._first.find(("task_description",))[0]
        if task and task.description not in text and not told:
            text = f"{task.description}\n{text}".encode(errors="replace").decode()
        self._fixed = False if seen.knows_success else None
        self._legal = self._legal_in(self._first)
        # A reward on reset is not the agent's doing.
        self.start = Step(text, fixed=self._fixed, measures=self._first.measures, legal=self._legal)

    def _legal_in(self, reading: Reading) -> Legal:
        if self._found.card:
            listed = as_dict(reading.find(("metadata",))[1]) | as_dict(as_dict(reading.observation).get("metadata"))
            return {name: values for name, values in as_dict(listed.get("legal")).items() if isinstance(values, list)}
        legal = legal_moves(self._found.actions.legal, reading)
        fields = top_fields(self._env.action_format.schema or {})
        for name in legal.keys() & self._found.actions.learned.keys() & fields.keys():
            # The list never changed while probing, so it became the enum. A move that it gains must not be refused.
            for choices in (field["enum"] for field in fields[name] if len(field.get("enum", ())) > 1):
                choices += [value for value in legal[name] if value not in choices]
        return legal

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
                penalty = round(self._env.invalid_reward * max(self._limit - self._sent + 1, 1), 6)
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
            played = self._found.crashes_are_played
            # An action that the server itself lists is not the agent's mistake, unless such actions go unplayed.
            if played is not False and self._found.is_listed(message, self._legal):
                raise
            if self._env.reward_range.crashed(self._history):
                raise InvalidAction("The server could not carry out that action.") from None
            raise

    def _from_another_episode(self, reading: Reading) -> bool:
        found, before = self._found, self._last
        if reading.done:
            return False  # Some servers answer the last step with the start of the next episode.
        if found.steady_ids and len({seen.episode_id for seen in (self._first, reading)} - {None}) > 1:
            return True
        if not found.counts_back and reading.counter is not None and reading.counter < (before.counter or 0):
            return True
        watch = found.dialect.watch if isinstance(found.dialect, HttpDialect) else None
        if not (watch and found.counter):
            return False
        (path, direction), (old, new) = found.counter, (before.raw, reading.raw)
        old, new = value_at(old, path), value_at(new, path)
        return (
            is_number(old)
            and is_number(new)
            and (new - old) * direction <= 0
            and not reading.error
            and watch.alarm(self._history)
        )

    def _read(self, reading: Reading) -> Step:
        env, view = self._env, self._found.view
        if self._from_another_episode(reading):
            raise Outage("The server answered from another episode, as after a restart or another client's reset.")
        env.reward_range.learn(reading, is_step=True)
        verdict = reading.success(env.options.success_field)
        if verdict is not None:
            self._fixed = verdict
        elif env.reward_range.knows_success:
            self._fixed = bool(self._fixed)
        earlier, self._shown = self._shown, view.fields(reading)
        self._last, self._legal = reading, self._legal_in(reading)
        return Step(
            view.render(reading, self._shown, earlier),
            reading.reward,
            reading.done,
            self._fixed,
            reading.parts,
            reading.measures,
            reading.reason,
            legal=self._legal,
        )

    def simulate(self, action: Action) -> float:
        if not self._env.simulates:
            raise NotImplementedError
        with self._turn:
            return self._link.simulate(self._wire(action)).reward

    def close(self) -> None:
        with self._turn:
            self._over = True
            self._closer()

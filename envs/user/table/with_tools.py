"""A table with tools: the agent calls them until it gives a reply with no call, which is scored as a table's is."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from envs.actions import Action, after_thinking
from envs.attempt import MAX_OBSERVATION_CHARS, clip
from envs.core import Problem, Reply, Session, Split, Step, Understood, session_expert
from envs.errors import BadInput, InvalidAction, unknown
from envs.tool_calls import Call, ToolCalls, signatures, turn_messages, write_calls, write_results
from envs.user import tools
from envs.user.calls import Caller, awaited, valid_text
from envs.user.rows import column_key, nested
from envs.user.table.answers import Completion
from envs.user.table.environment import TableEnvironment, _RowSession
from envs.user.table.sources import Source
from envs.user.table.store import Record
from envs.user.table.toolbox import PythonTools, Toolbox, Toolset
from envs.user.table_spec import TableOptions

_log = logging.getLogger(__name__)

_CALLS_COLUMNS = ("calls", "tool_calls", "expected_calls")
_ALWAYS, _EXAMPLES = 3, 4
_REPLY_TOKENS = 256
_TAG_CHARS = 80
"""Around each of several results: its tags, and the words that say it was cut."""


class _Flaws:
    """What goes wrong with each tool, for the log and the check."""

    def __init__(self) -> None:
        self._notes: dict[tuple[str, str], str] = {}
        self._errors: dict[str, list[str]] = {}
        self._worked: set[str] = set()

    def see(self, name: str, result: tools.ToolResult, room: int, is_demonstrated: bool) -> None:
        said = " ".join(result.text[:200].split())
        if result.is_error and is_demonstrated:
            self._note(name, "error", f"failed on a call that its row demonstrates. Mend the tool or the row. {said}")
        elif result.is_error:
            self._errors[name] = [*self._errors.get(name, ())[-_ALWAYS:], said]
        else:
            self._worked.add(name)
        if result.medium:
            self._note(name, "medium", f"returned {result.medium} data. The agent is told that it cannot be shown.")
        if len(result.text) > room:
            shown = f"The agent is shown the first and last {room // 2:,}. Return less, or raise max_observation_chars."
            self._note(name, "size", f"returned {len(result.text):,} characters. {shown}")

    def notes(self, has_demonstrations: bool) -> list[str]:
        """Random arguments raise many errors, so those tell only where no better calls were made."""
        failing = [
            f"The tool {name} raised an error on every call so far, which the agent is shown. The last: {errors[-1]}"
            for name, errors in list(self._errors.items())
            if len(errors) >= _ALWAYS and name not in self._worked and not has_demonstrations
        ]
        return [*self._notes.values(), *failing]

    def _note(self, name: str, kind: str, what: str) -> None:
        if (name, kind) not in self._notes:
            self._notes[name, kind] = f"The tool {name} {what}"
            _log.warning(self._notes[name, kind])


class ToolTable(TableEnvironment):
    action_format: ToolCalls
    _guesses_classes = False

    def __init__(self, source: Source, options: TableOptions, toolbox: Toolbox) -> None:
        """It closes `toolbox` with itself."""
        self.toolbox, self.metered = toolbox, toolbox.metered
        self.flaws = _Flaws()
        self._calls_column: str | None = None
        self._remarks: list[str] = []
        try:
            super().__init__(source, options)
        except BaseException:
            toolbox.close()
            raise
        self._resources.callback(toolbox.close)
        declared = toolbox.declared
        given = "call_timeout" in options.model_fields_set
        self.call_timeout = options.call_timeout if given else declared.call_timeout

    @property
    def requests(self) -> int:  # type: ignore[override]
        return self.toolbox.requests

    @property
    def overlaps(self) -> bool:
        # An episode that runs out of turns is judged in its own step, and not in a batch.
        is_safe = isinstance(self.toolbox, PythonTools) and self.toolbox.overlap.is_safe
        return self.toolbox.overlaps or bool(self.rewards.judge and is_safe and not self.rewards.has_functions)

    def notes(self) -> list[str]:
        flaws = self.flaws.notes(self._calls_column is not None)
        return [*super().notes(), *self._remarks, *self.toolbox.notes(), *flaws]

    def open(self, problem: Problem) -> ToolSession:
        return ToolSession(self, problem, self._record(problem))

    def open_for(self, prompt: str) -> ToolSession:
        """Tools for a prompt that someone typed. A class gets that example's row, or else the first one's."""
        split: Split = "test" if self.problem_count("test", 0) else "train"
        problems = [self.problem(seed, split) for seed in range(_EXAMPLES)]
        return self.open(
            next((one for one in problems if prompt.startswith(self._record(one).parsed.prompt)), problems[0])
        )

    def prepare(self, moves: Sequence[tuple[Session, Reply]]) -> None:
        super().prepare([(session, reply) for session, reply in moves if self._is_final(reply)])

    def is_batched(self, reply: Reply) -> bool:
        return self._batches and self._is_final(reply)

    def offer(self) -> str:
        withheld = ", ".join(self.toolbox.withheld)
        rest = f" Not offered, because they are not marked read-only: {withheld}." if withheld else ""
        return f"Tools: {signatures(self.toolbox.tools)}.{rest}"

    def understood(self) -> list[Understood]:
        toolbox, options = self.toolbox, self.options
        stated = "max_turns" in toolbox.declared.model_fields_set
        own = {
            "actions": Understood("actions", self.offer(), "given" if options.tool_names else "stated", "tool_names"),
            "turn_limit": Understood("turn_limit", str(self.max_turns), "stated" if stated else "assumed", "max_turns"),
        }
        rows = {row.topic: row for row in super().understood()}
        if self._own_reward:
            value = " + ".join(filter(None, [f"{toolbox.name}'s own reward", str(self.rewards)]))
            own["return"] = replace(rows["return"], value=value, source="stated")
            if not self.rewards.matchers:
                del rows["success"]
        return list((rows | own).values())

    def demonstration(self, record: Record) -> list[list[Call]]:
        """The calls of each turn of a row's demonstration, or InvalidAction."""
        if self._calls_column is None:
            return []
        listed = nested(self._columns.cell(record.row, self._calls_column))
        if not isinstance(listed, list | dict):
            raise InvalidAction("It has no list of calls. Write [] where none is needed.")
        turns = [
            turn if isinstance(turn, list) else [turn] for turn in (listed if isinstance(listed, list) else [listed])
        ]
        plain = [[one.get("function", one) if isinstance(one, dict) else one for one in turn] for turn in turns]
        return [self.action_format.calls_in(self.action_format.validate({"calls": turn})) for turn in plain]

    def _is_final(self, reply: Reply) -> bool:
        with suppress(InvalidAction):
            return not reply.cut_off and "answer" in self.action_format.parse(reply.text)
        return False

    def _arrange(self) -> None:
        super()._arrange()
        toolbox, options = self.toolbox, self.options
        toolbox.require(self._columns.names)
        self._own_reward = toolbox.has_reward
        if not self._own_reward:  # Many classes set `self.reward` only in `reset`.
            record = self._store[int(self._store.rows_in["train"][0])]
            toolset, caller = None, Caller(toolbox.name, None, options.call_timeout)
            try:
                toolset = caller.run("reset", partial(toolbox.open, self.columns_of(record)))
                self._own_reward = tools.has_reward(toolset.instance)
            finally:
                _close(toolset, caller)
        self._guesses_reward = bool(options.answer) or not self._own_reward
        if self._guesses_reward and not (options.rewards or self._columns.has_answers):
            raise BadInput(
                f"Nothing says what a good episode is. {self.name} has no column with a usual name for an answer: name "
                "one with the option answer. Or give a judge, a reward function, or a class of tools with get_reward."
            )

    def columns_of(self, record: Record) -> dict[str, Any]:
        """A row by name. As in TRL it has a `prompt`, whatever that column is called."""
        return {"prompt": record.parsed.messages or record.parsed.prompt, **self._store.cells(record)[1]}

    def _choose_replies(self) -> None:
        super()._choose_replies()
        declared = self.toolbox.declared
        self._answer_format, self.action_format = Completion(), ToolCalls(self.toolbox.tools)
        self._batches, self.simulates = not self.rewards.only_matches, False
        self.max_turns = declared.max_turns
        stated = "reply_tokens" in declared.model_fields_set
        self.reply_tokens = declared.reply_tokens if stated else max(self.reply_tokens, _REPLY_TOKENS)
        if declared.invalid_reward is not None:
            self.invalid_reward = declared.invalid_reward
        # An expert that answers without the calls would teach the model to make its answers up.
        has_expert = self.toolbox.has_expert or self._find_demonstrations()
        majority = {name: script for name, script in self.scripts.items() if name == "majority"}
        self.scripts = ({"expert": session_expert} if has_expert else {}) | majority

    def _find_demonstrations(self) -> bool:
        names, given = {column_key(name): name for name in self._columns.names}, self.options.calls
        if given and column_key(given) not in names:
            raise unknown("column", given, self._columns.names)
        keys = [column_key(given)] if given else _CALLS_COLUMNS
        self._calls_column = next((names[key] for key in keys if key in names), None)
        if self._calls_column is None:
            return False
        turns, longest = 0, self._store.longest_answer
        for record in (self._store[int(index)] for rows in self._store.rows_in.values() for index in rows):
            try:
                shown = self.demonstration(record)
            except InvalidAction as invalid:
                cause = (
                    f"{self.name}, line {record.line}: the column {self._calls_column} is no demonstration. {invalid}"
                )
                if given:
                    raise BadInput(cause) from None
                self._remarks.append(f"{cause} So there is no expert.")
                self._calls_column = None
                return False
            turns, longest = max(turns, len(shown)), max(longest, *map(len, map(write_calls, shown)), 0)
        self.max_turns = max(self.max_turns, turns + 1)
        self.reply_tokens = max(self.reply_tokens, longest // 2)
        if self.rewards.only_matches:
            self.quick_lengths = {0: (turns + 2, 16 + longest // 2)}
        return self._columns.has_answers or not self.rewards.all

    def _usual_instructions(self) -> str:
        if own := inspect.cleandoc(self.toolbox.declared.instructions):
            return own
        if self.tasks_are_answers:
            return f"Use the tools. Then reply with one of these alone: {', '.join(self.tasks)}."
        brief = " Then reply with the answer alone." if self.rewards.matchers and self.rewards.only_matches else ""
        return f"Use the tools that you need.{brief}"


def _close(toolset: Toolset | None, caller: Caller) -> None:
    if toolset:
        with suppress(Exception):  # An episode's result is worth more than its tidying up.
            caller.run("close", toolset.close)
    caller.close()


class ToolSession(_RowSession):
    _env: ToolTable

    def __init__(self, env: ToolTable, problem: Problem, record: Record) -> None:
        super().__init__(env, problem, record)
        self._caller = Caller(env.toolbox.name, problem, env.call_timeout)
        self._toolset: Toolset | None = None
        self._made: list[Call] = []
        self._errors, self._is_last, self._room = 0, False, MAX_OBSERVATION_CHARS
        try:
            self._toolset = self._caller.run("reset", partial(env.toolbox.open, env.columns_of(record)))
        except BaseException:
            self.close()
            raise
        self.instance, self.opening = self._toolset.instance, self._toolset.opening
        self._observation = "\n\n".join(filter(None, [self.start.observation, self.opening]))
        self._is_checked = env.toolbox.declared.reports_fixed or hasattr(self.instance, "fixed")
        self.start = replace(self.start, observation=self._observation, fixed=self._fixed_so_far)

    @property
    def _fixed_so_far(self) -> bool | None:
        return False if self._env.rewards.matchers or self._is_checked else None

    def keep_within(self, turns_left: int, observation_chars: int) -> None:
        self._is_last, self._room = turns_left == 1, observation_chars

    def step(self, action: Action) -> Step:
        if not (calls := self._env.action_format.calls_in(action)):
            answer = self._env.action_format.render(action)
            whole = self.reply and after_thinking(self.reply.text).strip() == answer
            return self._scored(self.reply.text if self.reply and whole else answer)
        observation = self.call(calls)
        if (done := tools.is_done(self.instance)) or self._is_last:
            return replace(self._scored(""), observation=observation, reason=None if done else "out_of_turns")
        return Step(observation, fixed=self._fixed_so_far, measures=self._measures)

    def call(self, calls: Sequence[Call]) -> str:
        """Makes the calls in order, and gives their results as an observation."""
        assert self._toolset is not None
        room, texts = max(self._room // len(calls) - _TAG_CHARS, 1), []
        for call in calls:
            result = self._caller.run(call["name"], partial(self._toolset.call, call), call)
            is_demonstrated = result.is_error and any(call in turn for turn in self._env.demonstration(self.record))
            self._env.flaws.see(call["name"], result, room, is_demonstrated)
            self._errors += result.is_error
            texts.append(clip(result.text, room))
        self._made += calls
        self._observation = write_results(texts)
        self.exchange += turn_messages(write_calls(calls), self._observation, len(self.exchange))
        return self._observation

    def advice(self) -> str:
        if self._env.toolbox.has_expert:
            return self._caller.run("expert", self._own_advice)
        wanted: list[Call] = []
        for turn in self._env.demonstration(self.record):
            wanted += turn
            if missing := [call for call in turn if self._made.count(call) < wanted.count(call)]:
                return write_calls(missing)
        return super().advice() if self.record.parsed.answers else "Done."

    def close(self) -> None:
        toolset, self._toolset = self._toolset, None
        _close(toolset, self._caller)

    @property
    def _measures(self) -> Mapping[str, float]:
        return {"tool_calls": len(self._made), "tool_errors": self._errors}

    def _own_advice(self) -> str:
        expert = self.instance.expert
        action = awaited(expert(self._observation) if inspect.signature(expert).parameters else expert())
        return valid_text(tools.expert_reply(self._env.action_format, action))

    def _scored(self, answer: str) -> Step:
        step = super().step(answer)
        step = replace(step, measures={**self._measures, **step.measures})
        if step.unscored or self.instance is None:
            return step
        own = self._caller.run("get_reward", partial(tools.score_of, self.instance))
        verdicts = [fixed for fixed in (step.fixed, own.get("fixed")) if fixed is not None]
        fixed = all(verdicts) if verdicts else self._fixed_so_far
        if not self._env._own_reward:
            return replace(step, fixed=fixed)
        parts = {**step.parts, **(own["parts"] or {self._env.toolbox.name: own["reward"]})}
        said = step.observation if fixed is step.fixed else "Right." if fixed else "Wrong."
        return Step(said, step.reward + own["reward"], True, fixed, parts, {**step.measures, **own["measures"]})

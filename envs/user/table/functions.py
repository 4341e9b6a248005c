"""A user's reward functions, called as TRL's GRPOTrainer calls them."""

from __future__ import annotations

import asyncio
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from envs.core import Problem, Reply, key_of
from envs.errors import BadInput, CallFailed, CallTimedOut, unknown
from envs.user.calls import Caller, WrongShape, awaited, finite_number, loading, reward_number
from envs.user.rows import column_key
from envs.user.source import UserSource, read_sources, split_spec
from envs.user.table.store import Record, cell_as

_GIVEN = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")


class Scores(NamedTuple):
    rewards: list[float | None]
    """One for each function. None where it has no opinion."""
    measures: dict[str, float]


class _Form(NamedTuple):
    chat: bool
    """Whether prompts and completions are lists of messages, and not text."""
    typed: bool
    """Whether a CSV's numbers are numbers, as the `datasets` library reads them, and not text."""


class RewardFunctions:
    def __init__(self, specs: Sequence[str], timeout: float) -> None:
        self._timeout = timeout
        self._modules: dict[Path, Any] = {}
        self._sources: list[UserSource] = []
        self._columns: Sequence[str] = ()
        self._cell_types: Mapping[str, tuple[type, ...]] = {}
        self._forms: list[_Form] = []
        try:
            self.by_spec = {spec: self._find(spec) for spec in specs}
        except BaseException:
            self.close()
            raise
        self._functions = [function for functions in self.by_spec.values() for function in functions]
        names = [_name_of(function) for function in self._functions]
        self.names = [f"{name}_{index + 1}" if names.count(name) > 1 else name for index, name in enumerate(names)]

    def close(self) -> None:
        for source in self._sources:
            source.close()

    def fit(self, record: Record, columns: Sequence[str], cell_types: Mapping[str, tuple[type, ...]]) -> None:
        """Tries each function on one row, to find the form that it was written for.

        A training script often turns text into messages before TRL sees it, so its function may expect either.
        """
        self._columns, self._cell_types = columns, cell_types
        chat = record.parsed.messages is not None
        forms = [
            _Form(as_chat, typed) for typed in (True, False)[: 1 + bool(cell_types)] for as_chat in (chat, not chat)
        ]
        moves = [(record, Reply(next(iter(record.parsed.answers), "0")))]
        for name, function in zip(self.names, self._functions, strict=True):
            self._check_signature(name, function)
            self._forms.append(next((form for form in forms if self._accepts(name, function, form, moves)), forms[0]))

    def score(self, moves: Sequence[tuple[Record, Reply]], problem: Problem | None = None) -> list[Scores]:
        """Each function is called once, with all of `moves`. The async ones run together."""
        measures: dict[str, float] = {}
        caller = Caller("The reward function", problem, self._timeout)

        def call_all() -> list[list[float | None]]:
            outputs = [
                function(**self._arguments(function, form, moves, measures))
                for function, form in zip(self._functions, self._forms, strict=True)
            ]
            if any(map(inspect.isawaitable, outputs)):
                outputs = awaited(_gathered(outputs))
            return [_checked(name, output, moves) for name, output in zip(self.names, outputs, strict=True)]

        try:
            by_function = caller.run("", call_all)
        finally:
            caller.close()
        return [Scores(list(rewards), measures) for rewards in zip(*by_function, strict=True)]

    def _find(self, spec: str) -> list[Callable[..., Any]]:
        path, name = split_spec(spec)
        if path not in self._modules:
            read_sources(path)
            self._sources.append(source := UserSource(path))
            with loading(str(path)):
                self._modules[path] = source.run()
        members = vars(module := self._modules[path])
        rewards = [
            key
            for key, value in members.items()
            if inspect.isfunction(value) and key[0] != "_" and "completions" in inspect.signature(value).parameters
        ]
        if name and name not in members:
            raise unknown(f"function in {path.name},", name, rewards)
        own = [members[key] for key in rewards if members[key].__module__ == module.__name__]
        found = members[name] if name else own
        found = list(found) if isinstance(found, list | tuple) else [found]
        if not found or not all(callable(function) and not inspect.isclass(function) for function in found):
            raise BadInput(
                f"{spec} is not a reward function, or a list of them. Write one as def reward(completions, **columns)."
            )
        return found

    def _check_signature(self, name: str, function: Callable[..., Any]) -> None:
        known = {*_GIVEN, *map(column_key, self._columns)}
        for parameter in inspect.signature(function).parameters.values():
            needed = parameter.default is parameter.empty and parameter.kind not in (
                parameter.VAR_KEYWORD,
                parameter.VAR_POSITIONAL,
            )
            if needed and column_key(parameter.name) not in known:
                raise BadInput(
                    f"The reward function {name} needs {parameter.name!r}, which is not a column. It is given lists, "
                    f"by name: prompts, completions, completion_ids, {', '.join(self._columns)}. Rename the argument "
                    "or the column."
                )

    def _accepts(
        self, name: str, function: Callable[..., Any], form: _Form, moves: Sequence[tuple[Record, Reply]]
    ) -> bool:
        try:
            Caller(name, None, self._timeout).run(
                "", lambda: awaited(function(**self._arguments(function, form, moves, {})))
            )
        except CallTimedOut:
            raise
        except CallFailed:
            return False
        return True

    def _arguments(
        self,
        function: Callable[..., Any],
        form: _Form,
        moves: Sequence[tuple[Record, Reply]],
        measures: dict[str, float],
    ) -> dict[str, Any]:
        cells = {name: [self._cell(record, name, form) for record, _ in moves] for name in self._columns}
        keyed = {column_key(name): values for name, values in cells.items()}
        given = (
            keyed
            | cells
            | {
                "prompts": [_prompt(record, form.chat) for record, _ in moves],
                "completions": [
                    [{"role": "assistant", "content": reply.text}] if form.chat else reply.text for _, reply in moves
                ],
                "completion_ids": [_token_ids(reply) for _, reply in moves],
                "trainer_state": None,
                "log_extra": lambda column, values: None,
                "log_metric": lambda name, value: measures.update({str(name): finite_number(name, value)}),
            }
        )
        parameters = inspect.signature(function).parameters
        given |= {
            name: keyed[column_key(name)] for name in parameters.keys() - given.keys() if column_key(name) in keyed
        }
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        return given if takes_all else {name: value for name, value in given.items() if name in parameters}

    def _cell(self, record: Record, name: str, form: _Form) -> Any:
        value = record.row.get(name)
        if not form.typed or name not in self._cell_types:
            return value
        kinds = self._cell_types[name]
        return None if not value else cell_as(kinds[0], value) if kinds else value


def _name_of(function: Any) -> str:
    inner = getattr(function, "func", function)  # A partial has no name of its own.
    return getattr(inner, "__name__", type(inner).__name__)


def _prompt(record: Record, chat: bool) -> Any:
    system, prompt, _, messages = record.parsed
    if not chat:
        return prompt
    return messages or [
        *([{"role": "system", "content": system}] if system else []),
        {"role": "user", "content": prompt},
    ]


def _token_ids(reply: Reply) -> list[int]:
    """The model's own tokens. An agent that has none gets a number for each word and mark, so that lengths compare."""
    if reply.tokens and reply.tokens.choices:
        return list(reply.tokens.ids[reply.tokens.choices[0].position :])
    return [key_of(piece) % 30_000 for piece in re.findall(r"\w+|\S", reply.text)]


async def _gathered(outputs: Sequence[Any]) -> list[Any]:
    async def result(output: Any) -> Any:
        return await output if inspect.isawaitable(output) else output

    return await asyncio.gather(*map(result, outputs))


def _checked(name: str, output: Any, moves: Sequence[tuple[Record, Reply]]) -> list[float | None]:
    rewards = output.tolist() if hasattr(output, "tolist") else output
    if not isinstance(rewards, list | tuple) or len(rewards) != len(moves):
        raise WrongShape(
            f"{name} returned {output!r:.200}, but must return a list with one number for each of the {len(moves)} "
            "completions."
        )
    return [
        None if reward is None else _number(name, reward, *move) for reward, move in zip(rewards, moves, strict=True)
    ]


def _number(name: str, reward: Any, record: Record, reply: Reply) -> float:
    """TRL takes NaN for None. But NaN is mostly an accident of wrong answers, which would then count in no score."""
    try:
        return reward_number(reward, f"reward from {name}")
    except WrongShape as wrong:
        raise WrongShape(
            f"{wrong}\nThat was for the row on line {record.line}, {record.parsed.prompt!r:.200}, and the reply "
            f"{reply.text!r:.200}. Give a wrong answer a low number. Return None only where {name} does not apply."
        ) from None

"""A user's own environment: any class with `reset` and `step`, from a file or an installed package."""

from __future__ import annotations

import ast
import copy
import inspect
import itertools
import json
import math
import random
import re
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator

from envs.actions import Action, JsonAction, TaggedText
from envs.core import Environment, Problem, Session, Step, Transcript
from envs.errors import BadInput, EnvironmentCrash, GymdeckError, InvalidAction, unknown
from envs.user import source as user_source
from envs.user.calls import loading
from envs.user.source import OUR_PACKAGES, UserSource, hash_of, nodes_of, read_sources, sources_of, split_spec

_STEP_SHAPE = 'a dict such as {"observation": "...", "reward": 0.0, "done": False}'
# Where `reset` takes no split, each split gets seeds of its own, all below 2**32 as NumPy requires.
_SEEDS = {"train": range(2**31), "validation": range(2**31, 3 * 2**30), "test": range(3 * 2**30, 2**32)}


def source_hash(spec: str) -> str:
    """A hash of the file in `spec` and the files beside it that it imports. Nothing is run."""
    return hash_of(read_sources(split_spec(spec)[0]))


def load_file(spec: str, options: Mapping[str, Any]) -> UserEnvironment:
    path, name = split_spec(spec)
    sources, source = read_sources(path), UserSource(path)
    try:
        with loading(str(path)):
            module = source.run()
        return UserEnvironment(_class_in(module, path, name), options, sources, source.close)
    except BaseException:
        source.close()
        raise


def load_class(kind: Any, options: Mapping[str, Any]) -> UserEnvironment:
    """A class that is already imported, such as a plugin's."""
    sources: Mapping[Path, bytes] = {}
    with suppress(TypeError, OSError):
        sources = sources_of(Path(inspect.getfile(kind)))
    return UserEnvironment(kind, options, sources)


def _class_in(module: Any, path: Path, name: str) -> type:
    classes = {key: value for key, value in vars(module).items() if inspect.isclass(value)}
    if name in classes:
        return classes[name]
    playable = [key for key, kind in classes.items() if hasattr(kind, "reset") and hasattr(kind, "step")]
    if name:
        raise unknown(f"class in {path.name},", name, playable or classes)
    if len(playable) != 1:
        raise BadInput(f"Name the class, as {path.name}:Class. With reset and step: {', '.join(playable) or 'none'}.")
    return classes[playable[0]]


def _traceback(error: BaseException) -> str:
    """Python's own report, without our frames, and with the cause of a clash of package names."""
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if frame.filename not in (__file__, user_source.__file__)]
    report.stack[:] = [frame for frame in report.stack if Path(frame.filename).name != "contextlib.py"]
    text = re.sub(r"_gymdeck_user_\w+\.", "", "".join(report.format()).strip())
    package = re.sub(r"^_gymdeck_user_\w+\.", "", error.name or "") if isinstance(error, ImportError) else ""
    if (top := package.partition(".")[0]) in OUR_PACKAGES:
        text += (
            f"\nThe name {top!r} clashes: Gymdeck has a package of its own called that, and only one can be imported. "
            f"Rename yours, or import the files beside this one by their own names, without '{top}.'."
        )
    return text


def _listed(value: Any) -> Any:
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else value


class _Declared(BaseModel):
    """The optional attributes of a user's class."""

    model_config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)

    instructions: str = ""
    action_schema: dict[str, Any] | None = None
    tasks: Annotated[tuple[str, ...], BeforeValidator(_listed)] = Field(Environment.tasks, min_length=1)
    levels: Annotated[tuple[int, ...], BeforeValidator(_listed)] = Field(Environment.levels, min_length=1)
    max_turns: int = Field(Environment.max_turns, ge=1)
    reply_tokens: int = Field(Environment.reply_tokens, ge=1)
    invalid_reward: float = Environment.invalid_reward
    returns: Literal["sum", "last"] = "sum"

    @field_validator("action_schema", mode="before")
    @classmethod
    def _is_schema_of_object(cls, schema: Any) -> Any:
        from jsonschema import Draft202012Validator, SchemaError
        from referencing import Registry
        from referencing.exceptions import Unresolvable
        from referencing.jsonschema import DRAFT202012

        if hasattr(schema, "model_json_schema"):
            schema = schema.model_json_schema()
        try:
            Draft202012Validator.check_schema(schema)
        except SchemaError as error:
            raise ValueError(f"it is not a JSON schema: {error.message}") from None
        if not isinstance(schema, dict) or schema.get("type", "object") != "object":
            raise ValueError("it must describe a JSON object; leave it out for a text action")
        resolver = Registry().resolver_with_root(DRAFT202012.create_resource(schema))
        for reference in re.findall(r'"\$ref": "([^"]*)"', json.dumps(schema, ensure_ascii=False, default=str)):
            try:
                resolver.lookup(reference)
            except Unresolvable:
                raise ValueError(f"its reference {reference!r} points to nothing in it") from None
        return schema


class _Start(str):
    """A first observation that knows its session.

    A script is given only the transcript, but a user's `expert` is a method that may read its instance's state.
    """

    session: int


class UserEnvironment(Environment):
    """Adapts a user's class. `options` are its constructor's arguments, and each episode gets a fresh instance."""

    def __init__(
        self,
        kind: Any,
        options: Mapping[str, Any],
        sources: Mapping[Path, bytes],
        unload: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__()
        self.name = getattr(kind, "__name__", str(kind))
        self.source_hash = hash_of(sources)
        self._kind, self._arguments, self._unload = kind, dict(options), unload
        self._open: dict[int, _UserSession] = {}
        self._numbers = itertools.count()
        self._resetting = threading.Lock()  # many a reset seeds the global `random`, then draws from it
        self._check_shape()
        declared = self._declared()

        self.summary = (kind.__doc__ or "").strip().partition("\n")[0]
        self.instructions = inspect.cleandoc(declared.instructions)
        schema = declared.action_schema
        self.action_format = TaggedText("action", "action", plain=True) if schema is None else JsonAction(schema)
        self.tasks, self.levels = declared.tasks, declared.levels
        self.max_turns, self.reply_tokens = declared.max_turns, declared.reply_tokens
        self.invalid_reward, self.returns = declared.invalid_reward, declared.returns
        self.simulates = callable(getattr(kind, "simulate", None))
        self.scripts = {"expert": self._expert} if callable(getattr(kind, "expert", None)) else {}
        # Many classes say `fixed` only on success. Were their failures unknown, the fix rate would always be 100%.
        self._reports_fixed = any(_names_fixed(kind, source) for source in sources.values())
        if "split" not in inspect.signature(kind.reset).parameters:
            self.caveats = (
                f"{self.name}.reset takes no split, so test problems differ from training ones by their seed alone.",
            )

    @cached_property
    def repeatable(self) -> bool:  # type: ignore[override]
        return all(self.examples(3) == first for first in [self.examples(3)] * 2)

    def open(self, problem: Problem) -> Session:
        return _UserSession(self, problem)

    def close(self) -> None:
        self._unload()

    def _instance(self) -> Any:
        return self._kind(**copy.deepcopy(self._arguments))

    def _check_shape(self) -> None:
        if missing := [name for name in ("reset", "step") if not callable(getattr(self._kind, name, None))]:
            raise BadInput(
                f"{self.name} has no {' or '.join(missing)} method. "
                "An environment needs reset(self, seed) and step(self, action)."
            )
        for name in ("reset", "step"):
            if inspect.iscoroutinefunction(getattr(self._kind, name)):
                raise BadInput(f"{self.name}.{name} is async. Make it a plain method; it may call asyncio.run.")
        signature = inspect.signature(self._kind)
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
            for key in self._arguments.keys() - signature.parameters.keys():
                raise unknown("environment option", key, signature.parameters)
        try:
            signature.bind(**self._arguments)
        except TypeError as error:
            raise BadInput(f"{self.name} cannot be created: {error}. Give it as --env-option KEY=VALUE.") from None

    def _declared(self) -> _Declared:
        with loading(self.name):
            instance = self._instance()
            try:
                found = {name: getattr(instance, name, None) for name in _Declared.model_fields}
                found = {name: value() if inspect.isroutine(value) else value for name, value in found.items()}
            finally:
                _close(instance)
        try:
            return _Declared.model_validate({name: value for name, value in found.items() if value is not None})
        except ValidationError as invalid:
            causes = "; ".join(f"{self.name}.{error['loc'][0]}: {error['msg']}" for error in invalid.errors())
            raise BadInput(f"Bad attribute. {causes}.") from None

    def _expert(self, transcript: Transcript, rng: random.Random) -> str:
        start = transcript.observations[0]
        if isinstance(start, _Start):
            session = self._open.get(start.session)
        else:  # It was clipped, and so is a plain string again: go by what is left of it.
            head, tail = re.split(r"\n\[\.\.\. \d+ characters cut \.\.\.\]\n|\Z", start, maxsplit=1)
            starts = ((one, one.start.observation) for one in list(self._open.values()))
            session = next((one for one, text in starts if text.startswith(head) and text.endswith(tail)), None)
        if session is None:
            raise GymdeckError(f"The expert of {self.name} can only advise on an episode that is still open.")
        return session.advice()


class _UserSession(Session):
    def __init__(self, env: UserEnvironment, problem: Problem) -> None:
        self._env, self._problem, self._number = env, problem, next(env._numbers)
        self._instance: Any = None
        self._fixed: bool | None = False if env._reports_fixed else None
        try:
            with env._resetting, self._running("reset"):
                self._instance = env._instance()
                self._observation = self._reset()
                text, fields = _shown(self._observation)
        except BaseException:
            self.close()
            raise
        start = _Start(text)
        start.session = self._number
        self.start = Step(start, fixed=self._fixed, fields=fields)
        env._open[self._number] = self

    def step(self, action: Action) -> Step:
        with self._running("step", action):
            result = self._instance.step(action)
            if not isinstance(result, Mapping) or not {"observation", "reward", "done"} <= result.keys():
                raise _WrongShape(f"It returned {result!r:.200}, but must return {_STEP_SHAPE}.")
            self._observation = result["observation"]
            fixed = result.get("fixed", self._fixed)
            self._fixed = None if fixed is None else bool(fixed)
            text, fields = _shown(self._observation)
            return Step(
                text,
                _number("reward", result["reward"]),
                bool(result["done"]),
                self._fixed,
                _figures("parts", result),
                _figures("measures", result),
                str(result["reason"]) if result.get("reason") else None,
                fields,
            )

    def simulate(self, action: Action) -> float:
        with self._running("simulate", action):
            result = self._instance.simulate(action)
            return _number("reward", result.get("reward") if isinstance(result, Mapping) else result)

    def advice(self) -> str:
        """The expert's action, written as a reply."""
        action_format = self._env.action_format
        with self._running("expert"):
            expert = self._instance.expert
            action = expert(self._observation) if inspect.signature(expert).parameters else expert()
            if action is None:
                raise _WrongShape("It returned None, but must return an action.")
            written = isinstance(action, str) and (action_format.schema is not None or action_format.complete(action))
            return action if written else action_format.render(action)

    def close(self) -> None:
        self._env._open.pop(self._number, None)
        instance, self._instance = self._instance, None
        _close(instance)

    def _reset(self) -> Any:
        problem, names = self._problem, inspect.signature(self._instance.reset).parameters
        seeds = range(2**32) if "split" in names else _SEEDS[problem.split]
        given = {"seed": seeds[problem.seed % len(seeds)], "task": problem.task, "level": problem.level}
        given["split"] = problem.split
        first = next(iter(names.values()), None)
        arguments = {name: value for name, value in given.items() if name in names}
        if first is not None and first.kind is first.VAR_KEYWORD:
            arguments["seed"] = given["seed"]
        by_position = first is not None and "seed" not in arguments and first.name not in given
        result = self._instance.reset(*([given["seed"]] if by_position else []), **arguments)
        if result is None:
            raise _WrongShape("It returned None, but must return the first observation, as text or a dict.")
        wrapped = isinstance(result, Mapping) and result.keys() - {"reward", "done", "fixed"} == {"observation"}
        return result["observation"] if wrapped else result

    @contextmanager
    def _running(self, method: str, action: Action | None = None) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            # By name, so that a file can refuse an action with a class of its own and import nothing from us.
            if action is not None and any(kind.__name__ == "InvalidAction" for kind in type(error).__mro__):
                raise InvalidAction(str(error) or "That action was refused.") from None
            lines = [f"{self._env.name}.{method} failed.", f"Problem: {self._problem}"]
            lines += [] if action is None else [f"Action: {action!r:.500}"]
            lines += [str(error) if isinstance(error, _WrongShape) else _traceback(error)]
            raise EnvironmentCrash("\n".join(lines)) from None


class _WrongShape(Exception):
    """A method returned something unusable. Its traceback would show only our code."""


def _close(instance: Any) -> None:
    if callable(getattr(instance, "close", None)):
        with suppress(Exception):  # an episode's result is worth more than its tidying up
            instance.close()


def _names_fixed(kind: Any, source: bytes) -> bool:
    """Whether `source` has the key `fixed` anywhere but in some other environment's class."""
    nodes, lineage = list(nodes_of(source)), {base.__name__ for base in getattr(kind, "__mro__", ())}
    classes = [node for node in nodes if isinstance(node, ast.ClassDef) and node.name not in lineage]
    others = [node for node in classes if {"reset", "step"} <= {getattr(item, "name", "") for item in node.body}]
    return any(
        (isinstance(node, ast.Constant) and node.value == "fixed")
        or (isinstance(node, ast.keyword) and node.arg == "fixed")
        for node in set(nodes) - {inner for other in others for inner in ast.walk(other)}
    )


def _shown(observation: Any) -> tuple[str, dict[str, Any]]:
    """An observation as text for the agent, and as JSON fields."""
    if observation is None or isinstance(observation, str):
        return observation or "", {}
    text = json.dumps(observation, ensure_ascii=False, default=_plain)
    return text, json.loads(text, parse_constant=str) if isinstance(observation, Mapping) else {}


def _plain(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)  # hash order differs between processes
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _number(what: str, value: Any) -> float:
    if not hasattr(value, "__float__") or not math.isfinite(value):
        raise _WrongShape(f"Its {what} is {value!r:.200}, but must be a finite number.")
    return float(value)


def _figures(key: str, result: Mapping[str, Any]) -> dict[str, float]:
    figures = result.get(key) or {}
    if not isinstance(figures, Mapping):
        raise _WrongShape(f"Its {key} is {figures!r:.200}, but must be a dict of names and numbers.")
    return {str(name): _number(f"{key}[{name!r}]", value) for name, value in figures.items()}

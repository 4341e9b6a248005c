"""Where a table's tools come from. This has the vocabulary, and tools in Python. `mcp_tools` has a server's."""

from __future__ import annotations

import copy
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from envs.errors import BadInput, unknown
from envs.tool_calls import Call, Tool
from envs.user import results
from envs.user.calls import awaited, loading
from envs.user.classes import Declared, declared_by
from envs.user.overlap import Overlap
from envs.user.rows import column_key
from envs.user.source import UserSource, read_sources, split_spec
from envs.user.table_spec import EXAMPLE, EXAMPLE_FOLDER
from envs.user.tools import Signatures, ToolResult, has_reward, tool_names

_BESIDE_COLUMNS = ("prompt",)
_NO_TOOLS = ("main", "serve")


class Toolset(ABC):
    """One episode's use of the tools. All its calls are made on one thread, under a time limit."""

    instance: Any = None
    opening = ""
    """What to add to the row's prompt."""

    @abstractmethod
    def call(self, call: Call) -> ToolResult: ...

    def close(self) -> None:  # noqa: B027 - plain functions hold nothing
        pass


class Toolbox(ABC):
    name: str
    tools: list[Tool]
    withheld: Sequence[str] = ()
    """A server's tools that are not offered, because it does not mark them read-only."""
    declared = Declared.model_validate({})
    has_reward = has_expert = metered = False
    requests = 0

    @abstractmethod
    def open(self, columns: Mapping[str, Any]) -> Toolset: ...

    @property
    @abstractmethod
    def overlaps(self) -> bool: ...

    def require(self, columns: Sequence[str]) -> None:  # noqa: B027 - only a class reads the row
        """BadInput unless rows with these columns can start an episode."""

    def notes(self) -> list[str]:
        return []

    def close(self) -> None:  # noqa: B027
        pass


def chosen(names: Sequence[str], wanted: Sequence[str]) -> list[str]:
    for name in wanted:
        if name not in names:
            raise unknown("tool", name, names)
    return [name for name in names if not wanted or name in wanted]


def load_file(spec: str, wanted: Sequence[str]) -> Toolbox:
    """`file.py` is its one class with a `reset`, or else its public functions. `file.py:Name` is a class or a list."""
    path, name = split_spec(f"{EXAMPLE_FOLDER}/tools.py" if spec == EXAMPLE else spec)
    read_sources(path)
    source = UserSource(path)
    try:
        with loading(str(path)):
            return PythonTools(_tools_in(source.run(), path, name), wanted, path, source.close)
    except BaseException:
        source.close()
        raise


def _tools_in(module: Any, path: Path, name: str) -> Any:
    members = {key: value for key, value in vars(module).items() if callable(value) and key[0] != "_"}
    if name and name not in vars(module):
        raise unknown(f"class or function in {path.name},", name, members)
    if name:
        return getattr(module, name)
    listed = getattr(module, "__all__", None)
    own = {
        key: value
        for key, value in members.items()
        if (key in listed if listed else getattr(value, "__module__", None) == module.__name__)
    }
    classes = [key for key, value in own.items() if inspect.isclass(value) and tool_names(value, Declared.model_fields)]
    functions = {
        key: value
        for key, value in own.items()
        if inspect.isfunction(inspect.unwrap(value))
        and key not in _NO_TOOLS
        and not inspect.signature(value).parameters.keys() & {"completions", "completion", "solution_str"}
    }
    classes = [key for key in classes if hasattr(own[key], "reset")] or ([] if functions else classes)
    if len(classes) > 1:
        raise BadInput(f"Name the class of tools, as {path.name}:Class. It has: {', '.join(classes)}.")
    return own[classes[0]] if classes else functions


class PythonTools(Toolbox):
    """`found` is a class, which each episode gets a fresh instance of, or functions, which all episodes share."""

    def __init__(
        self,
        found: Any,
        wanted: Sequence[str] = (),
        path: Path | None = None,
        unload: Callable[[], None] = lambda: None,
    ) -> None:
        self._kind: Any = found if inspect.isclass(found) else None
        self.name, self._unload = self._kind.__name__ if self._kind else path.name if path else "The tools", unload
        if self._kind:
            functions = self._read_class()
        else:
            listed = found if isinstance(found, list | tuple) else [found]
            functions = found if isinstance(found, dict) else {getattr(one, "__name__", ""): one for one in listed}
        if not functions or not all(name and callable(one) for name, one in functions.items()):
            raise BadInput(f"{self.name} has no tools. Write each as a public function, or as a method of one class.")
        self.functions = {name: functions[name] for name in chosen(list(functions), wanted)}
        self.signatures = Signatures(self.functions)
        self.tools = self.signatures.tools
        words = {getattr(one, "concurrent", None) for one in self.functions.values()} - {None}
        is_async = all(map(inspect.iscoroutinefunction, self.functions.values()))
        self.overlap = Overlap(path, all(words) if words else None, is_async).for_episodes()
        if self._kind:
            self.overlap = Overlap.of_class(self._kind, self.declared.concurrent)

    @property
    def overlaps(self) -> bool:
        return self.overlap.pays

    def notes(self) -> list[str]:
        name = self.name if self._kind else next(iter(self.functions))
        return list(filter(None, [self.overlap.note(name)]))

    def require(self, columns: Sequence[str]) -> None:
        known = {*map(column_key, columns), *_BESIDE_COLUMNS}
        for name, one in self._reset_parameters().items():
            if one.default is one.empty and one.kind is not one.VAR_KEYWORD and column_key(name) not in known:
                raise BadInput(
                    f"{self.name}.reset needs {name!r}, which is not a column. It is given a row by name: "
                    f"{', '.join(columns)}. Rename the argument or the column."
                )

    def open(self, columns: Mapping[str, Any]) -> Toolset:
        toolset = _PythonToolset(self, self._kind() if self._kind else None)
        if hasattr(toolset.instance, "reset"):
            parameters, keyed = self._reset_parameters(), {column_key(name): value for name, value in columns.items()}
            names = [name for name, one in parameters.items() if one.kind is not one.VAR_KEYWORD]
            named = {name: keyed[column_key(name)] for name in names if column_key(name) in keyed}
            takes_all = len(names) < len(parameters)
            said = awaited(toolset.instance.reset(**copy.deepcopy({**columns, **named} if takes_all else named)))
            toolset.opening = results.shown(said)[0]
        return toolset

    def close(self) -> None:
        self._unload()

    def _reset_parameters(self) -> dict[str, inspect.Parameter]:
        if not hasattr(self._kind, "reset"):
            return {}
        parameters = list(inspect.signature(self._kind.reset).parameters.values())[1:]
        return {one.name: one for one in parameters if one.kind is not one.VAR_POSITIONAL}

    def _read_class(self) -> dict[str, Any]:
        if hasattr(self._kind, "step") and hasattr(self._kind, "reset") and not hasattr(self._kind, "get_reward"):
            raise BadInput(f"{self.name} has reset and step, so it is an environment. Give it as ENV, with no table.")
        instance = self._kind()
        try:
            self.declared = declared_by(self.name, instance)
            self.has_reward, self.has_expert = has_reward(instance), callable(getattr(instance, "expert", None))
            return {name: getattr(instance, name) for name in tool_names(self._kind, Declared.model_fields)}
        finally:
            with suppress(Exception):
                _PythonToolset(self, instance).close()


class _PythonToolset(Toolset):
    def __init__(self, toolbox: PythonTools, instance: Any) -> None:
        self._toolbox, self.instance = toolbox, instance

    def call(self, call: Call) -> ToolResult:
        toolbox, name = self._toolbox, call["name"]
        function = toolbox.functions[name] if self.instance is None else getattr(self.instance, name)
        with toolbox.overlap.timed():
            return toolbox.signatures.play(function, call)

    def close(self) -> None:
        if callable(getattr(self.instance, "close", None)):
            awaited(self.instance.close())

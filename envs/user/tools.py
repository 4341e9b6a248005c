"""A class written for TRL's `environment_factory`. It has no `step`: its public methods are the agent's tools."""

from __future__ import annotations

import inspect
import json
from collections.abc import Collection, Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model

from envs.actions import JsonAction
from envs.errors import InvalidAction
from envs.user.calls import WrongShape, awaited
from envs.user.schemas import closed

FINISH = "finish"
"""In TRL an episode ends when the model calls no tool. Here every reply is a call, so ending is a tool too."""
_HOOKS = ("reset", "get_reward", "close", "expert", "simulate")
_NAME_KEYS = ("name", "tool", "tool_name")


def tool_names(kind: type, attributes: Collection[str]) -> list[str]:
    methods = (name for name, _ in inspect.getmembers(kind, inspect.isfunction))
    return [name for name in methods if not name.startswith("_") and name not in (*_HOOKS, *attributes)]


class ToolCall(JsonAction):
    """`{"name": ..., "arguments": {...}}`, as chat models write a call. Arguments may also stand beside the name."""

    def __init__(self, schema: dict[str, Any], hint: str, only_tool: str | None) -> None:
        super().__init__(schema, hint)
        self._only_tool = only_tool

    def validate(self, action: Any) -> dict[str, Any]:
        if isinstance(action, dict) and action.keys() != {"name", "arguments"}:
            key = next((key for key in _NAME_KEYS if key in action), None)
            rest = {name: value for name, value in action.items() if name != key}
            arguments = rest["arguments"] if rest.keys() == {"arguments"} else rest
            if name := action[key] if key else rest and self._only_tool:
                action = {"name": name, "arguments": arguments}
        return super().validate(action)


class Tools:
    """The tools of a class, read from one instance, and the way to play a call on any other."""

    def __init__(self, instance: Any, names: list[str]) -> None:
        self._models = {name: _arguments_model(name, getattr(instance, name)) for name in names}
        self._finish = FINISH if FINISH not in names else "end_episode"
        schemas = {name: model.model_json_schema(by_alias=True) for name, model in self._models.items()}
        shared = {key: value for schema in schemas.values() for key, value in schema.pop("$defs", {}).items()}
        lines = [_described(name, schemas[name], getattr(instance, name)) for name in names]
        schemas[self._finish] = {"type": "object", "properties": {}, "additionalProperties": False}
        branches = [
            {
                "type": "object",
                "properties": {"name": {"const": name}, "arguments": schema},
                "required": ["name", "arguments"],
            }
            for name, schema in schemas.items()
        ]
        hint = '{"name": TOOL, "arguments": {...}}. The tools:\n' + "\n".join(
            [*lines, f"{self._finish}(): End the episode."]
        )
        hint += f"\nTypes: {json.dumps(shared)}" if shared else ""
        schema = closed({"anyOf": branches} | ({"$defs": shared} if shared else {}))
        self.format = ToolCall(schema, hint, names[0] if len(names) == 1 else None)

    def play(self, instance: Any, action: Mapping[str, Any]) -> dict[str, Any]:
        """The call's result as Gymdeck's dict. Its reward is the score so far."""
        name, observation = action["name"], "Finished."
        if name != self._finish:
            try:
                parsed = self._models[name].model_validate(action["arguments"])
            except ValidationError as invalid:
                raise refusal(invalid) from None
            fields = type(parsed).model_fields
            arguments = {str(fields[key].alias): getattr(parsed, key) for key in parsed.model_fields_set}
            try:
                observation = awaited(getattr(instance, name)(**arguments))
            except Exception as error:  # Such a class raises to tell the agent something, and TRL passes that on.
                observation = f"Error: {error}"
        if not hasattr(instance, "get_reward") and not hasattr(instance, "reward"):
            raise WrongShape("It has no reward. Keep the score so far in self.reward, or define get_reward(self).")
        reward = awaited(instance.get_reward()) if hasattr(instance, "get_reward") else instance.reward
        done = name == self._finish or getattr(instance, "done", False) is True
        stated = {"fixed": instance.fixed} if isinstance(getattr(instance, "fixed", None), bool) else {}
        return {"observation": observation, "reward": 0.0 if reward is None else reward, "done": done, **stated}


def refusal(invalid: ValidationError) -> InvalidAction:
    """For an action that fits the schema, but not a validator of its model."""
    first = invalid.errors()[0]
    return InvalidAction(f"Invalid action: {'.'.join(map(str, first['loc']))}: {first['msg']}".replace(": : ", ": "))


def _arguments_model(name: str, method: Any) -> type[BaseModel]:
    parameters = inspect.signature(method, eval_str=True).parameters.values()
    named = [one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
    # Aliases, because an argument may have a name that pydantic keeps for itself, such as `json` or `schema`.
    fields: dict[str, Any] = {
        f"argument_{index}": (
            Any if one.annotation is one.empty else one.annotation,
            Field(... if one.default is one.empty else one.default, alias=one.name),
        )
        for index, one in enumerate(named)
    }
    return create_model(name, __config__=ConfigDict(extra="forbid"), **fields)


def _described(name: str, schema: Mapping[str, Any], method: Any) -> str:
    def kind(field: Mapping[str, Any]) -> str:
        plain = {key: value for key, value in field.items() if key != "title"}
        return plain["type"] if plain.keys() == {"type"} else json.dumps(plain)

    arguments = ", ".join(f"{argument}: {kind(field)}" for argument, field in schema["properties"].items())
    return f"{name}({arguments}): {' '.join((inspect.getdoc(method) or '').split())}".removesuffix(": ")

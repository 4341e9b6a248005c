"""The schema of a user's actions: as declared, or from the pydantic model that `step` is annotated with."""

from __future__ import annotations

import inspect
import json
import re
import typing
from contextlib import suppress
from typing import Any

from pydantic import BaseModel

_OPENNESS = ("additionalProperties", "unevaluatedProperties", "patternProperties")
_UNIONS = ("anyOf", "oneOf", "allOf")


def checked(schema: Any) -> dict[str, Any]:
    """A declared schema or pydantic model as a closed schema of an object, or ValueError."""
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
    return closed(schema)


def closed(schema: dict[str, Any]) -> dict[str, Any]:
    """`schema`, in which an object that lists its properties allows no others unless it says so.

    In an open schema a small model fills its reply with keys of its own, until the reply is cut off. An object whose
    properties are spread over several schemas stays open, because closing one part would forbid the other parts.
    """
    spread_somewhere = False

    def close(node: Any, is_part: bool = False) -> Any:
        nonlocal spread_somewhere
        if not isinstance(node, dict):
            return node
        parts = [part for key in _UNIONS for part in node.get(key, ()) if isinstance(part, dict)]
        extended = any(key in node for key in ("$ref", "if", "dependentSchemas")) or any(
            "properties" in part or "$ref" in part for part in parts
        )
        spread = is_part or len(node.get("allOf", ())) > 1 or (extended and "properties" in node)
        spread_somewhere |= spread
        node = node | {key: [close(part, spread) for part in node[key]] for key in _UNIONS if key in node}
        node |= {"items": close(node["items"])} if "items" in node else {}
        if properties := node.get("properties"):
            node["properties"] = {name: close(field) for name, field in properties.items()}
            required = {name for part in [node, *parts] for name in part.get("required", ())}
            if not spread and required <= properties.keys() and not any(key in node for key in _OPENNESS):
                node["additionalProperties"] = False
        return node

    result = close(schema)
    shared = {
        key: {name: close(node) for name, node in result[key].items()}
        for key in ("$defs", "definitions")
        if key in result
    }
    return result if spread_somewhere else result | shared


def action_model(kind: type) -> type[BaseModel] | None:
    """The model of an action, from the annotation of `step` or from `Environment[Action, ...]` among the bases."""
    found: list[Any] = []
    step = inspect.unwrap(kind.step)  # type: ignore[attr-defined]
    with suppress(Exception):  # An annotation may name something that is imported only for type checkers.
        annotation = list(inspect.signature(step).parameters.values())[1].annotation
        found.append(eval(annotation, step.__globals__) if isinstance(annotation, str) else annotation)
    found += [next(iter(typing.get_args(base)), None) for base in getattr(kind, "__orig_bases__", ())]
    models = [model for model in found if inspect.isclass(model) and issubclass(model, BaseModel)]
    return max(models, key=lambda model: len(model.model_fields), default=None)


def schema_of(model: type[BaseModel]) -> dict[str, Any]:
    """The schema of an action's model, without the `metadata` that OpenEnv adds to every action, or titles."""
    schema = model.model_json_schema()
    required = schema.get("required", ())
    fields = {
        name: field for name, field in schema.get("properties", {}).items() if name != "metadata" or name in required
    }
    fields = {name: {key: value for key, value in field.items() if key != "title"} for name, field in fields.items()}
    return closed({key: value for key, value in schema.items() if key != "title"} | {"properties": fields})

"""The action format and the instructions for a server. Short, because every prompt token is trained through."""

from __future__ import annotations

import json
import re
from typing import Any

from envs.actions import ActionFormat, JsonAction, TaggedText
from envs.errors import ServerError
from envs.remote.dialects.schema import Schema, branches, has_fields

MAX_HINT_CHARS = 20_000
_MAX_INSTRUCTION_CHARS = 20_000
_NOTE_CHARS = 100
_MAX_NOTES = 12
_GENERIC = "You are acting in an environment. Read each observation and choose the action that earns the most reward."
_SHELL = "You are a Linux administrator. Find what is wrong with this machine and fix it, one command at a time."


def action_format(schema: Schema | None, examples: list[dict[str, Any]]) -> ActionFormat:
    if schema is None or not has_fields(schema):
        return JsonAction({"type": "object"}, "your action.")
    fields = schema.get("properties", {})
    if len(fields) == 1:
        ((name, field),) = fields.items()
        if field.get("type") == "string":
            tag = "bash" if name == "command" else name if re.fullmatch(r"\w{1,30}", name) else "action"
            return TaggedText(tag, name, plain=True)
    if examples:
        hint = "for example " + "\nor ".join(json.dumps(example, ensure_ascii=False) for example in examples)
        hint += "".join(f"\n{name}: {_sketch(field)}" for name, field in fields.items() if "enum" in field)
    else:
        hint = "\nor ".join(_sketch(branch) + _remark(branch) for branch in branches(schema))
        hint += "\nFields marked ? are optional." * ('"?: ' in hint) + _notes(schema)
    if len(hint) > MAX_HINT_CHARS:
        raise ServerError(
            f"Describing an action takes over {MAX_HINT_CHARS} characters. Give a smaller `action_schema`."
        )
    return JsonAction(_bare(schema), hint)


def instructions(description: Any, schema: Schema | None, shell: bool) -> str:
    """The server's description if it says anything, and what its single text field is for."""
    text = description.strip()[:_MAX_INSTRUCTION_CHARS] if isinstance(description, str) else ""
    if len(text.split()) < 4:  # OpenEnv's default is "<class name> environment".
        text = _SHELL if shell else _GENERIC
    fields = (schema or {}).get("properties", {})
    if schema and len(fields) == 1 and next(iter(fields.values())).get("type") == "string":
        text += _notes(schema)
    return text


def reply_tokens(format: ActionFormat) -> int:
    if format.schema is None:
        return 64 if format.field == "command" else 128
    size = max(len(json.dumps(branch)) for branch in branches(format.schema))
    free_text = json.dumps(format.schema).count('"string"') or not has_fields(format.schema)
    return min(32 + size // 8 + (96 if free_text else 0), 384)


def _sketch(schema: Schema) -> str:
    if "anyOf" in schema:
        return "|".join(map(_sketch, schema["anyOf"]))
    if "enum" in schema:
        return "|".join(json.dumps(value, ensure_ascii=False) for value in schema["enum"])
    if "properties" in schema:
        fields = [
            f'"{name}"{"" if name in schema["required"] else "?"}: {_sketch(field)}'
            for name, field in schema["properties"].items()
        ]
        return "{" + ", ".join(fields) + "}"
    if schema.get("type") == "array":
        return f"[{_sketch(schema.get('items', {}))}, ...]"
    if "minimum" in schema and "maximum" in schema:
        return f"{schema['type']} {schema['minimum']:g} to {schema['maximum']:g}"
    return schema.get("type", "any")


def _first_sentence(text: str) -> str:
    sentence = re.split(r"(?<!e\.g\.)(?<=\.)\s|\n", text.strip())[0]
    return sentence if len(sentence) <= _NOTE_CHARS else sentence[:_NOTE_CHARS].rpartition(" ")[0] + "..."


def _remark(branch: Schema) -> str:
    return f" ({_first_sentence(branch['description'])})" if branch.get("description") else ""


def _notes(schema: Schema) -> str:
    """One line for each field whose values the sketch does not list."""
    notes = {
        name: f"\n{name}: {_first_sentence(field['description'])}"
        for branch in branches(schema)
        for name, field in branch.get("properties", {}).items()
        if field.get("description") and not all(isinstance(value, str) for value in field.get("enum", [0]))
    }
    return "".join(list(notes.values())[:_MAX_NOTES])


def _bare(schema: Schema) -> Schema:
    bare = {key: value for key, value in schema.items() if key != "description"}
    if "properties" in bare:
        bare["properties"] = {name: _bare(field) for name, field in bare["properties"].items()}
    if "anyOf" in bare:
        bare["anyOf"] = [_bare(branch) for branch in bare["anyOf"]]
    if "items" in bare:
        bare["items"] = _bare(bare["items"])
    return bare

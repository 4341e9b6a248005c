"""The action format: one tool call a turn."""

from __future__ import annotations

from typing import Any

from envs.actions import JsonAction
from envs.builtin.authz.source import FAMILIES

METHODS = ("GET", "POST", "PATCH", "DELETE")
_TEXT = {"type": "string"}


def _tool(tool: str, **arguments: dict[str, Any]) -> dict[str, Any]:
    properties = {"tool": {"const": tool}, **arguments}
    required = [key for key in properties if key != "body"]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


TOOLS = JsonAction(
    {
        "anyOf": [
            _tool("routes"),
            _tool("read", name=_TEXT),
            _tool("request", user=_TEXT, method={"enum": list(METHODS)}, path=_TEXT, body={"type": "object"}),
            _tool("test"),
            _tool("diagnose", name=_TEXT, bug={"enum": list(FAMILIES)}),
            _tool("patch", code=_TEXT),
        ]
    },
    hint=(
        '{"tool": "read", "name": function}. Other tools: routes, test, request(user, method, path, body), '
        f"diagnose(name, bug: {'|'.join(FAMILIES)}), patch(code: a whole def)."
    ),
)

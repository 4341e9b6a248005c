"""How a request and a plan are written."""

from __future__ import annotations

from envs.actions import JsonAction

MAX_REQUESTS = 10

_REQUEST = {
    "type": "object",
    "properties": {
        "method": {"type": "string", "enum": ["GET", "POST", "PUT", "DELETE"]},
        "endpoint": {"type": "string"},
        "headers": {"type": "object", "additionalProperties": {"type": "string"}},
        "query": {"type": "object", "additionalProperties": {"type": ["string", "integer"]}},
        "body": {"type": "object"},
        "expected_status": {"type": "integer", "minimum": 100, "maximum": 599},
    },
    "required": ["method", "endpoint", "expected_status"],
    "additionalProperties": False,
}
_FIELDS = "method, endpoint, headers, query, body, expected_status"

REQUEST = JsonAction(_REQUEST, hint=f"{_FIELDS}.")
PLAN = JsonAction(
    {
        "type": "object",
        "properties": {"requests": {"type": "array", "items": _REQUEST, "minItems": 1, "maxItems": MAX_REQUESTS}},
        "required": ["requests"],
        "additionalProperties": False,
    },
    hint=f'{{"requests": [up to {MAX_REQUESTS} objects with {_FIELDS}]}}',
)

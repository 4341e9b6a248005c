"""What a user may override about a server."""

from __future__ import annotations

import json
from typing import Any, Literal

from pydantic import Field, field_validator

from envs.core import Options


class RemoteOptions(Options):
    instructions: str | None = Field(default=None, max_length=20_000, description="Replaces the server's instructions.")
    action_schema: dict[str, Any] | None = Field(default=None, description="The JSON schema of an action.")
    example_action: dict[str, Any] | list[dict[str, Any]] | None = Field(
        default=None, description="One action, or a list with one of each kind, from which a schema is inferred."
    )
    reset_args: dict[str, Any] = Field(default_factory=dict, description="Sent with every reset.")
    hidden_fields: tuple[str, ...] = Field(
        default=(), description="Observation fields, by name or dotted path, to hide."
    )
    success_field: str | None = Field(
        default=None, description="The dotted path of success in a reply, such as info.solved, or status=won."
    )
    returns: Literal["sum", "last"] | None = Field(
        default=None, description="Whether step rewards add up or the last stands."
    )
    invalid_reward: float | None = Field(
        default=None,
        allow_inf_nan=False,
        description="What an invalid reply earns. By default, less than any reward seen.",
    )
    timeout: float = Field(default=60.0, gt=0, le=3600, description="Seconds allowed for one whole request.")
    sequence_length: int = Field(
        default=64, ge=2, le=4096, description="How many problems to use from a server that advances with each reset."
    )

    @field_validator("instructions", "success_field", "returns", "invalid_reward", mode="before")
    @classmethod
    def _blank_is_unset(cls, value: Any) -> Any:
        return value.strip() or None if isinstance(value, str) else value

    @field_validator("action_schema", "example_action", "reset_args", mode="before")
    @classmethod
    def _json_text(cls, value: Any, info: Any) -> Any:
        try:
            if isinstance(value, str):
                value = json.loads(value) if value.strip() else None
            json.dumps(value, allow_nan=False)
        except (ValueError, TypeError, RecursionError) as error:
            raise ValueError(f"this is not valid JSON ({error})") from None
        return value or ({} if info.field_name == "reset_args" else None)

    @field_validator("hidden_fields", mode="before")
    @classmethod
    def _names(cls, value: Any) -> Any:
        return value.replace(",", " ").split() if isinstance(value, str) else value or ()

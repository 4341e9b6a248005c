"""Warm-start data from a user's JSONL file: chats to imitate, or pairs of a better and a worse reply."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from envs.core import Transcript
from envs.errors import BadInput
from training.config.files import read_jsonl

_ROLES = {"human": "user", "tool": "user", "gpt": "assistant", "model": "assistant", "developer": "system"}
_SHAPES = {
    "sft": 'Each row needs "messages", or "prompt" and "completion" (or "chosen").',
    "dpo": 'Each row needs "prompt", "chosen" and "rejected".',
}


@dataclass(frozen=True)
class Example:
    prompt: str | None
    """The row's own system prompt, if it has one."""
    transcript: Transcript
    given: int = 0
    """This many replies are context, and are not imitated."""


def read_examples(path: Path, source: str) -> list[tuple[Example, ...]]:
    """For `sft` one example a row, and for `dpo` the chosen and the rejected one."""
    examples = []
    for line, row in read_jsonl(path):
        try:
            examples.append(_examples({str(key).strip().lower(): value for key, value in row.items()}, source))
        except ValueError as cause:
            raise BadInput(f"{path.name}, line {line}: {cause}. {_SHAPES[source]}") from None
    if not examples:
        raise BadInput(f"{path.name} has no rows. {_SHAPES[source]}")
    return examples


def _examples(row: dict[str, Any], source: str) -> tuple[Example, ...]:
    if source == "sft" and "messages" in row:
        return (_example(_messages(row, "messages", "user"), 0),)
    names = ["chosen", "rejected"] if source == "dpo" else ["chosen" if "chosen" in row else "completion"]
    context = _messages(row, "prompt", "user")
    given = sum(role == "assistant" for role, _ in context)
    return tuple(_example(context + _messages(row, name, "assistant"), given) for name in names)


def _messages(row: dict[str, Any], name: str, role: str) -> list[tuple[str, str]]:
    value = row.get(name)
    if isinstance(value, str) and value.strip():
        return [(role, value)]
    if not isinstance(value, list) or not value:
        raise ValueError(f'"{name}" is missing, empty, or neither text nor a list of messages')
    messages = []
    for message in value:
        fields = {str(key).lower(): at for key, at in message.items()} if isinstance(message, dict) else {}
        given, content = str(fields.get("role")).strip().lower(), fields.get("content")
        if _ROLES.get(given, given) not in ("system", "user", "assistant") or not isinstance(content, str):
            raise ValueError(f'a message in "{name}" needs a "role" (system, user or assistant) and text as "content"')
        messages.append((_ROLES.get(given, given), content))
    return messages


def _example(messages: list[tuple[str, str]], given: int) -> Example:
    prompt = messages.pop(0)[1] if messages[0][0] == "system" else None
    turns: list[str] = []
    for role, content in messages:
        if role == "system" or (role == "assistant" and not turns):
            raise ValueError("a chat starts with at most one system message, and then the user's")
        if (role == "assistant") == (len(turns) % 2 == 1):
            turns.append(content)
        else:
            turns[-1] += f"\n\n{content}"
    if len(turns) // 2 <= given:
        raise ValueError("there is no assistant reply to learn from")
    replies = tuple(turns[1::2])
    return Example(prompt, Transcript((*turns[::2], "")[: len(replies) + 1], replies), given)

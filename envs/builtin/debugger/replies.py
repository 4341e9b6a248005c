"""The debugger's action format: three notes, then a fix, a request for context, or giving up."""

from __future__ import annotations

import re
import textwrap
from dataclasses import dataclass
from typing import Literal

from envs.actions import Action, ActionFormat, after_thinking
from envs.errors import InvalidAction

MAX_CODE_CHARS = 8000

_ADVICE = "Give the fixed function in a ```python block, or write Action: context or Action: give up."
_LABEL = r"[ \t*#-]*{}[ *]*:[ \t*`]*"
_NOTE = re.compile(_LABEL.format("(observation|hypothesis|confidence)") + "(.*)", re.IGNORECASE)
_COMMAND = re.compile(
    _LABEL.format("action") + r"(?:(?P<context>(?:request[ _]|ask[ _](?:for[ _])?)?context)|give[ _-]?up)",
    re.IGNORECASE,
)
_CONFIDENCE = re.compile(r"low|medium|high|\.?\d", re.IGNORECASE)
_OPENING = re.compile(r"```[\w+-]*\s*$")
_DEFINITION = re.compile(r"^[ \t]*def[ \t]", re.MULTILINE)
_BARE_CODE = re.compile(r"^(?:def \w+\(|import \w|from \w+ import )", re.MULTILINE)


@dataclass(frozen=True)
class Move:
    kind: Literal["fix", "context", "give_up"]
    text: str
    """The reply, up to the end of its action."""
    explained: bool
    """Whether an observation, a hypothesis and a confidence came first."""
    code: str = ""


def write(observation: str, hypothesis: str, confidence: str, code: str | None) -> str:
    """A whole reply: a fix, or with no code a request for context."""
    action = "Action: context" if code is None else f"```python\n{code}\n```"
    return f"Observation: {observation}\nHypothesis: {hypothesis}\nConfidence: {confidence}\n{action}"


def read(text: str) -> Move:
    """The first action in `text`, or InvalidAction."""
    text = text.strip()
    move = _first_move(text)
    if move is None and "```" not in text and (start := _BARE_CODE.search(text)) and _DEFINITION.search(text):
        move = Move("fix", text, _explained(text[: start.start()]), text[start.start() :])
    if move is None:
        problem = "The code block is not closed." if text.count("```") % 2 else "No function or action found."
        raise InvalidAction(f"{problem} {_ADVICE}")
    if len(move.code) > MAX_CODE_CHARS:
        raise InvalidAction(f"The fix is too long. Keep it under {MAX_CODE_CHARS} characters.")
    return move


def _first_move(text: str) -> Move | None:
    """Blocks with no function in them, such as a quoted test, are passed over."""
    start, block = 0, None
    for line in text.split("\n"):
        if block is None:
            if command := _COMMAND.match(line):
                kind: Literal["context", "give_up"] = "context" if command["context"] else "give_up"
                return Move(kind, text[: start + command.end()], _explained(text[:start]))
            if _OPENING.search(line):
                block = start + len(line) + 1
        elif "```" in line:
            end = start + line.index("```")
            code = text[block:end].replace("\r\n", "\n")
            if _DEFINITION.search(code):
                return Move("fix", text[: end + 3], _explained(text[:block]), textwrap.dedent(code).strip())
            block = None
        start += len(line) + 1
    return None


def _explained(text: str) -> bool:
    notes = {note[1].lower(): note[2].strip() for note in map(_NOTE.match, text.split("\n")) if note}
    return bool(notes.get("observation") and notes.get("hypothesis") and _CONFIDENCE.match(notes.get("confidence", "")))


class DebugReply(ActionFormat):
    """The action is the reply's own text, cut where the action ends, because its notes are scored too."""

    field = "reply"

    def describe(self) -> str:
        return (
            "Reply with lines Observation:, Hypothesis:, Confidence: (low, medium or high), "
            "then the fixed function in a ```python block, or Action: context, or Action: give up."
        )

    def parse(self, reply: str) -> str:
        return read(after_thinking(reply)).text

    def render(self, action: Action) -> str:
        return str(action)

    def complete(self, reply: str) -> bool:
        return _first_move(after_thinking(reply).strip()) is not None

    def survives_cut(self, reply: str) -> bool:
        return self.complete(reply)

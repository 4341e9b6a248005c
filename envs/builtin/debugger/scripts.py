"""Scripted agents. They read the program from the transcript, as a model must."""

from __future__ import annotations

import random
import re
from functools import cache

from envs.builtin.debugger.listing import functions, names_in, renamed, with_stored_names
from envs.builtin.debugger.programs import Bug, all_bugs
from envs.builtin.debugger.replies import write
from envs.core import Transcript

_GOT = re.compile(r"^Got ([^:\n]{1,24})(:|$)", re.MULTILINE)
_TOKEN = re.compile(r"[a-zA-Z_]\w*|\d+|[-+*/%<>=!]+")
_ALIKE = (
    ("+", "-", "*", "/", "//", "%"),
    ("<", "<=", ">", ">=", "==", "!="),
    ("+=", "-=", "*="),
    ("0", "1", "2", "3"),
    ("min", "max", "sum", "len"),
    ("and", "or"),
    ("any", "all"),
    ("True", "False"),
    ("upper", "lower"),
)
_ASKS_FOR_CONTEXT = 0.1


def expert(transcript: Transcript, rng: random.Random) -> str:
    """Recognises the program, and gives the correct version of the functions that differ from it."""
    start = transcript.observations[0]
    stored = with_stored_names(start)
    bug = next((bug for source, bug in _known() if f"{source}\n" in stored), None)
    if bug is None:
        return write(_symptom(start), "unknown", "low", None)
    names = names_in("\n".join(functions(start).values()))
    buggy = functions(bug.source)
    code = "\n".join(text for name, text in functions(bug.program.source).items() if text != buggy[name])
    return write(_symptom(start), renamed(bug.why, names), "high", renamed(code, names))


def mutate(transcript: Transcript, rng: random.Random) -> str:
    """Swaps one operator, number or built-in for another of its kind. Now and then that is the fix."""
    start = transcript.observations[0]
    swaps = near_misses(start)
    if not swaps or rng.random() < _ASKS_FOR_CONTEXT:
        return write(_symptom(start), "unknown", "low", None)
    old, new, code = rng.choice(swaps)
    return write(_symptom(start), f"`{old}` should be `{new}`", "low", code)


def near_misses(source: str) -> list[tuple[str, str, str]]:
    """Every such swap in `source`: the old token, the new one, and the function that results."""
    return [
        (token[0], other, text[: token.start()] + other + text[token.end() :])
        for text in functions(source).values()
        for token in _TOKEN.finditer(text)
        for alike in _ALIKE
        if token[0] in alike
        for other in alike
        if other != token[0]
    ]


@cache
def _known() -> tuple[tuple[str, Bug], ...]:
    return tuple((with_stored_names(bug.source), bug) for bug in all_bugs())


def _symptom(start: str) -> str:
    got = _GOT.search(start)
    return f"got {got[1]}" if got and not got[1].startswith("{") else "wrong result"

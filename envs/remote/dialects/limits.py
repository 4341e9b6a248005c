"""Finds the turn limit that a reply or a document states."""

from __future__ import annotations

import re
from typing import Any

from envs.remote.dialects.paths import Path, dotted, fields_of, snake
from envs.remote.dialects.schema import is_number

_TURNS = "(?:step|turn|timestep|time_step)s?"
_OTHER_UNITS = "(?:move|round|action|attempt|guess|guesse|trie|day|week|tick|querie|question|call|iteration)s?"
_TEXT = re.compile(
    r"(?i)\b(?:step|turn) \d{1,4} ?(?:/|of) ?(\d{1,5})\b"
    r"|\b(?:you have|at most|up to|within|maximum of|limit of|budget of|ends after|lasts)"
    r" (\d{1,5}) (?:step|turn|move)s\b"
    r"|\b(?:max(?:imum)?[ _](?:step|turn)s|(?:step|turn) limit)(?: is|:| =)? ?(\d{1,5})\b"
)


def _names(unit: str) -> re.Pattern[str]:
    return re.compile(
        rf"(?:\w+_)?(?:max|maximum)_(?:(?:episode|total|num|allowed)_)?{unit}(?:_per_\w+|_allowed)?"
        rf"|(?:\w+_)?{unit}_(?:limit|budget|max|cap|allowed|remaining|left)|(?:remaining|allowed)_{unit}"
    )


_SURE = _names(_TURNS)
_HORIZON = re.compile(r"(?:\w+_)?horizon|(?:max_)?episode_(?:length|len|limit)")
_LIKELY = re.compile(rf"{_names(_OTHER_UNITS).pattern}|(?:total|n|num)_(?:{_TURNS}|{_OTHER_UNITS})|budget|time_limit")


def _whole(value: Any) -> int | None:
    return int(value) if is_number(value) and value >= 1 and value == int(value) else None


def stated_limit(document: Any) -> tuple[str, int] | None:
    """Where a limit on turns is stated beyond doubt, and its value."""
    fields = sorted(fields_of(document), key=lambda field: len(field[0]))
    for names in (_SURE, _HORIZON):
        for path, value in fields:
            if names.fullmatch(snake(path[-1])) and "forecast" not in path[-1] and (limit := _whole(value)):
                return dotted(path), limit
    return None


def likely_limits(document: Any) -> dict[Path, int]:
    """Figures that may be the limit, such as `attempts_left`, which may count only mistakes. Play must confirm one."""
    named = ((path, _whole(value)) for path, value in fields_of(document) if _LIKELY.fullmatch(snake(path[-1])))
    return {path: limit for path, limit in named if limit}


def limit_in_text(text: str) -> int | None:
    found = _TEXT.search(text[:8000])
    return int(next(filter(None, found.groups()))) or None if found else None

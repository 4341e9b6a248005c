"""JSON rows: one object a line, objects that span lines, or the items of one list.

Comments, trailing commas and a Markdown fence are passed over. A JSON5 parser would do that too, but it is several
hundred times slower, and these files can be large.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from envs.errors import BadInput

MAX_DEPTH = 32

_BETWEEN_ROWS = re.compile(r"(?:[\s,\ufeff\x1e\x1a]|(?:#|//)[^\n]*|/\*.*?(?:\*/|\Z)|```\w*)*+", re.DOTALL)
_COMMENT = re.compile(r"//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_TRAILING_COMMA = re.compile(r",(?=\s*+[}\]])")
_LOOKAHEAD = 16
"""An error this near to the end of what has been read may only mean that a token is cut in two."""
_WRAPPERS = ("data", "rows", "records", "examples")


def without_repeats(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    table = dict(pairs)
    if len(table) < len(pairs):
        for key, value in pairs:
            if table[key] is not value and table[key] != value:
                raise ValueError(f"{key!r} is given twice, with different values")
    return table


_DECODER = json.JSONDecoder(object_pairs_hook=without_repeats, parse_constant=lambda nan: None)


def json_rows(path: Path, chunks: Iterable[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    window = _Window(iter(chunks))
    in_list = window.skip() == "["
    if in_list:
        window.advance(window.position + 1)
    first = not in_list
    while (start := window.skip()) and not (in_list and start == "]"):
        line = window.line
        try:
            row = window.decode()
            if not isinstance(row, dict):
                raise ValueError("each row must be a JSON object")
        except (ValueError, RecursionError) as error:
            cause = f"it is nested more than {MAX_DEPTH} deep" if isinstance(error, RecursionError) else str(error)
            cause = f"not valid JSON ({error.msg})" if isinstance(error, json.JSONDecodeError) else cause
            raise BadInput(f"{path}, line {line}: {cause}. Mend that row, or delete it.") from None
        if first and not window.skip() and (rows := _unwrapped(row)):
            yield from enumerate(rows, 1)
        else:
            yield line, row
        first = False
    if in_list:
        window.advance(window.position + len(start))
        if not start or window.skip():
            cause = "more text follows the list's closing ]" if start else "the list has no closing ]"
            raise BadInput(f"{path}, line {window.line}: {cause}. Write one list, or one JSON object a line.")


def _unwrapped(only: dict[str, Any]) -> list[dict[str, Any]]:
    """The rows in a file of one object: `{"data": [...]}`, or values by column, as pandas writes by default."""
    for name in _WRAPPERS:
        if isinstance(rows := only.get(name), list) and all(isinstance(row, dict) for row in rows):
            return rows
    columns = list(only.values())
    if all(isinstance(column, dict) and all(map(str.isdecimal, column)) for column in columns) and columns:
        return [{name: column.get(index) for name, column in only.items()} for index in columns[0]]
    flat = all(isinstance(column, list) and not any(isinstance(cell, dict) for cell in column) for column in columns)
    if flat and len({len(column) for column in columns}) == 1:
        return [dict(zip(only, cells, strict=True)) for cells in zip(*columns, strict=True)]
    return []


class _Window:
    """The part of the text that is being parsed, and the number of the line at `position`."""

    def __init__(self, chunks: Iterator[str]) -> None:
        self._chunks, self._text = chunks, ""
        self.position, self.line = 0, 1

    def advance(self, position: int) -> None:
        self.line += self._text.count("\n", self.position, position)
        self.position = position

    def skip(self) -> str:
        """Moves to the next value and returns its first character, or nothing at the end."""
        while True:
            end = _BETWEEN_ROWS.match(self._text, self.position).end()  # type: ignore[union-attr]
            if end + _LOOKAHEAD < len(self._text) or not self._grow():
                self.advance(end)
                return self._text[end : end + 1]

    def decode(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self.position)
                break
            except json.JSONDecodeError as error:
                extra = _COMMENT.match(self._text, error.pos) or self._trailing_comma(error.pos)
                reach = max(extra.end(), error.pos) if extra else error.pos
                if (error.msg.startswith("Unterminated") or reach + _LOOKAHEAD > len(self._text)) and self._grow():
                    continue
                if not extra:
                    raise
                blank = re.sub(r"\S", " ", extra[0])
                self._text = self._text[: extra.start()] + blank + self._text[extra.end() :]
        if sum(self._text.count(bracket, self.position, end) for bracket in "[{") > MAX_DEPTH:
            _check_depth(value)
        self.advance(end)
        return value

    def _trailing_comma(self, error_position: int) -> re.Match[str] | None:
        """Python reports one at the comma or at the bracket after it, depending on its version."""
        comma = self._text.rfind(",", self.position, error_position + 1)
        found = _TRAILING_COMMA.match(self._text, comma) if comma >= 0 else None
        return found if found and not self._text[comma + 1 : error_position].strip() else None

    def _grow(self) -> bool:
        """At least doubles the text that is left, so that a long row is parsed only a few times. False at the end."""
        parts, size = [self._text[self.position :]], 0
        for chunk in self._chunks:
            parts.append(chunk)
            if (size := size + len(chunk)) >= len(parts[0]):
                break
        if size:
            self._text, self.position = "".join(parts), 0
        return size > 0


def _check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH):
        inner = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        if not (level := [item for item in inner if isinstance(item, dict | list)]):
            return
    raise RecursionError

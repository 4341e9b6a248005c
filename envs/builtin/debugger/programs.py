"""The programs and their bugs, read from level0.toml, level1.toml and level2.toml.

Each table is named after the function that the tests call, and holds:
    split    the one split that the program appears in
    inputs   an expression that draws the arguments of one test, from the helpers in cases.py
    source   the correct program; its comment is the specification
    bugs     each an edit, "right -> wrong", or a table of `edits` and an optional `why`
"""

from __future__ import annotations

import tomllib
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

from envs.core import Split

LEVELS = (0, 1, 2)


@dataclass(frozen=True)
class Edit:
    right: str
    wrong: str


@dataclass(frozen=True)
class Program:
    name: str
    level: int
    split: Split
    inputs: str
    source: str

    def edited(self, *edits: Edit) -> str:
        source = self.source
        for edit in edits:
            if source.count(edit.right) != 1:
                raise ValueError(f"{edit.right!r} must occur exactly once in {self.name}.")
            source = source.replace(edit.right, edit.wrong)
        return source


@dataclass(frozen=True)
class Bug:
    program: Program
    edits: tuple[Edit, ...]
    source: str
    """The program with the bug in it."""
    why: str


@cache
def all_bugs() -> tuple[Bug, ...]:
    """Every program's first bug, then every second one, and so on: neighbours are in different programs."""
    ranked = []
    for level in LEVELS:
        tables = tomllib.loads(files("envs.builtin.debugger").joinpath(f"level{level}.toml").read_text("utf-8"))
        for name, table in tables.items():
            program = Program(name, level, table["split"], table["inputs"], table["source"].strip())
            ranked += [(rank, _bug(program, entry)) for rank, entry in enumerate(table["bugs"])]
    return tuple(bug for _, bug in sorted(ranked, key=lambda pair: pair[0]))


def _bug(program: Program, entry: str | dict[str, Any]) -> Bug:
    table: dict[str, Any] = {"edits": [entry]} if isinstance(entry, str) else entry
    edits = tuple(Edit(*text.split(" -> ")) for text in table["edits"])
    why = table.get("why") or " and ".join(f"`{edit.wrong}` should be `{edit.right}`" for edit in edits)
    return Bug(program, edits, program.edited(*edits), why)

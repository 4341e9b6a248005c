"""Programs as text: their functions, their lines and their variable names.

An agent's code is never given to the host's parser, which is not built for hostile input. Lines are enough here.
"""

from __future__ import annotations

import random
import re
from collections.abc import Mapping

# Programs are stored with the first name of each row, and shown with any one of them.
_SYNONYMS = (
    ("xs", "nums", "values", "data"),
    ("ys", "others", "more"),
    ("acc", "total", "tally"),
    ("res", "out", "result"),
    ("txt", "text", "s"),
    ("x", "v", "item"),
    ("i", "pos", "idx"),
    ("ch", "c", "char"),
    ("w", "word", "token"),
)
_STORED_NAME = {name: row[0] for row in _SYNONYMS for name in row}
_NAME = re.compile(r"""(?<![\w.'"])[a-z]+\b""")
_FUNCTION = re.compile(r"^def[ \t]+(\w+).*(?:\n+[ \t].*)*", re.MULTILINE)
_COMMENT = re.compile(r"#.*")


def draw_names(rng: random.Random) -> dict[str, str]:
    return {row[0]: rng.choice(row) for row in _SYNONYMS}


def names_in(source: str) -> dict[str, str]:
    """The names that `source` was shown with."""
    return {_STORED_NAME[name]: name for name in _NAME.findall(_COMMENT.sub("", source)) if name in _STORED_NAME}


def renamed(source: str, names: Mapping[str, str]) -> str:
    return _NAME.sub(lambda match: names.get(match[0], match[0]), source)


def with_stored_names(source: str) -> str:
    return renamed(source, _STORED_NAME)


def functions(source: str) -> dict[str, str]:
    """The text of each top-level function, by name. As in Python, the last definition counts."""
    return {match[1]: match[0] for match in _FUNCTION.finditer(source)}


def changed_lines(source: str, fix: str) -> set[tuple[str, str]]:
    """The lines of `source` that `fix` rewrites or drops, each with its function. Layout and comments do not count."""
    before = functions(source)
    return {
        (name, line) for name, text in functions(fix).items() for line in _lines(before.get(name, "")) - _lines(text)
    }


def _lines(text: str) -> set[str]:
    return {"".join(line.split()) for line in _COMMENT.sub("", text).replace("'", '"').splitlines()} - {""}

"""The rows of a data file."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from training.config.files import read_jsonl

SUFFIXES = (".jsonl", ".json")


def read_rows(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    yield from read_jsonl(path)


def nested(cell: str) -> Any:
    try:
        return json.loads(cell) if cell.lstrip()[:1] in "[{" else cell
    except (ValueError, RecursionError):
        return cell

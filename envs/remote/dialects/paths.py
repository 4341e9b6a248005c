"""Places in a JSON reply, and the names that servers give them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

Path = tuple[str, ...]

_DEEPEST = 6


def fields_of(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Every field of an object and of the objects in it, parents first. Lists are not entered."""
    if isinstance(value, dict) and len(path) < _DEEPEST:
        for name, item in value.items():
            yield (*path, name), item
            yield from fields_of(item, (*path, name))


def leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Every plain value. The items of a list share the list's path."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from leaves(item, (*path, name))
    elif isinstance(value, list):
        for item in value:
            yield from leaves(item, path)
    else:
        yield path, value


def value_at(value: Any, path: Path) -> Any:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def is_empty(value: Any) -> bool:
    return value in (None, "", [], {})


@lru_cache(maxsize=4096)
def snake(name: str) -> str:
    """`maxSteps`, `Max-Steps` and `MAX_STEPS` are all `max_steps`."""
    return re.sub(r"[\s-]+", "_", re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name[:200])).lower()


def dotted(path: Path) -> str:
    return ".".join(path)

"""What Gymdeck passes to other people's code: options as keyword arguments, and seeds."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from envs.core import Problem
from envs.errors import BadInput, unknown

# Each split has seeds of its own, all below 2**32 as NumPy requires.
_SEEDS = {"train": range(2**31), "validation": range(2**31, 3 * 2**30), "test": range(3 * 2**30, 2**32)}


def seed_for(problem: Problem) -> int:
    """The seed for code that knows nothing of splits. No two splits share one."""
    seeds = _SEEDS[problem.split]
    return seeds[problem.seed % len(seeds)]


def typed_arguments(
    function: Callable[..., Any] | None, options: Mapping[str, Any], also: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """`options` as keyword arguments of a library's `function`, or of `also`, which gives further names and defaults.

    Text becomes the type of the argument's default. Otherwise `is_slippery=False`, which is not JSON, would be true.
    """
    parameters = inspect.signature(function).parameters if function else {}
    open_ended = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    defaults = {name: parameter.default for name, parameter in parameters.items()} | dict(also or {})
    arguments = {}
    for key, value in options.items():
        name = key if key in defaults else str(key).strip().lower().replace("-", "_")
        if name not in defaults and not open_ended:
            raise unknown("environment option", key, defaults)
        kind = type(defaults.get(name))
        if isinstance(value, str) and value == "None":
            value = None
        elif isinstance(value, str) and kind in (bool, int, float):
            try:
                value = TypeAdapter(kind).validate_python(value.strip())
            except ValidationError as invalid:
                raise BadInput(f"Bad environment option. {name}: {invalid.errors()[0]['msg']}.") from None
        arguments[name if name in defaults else key] = value
    return arguments

"""Reads what a user's `reset` and `step` return: Gymdeck's dict, Gymnasium's tuples, or OpenEnv's observation."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from envs.user.calls import WrongShape, finite_number, valid_text

_STEP_SHAPES = (
    'a dict such as {"observation": "...", "reward": 0.0, "done": False}, '
    "or Gymnasium's (observation, reward, terminated, truncated, info)"
)


def first_observation(result: Any) -> Any:
    """The observation in what `reset` returned. Gymnasium's `info` is left out, since it often holds the answer."""
    if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping):
        return result[0]
    if _is_openenv(result):
        return outcome(result)["observation"]
    if result is None:
        raise WrongShape("It returned None, but must return the first observation, as text or a dict.")
    wrapped = isinstance(result, Mapping) and result.keys() - {"reward", "done", "fixed"} == {"observation"}
    return result["observation"] if wrapped else result


def outcome(result: Any) -> Mapping[str, Any]:
    """What `step` returned, as Gymdeck's dict."""
    if isinstance(result, Mapping) and {"observation", "reward", "done"} <= result.keys():
        return result
    if isinstance(result, tuple) and len(result) in (4, 5) and isinstance(result[-1], Mapping | None):
        observation, reward, *ends, info = result
        reason = "truncated" if any(ends) and not ends[0] else None
        return {
            "observation": observation,
            "reward": reward,
            "done": any(ends),
            "reason": reason,
            **success(info or {}),
        }
    if _is_openenv(result):
        fields = result.model_dump(exclude={"done", "reward", "metadata"}, exclude_none=True)
        only = next(iter(fields.values())) if len(fields) == 1 else None
        observation = only if isinstance(only, str) else fields
        # Among an observation's own fields, `success` mostly says that the last command ran.
        stated = success(getattr(result, "metadata", None) or {})
        return {"observation": observation, "reward": result.reward or 0.0, "done": result.done, **stated}
    raise WrongShape(f"It returned {result!r:.200}, but must return {_STEP_SHAPES}.")


def success(info: Mapping[str, Any]) -> dict[str, bool]:
    """`{"fixed": ...}` if `info` says whether the episode has succeeded, else nothing."""
    return next(
        ({"fixed": bool(info[key])} for key in ("fixed", "is_success", "success") if info.get(key) is not None), {}
    )


def _is_openenv(result: Any) -> bool:
    return isinstance(result, BaseModel) and {"done", "reward"} <= type(result).model_fields.keys()


def shown(observation: Any) -> tuple[str, dict[str, Any]]:
    """An observation as text for the agent, and as JSON fields."""
    if observation is None or isinstance(observation, str):
        return valid_text(str(observation or "")), {}
    text = json.dumps(value := _plain(observation), ensure_ascii=False)
    return text, json.loads(text, parse_constant=str) if isinstance(value, dict) else {}


def _plain(value: Any) -> Any:
    if isinstance(value, str):
        return valid_text(value)
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, BaseModel):
        return _plain(value.model_dump())
    if isinstance(value, Mapping):
        keys = ((_plain(key), key) for key in value)
        return {str(key) if isinstance(plain, list | dict) else plain: _plain(value[key]) for plain, key in keys}
    if isinstance(value, set | frozenset):
        value = sorted(value, key=str)  # The order of a set differs between processes.
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return _plain(value.tolist() if hasattr(value, "tolist") else str(value))


def figures(key: str, result: Mapping[str, Any]) -> dict[str, float]:
    found = result.get(key) or {}
    if not isinstance(found, Mapping):
        raise WrongShape(f"Its {key} is {found!r:.200}, but must be a dict of names and numbers.")
    return {valid_text(str(name)): finite_number(f"{key}[{name!r}]", value) for name, value in found.items()}

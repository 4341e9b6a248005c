"""Presets, and the way from what a user gave to a whole RunConfig."""

from __future__ import annotations

import json
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from envs import registry
from training.config.names import name_settings
from training.config.settings import RunConfig, validate

_EVERY_PRESET = {
    "max_requests": 15_000,  # A free tunnel allows 20,000 a month.
    "keep_best": True,
    "credit": "auto",
    "scale_rewards": "run",
    "lr_schedule": "late",
    "exploration": None,
    "max_grad_norm": None,
    "flat_retries": 2,
    "save_every": 20,
}

PRESETS: Mapping[str, Mapping[str, Any]] = {
    "quick": {**_EVERY_PRESET, "steps": 60, "groups": 4, "group_size": 4, "learning_rate": None, "curriculum_wait": 20},
    "gpu": {
        **_EVERY_PRESET,
        "model": "Qwen/Qwen2.5-Coder-1.5B-Instruct",
        "steps": 200,
        "groups": 8,
        "learning_rate": 2e-5,
        "warm_start_steps": 30,
        "warm_start_learning_rate": 2e-4,
        "eval_episodes": 256,
        "token_budget": 2048,
    },
}

_BY_LEVEL = ("max_turns", "max_new_tokens")
"""These depend on the levels, so `resolve` fills them in."""
_COUNTS = ("steps", "warm_start_steps")
_SIZES = ("groups", "group_size", "eval_episodes")
_QUICK_MINUTES = 10.0
_BY_THE_CLOCK: Mapping[str, Any] = {"steps": 1000, "warm_start_steps": 1000}
"""For `quick` under `minutes`. The counts are upper limits that the clock comes well before."""
_FITTED: Mapping[str, Any] = {"fit_to_minutes": True, "eval_episodes": 4000}


def merge_options(*layers: Any) -> dict[str, Any]:
    """Environment options, key by key, the later layer winning. A key keeps the spelling of its last layer."""
    merged: dict[str, tuple[str, Any]] = {}
    for layer in filter(None, layers):
        merged |= {_plain(pair[0]): pair for pair in validate({"env_options": layer}).env_options.items()}
    return dict(merged.values())


def _plain(key: object) -> str:
    return str(key).strip().lower().replace("-", "_")


def _absolute_if_there(text: str) -> str:
    """A run must resume from any folder."""
    try:
        path = Path(text).expanduser()
        return str(path.absolute()) if path.exists() else text
    except (OSError, ValueError, RuntimeError):
        return text


def _only(given: Mapping[str, Any], *names: str) -> RunConfig:
    return validate({name: given[name] for name in names if name in given})


def _quick_length(given: Mapping[str, Any]) -> dict[str, Any]:
    """`quick` takes ten minutes, unless the user has said how long to train in some other way."""
    if "minutes" in given:
        minutes = _only(given, "minutes").minutes
    else:
        minutes = None if given.keys() & {*_COUNTS, "train_minutes"} else _QUICK_MINUTES
    if minutes is None:
        by_train_minutes = "train_minutes" in given and not given.keys() & set(_COUNTS)
        return {"warm_start_steps": 100} if by_train_minutes else {}
    fitted = {} if given.keys() & {*_SIZES, "fit_to_minutes"} else _FITTED
    return {"minutes": minutes, **_BY_THE_CLOCK, **fitted}


def make_config(settings: Mapping[Any, Any]) -> RunConfig:
    """Defaults, then the preset, then a built-in environment's own quick settings, then `settings`."""
    given = name_settings(settings)
    first = _only(given, "env", "env_options", "preset", "model")
    env, layers, options = registry.normalise(first.env), dict(PRESETS[first.preset]), first.env_options
    if env in registry.BUILT_IN:
        if first.preset == "quick":
            own = registry.built_in(env).quick_settings
            layers |= {name: value for name, value in own.items() if name not in _BY_LEVEL}
        options = {_plain(key): value for key, value in merge_options(layers.get("env_options"), options).items()}
    options = registry.normalise_options(env, options)  # Now, or a secret given as an option would be stored.
    if first.preset == "quick":
        layers |= _quick_length(given)
    if "task" in given and "levels" not in given:
        layers.pop("levels", None)  # The task may have no problems at the preset's levels.
    merged = layers | given | {"env": env, "env_options": options}
    if "processes" in given and "groups" not in given:
        processes = validate(dict.fromkeys(("processes", "groups"), given["processes"])).processes
        groups = merged.get("groups", RunConfig.model_fields["groups"].default)
        merged["groups"] = -(-groups // processes) * processes
    config = validate(merged)
    paths = {"model": _absolute_if_there(config.model)}
    if config.warm_start_from and config.warm_start_from not in registry.BUILT_IN:
        paths["warm_start_from"] = _absolute_if_there(config.warm_start_from)
    if config.from_run:
        paths["from_run"] = _absolute_if_there(config.from_run)
    return config.model_copy(update=paths)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def non_default_settings(config: RunConfig) -> dict[str, Any]:
    """The fewest settings from which `make_config` gives this config. The environment, model and preset always."""
    named: dict[str, Any] = {name: value for name, value in config if name in ("env", "model", "preset")}
    named |= {"task": config.task} if config.task else {}

    def differing() -> dict[str, Any]:
        implied = make_config(named)
        # None would count as not given, so it is spelled out.
        return {name: "auto" if value is None else value for name, value in config if value != getattr(implied, name)}

    # Giving levels, a length or a size changes what else is implied, so those are settled first, one at a time.
    lengths = ("minutes", *_COUNTS) if config.minutes else ("train_minutes", *_COUNTS, "minutes")
    for name in ("levels", *lengths, "minutes", *_SIZES):
        named |= {key: value for key, value in differing().items() if key == name}
    while more := {name: value for name, value in differing().items() if name not in named}:
        named |= more
    return {name: value for name, value in config if name in named}


def command_for(config: RunConfig) -> str:
    """The shortest `gymdeck train` command that gives this config."""
    words = ["gymdeck", "train"]
    for name, value in non_default_settings(config).items():
        if name == "env_options":
            for key, option in value.items():
                words += ["--env-option", f"{key}={json.dumps(option)}"]
        elif isinstance(value, dict):
            words += [flag_of(name), json.dumps(value)]
        elif isinstance(value, bool):
            words.append(flag_of(name if value else f"no_{name}"))
        else:
            text = ",".join(map(str, value)) if isinstance(value, tuple) else "auto" if value is None else str(value)
            words += [f"{flag_of(name)}={text}"] if text.startswith("-") else [flag_of(name), text]
    return shlex.join(words)

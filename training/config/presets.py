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

PRESETS: Mapping[str, Mapping[str, Any]] = {
    "quick": {"steps": 60, "groups": 4, "group_size": 4, "momentum": 0.5, "curriculum_wait": 20},
    "gpu": {
        "model": "Qwen/Qwen2.5-Coder-1.5B-Instruct",
        "steps": 200,
        "groups": 8,
        "learning_rate": 2e-5,
        "warm_start_steps": 30,
        "warm_start_learning_rate": 2e-4,
        "eval_episodes": 256,
        "save_every": 20,
        "token_budget": 4096,
    },
}

_BY_LEVEL = ("max_turns", "max_new_tokens")
"""These depend on the levels, so `resolve` fills them in."""
_COUNTS = ("steps", "warm_start_steps")
_BY_THE_CLOCK: Mapping[str, Any] = {"train_minutes": 5.0, "warm_start_steps": 100}
"""For `quick`, where neither the environment nor the user gives a number of steps: what one costs is then unknown."""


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


def make_config(settings: Mapping[Any, Any]) -> RunConfig:
    """Defaults, then the preset, then a built-in environment's own quick settings, then `settings`."""
    given = name_settings(settings)
    first = _only(given, "env", "env_options", "preset", "model")
    env, kind = registry.normalise(first.env), registry.kind_of(first.env)
    layers = dict(PRESETS[first.preset])
    options, own = first.env_options, {}
    if kind == "built-in":
        built_in = registry.built_in(env)
        if first.preset == "quick":
            own = {name: value for name, value in built_in.quick_settings.items() if name not in _BY_LEVEL}
            layers |= own
        options = {_plain(key): value for key, value in merge_options(layers.get("env_options"), options).items()}
        registry.parse_options(built_in.options_model, options)
    elif kind == "url":
        from envs.remote import RemoteOptions

        registry.parse_options(RemoteOptions, options)  # Now, or a secret given as an option would be stored.
    if first.preset == "quick" and not any(name in given or name in own for name in _COUNTS):
        layers |= _BY_THE_CLOCK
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
    return config.model_copy(update=paths)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def non_default_settings(config: RunConfig) -> dict[str, Any]:
    """The fewest settings from which `make_config` gives this config. The environment, model and preset always."""
    named: dict[str, Any] = {name: value for name, value in config if name in ("env", "model", "preset")}
    named |= {"task": config.task} if config.task else {}
    # Giving levels or a number of steps changes what else is implied.
    for names in (("levels",), _COUNTS, RunConfig.model_fields):
        implied = make_config(named)
        named |= {name: value for name, value in config if name in names and value != getattr(implied, name)}
    return {name: value for name, value in config if name in named}


def command_for(config: RunConfig) -> str:
    """The shortest `gymdeck train` command that gives this config."""
    words = ["gymdeck", "train"]
    for name, value in non_default_settings(config).items():
        if name == "env_options":
            for key, option in value.items():
                words += ["--env-option", f"{key}={json.dumps(option)}"]
        elif isinstance(value, bool):
            words.append(flag_of(name if value else f"no_{name}"))
        else:
            text = ",".join(map(str, value)) if isinstance(value, tuple) else "auto" if value is None else str(value)
            words += [f"{flag_of(name)}={text}"] if text.startswith("-") else [flag_of(name), text]
    return shlex.join(words)

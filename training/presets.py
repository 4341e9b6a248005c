"""Presets, and the way from what a user gave to a whole RunConfig."""

from __future__ import annotations

import json
import math
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from envs import registry
from envs.errors import BadInput
from training import footprint, hardware
from training.config import RunConfig, setting_name, validate, warm_start_seconds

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

_COUNTS = ("steps", "warm_start_steps")
_BY_THE_CLOCK: Mapping[str, Any] = {"train_minutes": 5.0, "warm_start_steps": 100}
"""For `quick`, where neither the environment nor the user gives a number of steps: what one costs is then unknown."""

# Seconds for each unit of work, by accelerator: (parameters of the model timed, start-up, a supervised example,
# an episode played, an episode played and trained on). Rough figures; no GPU has been timed.
_COSTS = {
    "cpu": (135e6, 20.0, 0.35, 0.3, 0.13),
    "mps": (135e6, 20.0, 0.1, 0.1, 0.2),
    "cuda": (1.5e9, 60.0, 0.05, 0.1, 0.2),
}
_UNTRAINED = 3
"""How many times longer the base model's episodes take: it rambles, and no two of its replies are alike."""


def name_settings(settings: Mapping[Any, Any]) -> dict[str, Any]:
    """The settings under their proper names. One that is None or blank counts as not given."""
    named: dict[str, Any] = {}
    for key, value in settings.items():
        name = setting_name(key)
        if value is None or (isinstance(value, str) and not value.strip()):
            continue
        if name in named and named[name] != value:
            raise BadInput(f"The setting {name} is given twice, with different values. Keep one.")
        named[name] = value
    return named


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
            own = dict(built_in.quick_settings)
            layers |= own
        options = {_plain(key): value for key, value in merge_options(layers.get("env_options"), options).items()}
        registry.parse_options(built_in.options_model, options)
    elif kind == "url":
        from envs.remote import RemoteOptions

        registry.parse_options(RemoteOptions, options)  # Now, or a secret given as an option would be stored.
    if first.preset == "quick" and not any(name in given or name in own for name in _COUNTS):
        layers |= _BY_THE_CLOCK
    if "levels" in given and not set(_only(given, "levels").levels or [-1]) <= set(own.get("levels", ())):
        for name in ("max_turns", "max_new_tokens"):  # They were sized for the environment's easiest levels.
            layers.pop(name, None)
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


def departures(config: RunConfig) -> dict[str, Any]:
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
    for name, value in departures(config).items():
        if name == "env_options":
            for key, option in value.items():
                words += ["--env-option", f"{key}={json.dumps(option)}"]
        elif isinstance(value, bool):
            words.append(flag_of(name if value else f"no_{name}"))
        else:
            text = ",".join(map(str, value)) if isinstance(value, tuple) else "auto" if value is None else str(value)
            words += [f"{flag_of(name)}={text}"] if text.startswith("-") else [flag_of(name), text]
    return shlex.join(words)


def estimate_phases(config: RunConfig, test_seconds: float | None = None) -> dict[str, float]:
    """Rough seconds for each phase that takes any. Contacts nothing.

    Episodes cost what sysadmin's do, unless `test_seconds` says how long the base model's test took.
    """
    accelerator = hardware.accelerator()
    timed_parameters, start_up, example, played, trained = _COSTS[accelerator]
    scale = (footprint.parameters(config.model) or timed_parameters) / timed_parameters
    if accelerator == "cpu":
        scale = max(scale, 0.1) * (2 / min(hardware.cores(), 16)) ** 0.7
    else:
        scale = max(scale, 0.5) / config.processes
    base_model = config.eval_episodes * played * _UNTRAINED * scale
    pace = test_seconds / base_model if test_seconds and base_model else 1.0
    evaluation = config.eval_episodes * played * pace * scale
    warm_start = min(config.warm_start_steps * config.warm_start_batch * example * scale, warm_start_seconds(config))
    step = config.groups * config.group_size * trained * pace * scale * (4 if config.engine == "plain" else 1)
    return {
        "load": start_up,
        "base_model": base_model * pace,
        "warm_start": warm_start + evaluation if warm_start else 0.0,
        "grpo": min(config.steps * step, 60 * (config.train_minutes or math.inf) - warm_start),
        "evaluate": evaluation,
    }


def estimate_seconds(config: RunConfig) -> float:
    return sum(estimate_phases(config).values())

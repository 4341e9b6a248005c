"""Presets, and the way from what a user gave to a whole RunConfig."""

from __future__ import annotations

import json
import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from envs import registry
from envs.errors import BadInput
from training.config.names import name_settings
from training.config.settings import RunConfig, Source, validate

_EVERY_PRESET = {
    "max_requests": 15_000,  # A free tunnel allows 20,000 a month.
    "keep_best": True,
    "credit": "turn",
    "scale_rewards": "run",
    "lr_schedule": "late",
    "learning_rate": None,
    "warm_start_learning_rate": None,
    "exploration": None,
    # Few steps reach this norm. Clipping every step would make a rare large loss weigh no more than a small win.
    "max_grad_norm": 4.0,
    "save_every": 20,
}

PRESETS: Mapping[str, Mapping[str, Any]] = {
    "quick": {**_EVERY_PRESET, "minutes": 10.0, "steps": 60, "groups": 4, "group_size": 4, "beta": None},
    "gpu": {
        **_EVERY_PRESET,
        "model": "Qwen/Qwen2.5-Coder-1.5B-Instruct",
        "steps": 200,
        "groups": 8,
        "group_size": 8,
        "warm_start_steps": 30,
        "eval_episodes": 256,
        "token_budget": 2048,
    },
}

COUNTS = ("steps", "warm_start_steps", "groups", "group_size", "eval_episodes")
"""A preset's numbers for these are for a run with no limit in minutes. Under one they are blank, unless given."""
_BLANK_IS_A_VALUE = ("minutes", "max_requests", "levels")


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


def _read(given: Mapping[str, Any], name: str) -> Any:
    """One given value as RunConfig reads it, whatever else is given."""
    others = {"minutes": 1, "groups": None} if name in (*COUNTS, "processes") else {}
    return getattr(validate(others | {name: given[name]}), name) if name in given else None


def make_config(settings: Mapping[Any, Any]) -> RunConfig:
    """The preset, then what a built-in advises, then `settings`. The result knows which value came from where."""
    given = name_settings(settings)
    given = {name: value for name, value in given.items() if name not in COUNTS or _read(given, name) is not None}
    first = validate({name: given[name] for name in ("env", "env_options", "preset") if name in given})
    env, layers, options = registry.normalise(first.env), dict(PRESETS[first.preset]), first.env_options
    sources: dict[str, Source] = {}
    if env in registry.BUILT_IN:
        options = {_plain(key): value for key, value in merge_options(options).items()}
        # A task may have no problems at those levels.
        if first.preset == "quick" and "task" not in given:
            layers["levels"], sources["levels"] = tuple(registry.built_in(env).quick_lengths), "environment"
        if "minutes" in layers and not given.keys() & {"minutes", "steps"} and registry.built_in(env).quick_minutes:
            layers["minutes"], sources["minutes"] = registry.built_in(env).quick_minutes, "environment"
    options = registry.normalise_options(env, options)  # Now, or a secret given as an option would be stored.
    if "minutes" in given or "steps" in given:
        layers["minutes"] = _read(given, "minutes")
    if layers.get("minutes"):
        layers |= dict.fromkeys(COUNTS)
    elif processes := _read(given, "processes"):
        layers["groups"] = -(-layers["groups"] // processes) * processes
    config = validate(layers | given | {"env": env, "env_options": options})
    paths = {"model": _absolute_if_there(config.model)}
    if config.warm_start_from and config.warm_start_from not in registry.BUILT_IN:
        paths["warm_start_from"] = _absolute_if_there(config.warm_start_from)
    if config.from_run:
        paths["from_run"] = _absolute_if_there(config.from_run)
    for name in given:
        is_blank = getattr(config, name) in (None, "auto") or (name == "env_options" and not options)
        if not is_blank or name in _BLANK_IS_A_VALUE:
            sources[name] = "given"
    config = config.model_copy(update=paths).with_sources(sources)
    _refuse_unused(config)
    return config


def _refuse_unused(config: RunConfig) -> None:
    """Refuses a given value on which another setting leaves nothing to depend."""
    takes_weights = config.warm_start == "adapter" or os.path.isdir(config.warm_start_from or "")
    unused = [
        (
            config.warm_start_steps == 0 and not takes_weights,
            ("warm_start", "warm_start_from"),
            "warm_start_steps is 0",
        ),
        (config.full_finetune, ("lora_rank", "lora_alpha", "lora_targets"), "full_finetune trains no adapter"),
    ]
    usual = RunConfig(**PRESETS[config.preset])
    for applies, names, cause in unused:
        for name in names:
            if applies and getattr(config, name) != getattr(usual, name):
                raise BadInput(f"Bad setting. {name} would not be used, because {cause}. Change one of the two.")


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def non_default_settings(config: RunConfig) -> dict[str, Any]:
    """Settings from which `make_config` gives this config: those that were given, and any others that it takes."""
    names = {"env", "model", "preset", *filter(config.was_given, RunConfig.model_fields)}
    return completed({name: value for name, value in config if name in names}, dict(config))


def completed(given: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, and as few more of `values` as it takes for `make_config` to give all of those."""

    def spelled(settings: Mapping[str, Any]) -> dict[str, Any]:
        """None would count as not given."""
        return {name: "auto" if value is None else value for name, value in settings.items()}

    def differing() -> dict[str, Any]:
        implied = make_config(spelled(named))
        return {name: value for name, value in values.items() if name not in named and value != getattr(implied, name)}

    named = dict(given)
    # These change what else is implied, so they are settled first, one at a time.
    for name in ("task", "levels", *(() if values.get("minutes") else ("steps",)), "minutes"):
        named |= {key: value for key, value in differing().items() if key == name}
    while more := differing():
        named |= more
    return spelled({name: named[name] for name in RunConfig.model_fields if name in named})


def command_for(config: RunConfig) -> str:
    """The `gymdeck train` command that gives this config."""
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

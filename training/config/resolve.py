"""From what was asked for to what a run uses: the one place that fills in blanks that depend on the environment."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

from envs import registry
from envs.core import Environment, Split
from envs.errors import BadInput, unknown
from training.config.settings import RunConfig, validate

_THINKING_TOKENS = 1024


def usable_levels(env: Environment, levels: Sequence[int] | None, task: str | None, split: Split) -> tuple[int, ...]:
    """Those of `levels` (default: all) that have problems of this task in this split."""
    if task is not None and task not in env.tasks:
        raise unknown("task", task, env.tasks)
    for level in levels or ():
        if level not in env.levels:
            raise unknown("level", level, env.levels)
    return tuple(
        level
        for level in sorted(set(levels or env.levels))
        if (tasks := env.tasks_in(split, level)) and (task is None or task in tasks)
    )


def changed(config: RunConfig, changes: Mapping[str, Any]) -> RunConfig:
    """A copy that has been validated, so that whatever is stored can be read again."""
    return validate(config.model_dump() | dict(changes))


def resolve(config: RunConfig, env: Environment, thinks: bool = False) -> RunConfig:
    """`config` with its levels and lengths filled in, or BadInput. Resolving it again changes nothing.

    `thinks` says that the model thinks whatever `thinking` is set to, and so needs room for that.
    """
    levels = usable_levels(env, config.levels, config.task, "train")
    if not levels:
        raise BadInput(f"{env.name} has no train problems for this task and these levels. Choose others.")
    advised = _quick_lengths(env) if config.preset == "quick" else {}
    # A built-in's own levels are already in the preset, so there a blank means that all of them were asked for.
    if config.levels is None and config.curriculum != "schedule" and (env.remote or config.task):
        levels = tuple(level for level in levels if level in advised) or levels
    # Lengths that were sized for the easiest levels are not forced on harder ones.
    turns, tokens = advised[levels[-1]] if set(levels) <= set(advised) else (None, None)
    tokens = (tokens or env.reply_tokens) + _THINKING_TOKENS * (config.thinking or thinks)
    if tokens >= config.max_context:
        tokens = config.max_context // 2
    lengths = {
        "max_turns": config.max_turns or turns or env.max_turns,
        "max_new_tokens": config.max_new_tokens or tokens,
    }
    return changed(config, {"levels": levels, **lengths})


def preview(config: RunConfig) -> RunConfig:
    """`resolve` for a built-in. Any other environment would have to be contacted or run, so its blanks stay."""
    if config.env not in registry.BUILT_IN:
        return config
    with closing(registry.load(config.env, config.env_options)) as env:
        return resolve(config, env)


def _quick_lengths(env: Environment) -> Mapping[int, tuple[int | None, int | None]]:
    own = env.quick_settings
    return env.quick_lengths or dict.fromkeys(own.get("levels", ()), (own.get("max_turns"), own.get("max_new_tokens")))

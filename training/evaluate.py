"""Scoring an agent on held-out problems. Every agent gets the same problems and the same random numbers."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from envs.core import SPLITS, Environment, Problem, Split, key_of
from envs.errors import BadInput, GymdeckError, unknown
from training import report, rollout
from training.config import RunConfig
from training.curriculum import spread, usable_levels
from training.model_process import ModelProcess
from training.runs import Run


def exam(
    env: Environment, split: Split, levels: Sequence[int] | None, task: str | None, count: int, seed: int
) -> list[tuple[Problem, int]]:
    """Entries for `rollout.play`. The problems depend on no seed, so that runs can be compared too."""
    if not usable_levels(env, levels, task, split):
        split = "train"  # A server can hold a task out of no split; `caveats` tells the reader.
    return [(at, key_of(seed, split, index)) for index, at in enumerate(spread(env, split, levels, task, count))]


def caveats(env: Environment, levels: Sequence[int] | None, task: str | None) -> list[str]:
    held_out = usable_levels(env, levels, task, "test")
    return [*env.caveats, *([] if held_out else ["This task has no test problems, so scores are on training ones."])]


def trained_weights(run: Run) -> Path:
    """A run's final weights, or else its latest checkpoint. Never the base model in their place."""
    weights = run.adapter or next(reversed(run.checkpoints.values()), None)
    if weights is None:
        raise BadInput(f"The run {run.name} has saved no trained weights yet. Wait for a checkpoint, or resume it.")
    return weights


def score_agent(
    env: Environment,
    agent: str,
    episodes: int,
    task: str | None = None,
    level: int | None = None,
    split: Split = "test",
    greedy: bool = False,
    seed: int = 0,
) -> dict[str, Any]:
    """Score a script by its name, a run by its folder (on its own levels and limits), or a model."""
    if split not in SPLITS:
        raise unknown("split", split, SPLITS)
    folder, weights = Path(agent).expanduser(), None
    config = RunConfig(model=agent, max_new_tokens=env.reply_tokens)
    if agent not in env.scripts and (folder / "status.json").is_file():
        run = Run(folder)
        config, weights = run.config, trained_weights(run)
    elif agent not in env.scripts and "/" not in agent and not folder.is_dir():
        raise BadInput(f"{unknown('agent', agent, env.scripts)} Or give a run's folder, or a model as owner/name.")
    levels = [at for at in config.levels or () if at in env.levels] if level is None else [level]
    entries = exam(env, split, levels, task, episodes, seed)
    with closing(ModelProcess()) as process:
        player: rollout.Agent
        if agent in env.scripts:
            player = rollout.ScriptedAgent(env.scripts[agent])
        else:
            player = process.agent(config, env.prompt, env.action_format, weights, greedy=greedy)
        limits: dict[str, Any] = {"max_turns": config.max_turns, "max_observation_chars": config.max_observation_chars}
        played = rollout.play(env, player, entries, **limits)
    if all(episode.reward is None for episode in played):
        raise GymdeckError(f"No episode could be scored. {played[0].error}")
    table = report.summary([episode.record() for episode in played])
    overall = dict(table.pop("all"))
    return {"reward": overall.pop("total_reward"), **overall, "split": entries[0][0].split, "tasks": table}

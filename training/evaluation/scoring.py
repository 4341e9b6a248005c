"""Scoring an agent on held-out problems. Every agent gets the same problems and the same random numbers."""

from __future__ import annotations

from contextlib import closing
from pathlib import Path
from typing import Any

from envs.core import SPLITS, Environment, Split
from envs.errors import BadInput, GymdeckError, unknown
from training import rollout
from training.config import RunConfig
from training.policy.model_process import ModelProcess
from training.report.scores import summary
from training.rollout.problems import evaluation_problems
from training.runs import Run
from training.runs.weights import trained_weights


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
    levels = [own for own in config.levels or () if own in env.levels] if level is None else [level]
    entries = evaluation_problems(env, split, levels, task, episodes, seed)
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
    table = {task: one.model_dump(exclude_unset=True) for task, one in summary([e.record() for e in played]).items()}
    overall = dict(table.pop("all"))
    return {"reward": overall.pop("total_reward"), **overall, "split": entries[0][0].split, "tasks": table}

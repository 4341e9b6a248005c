"""The one factory of agents. A script, a run and a model are each named by one string."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from envs.core import Agent, Environment
from envs.errors import BadInput, unknown
from training.config import RunConfig
from training.policy.model_process import ModelProcess
from training.rollout.playing import ScriptedAgent
from training.runs import Run, files
from training.runs.weights import trained_weights


@dataclass(frozen=True)
class NamedAgent:
    agent: Agent
    config: RunConfig
    """A run's own settings, with its levels and limits. For any other agent, the defaults."""
    run: Run | None = None


def make_agent(name: str, env: Environment, process: ModelProcess, greedy: bool = False) -> NamedAgent:
    """`name` is one of the environment's scripts, a run's folder, or a model. A model is held by `process`."""
    if name in env.scripts:
        return NamedAgent(ScriptedAgent(env.scripts[name]), RunConfig())
    folder = Path(name).expanduser()
    if (folder / files.STATUS).is_file():
        run = Run(folder)
        agent = process.agent(run.config, env.prompt, env.action_format, trained_weights(run), greedy=greedy)
        return NamedAgent(agent, run.config, run)
    if "/" not in name and not folder.is_dir():
        raise BadInput(f"{unknown('agent', name, env.scripts)} Or give a run's folder, or a model as owner/name.")
    config = RunConfig(model=name, max_new_tokens=env.reply_tokens)
    return NamedAgent(process.agent(config, env.prompt, env.action_format, greedy=greedy), config)

"""Playing episodes: the rollout function, the agents, and the choice of problems."""

from envs.core import Agent
from training.rollout.playing import Patience, ScriptedAgent, play

__all__ = ["Agent", "Patience", "ScriptedAgent", "play"]

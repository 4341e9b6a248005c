"""What every phase of a run works with."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from envs.core import Environment, Episode, Problem, Reply
from training import rollout
from training.config import RunConfig
from training.policy.agent import ModelAgent
from training.policy.engine import Engine
from training.runs import RunWriter
from training.workers.ranks import Ranks

_Progress = Callable[[int], None] | None

_TOKENS_A_PROBLEM = 40
"""Of the budget, for each problem open at once; the sampler's cache holds 4 to 24 times that."""


@dataclass(frozen=True)
class Job:
    writer: RunWriter
    env: Environment
    engine: Engine
    ranks: Ranks

    @property
    def config(self) -> RunConfig:
        return self.writer.config

    def agent(self, greedy: bool = False) -> ModelAgent:
        env, stop = self.env, self.writer.raise_if_stopped
        agent = ModelAgent(self.engine, self.config, env.prompt, env.action_format, greedy=greedy, interrupt=stop)
        if agent.warning:
            self.writer.notice("no_grammar", agent.warning)
        return agent

    def play(
        self, agent: rollout.Agent, entries: Sequence[tuple[Problem, int]], progress: _Progress = None
    ) -> list[Episode]:
        """On this rank alone. `progress` is told about how many episodes all ranks have finished."""
        finished = itertools.count(self.ranks.count, self.ranks.count)

        def on_turn(episode: Episode) -> None:
            if progress and episode.end:
                progress(next(finished))

        return rollout.play(
            self.env,
            agent,
            entries,
            max_turns=self.config.max_turns,
            max_observation_chars=self.config.max_observation_chars,
            on_turn=on_turn,
            interrupt=self.writer.raise_if_stopped,
            wave=max(2, self.config.token_budget // _TOKENS_A_PROBLEM),
        )

    def play_shared(
        self, agent: rollout.Agent, entries: Sequence[tuple[Problem, int]], progress: _Progress = None
    ) -> list[Episode]:
        """Shared out between the ranks, each of which gets all the episodes, without their tokens."""
        return self.ranks.map(lambda share: [without_tokens(at) for at in self.play(agent, share, progress)], entries)


def without_tokens(episode: Episode) -> Episode:
    turns = [replace(turn, reply=Reply(turn.reply.text, turn.reply.cut_off)) for turn in episode.turns]
    return replace(episode, turns=turns)

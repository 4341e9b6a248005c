"""Measures how far an update moves the policy, and shortens one that moves it further than a limit.

With one update a batch, clipping never acts, and Adam moves every weight by about the same amount however sensitive the
policy is to it. A warm-started policy is very sensitive. So after an update some of the step's own replies are scored
again, and under a limit the update is shortened until they have changed little enough. Later ones start at that length.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState

from envs.core import Episode
from envs.tokens import Tokens
from training.job import Job
from training.policy.agent import token_rows
from training.policy.window import shared_length
from training.rl.collector import Collector
from training.rollout.groups import mean

_TRIES = 3
_GROWTH = 1.4
_TOKENS_TO_LIMIT, _TOKENS_TO_LOG = 400, 100
_LOG_EVERY = 5
"""With no limit, a measurement is only for the charts, and would add a fifth to each small step."""


class Movement(TrainerCallback):
    def __init__(self, job: Job, collector: Collector, limit: float | None) -> None:
        self._job, self._collector, self._limit = job, collector, limit
        self._before: list[torch.Tensor] = []
        self._rows: list[Tokens] = []
        self._replies = 0.0
        self._logprobs: torch.Tensor | None = None
        self.scale = 1.0
        """The share of the scheduled rate that an update is given."""
        self.applied = 1.0
        """The share that the last update ended up with."""
        self.figures: dict[str, Any] = {}
        """Fields of the last update's row."""

    def on_pre_optimizer_step(self, args: Any, state: TrainerState, control: TrainerControl, **more: Any) -> None:
        job, self.figures, self._logprobs = self._job, {}, None
        if not self._limit and state.global_step % _LOG_EVERY:
            return
        self._rows, self._replies = _sample(
            self._collector.episodes, _TOKENS_TO_LIMIT if self._limit else _TOKENS_TO_LOG
        )
        self._before = [parameter.detach().clone() for parameter in job.engine.policy.trainable if self._limit]
        # In half precision the sampler's own figures differ from a scorer's by as much as an update would move them.
        if job.engine.policy.precision == "float32" and job.config.iterations == 1:
            self._logprobs = torch.tensor([choice.logprob for row in self._rows for choice in row.choices])
        else:
            self._logprobs = job.ranks.each(self._score)[job.ranks.index]

    def on_optimizer_step(self, args: Any, state: TrainerState, control: TrainerControl, **more: Any) -> None:
        if self._logprobs is None:
            return
        self._job.engine.weights_changed()
        if not (limit := self._limit):
            self._measure()
            return
        self._shorten(self.scale)
        self.applied = self.scale
        for _ in range(_TRIES):
            if (moved := self._measure()) <= limit:
                break
            # The divergence grows with the square of a small step.
            share = max(0.1, 0.9 * (limit / moved) ** 0.5)
            self._shorten(share)
            self.applied *= share
            self.figures = {"update_kl": moved * share**2}
            if moved < 3 * limit:
                break
        self.scale = min(1.0, self.applied * _GROWTH) if moved < limit / 2 else self.applied
        self._before = []

    @torch.no_grad()
    def _shorten(self, share: float) -> None:
        for parameter, before in zip(self._job.engine.policy.trainable, self._before, strict=True):
            parameter.lerp_(before, 1 - share)
        self._job.engine.weights_changed()

    def _score(self) -> torch.Tensor:
        scores = self._job.engine.score(self._rows, self._job.config.temperature)
        return torch.cat([torch.zeros(0), *(score.logprobs for score in scores)])

    def _measure(self) -> float:
        def own() -> tuple[float | None, float | None]:
            assert self._logprobs is not None
            if not self._rows:
                return None, None
            # This is the k3 estimator. One rare token that has become likely is capped.
            change = (self._score() - self._logprobs).double().clamp(max=1)
            clipped = (change.expm1().abs() > self._job.config.epsilon).double().mean().item()
            return (change.expm1() - change).sum().item() / self._replies, clipped

        divergence, clipped = map(mean, zip(*self._job.ranks.each(own), strict=True))
        self.figures = {"update_kl": divergence, "clipped": clipped}
        return divergence or 0.0


def _sample(episodes: Sequence[Episode], most_tokens: int) -> tuple[list[Tokens], float]:
    """A few rows from many problems, and about how many replies they hold. A repeated row costs nothing more."""
    by_problem: dict[object, list[Episode]] = {}
    for episode in episodes:
        by_problem.setdefault(episode.problem, []).append(episode)
    mixed = [episode for members in zip_longest(*by_problem.values()) for episode in members if episode]
    by_episode = [
        [(row, len(episode.turns) / len(rows)) for row in rows] for episode in mixed if (rows := token_rows(episode))
    ]
    sample, replies, tokens = list[Tokens](), 0.0, 0
    seen: set[tuple[int, ...]] = set()
    for row, count in (pair for column in zip_longest(*by_episode) for pair in column if pair and pair[0].choices):
        if row.ids not in seen:
            if tokens > most_tokens:
                break
            tokens += len(row.ids) - max((shared_length([row.ids, ids]) for ids in seen), default=len(row.ids) // 2)
            seen.add(row.ids)
        sample.append(row)
        replies += count
    return sample, replies

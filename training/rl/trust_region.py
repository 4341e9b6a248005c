"""Scales down an update that moves the policy further than `max_kl`.

With one update a batch, clipping never acts, and Adam moves every weight by about the same amount however sensitive the
policy is to it. A fitted top layer is very sensitive. So after each update some of the step's own replies are scored
again, and the update is shortened until they have changed little enough. Later updates start at that length.
"""

from __future__ import annotations

from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState

from training.job import Job
from training.rl.collector import Collector
from training.rollout.groups import mean

_TRIES = 3
_GROWTH = 1.4


class TrustRegion(TrainerCallback):
    def __init__(self, job: Job, collector: Collector) -> None:
        self._job, self._collector = job, collector
        self._before: list[torch.Tensor] = []
        self._logprobs = torch.zeros(0)
        self.scale = 1.0
        """The share of the scheduled rate that an update is given."""
        self.applied = 1.0
        """The share that the last update ended up with."""

    def on_pre_optimizer_step(self, args: Any, state: TrainerState, control: TrainerControl, **more: Any) -> None:
        job, (rows, _) = self._job, self._collector.sample
        if not job.config.max_kl:
            return
        self._before = [parameter.detach().clone() for parameter in job.engine.policy.trainable]
        # In half precision the sampler's own figures differ from a scorer's by as much as an update would move them.
        if job.engine.policy.precision == "float32" and job.config.iterations == 1:
            self._logprobs = torch.tensor([choice.logprob for row in rows for choice in row.choices])
        else:
            self._logprobs = job.ranks.each(self._score)[job.ranks.index]

    def on_optimizer_step(self, args: Any, state: TrainerState, control: TrainerControl, **more: Any) -> None:
        job, limit = self._job, self._job.config.max_kl
        if not limit:
            return
        self._shorten(self.scale)
        self.applied = self.scale
        for _ in range(_TRIES):
            moved = mean(job.ranks.each(self._divergence)) or 0.0
            if moved <= limit:
                break
            # The divergence grows with the square of a small step.
            share = max(0.1, 0.9 * (limit / moved) ** 0.5)
            self._shorten(share)
            self.applied *= share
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
        scores = self._job.engine.score(self._collector.sample[0], self._job.config.temperature)
        return torch.cat([torch.zeros(0), *(score.logprobs for score in scores)])

    def _divergence(self) -> float | None:
        """The KL divergence for each reply, by the k3 estimator. One rare token that has become likely is capped."""
        rows, replies = self._collector.sample
        change = (self._score() - self._logprobs).clamp(max=1)
        return (change.exp() - 1 - change).sum().item() / replies if rows else None

"""Scales down an update that moves the policy further than `max_kl`.

With one update a batch, clipping never acts, and Adam moves every weight by about the same amount however sensitive the
policy is to it. A fitted top layer is very sensitive. So after each update some of the step's own replies are scored
again, and the update is shortened until they have changed little enough. Later updates start at that length.
"""

from __future__ import annotations

from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState

from envs.tokens import Tokens
from training.job import Job
from training.rl.collector import Collector
from training.rollout.groups import mean

_TRIES = 3
_GROWTH = 1.4


class TrustRegion(TrainerCallback):
    def __init__(self, job: Job, collector: Collector) -> None:
        self._job, self._collector = job, collector
        self._before: list[torch.Tensor] = []
        self.scale = 1.0
        """The share of the scheduled rate that an update is given."""
        self.applied = 1.0
        """The share that the last update ended up with."""

    def on_pre_optimizer_step(self, args: Any, state: TrainerState, control: TrainerControl, **more: Any) -> None:
        if self._job.config.max_kl:
            self._before = [parameter.detach().clone() for parameter in self._job.engine.policy.trainable]

    def on_optimizer_step(self, args: Any, state: TrainerState, control: TrainerControl, **more: Any) -> None:
        job, limit = self._job, self._job.config.max_kl
        if not limit:
            return
        self._shorten(self.scale)
        self.applied = self.scale
        for _ in range(_TRIES):
            moved = mean(job.ranks.each(lambda: self._divergence(*self._collector.sample))) or 0.0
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

    def _divergence(self, rows: list[Tokens], replies: float) -> float | None:
        """From the policy that sampled `rows` to the present one, for each reply."""
        if not rows:
            return None
        now = torch.cat([scores.logprobs for scores in self._job.engine.score(rows, self._job.config.temperature)])
        change = now - torch.tensor([choice.logprob for row in rows for choice in row.choices])
        # The squared change would overrate the rare tokens that an update has just pushed down, and is capped for them.
        return (change.clamp(max=1).exp() - 1 - change.clamp(max=1)).sum().item() / replies

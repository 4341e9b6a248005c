"""How a run's budget is shared out. A share is of its minutes and of its requests alike."""

from __future__ import annotations

import math
from dataclasses import dataclass

from training.config import RunConfig
from training.plan.record import CallLimit, Cost

_TIME_MARGIN = 0.02
"""No phase plans with this share of `minutes`. It covers the report, and a last step that runs over."""
_REQUEST_MARGIN = 0.05
"""This share of the requests is kept for the turns under way when the rest runs out."""

RANDOM_PLAY, FIELDS, CONSTANT, TRIAL = 0.02, 0.02, 0.012, 0.025
"""The most that each part of the probe takes."""
BASELINES, EARLIER_TEST, FINAL_TEST, FURTHER_TEST = 0.015, 0.035, 0.055, 0.025
VALIDATION_POINT = 0.017
WARM_START, WITH_DEAR_STEPS, EXPLORING = 0.7, 0.85, 0.28
"""Of what is left for training. Where GRPO's steps are dear, a minute with an expert or a search teaches more.

Exploring is a weak teacher, and is there only to give GRPO something to compare.
"""


def limit_names(config: RunConfig, meter: CallLimit | None) -> str:
    """The settings that bound this run, for a message."""
    return " or ".join(["minutes"] * bool(config.minutes) + ([meter.names] if meter else []))


@dataclass(frozen=True)
class Allotment:
    """Either may be infinite."""

    seconds: float
    requests: float

    @classmethod
    def of(cls, config: RunConfig, meter: CallLimit | None) -> Allotment:
        requests = meter.most if meter else math.inf
        return cls(60 * (config.minutes or math.inf) * (1 - _TIME_MARGIN), requests * (1 - _REQUEST_MARGIN))

    @property
    def limited(self) -> bool:
        return math.isfinite(self.seconds) or math.isfinite(self.requests)

    def times(self, share: float) -> Allotment:
        return Allotment(self.seconds * max(share, 1e-9), self.requests * max(share, 1e-9))

    def share_of(self, seconds: float, requests: float = 0.0) -> float:
        return max(seconds / self.seconds, requests / self.requests)

    def episodes(self, cost: Cost) -> int:
        """How many fit."""
        return int(1 / max(self.share_of(cost.seconds, cost.requests), 1e-6))

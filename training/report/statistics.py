"""Intervals for one agent's mean, and for the paired difference between two that played the same problems."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Literal

Verdict = Literal["better", "worse", "too few episodes to tell"]


@dataclass(frozen=True)
class Difference:
    delta: float
    """The mean of after minus before. `low` and `high` are its 95% interval."""
    low: float
    high: float
    problems: int
    verdict: Verdict


def paired(before: Sequence[float], after: Sequence[float], independent: int | None = None) -> Difference:
    """`before[i]` and `after[i]` are scores on one problem. `independent` counts the pairs that repeat no other.

    A t interval, after adding two imagined pairs: one tie, half a win and half a loss, each as large as the largest
    difference seen. For scores of 0 and 1 that is Agresti and Min's adjustment (2005). A plain t interval or a
    bootstrap has no width when every pair agrees, and would call two wins out of two a certainty.
    """
    from scipy.special import stdtrit

    # Rounded, so that sums of the same rewards in another order are ties.
    differences = [round(second - first, 9) for first, second in zip(before, after, strict=True)]
    if not differences:
        raise ValueError("A difference needs at least one pair of scores.")
    count = independent or len(differences)
    delta = math.fsum(differences) / len(differences)
    scores = {*before, *after}
    reach = max(map(abs, differences)) or max(scores) - min(scores) or 1.0
    mean_square = math.fsum((difference / reach) ** 2 for difference in differences) / len(differences)

    centre = delta / reach * count / (count + 2)
    variance = (mean_square * count + 1) / (count + 2) - centre**2
    margin = float(stdtrit(max(count - 1, 1), 0.975)) * math.sqrt(variance / (count + 2))
    low, high = (centre - margin) * reach, (centre + margin) * reach
    if scores <= {0, 1}:
        low, high = max(low, -1.0), min(high, 1.0)
    verdict: Verdict = "better" if low > 0 else "worse" if high < 0 else "too few episodes to tell"
    return Difference(delta, low, high, count, verdict)


def mean_interval(values: Sequence[float]) -> tuple[float, float]:
    """The 95% interval of one agent's mean reward, by the same method, and never beyond the scores seen."""
    mean = math.fsum(values) / len(values)
    around = paired([mean] * len(values), values)
    return max(mean + around.low, min(values)), min(mean + around.high, max(values))


def rate_interval(values: Sequence[float]) -> tuple[float, float]:
    """Wilson's 95% interval for scores of 0 and 1."""
    # scipy.stats has this, but takes a second to import, which a short `gymdeck eval` would feel.
    count, rate, z = len(values), math.fsum(values) / len(values), NormalDist().inv_cdf(0.975)
    centre = (rate * count + z**2 / 2) / (count + z**2)
    margin = z * math.sqrt(rate * (1 - rate) * count + z**2 / 4) / (count + z**2)
    return max(0.0, min(rate, centre - margin)), min(1.0, max(rate, centre + margin))


def interval(values: Sequence[float], metric: str) -> tuple[float, float]:
    return rate_interval(values) if metric == "fix_rate" else mean_interval(values)

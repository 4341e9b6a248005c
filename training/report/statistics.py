"""Paired differences between two agents that played the same problems."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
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

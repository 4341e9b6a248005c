"""Before and after. Two scores stand side by side only if they are of the same problems."""

from __future__ import annotations

import math
from dataclasses import dataclass

from training.report.model import BASE, TRAINED, WARM, Comparison, Results


@dataclass(frozen=True)
class Gain:
    """How one agent's test compares with an earlier one's, in one metric."""

    before: float | None = None
    """The earlier agent's score, where both were scored on all the same problems."""
    paired: Comparison | None = None


def gain(results: Results, before: str, after: str, metric: str) -> Gain:
    first, second = results.overall(before), results.overall(after)
    if first is None or second is None:
        return Gain()
    wanted = before, after, metric
    row = next((row for row in results.comparisons if (row.before, row.after, row.metric) == wanted), None)
    start, end = first.value(metric), second.value(metric)
    if start is None or end is None or first.episodes != second.episodes or first.unscored or second.unscored:
        return Gain(paired=row)
    # An episode that does not say whether it succeeded drops its partner from the pairs too.
    agrees = row is None or math.isclose(end - start, row.delta, abs_tol=1e-6)
    return Gain(start if agrees else None, row)


def final_gain(results: Results, metric: str) -> Gain:
    """What the run gained. Where its weights are those it began with, any difference is noise."""
    return Gain() if _is_same_model(results, results.start) else gain(results, results.start, TRAINED, metric)


def _is_same_model(results: Results, before: str) -> bool:
    training = results.training
    if before == WARM:
        return training.ended_on is not None and not training.ended_on.grpo_steps
    return before == results.start and training.outcome != "trained" and not training.took_adapter


def comparisons_shown(results: Results) -> list[Comparison]:
    """Leaves out those of a model with itself, and those that would credit a run with its forerunner's gain."""
    return [
        row
        for row in results.comparisons
        if not (row.after == TRAINED and _is_same_model(results, row.before))
        and (row.before != BASE or results.start == BASE)
    ]

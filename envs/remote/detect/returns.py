"""Whether a step's reward is that step's own, to be summed, or the score so far, of which the last stands.

A score is carried: once a step has raised it, a move that would pay less on its own pays it again.
"""

from __future__ import annotations

import json
import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import combinations, pairwise
from typing import Literal

from envs.remote.detect.probe import Prober, Trace
from envs.remote.detect.survey import Survey
from envs.remote.dialects.paths import dotted, fields_of, value_at
from envs.remote.dialects.replies import Reading
from envs.remote.dialects.schema import is_number
from envs.remote.legal import LegalSource, legal_moves
from envs.remote.starts import Source

_EPSILON = 1e-6
_TRIFLE = 0.01
_FLOOR = 0.25
"""Up to this, a reward that is paid whatever is played is likelier a floor than a score."""
_FOLLOW_UPS = 4
_MOST_FALLS = 0.2
"""A score may be lost now and then. A reward for each step falls back far more often under random play."""


@dataclass(frozen=True)
class Returns:
    rule: Literal["sum", "last"]
    source: Source
    evidence: str
    doubtful: bool = False
    """Whether the other rule would give other returns and could not be ruled out."""


@dataclass(frozen=True)
class _Step:
    problem: str
    before: tuple[str, ...]
    """The moves that led here."""
    move: str
    previous: float | None
    reward: float
    done: bool


def _scored(trace: Trace, legal: list[LegalSource]) -> list[tuple[str, Reading]]:
    """The steps that count as evidence. An illegal move pays a floor or a fine under either rule, and so is none."""
    steps = []
    for before, (move, seen) in zip(trace.readings, trace.steps, strict=False):
        allowed = all(move.get(name, values[0]) in values for name, values in legal_moves(legal, before).items())
        if allowed and not (seen.error and seen.reward <= _TRIFLE):
            steps.append((json.dumps(move, sort_keys=True), seen))
    return steps


def probe_carrying(prober: Prober, survey: Survey, legal: list[LegalSource]) -> None:
    """Follows the shortest way to a raised reward with other moves, and then plays those moves without it."""
    rewards = [seen.reward for trace in prober.traces for _, seen in _scored(trace, legal)]
    raised = [
        (index, trace)
        for trace in prober.traces
        for index, (_, seen) in enumerate(trace.steps[:16])
        if not seen.done and seen.reward > max(min(rewards, default=0), 0) + _EPSILON
    ]
    if not raised or judge_returns(prober, legal).source != "assumed":
        return
    index, trace = min(raised, key=lambda found: found[0])
    moves = [move for move, _ in trace.steps[: index + 1]]
    for _ in range(_FOLLOW_UPS):
        followed = prober.run(trace.start, survey.after(moves), len(moves) + 3)
        if others := [move for move, _ in followed.moves[len(moves) :]]:
            prober.replay(trace.start, moves[:-1] + others + others[-1:])


def judge_returns(prober: Prober, legal: list[LegalSource]) -> Returns:
    series = [steps for trace in prober.traces if len(steps := [seen for _, seen in _scored(trace, legal)]) > 1]
    if not series:
        played = [trace for trace in prober.traces if trace.steps]
        if played and all(trace.done and len(trace.steps) == 1 for trace in played):
            return Returns("sum", "probed", "each probed episode had one step")
        return Returns("sum", "assumed", "probing found no two valid steps in a row")
    paying = [steps for steps in series if any(seen.reward for seen in steps[:-1])]
    if not paying:
        return Returns("sum", "assumed", "no probed step was paid before an episode's last")
    if all(map(_equals_running_total, paying)):
        return Returns("last", "stated", "the reward equals the server's own running total")
    moves = _steps(prober, legal)
    shown = ", ".join(f"{seen.reward:g}" for seen in max(paying, key=lambda one: len({s.reward for s in one[:4]}))[:4])
    carried, falls = _carried(moves)
    scores = carried or _climbs(series) or _adds_up(series) or _stays_at_its_problems_level(moves)
    if total := _total_field(series):
        return Returns("sum", "stated", f"`{total}` adds them up", doubtful=scores)
    if scores:
        return Returns("last", "probed", f"a reward is the score so far, as in {shown}")
    if falls >= 2 or all(step.reward <= 0 for step in moves if not step.done):
        return Returns("sum", "probed", f"a reward is not carried to the next step, as in {shown}")
    repeated = any(sum(seen.reward > _FLOOR for seen in one) > 1 for one in paying)
    return Returns("sum", "assumed", f"probing saw only rewards such as {shown}", doubtful=repeated)


def _equals_running_total(steps: list[Reading]) -> bool:
    paid = next(index for index, seen in enumerate(steps) if seen.reward)
    return all(any(math.isclose(seen.reward, total) for total in seen.running_totals) for seen in steps[paid:])


def _total_field(series: list[list[Reading]]) -> str | None:
    """A field that grows by each step's reward."""
    pairs = [(old, new) for steps in series for old, new in pairwise(steps) if not new.done or len(steps) == 2]
    if not any(min(abs(old.reward), abs(new.reward)) >= _TRIFLE for old, new in pairs):
        return None

    def grows(path: tuple[str, ...], old: Reading, new: Reading) -> bool:
        before, after = value_at(old.raw, path), value_at(new.raw, path)
        return is_number(before) and is_number(after) and math.isclose(after - before, new.reward, abs_tol=2e-3)

    paths = (path for path, value in fields_of(pairs[0][1].raw) if is_number(value))
    return next((dotted(path) for path in paths if all(grows(path, *pair) for pair in pairs)), None)


def _steps(prober: Prober, legal: list[LegalSource]) -> list[_Step]:
    found = []
    for trace in prober.traces:
        problem, scored = f"{trace.start} {prober.look(trace.first)}", _scored(trace, legal)[:32]
        for index, (move, seen) in enumerate(scored):
            before, previous = tuple(move for move, _ in scored[:index]), scored[index - 1][1].reward if index else None
            found.append(_Step(problem, before, move, previous, seen.reward, seen.done))
    return list(dict.fromkeys(found))


def _carried(steps: list[_Step]) -> tuple[bool, int]:
    """Whether a raised reward is carried to later steps, and how often it fell back instead."""
    lowest: dict[str, float] = defaultdict(lambda: math.inf)
    for step in steps:
        lowest[step.problem] = min(lowest[step.problem], step.reward)

    def height(step: _Step, reward: float | None) -> float:
        return max((reward or 0) - max(lowest[step.problem], 0), 0)

    raised = [step for step in steps if height(step, step.previous) > _EPSILON]
    kept = [step for step in raised if height(step, step.reward) >= height(step, step.previous) / 2]
    falls, ends = len(raised) - len(kept), [step for step in raised if step.done]
    if falls > _MOST_FALLS * len(raised) or sum(step in kept for step in ends) < len(ends) / 2:
        return False, falls

    def owed_to_the_past(step: _Step, other: _Step) -> bool:
        """The same move paid less where less had been earned, and the turn's number is not the reason."""
        if (other.problem, other.move) != (step.problem, step.move) or other.reward >= step.reward - _EPSILON:
            return False
        lead = (step.previous or 0) - (other.previous or 0)
        held = abs(step.reward - (step.previous or 0)) <= height(step, step.previous) / 4
        passed_on = len(other.before) == len(step.before) and 0.3 * lead <= step.reward - other.reward <= 1.25 * lead
        return lead > _EPSILON and (held or passed_on)

    # A quiz can be answered right several times running by luck, but not by two different answers to one question.
    either = any(
        (one.problem, one.before) == (two.problem, two.before) and one.move != two.move
        for one, two in combinations(kept, 2)
    )
    return (either or len(kept) >= 8) and any(owed_to_the_past(step, other) for step in kept for other in steps), falls


def _climbs(series: list[list[Reading]]) -> bool:
    """Whether rewards only ever rise towards 1, and add up to more. A small wage and then a prize is not that."""
    rewards = [[seen.reward for seen in steps] for steps in series]
    if any(new < old - _EPSILON or not 0 <= new <= 1 for one in rewards for old, new in pairwise(one)):
        return False
    levels = [sorted({reward for reward in one if reward > 0}) for one in rewards if sum(one) > 1 + _EPSILON]
    return any(len(paid) > 2 or (len(paid) == 2 and paid[0] >= 0.4) for paid in levels)


def _adds_up(series: list[list[Reading]]) -> bool:
    """Whether rewards take many values but move by only a few amounts, the first reward among them."""
    changes = {round(new.reward - old.reward, 6) for steps in series for old, new in pairwise(steps) if not new.done}
    rewards = {round(seen.reward, 6) for steps in series for seen in steps}
    from_zero = all(round(steps[0].reward, 6) in changes for steps in series)
    return from_zero and len(rewards) >= max(4, 2 * len(changes))


def _stays_at_its_problems_level(steps: list[_Step]) -> bool:
    """Whether each problem pays an amount of its own at every step, as the score of a state that no move improved."""
    paid: dict[str, set[float]] = defaultdict(set)
    for step in steps:
        paid[step.problem].add(round(step.reward, 6))
    levels = set().union(*paid.values())
    return (
        all(len(one) == 1 for one in paid.values())
        and len(levels) > 1
        and _FLOOR < max(levels) <= 1
        and min(levels) > 0
    )

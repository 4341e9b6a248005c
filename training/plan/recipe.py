"""GRPO's numbers, where they were not given: how large a step is, its rate, and whether it explores.

Many small updates teach far more than a few large ones. An untrained adapter takes a high rate, and must be kept from
settling early. A warm-started one is already sure of itself and far more sensitive, so it takes short steps.
"""

from __future__ import annotations

from collections.abc import Mapping

from training.config import RunConfig
from training.plan.record import GroupShape, Measurements, Taught
from training.plan.shares import Allotment

_STEPS, _FEW_STEPS, _FEWEST_STEPS = 150, 40, 12
"""A step grows while this many fit: freely, to have a second problem, and while its fixed cost is most of it."""
_TOKENS_A_STEP, _TOKENS_A_CALL = 300, 30
"""The fixed costs on a CPU, in tokens read: the prompt and the optimiser, and the reading of all weights by a call."""
_MOST_GROUPS = 32
_WITH_UPDATE = 2.5
"""A token that is played and trained on costs this many times one that is only read."""
_USUAL_SIZE = 4
_TOKENS_A_REPLY = 12
"""Where the probe saw no group played, its shape is guessed from random play."""

_RATE_TIMES_WIDTH = {"quick": 0.17, "gpu": 0.06}
"""These give 3e-4 for SmolLM2-135M, and 4e-5 for a 1.5B model, for which LoRA recipes use from 1e-5 to 1e-4."""
_FULL_FINETUNE = 0.1
_ENOUGH_STEPS, _MOST_FOR_FEW_STEPS = 400, 2.0
_SHARE_AFTER: Mapping[Taught, float] = {"nothing": 1, "grpo": 0.5, "explore": 0.3, "imitation": 0.25}
_TOP_RATE = 2e-4
"""After a top fit, GRPO trains one matrix, which it scales to suit this rate whatever the model."""
_BETA = 0.05
"""With no anchor, free text at an untrained adapter's rate soon becomes one well-paid phrase, whatever the prompt."""


def for_weights(config: RunConfig, measured: Measurements, taught: Taught, steps: int) -> dict[str, float]:
    """The settings that depend on what the weights were taught. `steps` is about how many will be taken."""
    share = _SHARE_AFTER.get(taught, 1.0)
    # Fewer steps have to be longer ones, or a rule that is hard to find is not found in time.
    if config.preset == "quick" and taught == "nothing":
        share = min(_MOST_FOR_FEW_STEPS, max(1.0, (_ENOUGH_STEPS / max(1, steps)) ** 0.5))
    rate = _RATE_TIMES_WIDTH[config.preset] / measured.width * share * (_FULL_FINETUNE if config.full_finetune else 1)
    rate = _TOP_RATE if taught == "top_fit" else rate
    explores = taught in ("nothing", "explore")
    is_anchored = taught == "nothing" and measured.free_text and not config.full_finetune
    return {
        "beta": _BETA * is_anchored if config.beta is None else config.beta,
        "learning_rate": config.learning_rate or float(f"{rate:.2g}"),
        "exploration": float(explores) if config.exploration is None else config.exploration,
    }


class StepCosts:
    """What a GRPO step takes of GRPO's part of the budget. Its groups are counted for one process."""

    def __init__(self, measured: Measurements, limits: Allotment, processes: int) -> None:
        self._measured, self._limits, self._processes = measured, limits, processes
        self.group = measured.group or GroupShape(
            first_tokens=measured.tokens, further_tokens=measured.tokens / 2, calls=_TOKENS_A_REPLY * measured.turns
        )
        self.fixed = limits.share_of((_TOKENS_A_STEP + _TOKENS_A_CALL * self.group.calls) * measured.token_seconds)

    def of_episodes(self, groups: int, size: int) -> float:
        measured = self._measured
        seconds = _WITH_UPDATE * self.group.tokens(size) * measured.token_seconds + size * measured.random.seconds
        return self._limits.share_of(groups * seconds, groups * size * self._processes * measured.random.requests)

    def steps(self, groups: int, size: int) -> float:
        return 1 / max(self.fixed + self.of_episodes(groups, size), 1e-9)


def step_size(config: RunConfig, costs: StepCosts) -> tuple[int, int]:
    """`groups` and `group_size`. One that has a value keeps it, and the other is fitted around it."""
    own_groups = config.groups and config.groups // config.processes
    size = config.group_size or _group_size(costs, own_groups or 1)
    groups = own_groups or _groups(costs, size)
    is_too_slow = costs.steps(groups, size) < _FEWEST_STEPS
    return groups * config.processes, config.group_size or (2 if is_too_slow else size)


def within_requests(config: RunConfig, costs: StepCosts) -> tuple[int, int]:
    """With no limit in minutes: the preset's sizes, made smaller until `steps` of them fit the requests."""
    groups, size = (config.groups or 1) // config.processes, config.group_size or _USUAL_SIZE
    while costs.steps(groups, size) < (config.steps or 0):
        if size > _USUAL_SIZE and not config.was_given("group_size"):
            size //= 2
        elif groups > 1 and not config.was_given("groups"):
            groups -= 1
        else:
            break
    return groups * config.processes, size


def _group_size(costs: StepCosts, groups: int) -> int:
    # Where a group's episodes share most of their tokens, more of them are nearly free.
    tokens = costs.group.tokens
    size = next((size for size in (16, 8) if tokens(size) < 1.6 * tokens(size // 2)), _USUAL_SIZE)
    while size > _USUAL_SIZE:
        # It is halved where that gives far more steps, or any more where they are few.
        steps, halved = costs.steps(groups, size), costs.steps(groups, size // 2)
        if steps >= max(min(_STEPS, 0.7 * halved), min(1.5 * _FEW_STEPS, 0.9 * halved)):
            break
        size //= 2
    return size


def _groups(costs: StepCosts, size: int) -> int:
    for groups in range(1, _MOST_GROUPS):
        is_mostly_fixed = costs.of_episodes(groups + 1, size) < costs.fixed
        if costs.steps(groups + 1, size) < (
            _FEWEST_STEPS if is_mostly_fixed else _FEW_STEPS if groups == 1 else _STEPS
        ):
            return groups
    return _MOST_GROUPS

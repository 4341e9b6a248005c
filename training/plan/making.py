"""`make_plan`: everything that a run decides for itself, as a pure function."""

from __future__ import annotations

import math
from itertools import accumulate
from typing import Any, get_args

from envs.errors import BadInput
from training.config import RunConfig
from training.config.settings import WHOLE_HISTORY
from training.plan import recipe, shares, teaching
from training.plan.record import Measurements, Plan, Taught, WarmStart
from training.plan.shares import Allotment, limit_names

_MOST_FOR_ONE_EPISODE, _MOST_FOR_A_GIVEN_TEST, _MOST_FOR_AN_EARLIER_TEST = 0.25, 0.5, 0.1
_LEAST_FOR_TRAINING = 0.05
"""A run that started very late still trains, and ends a little late."""
_HOPELESS = 0.3
"""Of a step. Costs are estimates, so GRPO is tried unless far less than one step fits."""
_LEAST_VALIDATED = 2
_LEAST_BATCH, _MANY_EPISODES = 12, 48
_WRITING = 3
"""What each token that an untrained model may write costs, in tokens read. Such a model also takes more turns."""


def make_plan(config: RunConfig, measured: Measurements) -> Plan:
    """`config` is the request, with what the environment has to say filled in. Raises BadInput if it cannot be met."""
    limits = Allotment.of(config, measured.meter)
    tests = _test_shares(config, measured, limits)
    validates = limits.times(2 * shares.VALIDATION_POINT).episodes(measured.model_episode()) >= _LEAST_VALIDATED
    point = shares.VALIDATION_POINT * (validates and config.evaluates)
    parts = {
        "baselines": tests["baselines"],
        "base_model": tests["earlier"] + point,
        "warm_start": 0.0,
        "grpo": point * config.reinforces,
        "evaluate": tests["final"] + tests["baselines"] + tests["further"] * measured.further_test_sets,
    }
    parts = {phase: share * (phase not in measured.completed) for phase, share in parts.items()}
    training = max(_LEAST_FOR_TRAINING, 1 - measured.spent - sum(parts.values()))

    source, notices = teaching.choose_source(config, measured, limits.times(training))
    warm_start, unused, batch = None, 0.0, config.warm_start_batch
    if source:
        its_tests = point + tests["earlier"]
        own = max(_LEAST_FOR_TRAINING, training - its_tests) * _warm_start_share(config, measured, source)
        warm_start = teaching.plan_warm_start(config, measured, source, limits.times(own))
        batch = teaching.examples_a_step(config, measured, warm_start, limits.times(own))
        unused = own * (1 - teaching.share_used(config, measured, source, limits.times(own)))
        parts["warm_start"] = (own + its_tests) * ("warm_start" not in measured.completed)
    for_grpo = max(_LEAST_FOR_TRAINING, training - parts["warm_start"]) * config.reinforces
    parts["grpo"] += for_grpo

    settings: dict[str, Any] = {"history": measured.history, "fixed_fields": measured.fixed_fields}
    if config.eval_episodes and not config.was_given("eval_episodes"):
        fitting = limits.times(tests["final"]).episodes(measured.model_episode())
        settings["eval_episodes"] = max(1, min(config.eval_episodes, fitting))
    settings |= _warm_start_settings(config, warm_start, batch)
    expected_steps, grpo_after = 0, {}
    if config.reinforces:
        its_own = limits.times(for_grpo + unused * ("warm_start" not in measured.completed))
        sizes, expected_steps = _step(config, measured, its_own, notices)
        grpo_after = {kind: recipe.for_weights(config, measured, kind, expected_steps) for kind in get_args(Taught)}
        settings |= sizes | grpo_after[taught_after(measured.taught, warm_start)]
    ends = accumulate(parts.values(), initial=measured.spent)
    return Plan(
        measured=measured,
        settings={name: value for name, value in settings.items() if value != getattr(config, name)},
        warm_start=warm_start,
        grpo_after=grpo_after,
        expected_steps=expected_steps,
        validates=validates,
        base_batch=_base_batch(config, measured, limits) if validates else 0,
        test_shares=tests,
        ends=dict(zip(("plan", *parts), ends, strict=True)),
        seconds={phase: round(share * limits.seconds, 1) for phase, share in parts.items() if config.minutes and share},
        notices=_view_notices(config, measured) | notices | _no_validation(config, validates),
    )


def taught_after(before: Taught, warm_start: WarmStart | None) -> Taught:
    """The most delicate teaching that the weights hold once the warm start is over."""
    if warm_start is None or warm_start.source == "adapter":
        return before
    return max(before, warm_start.teaches, key=get_args(Taught).index)


def _test_shares(config: RunConfig, measured: Measurements, limits: Allotment) -> dict[str, float]:
    cost = measured.model_episode()
    episode = limits.share_of(cost.seconds, cost.requests)
    needed = 1.2 * episode * (config.eval_episodes or 0)
    if needed > _MOST_FOR_A_GIVEN_TEST and config.was_given("eval_episodes"):
        raise BadInput(
            f"Testing on {config.eval_episodes:,} problems would take about {needed:.0%} of this run's budget. Lower "
            f"eval_episodes to {max(1, int(0.2 / episode)):,}, or raise {limit_names(config, measured.meter)}."
        )
    most = _MOST_FOR_A_GIVEN_TEST if config.was_given("eval_episodes") else _MOST_FOR_AN_EARLIER_TEST
    tests = {
        "baselines": shares.BASELINES,
        "earlier": max(shares.EARLIER_TEST, min(needed, _MOST_FOR_AN_EARLIER_TEST)),
        "final": max(shares.FINAL_TEST, min(1.2 * episode, _MOST_FOR_ONE_EPISODE), min(needed, most)),
        "further": shares.FURTHER_TEST,
    }
    return {name: share * config.evaluates for name, share in tests.items()}


def _base_batch(config: RunConfig, measured: Measurements, limits: Allotment) -> int:
    """An untrained model rambles, and on a CPU one rambling episode takes as long as many side by side."""
    its_part = limits.times(shares.EARLIER_TEST + shares.VALIDATION_POINT)
    count = its_part.episodes(measured.model_episode(_WRITING * (config.max_new_tokens or 0)))
    if config.from_run or measured.few_actions or count >= _MANY_EPISODES:
        return 0
    return max(count, min(_LEAST_BATCH, its_part.episodes(measured.model_episode())))


def _warm_start_share(config: RunConfig, measured: Measurements, source: str) -> float:
    if source == "adapter":
        return 0.0
    if not config.reinforces:
        return 1.0
    if source in ("expert", "search") and config.preset == "quick" and teaching.has_dear_steps(measured):
        return shares.WITH_DEAR_STEPS
    return shares.EXPLORING if source == "explore" and measured.teacher == "auto" else shares.WARM_START


def _warm_start_settings(config: RunConfig, warm_start: WarmStart | None, batch: int) -> dict[str, Any]:
    if warm_start is None:
        return {"warm_start_steps": 0}
    if warm_start.source == "adapter":
        return {"warm_start": "adapter"}
    rate = teaching.imitation_rate(config, warm_start, batch)
    return {"warm_start": warm_start.source, "warm_start_learning_rate": rate, "warm_start_batch": batch}


def _step(
    config: RunConfig, measured: Measurements, limits: Allotment, notices: dict[str, str]
) -> tuple[dict[str, Any], int]:
    """The sizes of a step, and about how many steps fit. Adds to `notices`."""
    costs = recipe.StepCosts(measured, limits, config.processes)
    groups, size = recipe.step_size(config, costs) if config.minutes else recipe.within_requests(config, costs)
    sizes: dict[str, Any] = {"groups": groups, "group_size": size}
    fitting = costs.steps(groups // config.processes, size) if limits.limited else math.inf
    advice = f"Raise {limit_names(config, measured.meter)}, or lower max_turns."
    has_no_room = fitting < _HOPELESS and not measured.has_checkpoint
    if has_no_room and any(map(config.was_given, ("groups", "group_size", "steps"))):
        raise BadInput(f"The budget has no room for one GRPO step of {groups} groups of {size} episodes. {advice}")
    if has_no_room:
        notices["no_grpo"] = f"GRPO takes no step: the budget has no room for {groups * size} episodes. {advice}"
        return sizes | {"steps": 0}, 0
    if config.steps and fitting < 0.8 * config.steps:
        notices["cut_short"] = f"The budget covers about {int(fitting):,} of GRPO's {config.steps:,} steps. {advice}"
    return sizes, max(1, int(min(fitting, config.steps or math.inf)))


def _no_validation(config: RunConfig, validates: bool) -> dict[str, str]:
    if validates or not config.evaluates:
        return {}
    advice = "Raise minutes or max_requests, or lower max_turns."
    return {"no_validation": f"Episodes cost too much for a validation curve to fit the budget. {advice}"}


def _view_notices(config: RunConfig, measured: Measurements) -> dict[str, str]:
    """What the model is not shown, and what it does not write."""
    notices = {}
    if config.history is None and measured.history != WHOLE_HISTORY:
        seen = f"the first observation and up to {measured.history} of the latest turns, since whole episodes are long"
        view = seen if measured.history else "the latest observation alone"
        notices["history"] = f"The model sees {view}. If it needs to remember more, set history."
    if config.fixed_fields is None and measured.fixed_fields:
        idle, held = ", ".join(name for name in measured.fixed_fields if name not in measured.held), measured.held
        sentences = [
            idle and f"No reward depended on {idle}, so the model spends no tokens there.",
            held
            and f"The model learns the action's choices, and does not write {', '.join(held)}: a short run needs a "
            "teacher (warm_start_from) to learn free text. Any reward for that text is given up.",
            "To have it write every field, set fixed_fields to {}.",
        ]
        notices["fixed_fields"] = " ".join(str(sentence) for sentence in sentences if sentence)
    return notices

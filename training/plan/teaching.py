"""Whether a run has a warm start, and how it learns."""

from __future__ import annotations

import math

from envs.errors import BadInput
from training.config import RunConfig
from training.plan.record import TRIAL_SIZE, Measurements, WarmStart
from training.plan.shares import Allotment

WORTH_A_FIT = 10
"""Steps. A shorter warm start is over before a fit of the model's top, or a whitening, would be."""
WHITENING_TOKENS = 900
"""The directions that whitened steps shrink are measured on at most this many."""
_LONG_GROUP = 600
"""Tokens. Where a group holds more, minutes on a CPU give GRPO too few updates, and a search teaches more."""
_LEAST_EXPLORED, _CHEAP_EXPLORING = 60, 20_000
"""Episodes. Exploring tries a dozen things on each problem, so with fewer it finds nothing worth imitating."""
_TRIES_AN_EXAMPLE = 20
_TOKENS_A_STEP = 3000
"""Under a time limit, a step takes no more than this of long episodes, so that there are enough steps."""
_FEWEST_TOKENS_A_STEP, _ENOUGH_STEPS = 600, 200
"""Many small steps teach far more than a few large ones, so an expert's examples are spread over this many."""
_WITH_BACKWARD = 3
"""A token that is trained on costs this many times one that is only read."""
_RATES = {"quick": 1.2e-3, "gpu": 2e-4}
_RATE_AFTER_A_FIT = 0.2

REASONS = {
    "expert": "imitates the environment's own expert",
    "borrow": "borrows the expert of a built-in that takes the same kind of action",
    "search": "imitates a search with no model, because GRPO alone would get too few episodes to compare",
    "explore": "imitates the best of many tries at each problem, because GRPO alone would get too little to compare. A "
    "teacher (warm_start_from MODEL@BASE_URL) usually does better",
    "teacher": "imitates the best episodes of the endpoint that warm_start_from names",
    "adapter": "takes the weights that warm_start_from names",
    "sft": "imitates the replies in the file that warm_start_from names",
    "dpo": "learns from the preferences in the file that warm_start_from names",
}


def is_left_to_a_trial(config: RunConfig, teacher: str) -> bool:
    """Whether the model's trial groups are to say if there is a warm start."""
    is_asked_for = config.was_given("warm_start_steps")
    return teacher == "auto" and config.reinforces and config.warm_start_steps != 0 and not is_asked_for


def has_dear_steps(measured: Measurements) -> bool:
    """Whether GRPO would have to write free text, or read long episodes."""
    return not measured.few_actions or bool(measured.group and measured.group.tokens(TRIAL_SIZE) > _LONG_GROUP)


def choose_source(config: RunConfig, measured: Measurements, training: Allotment) -> tuple[str | None, dict[str, str]]:
    """The warm start's source, or None, and what the user is told. `training` is all the budget for training."""
    source = measured.teacher
    if config.warm_start_steps == 0 and source != "adapter":
        return None, {}
    if source == "search" and not measured.few_actions:
        raise BadInput("The search needs actions that can be listed. Set warm_start to explore, or name a teacher.")
    search_is_better = measured.few_actions and config.preset == "quick" and has_dear_steps(measured)
    if is_left_to_a_trial(config, source) and measured.has_signal and not search_is_better:
        return None, {"warm_start": "There is no warm start: GRPO has episodes to compare, and gets all the time."}
    if source == "auto":
        source = "search" if measured.few_actions else "explore"
    # With no history a search learns from each turn, and so from a few long episodes too.
    needs_episodes = source == "explore" or (source == "search" and measured.history != 0)
    if needs_episodes and training.episodes(measured.random) < _LEAST_EXPLORED:
        cause = (
            "episodes are too costly to explore within the budget. Raise minutes, or name a teacher or a data file in "
            "warm_start_from."
        )
        if config.was_given("warm_start") or config.was_given("warm_start_steps"):
            raise BadInput(f"The warm start cannot run: {cause}")
        return None, {"warm_start_skipped": f"There is no warm start: {cause}"}
    notices = {"warm_start": f"The warm start {REASONS[source]}."} if config.warm_start == "auto" else {}
    if config.thinking and source not in ("sft", "dpo", "adapter"):
        notices["no_thoughts"] = (
            "The warm start's examples hold no thoughts, so the model learns to skip them. To keep its thinking, set "
            "warm_start_steps to 0, or give a file of replies that think."
        )
    return source, notices


def plan_warm_start(config: RunConfig, measured: Measurements, source: str, limits: Allotment) -> WarmStart:
    """`limits` is the warm start's own part of the budget."""
    if source == "adapter":
        return WarmStart(source=source)
    is_long = (config.warm_start_steps or math.inf) >= WORTH_A_FIT
    # A fit leaves GRPO one matrix to train. A GPU needs no such short cut, and exploring is only to get GRPO going.
    is_for_grpo = source == "explore" and config.reinforces
    top_fit = measured.can_fit_top and measured.on_cpu and is_long and source != "dpo" and not is_for_grpo
    # Whitening and rounding were measured on such imitation alone.
    is_small = config.preset == "quick" and config.processes == 1 and measured.on_cpu and config.precision == "float32"
    is_plain = is_small and not top_fit and source != "dpo" and not config.full_finetune
    is_capped = config.minutes and source != "dpo" and not config.was_given("warm_start_batch")
    # An expert's episodes may be far longer than the random ones by which the batch is fitted.
    most = 2 * _tokens_a_step(config, measured, limits) if fits_its_batch(config, source) else math.inf
    return WarmStart(
        source=source,
        top_fit=top_fit,
        whitens=is_plain and is_long and limits.share_of(2 * WHITENING_TOKENS * measured.token_seconds) < 0.15,
        # A timed run's result depends on the machine anyway, and rounding buys it a third more steps.
        rounds=is_plain and is_long and bool(config.minutes) and not config.was_given("precision"),
        branches=source == "expert" and config.preset == "quick" and measured.cheap_openings,
        step_tokens=round(min(_TOKENS_A_STEP, most)) if is_capped else None,
        cheap_episodes=limits.limited and limits.episodes(measured.random) > _CHEAP_EXPLORING,
    )


def fits_its_batch(config: RunConfig, source: str) -> bool:
    """Whether the plan chooses `warm_start_batch`."""
    return source in ("expert", "borrow") and bool(config.minutes) and not config.was_given("warm_start_batch")


def examples_a_step(config: RunConfig, measured: Measurements, warm_start: WarmStart, limits: Allotment) -> int:
    """`limits` is the warm start's own part of the budget. A top fit takes its examples all at once."""
    if warm_start.top_fit or not fits_its_batch(config, warm_start.source):
        return config.warm_start_batch
    examples = math.ceil(_tokens_a_step(config, measured, limits) / max(1.0, measured.tokens))
    return min(config.warm_start_batch, config.processes * examples)


def _tokens_a_step(config: RunConfig, measured: Measurements, limits: Allotment) -> float:
    seconds = limits.seconds / (config.warm_start_steps or _ENOUGH_STEPS)
    return max(_FEWEST_TOKENS_A_STEP, seconds / max(1e-9, _WITH_BACKWARD * measured.token_seconds))


def share_used(config: RunConfig, measured: Measurements, source: str, limits: Allotment) -> float:
    """About how much of its `limits` a warm start takes. One with a number of steps may leave GRPO most of them."""
    if config.warm_start_steps is None or source in ("search", "teacher"):
        return 1.0
    played = {"explore": _TRIES_AN_EXAMPLE, "expert": 1}.get(source, 0)
    seconds = _WITH_BACKWARD * measured.tokens * measured.token_seconds + played * measured.random.seconds
    example = limits.share_of(seconds, played * measured.random.requests)
    return min(1.0, config.warm_start_steps * config.warm_start_batch * example)


def imitation_rate(config: RunConfig, warm_start: WarmStart, batch: int) -> float:
    """A `batch` that the plan made smaller gives noisier steps, so they are made shorter."""
    rate = _RATES[config.preset] * (_RATE_AFTER_A_FIT if warm_start.top_fit else 1)
    rate *= (batch / config.warm_start_batch) ** (1 / 3)
    return config.warm_start_learning_rate or float(f"{rate:.2g}")

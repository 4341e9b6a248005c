"""The settings of GRPO that were left to the run: how large a step is, its rate, and whether it explores.

Many small updates teach far more than a few large ones. An untrained adapter takes a high rate, and must be kept from
settling early. A warm-started one is already sure of itself and far more sensitive, so it takes short steps.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from training.config.resolve import changed
from training.job import Job
from training.job.budget import Allowance
from training.job.survey import Survey
from training.job.trial import Trial

_STEPS, _FEW_STEPS, _FEWEST_STEPS = 150, 40, 12
"""A step grows while this many fit: freely, to have a second problem, and while its fixed cost is most of it."""
_TOKENS_A_STEP, _TOKENS_A_CALL = 300, 30
"""The fixed costs on a CPU, in tokens read: the prompt and the optimiser, and the reading of all weights by a call."""
_MOST_GROUPS = 32
_WITH_UPDATE = 2.5
"""A token that is played and trained on costs this many times one that is only read."""
_RATE_TIMES_WIDTH = 0.17
"""It gives 3e-4 for a model that is 576 wide."""
_FULL_FINETUNE_RATE = 0.1
_TOP_RATE = 0.04
"""Of the size of the fitted matrix's entries."""
_TOP = "rate of the top layer"
_SHORT_STEP = 0.02
"""The KL divergence, for each reply, by which an update may move a warm-started policy."""


@dataclass(frozen=True)
class Recipe:
    """What GRPO needs beside the config."""

    max_kl: float | None
    only: torch.Tensor | None = None
    """The one weight to train, if not all."""


def step_size(found: Survey, tried: Trial, allowance: Allowance, processes: int) -> tuple[int, int]:
    """`groups` and `group_size` that fit the allowance."""

    fixed = _TOKENS_A_STEP + _TOKENS_A_CALL * tried.calls

    def own_cost(groups: int, size: int) -> float:
        """The share of the allowance that a step's episodes take, beside its fixed cost."""
        seconds = _WITH_UPDATE * tried.tokens(size) * found.token_seconds + size * found.seconds
        return allowance.share_of(groups * seconds, groups * size * processes * found.requests)

    fixed_cost = allowance.share_of(fixed * found.token_seconds, 0)

    def steps(groups: int, size: int) -> float:
        return 1 / max(fixed_cost + own_cost(groups, size), 1e-9)

    # Where a group's episodes share most of their tokens, more of them are nearly free.
    size = next((size for size in (16, 8) if tried.tokens(size) < 1.6 * tried.tokens(size // 2)), 4)
    while size > 4 and steps(1, size) < min(_STEPS, 0.7 * steps(1, size // 2)):
        size //= 2
    groups = 1
    while groups < _MOST_GROUPS:
        least = _FEWEST_STEPS if own_cost(groups + 1, size) < fixed_cost else _FEW_STEPS if groups == 1 else _STEPS
        if steps(groups + 1, size) < least:
            break
        groups += 1
    return groups * processes, size if steps(groups, size) >= _FEWEST_STEPS else 2


def fit_step(job: Job, found: Survey, tried: Trial, allowance: Allowance) -> None:
    """Sets `groups` and `group_size` under `fit_to_minutes`, unless a checkpoint was made with those that it has."""
    if not job.ranks.first(lambda: bool(job.writer.run.checkpoints)):
        groups, size = step_size(found, tried, allowance, job.ranks.count) if tried.groups else (job.ranks.count, 2)
        job.writer.update_config(changed(job.config, {"groups": groups, "group_size": size}))


def settle(job: Job, warm: bool) -> Recipe:
    """Fills in the rate and the exploration where they are blank. `warm` says that the weights have been trained."""
    config, policy = job.config, job.engine.policy
    warm = warm or any(weight.any() for name, weight in policy.model.named_parameters() if ".lora_B." in name)
    was_explored = job.ranks.first(lambda: any(row.source == "explore" for row in job.writer.run.warm_start(-1)))
    rate = _RATE_TIMES_WIDTH / policy.model.get_input_embeddings().weight.shape[1]
    rate *= _FULL_FINETUNE_RATE if config.full_finetune else 1
    is_ours = job.writer.run.asked.learning_rate is None
    only = _fitted_matrix(job) if (is_ours and not config.beta) or job.budget.has_decided(_TOP) else None
    if only is not None:
        rate = job.budget.decide(_TOP, lambda: min(1.0, _TOP_RATE * only.square().mean().sqrt().item()))
        job.writer.notice(
            "top_only",
            f"GRPO trains the fitted top layer alone, at a rate of {rate:.2g}. To train all layers, set learning_rate.",
        )
    explores = was_explored or not warm
    chosen: dict[str, Any] = {"learning_rate": float(f"{rate:.2g}"), "exploration": float(explores)}
    job.writer.update_config(changed(config, {name: chosen[name] for name in chosen if getattr(config, name) is None}))
    return Recipe(config.max_kl or (_SHORT_STEP if warm and is_ours else None), only)


def _fitted_matrix(job: Job) -> torch.Tensor | None:
    """After a top fit, the fitted adapter's second matrix.

    That fit magnifies every change below it: a rate of 1e-6 on the whole adapter already moves the policy as far as an
    update should, and mostly by noise. This matrix reads a few well-scaled features, and learns steadily.
    """
    if "top_fit" not in job.ranks.first(lambda: {row.method for row in job.writer.run.warm_start()}):
        return None
    adapter = job.engine.policy.model.get_decoder().layers[-1].mlp.down_proj
    matrix = adapter.lora_B[adapter.active_adapters[0]].weight
    return matrix if matrix.any() else None  # Validation may have preferred the weights from before the fit.

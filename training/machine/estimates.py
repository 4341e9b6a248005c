"""How long a run will take, before it has timed itself."""

from __future__ import annotations

import math

from training.config import RunConfig, warm_start_seconds
from training.machine import footprint, hardware

# Seconds for each unit of work, by accelerator: (parameters of the model timed, start-up, a supervised example,
# an episode played, an episode played and trained on). Rough figures; no GPU has been timed.
_COSTS = {
    "cpu": (135e6, 20.0, 0.35, 0.3, 0.13),
    "mps": (135e6, 20.0, 0.1, 0.1, 0.2),
    "cuda": (1.5e9, 60.0, 0.05, 0.1, 0.2),
}
_UNTRAINED = 3
"""How many times longer the base model's episodes take: it rambles, and no two of its replies are alike."""


def estimate_phases(config: RunConfig, test_seconds: float | None = None) -> dict[str, float]:
    """Rough seconds for each phase that takes any. Contacts nothing.

    Episodes cost what sysadmin's do, unless `test_seconds` says how long the base model's test took.
    """
    accelerator = hardware.accelerator(config.device)
    timed_parameters, start_up, example, played, trained = _COSTS[accelerator]
    scale = (footprint.parameters(config.model) or timed_parameters) / timed_parameters
    if accelerator == "cpu":
        scale = max(scale, 0.1) * (2 / min(hardware.cores(), 16)) ** 0.7
    else:
        scale = max(scale, 0.5) / config.processes
    base_model = config.eval_episodes * played * _UNTRAINED * scale
    pace = test_seconds / base_model if test_seconds and base_model else 1.0
    evaluation = config.eval_episodes * played * pace * scale
    # An opening costs about a quarter of a whole example.
    examples = config.warm_start_steps * config.warm_start_batch * (1 + config.warm_start_openings / 4)
    warm_start = min(examples * example * scale, warm_start_seconds(config))
    step = config.groups * config.group_size * trained * pace * scale * (4 if config.engine == "plain" else 1)
    return {
        "load": start_up,
        "base_model": base_model * pace,
        "warm_start": warm_start + evaluation if warm_start else 0.0,
        "grpo": min(config.steps * step, 60 * (config.train_minutes or math.inf) - warm_start),
        "evaluate": evaluation,
    }


def estimate_seconds(config: RunConfig) -> float:
    return min(sum(estimate_phases(config).values()), 60 * (config.minutes or math.inf))

"""GRPO for a model whose warm start fitted its top layer alone.

That fit magnifies every change below it: a rate of 1e-6 on the whole adapter already moves the policy as far as an
update should, and mostly by noise. The fitted adapter's second matrix reads a few well-scaled features, so a short run
trains that matrix alone. It learns steadily from there, and an update needs no backward pass through the other layers.
"""

from __future__ import annotations

from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState

from training.config.presets import MAX_KL, non_default_settings
from training.config.resolve import changed
from training.job import Job

_RATE = 0.04
"""Of the size of the matrix's entries."""


class OnlyTrain(TrainerCallback):
    """Freezes all weights but one. It does so at every step, because loading a checkpoint thaws them."""

    def __init__(self, job: Job, trained: torch.Tensor) -> None:
        self._frozen = [parameter for parameter in job.engine.policy.trainable if parameter is not trained]

    def on_step_begin(self, args: Any, state: TrainerState, control: TrainerControl, **more: Any) -> None:
        for parameter in self._frozen:
            parameter.requires_grad_(False)


def adapt_to_top_fit(job: Job) -> list[TrainerCallback]:
    """Settles GRPO's rate and trust region after a top fit, and gives the callbacks that go with them."""
    writer, config = job.writer, job.config
    if "top_fit" not in job.ranks.first(lambda: {row.method for row in writer.run.warm_start()}):
        return []
    if not config.fit_to_minutes or config.beta or "learning_rate" in non_default_settings(writer.run.asked):
        writer.update_config(changed(config, {"max_kl": config.max_kl or MAX_KL}))
        return []
    adapter = job.engine.policy.model.get_decoder().layers[-1].mlp.down_proj
    matrix = adapter.lora_B[adapter.active_adapters[0]].weight
    rate = job.budget.decide("rate of the top layer", lambda: float(f"{_RATE * matrix.square().mean().sqrt():.2g}"))
    if not rate:  # Validation preferred the weights from before the fit.
        return []
    writer.update_config(changed(config, {"learning_rate": min(rate, 1.0)}))
    writer.notice(
        "top_only",
        f"GRPO trains the fitted top layer alone, at a rate of {rate:g}. To train every layer, set learning_rate.",
    )
    return [OnlyTrain(job, matrix)]

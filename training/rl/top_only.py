"""GRPO for a model whose top layer was fitted.

That fit magnifies every change below it, so that even a rate of 6e-7 on the whole adapter can undo it. GRPO therefore
trains the fitted adapter's second matrix alone, which also saves the backward pass through the other layers.
"""

from __future__ import annotations

from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState

from training.policy.engine import Engine
from training.policy.top_layer import top_adapter

_ENTRY_SIZE = 0.012
"""The matrix is scaled to this size, and its partner the other way, so that an ordinary learning rate suits it."""


class TopOnly(TrainerCallback):
    def __init__(self, frozen: list[torch.nn.Parameter]) -> None:
        self._frozen = frozen

    def on_step_begin(self, args: Any, state: TrainerState, control: TrainerControl, **more: Any) -> None:
        """PEFT thaws the weights whenever it loads a checkpoint or has scored the reference."""
        for parameter in self._frozen:
            parameter.requires_grad_(False)

    def on_pre_optimizer_step(self, args: Any, state: TrainerState, control: TrainerControl, **more: Any) -> None:
        for parameter in self._frozen:
            parameter.grad = None


@torch.no_grad()
def train_top_only(engine: Engine) -> list[TrainerCallback]:
    """Rescales the fitted adapter, which changes no output, and gives the callbacks that freeze all else."""
    adapter: Any = top_adapter(engine)
    if adapter is None:
        return []
    first, second = (part[adapter.active_adapters[0]].weight for part in (adapter.lora_A, adapter.lora_B))
    if not second.any():
        return []
    excess = second.square().mean().sqrt() / _ENTRY_SIZE
    first *= excess
    second /= excess
    engine.weights_changed()
    return [TopOnly([parameter for parameter in engine.policy.trainable if parameter is not second])]

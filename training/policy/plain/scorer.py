"""Scores padded rows with the model's own `forward`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from envs.tokens import Tokens
from training.policy.grammar import Logits
from training.policy.scorers import Forward, Scorer, model_input, sharing_order


class PlainScorer(Scorer):
    def __init__(self, model: Any) -> None:
        self._model = model

    def _forward_passes(self, rows: Sequence[Tokens], budget: int) -> Iterator[Forward]:
        pack: list[int] = []
        for index in sorted(sharing_order(rows), key=lambda index: len(model_input(rows[index]))):
            if pack and (len(pack) + 1) * len(model_input(rows[index])) > budget:
                yield Forward(pack, *self._states([rows[member] for member in pack]))
                pack = []
            pack.append(index)
        if pack:
            yield Forward(pack, *self._states([rows[member] for member in pack]))

    def _states(self, rows: list[Tokens]) -> tuple[Tensor, list[int]]:
        inputs = [model_input(row) for row in rows]
        width, device = max(map(len, inputs)), self._model.device
        kept = sorted({choice.position - 1 for row in rows for choice in row.choices})
        self.computed += width * len(rows)
        # Padding comes last, where no real token of a causal model can see it.
        ids = torch.tensor([[*row, *row[-1:] * (width - len(row))] for row in inputs], device=device)
        self._model.train(self._model.training or (torch.is_grad_enabled() and self._model.is_activation_checkpointing))
        logits = self._model(input_ids=ids, use_cache=False, logits_to_keep=torch.tensor(kept, device=device)).logits
        if logits.shape[1] != len(kept):  # A few architectures ignore `logits_to_keep`.
            logits = logits[:, kept]
        column = {position: index for index, position in enumerate(kept)}
        sources = [
            index * len(kept) + column[choice.position - 1] for index, row in enumerate(rows) for choice in row.choices
        ]
        return logits.flatten(0, 1), sources

    def _logits(self, states: Tensor, masks: Sequence[bytes | None]) -> Logits:
        return Logits(states)

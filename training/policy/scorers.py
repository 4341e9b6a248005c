"""Log-probabilities of chosen tokens, and their gradients, a pack of episodes at a time.

A loss reaches a scorer as one weight a token: its derivative by that token's log-probability. So each pack can be
backpropagated and freed before the next, and memory depends on the budget and not on the batch.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from envs.tokens import Tokens
from training.policy.grammar import entropies, log_probabilities

_LOGIT_ROWS = 192
"""Rows of logits alive at once. With a large vocabulary they outweigh everything else."""


@dataclass(frozen=True)
class Scores:
    """For one episode, a number for each of its choices."""

    logprobs: Tensor
    entropies: Tensor


def model_input(row: Tokens) -> tuple[int, ...]:
    """The tokens that the row's choices depend on."""
    return row.ids[: row.choices[-1].position]


class Scorer(ABC):
    computed = 0
    """Tokens passed through the model so far."""

    def score(
        self, rows: Sequence[Tokens], budget: int, temperature: float, weights: Sequence[Tensor] | None = None
    ) -> list[Scores]:
        """With `weights`, also adds the gradient of the weighted sum of log-probabilities to the parameters."""
        scores = [Scores(torch.zeros(0), torch.zeros(0))] * len(rows)
        order = sorted((index for index, row in enumerate(rows) if row.choices), key=lambda index: rows[index].ids)
        with torch.set_grad_enabled(weights is not None):
            for pack in self._packs(rows, order, budget):
                packed = [rows[index] for index in pack]
                flat = torch.cat([weights[index] for index in pack]) if weights is not None else None
                counts = [len(row.choices) for row in packed]
                logprobs, entropy = self._score_pack(packed, temperature, flat)
                for index, *parts in zip(pack, logprobs.split(counts), entropy.split(counts), strict=True):
                    scores[index] = Scores(*parts)
        return scores

    def top_states(self, rows: Sequence[Tokens], budget: int) -> tuple[Tensor, Tensor] | None:
        """As `Engine.top_states`. None where the scorer cannot see inside the model."""
        return None

    def _score_pack(self, rows: list[Tokens], temperature: float, weights: Tensor | None) -> tuple[Tensor, Tensor]:
        states, sources = self._states(rows)
        choices = [(row.ids[choice.position], choice.allowed) for row in rows for choice in row.choices]
        distinct: dict[tuple[int, bytes | None], int] = {}
        shared = [
            distinct.setdefault((source, mask), len(distinct))
            for source, (_, mask) in zip(sources, choices, strict=True)
        ]
        index = torch.tensor(shared, device=states.device)
        tokens = torch.tensor([token for token, _ in choices], device=states.device)
        needed = states.index_select(0, torch.tensor([source for source, _ in distinct], device=states.device))
        leaf = needed.detach().requires_grad_(weights is not None)
        masks = [mask for _, mask in distinct]
        logprobs, entropy = torch.zeros(2, len(choices), device=states.device)
        for start in range(0, len(masks), _LOGIT_ROWS):
            part = slice(start, start + _LOGIT_ROWS)
            inside = (index >= start) & (index < part.stop)
            table = log_probabilities(self._logits(leaf[part]), masks[part], temperature)
            picked = table[index[inside] - start, tokens[inside]]
            logprobs[inside] = picked.detach()
            if weights is None:
                entropy[inside] = entropies(table, table.exp())[index[inside] - start]
            else:
                picked.backward(weights.to(picked)[inside])
        if weights is not None and needed.requires_grad:
            needed.backward(leaf.grad)
        return logprobs.cpu(), entropy.cpu()

    @abstractmethod
    def _packs(self, rows: Sequence[Tokens], order: list[int], budget: int) -> Iterator[list[int]]:
        """Runs of `order` that fit the budget. An episode longer than the budget is a pack of its own."""

    @abstractmethod
    def _states(self, rows: list[Tokens]) -> tuple[Tensor, list[int]]:
        """A matrix, and for each choice in turn the row of it from which `_logits` predicts that choice."""

    @abstractmethod
    def _logits(self, states: Tensor) -> Tensor: ...

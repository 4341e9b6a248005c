"""Log-probabilities of chosen tokens, and their gradients, a pack of episodes at a time.

A loss reaches a scorer as one weight a token: its derivative by that token's log-probability. So each pack can be
backpropagated and freed before the next, and memory depends on the budget and not on the batch.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from envs.tokens import Tokens
from training.policy.grammar import Logits, entropies, log_probabilities
from training.policy.transfer import to_device

_LOGIT_ROWS = 128
"""Rows of logits alive at once. With a large vocabulary they outweigh everything else."""


@dataclass(frozen=True)
class Scores:
    """For one episode, a number for each of its choices."""

    logprobs: Tensor
    entropies: Tensor


@dataclass(frozen=True)
class Forward:
    """The forward pass of one pack, up to the states from which logits are computed."""

    pack: list[int]
    """The episodes in it, by their place among those being scored."""
    states: Tensor
    sources: list[int]
    """For each choice of each episode in turn, the row of `states` that predicts it."""


def model_input(row: Tokens) -> tuple[int, ...]:
    """The tokens that the row's choices depend on."""
    return row.ids[: row.choices[-1].position]


def sharing_order(rows: Sequence[Tokens]) -> list[int]:
    """The rows that have choices, in an order that puts those with the same start side by side."""
    return sorted((index for index, row in enumerate(rows) if row.choices), key=lambda index: rows[index].ids)


class Scorer(ABC):
    computed = 0
    """Tokens passed forward through the model so far."""

    def score(
        self, rows: Sequence[Tokens], budget: int, temperature: float, weights: Sequence[Tensor] | None = None
    ) -> list[Scores]:
        """With `weights`, also adds the gradient of the weighted sum of log-probabilities to the parameters."""
        scores = [Scores(torch.zeros(0), torch.zeros(0))] * len(rows)
        with torch.set_grad_enabled(weights is not None):
            for forward in self._forward_passes(rows, budget):
                pack = forward.pack
                flat = torch.cat([weights[index] for index in pack]) if weights is not None else None
                logprobs, entropy = self._score_pack([rows[index] for index in pack], forward, temperature, flat)
                del forward  # The next pack's forward pass needs the memory.
                counts = [len(rows[index].choices) for index in pack]
                for index, *parts in zip(pack, logprobs.split(counts), entropy.split(counts), strict=True):
                    scores[index] = Scores(*parts)
        return scores

    def top_states(self, rows: Sequence[Tokens], budget: int) -> tuple[Tensor, Tensor] | None:
        """As `Engine.top_states`. None where the scorer cannot see inside the model."""
        return None

    def _score_pack(self, rows: list[Tokens], forward: Forward, temperature: float, weights: Tensor | None) -> Tensor:
        """Two rows on the CPU: each choice's log-probability, and when there are no weights its entropy."""
        device = forward.states.device
        chosen = np.array([row.ids[choice.position] for row in rows for choice in row.choices])
        allowed = [choice.allowed for row in rows for choice in row.choices]
        # Choices that have the same node and the same mask share one distribution.
        distinct: dict[tuple[int, bytes | None], int] = {}
        shared = np.array(
            [distinct.setdefault(key, len(distinct)) for key in zip(forward.sources, allowed, strict=True)]
        )
        needed = forward.states.index_select(0, to_device([source for source, _ in distinct], device))
        leaf = needed.detach().requires_grad_(weights is not None)
        masks = [mask for _, mask in distinct]
        results = torch.zeros(2, len(chosen), device=device)
        for start in range(0, len(masks), _LOGIT_ROWS):
            part = slice(start, start + _LOGIT_ROWS)
            inside = np.flatnonzero((shared >= start) & (shared < part.stop))
            logits = self._logits(leaf[part], masks[part])
            table = log_probabilities(logits, masks[part], temperature)
            places, lines, columns = to_device([inside, shared[inside] - start, logits.columns(chosen[inside])], device)
            picked = table[lines, columns]
            results[0, places] = picked.detach()
            if weights is None:
                results[1, places] = entropies(table, table.exp())[lines]
            else:
                picked.backward(weights[inside].to(picked))
        if weights is not None and needed.requires_grad:
            needed.backward(leaf.grad)
        return results.cpu()

    @abstractmethod
    def _forward_passes(self, rows: Sequence[Tokens], budget: int) -> Iterator[Forward]:
        """Packs that fit the budget and hold each row that has choices. Each is scored before the next is asked for."""

    @abstractmethod
    def _logits(self, states: Tensor, masks: Sequence[bytes | None]) -> Logits:
        """For each of the states, the logits of at least the tokens that its mask allows."""

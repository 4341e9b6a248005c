"""Log-probabilities of chosen tokens, and their gradients, a pack of episodes at a time.

A loss reaches a scorer as one weight a token: its derivative by that token's log-probability. So each pack can be
backpropagated and freed before the next, and memory depends on the budget and not on the batch.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from envs.tokens import Tokens
from training.policy.grammar import entropies, log_probabilities
from training.policy.tree.decoder import Decoder
from training.policy.tree.token_tree import TokenTree, chunks

_LOGIT_ROWS = 192
"""Rows of logits alive at once. With a large vocabulary they outweigh everything else."""


@dataclass(frozen=True)
class Scores:
    """For one episode, a number for each of its choices."""

    logprobs: Tensor
    entropies: Tensor


def _inputs(row: Tokens) -> tuple[int, ...]:
    return row.ids[: row.choices[-1].position]


class Scorer(ABC):
    computed = 0
    """Tokens passed through the model so far."""

    def score(
        self, rows: Sequence[Tokens], budget: int, temperature: float, weights: Sequence[Tensor] | None = None
    ) -> list[Scores]:
        """With `weights`, also adds the gradient of the weighted sum of log-probabilities to the parameters."""
        scores = [Scores(torch.zeros(0), torch.zeros(0))] * len(rows)
        order = sorted((at for at, row in enumerate(rows) if row.choices), key=lambda at: rows[at].ids)
        with torch.set_grad_enabled(weights is not None):
            for pack in self._packs(rows, order, budget):
                packed = [rows[at] for at in pack]
                flat = torch.cat([weights[at] for at in pack]) if weights is not None else None
                counts = [len(row.choices) for row in packed]
                logprobs, entropy = self._score_pack(packed, temperature, flat)
                for at, *parts in zip(pack, logprobs.split(counts), entropy.split(counts), strict=True):
                    scores[at] = Scores(*parts)
        return scores

    def _score_pack(self, rows: list[Tokens], temperature: float, weights: Tensor | None) -> tuple[Tensor, Tensor]:
        states, sources = self._states(rows)
        choices = [(row.ids[choice.position], choice.allowed) for row in rows for choice in row.choices]
        distinct: dict[tuple[int, bytes | None], int] = {}
        shared = [
            distinct.setdefault((at, mask), len(distinct)) for at, (_, mask) in zip(sources, choices, strict=True)
        ]
        index = torch.tensor(shared, device=states.device)
        tokens = torch.tensor([token for token, _ in choices], device=states.device)
        needed = states.index_select(0, torch.tensor([at for at, _ in distinct], device=states.device))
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


class TreeScorer(Scorer):
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder

    def _packs(self, rows: Sequence[Tokens], order: list[int], budget: int) -> Iterator[list[int]]:
        tree = TokenTree()
        pack: list[int] = []
        for at in order:
            ids = _inputs(rows[at])
            new = len(ids) - len(tree.find(ids))
            # Where the prompt alone nearly fills the budget, cutting would repeat it for every episode and save little.
            if pack and new and len(tree) + new > max(budget, len(ids) + budget // 4):
                yield pack
                tree, pack = TokenTree(), []
            tree.insert(ids)
            pack.append(at)
        if pack:
            yield pack

    def _states(self, rows: list[Tokens]) -> tuple[Tensor, list[int]]:
        tree = TokenTree()
        runs = [tree.insert(_inputs(row)) for row in rows]
        self.computed += len(tree)
        sources = [run.path[choice.position - 1] for row, run in zip(rows, runs, strict=True) for choice in row.choices]
        return self._decoder(tree, next(chunks(runs, len(tree)))), sources

    def _logits(self, states: Tensor) -> Tensor:
        return self._decoder.logits(states)


class PlainScorer(Scorer):
    """Padded rows through the model's own `forward`."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def _packs(self, rows: Sequence[Tokens], order: list[int], budget: int) -> Iterator[list[int]]:
        pack: list[int] = []
        for at in sorted(order, key=lambda at: len(_inputs(rows[at]))):
            if pack and (len(pack) + 1) * len(_inputs(rows[at])) > budget:
                yield pack
                pack = []
            pack.append(at)
        if pack:
            yield pack

    def _states(self, rows: list[Tokens]) -> tuple[Tensor, list[int]]:
        inputs = [_inputs(row) for row in rows]
        width, device = max(map(len, inputs)), self._model.device
        kept = sorted({choice.position - 1 for row in rows for choice in row.choices})
        self.computed += width * len(rows)
        # Padding comes last, where no real token of a causal model can see it.
        ids = torch.tensor([[*row, *row[-1:] * (width - len(row))] for row in inputs], device=device)
        self._model.train(self._model.training or (torch.is_grad_enabled() and self._model.is_activation_checkpointing))
        logits = self._model(input_ids=ids, use_cache=False, logits_to_keep=torch.tensor(kept, device=device)).logits
        if logits.shape[1] != len(kept):  # A few architectures ignore `logits_to_keep`.
            logits = logits[:, kept]
        column = {position: at for at, position in enumerate(kept)}
        sources = [
            at * len(kept) + column[choice.position - 1] for at, row in enumerate(rows) for choice in row.choices
        ]
        return logits.flatten(0, 1), sources

    def _logits(self, states: Tensor) -> Tensor:
        return states

"""Scores a pack of episodes as one token tree."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from envs.tokens import Tokens
from training.policy.scorers import Scorer, model_input
from training.policy.tree.decoder import Decoder
from training.policy.tree.token_tree import Run, TokenTree, chunks


class TreeScorer(Scorer):
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder

    def _packs(self, rows: Sequence[Tokens], order: list[int], budget: int) -> Iterator[list[int]]:
        tree = TokenTree()
        pack: list[int] = []
        for index in order:
            ids = model_input(rows[index])
            new = len(ids) - len(tree.find(ids))
            # Where the prompt alone nearly fills the budget, cutting would repeat it for every episode and save little.
            if pack and new and len(tree) + new > max(budget, len(ids) + budget // 4):
                yield pack
                tree, pack = TokenTree(), []
            tree.insert(ids)
            pack.append(index)
        if pack:
            yield pack

    @torch.no_grad()
    def top_states(self, rows: Sequence[Tokens], budget: int) -> tuple[Tensor, Tensor]:
        found: dict[int, tuple[Tensor, Tensor]] = {}
        order = sorted((index for index, row in enumerate(rows) if row.choices), key=lambda index: rows[index].ids)
        for pack in self._packs(rows, order, budget):
            tree, runs, sources = self._tree([rows[index] for index in pack])
            counts = [len(rows[index].choices) for index in pack]
            residual, hidden = (part[sources].split(counts) for part in self._decoder.top_states(tree, runs))
            found.update(zip(pack, zip(residual, hidden, strict=True), strict=True))
        if not found:
            return torch.zeros(0, 0), torch.zeros(0, 0)
        residual, hidden = zip(*(found[index] for index in sorted(found)), strict=True)
        return torch.cat(residual), torch.cat(hidden)

    def _states(self, rows: list[Tokens]) -> tuple[Tensor, list[int]]:
        tree, runs, sources = self._tree(rows)
        return self._decoder(tree, runs), sources

    def _tree(self, rows: list[Tokens]) -> tuple[TokenTree, list[Run], list[int]]:
        tree = TokenTree()
        runs = [tree.insert(model_input(row)) for row in rows]
        self.computed += len(tree)
        sources = [run.path[choice.position - 1] for row, run in zip(rows, runs, strict=True) for choice in row.choices]
        return tree, next(chunks(runs, len(tree))), sources

    def _logits(self, states: Tensor) -> Tensor:
        return self._decoder.logits(states)

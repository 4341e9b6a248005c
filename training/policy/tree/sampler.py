"""Sampling over a token tree whose cache lasts until the weights change."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from training.policy.decoding import Cursor, draw
from training.policy.samplers import Sampler
from training.policy.tree.decoder import Cache, Decoder
from training.policy.tree.drafts import Drafter
from training.policy.tree.token_tree import Run, TokenTree, chunks

_ADMIT_BELOW = 0.75
"""New replies join only while this share of the cache is in use, which leaves the running ones room to grow."""
_CALL_COST = 40
"""A forward call's fixed cost, in tokens."""


class TreeSampler(Sampler):
    def __init__(self, decoder: Decoder, drafts: bool) -> None:
        self._decoder = decoder
        self.drafter = Drafter() if drafts else None
        self.calls = self.computed = 0
        """Forward calls, and the tokens in them, so far."""
        self._tree = TokenTree()
        self._cache: Cache | None = None

    def forget(self) -> None:
        """Drop the cache, and give its memory back."""
        self._tree, self._cache = TokenTree(), None

    def state(self) -> dict[str, Any]:
        return {"drafts": self.drafter.state() if self.drafter else None}

    def restore(self, state: dict[str, Any] | None) -> None:
        self.forget()
        if self.drafter:
            self.drafter = Drafter.restored(state["drafts"]) if state and state["drafts"] else Drafter()

    @torch.no_grad()
    def sample(self, cursors: Sequence[Cursor], budget: int) -> None:
        capacity = max(self._decoder.cached_per_budget * budget, *(cursor.limit for cursor in cursors))
        if self._cache is None or len(self._cache.states) < capacity:
            self.forget()
            self._cache = self._decoder.cache(-(-capacity // budget) * budget)
        try:
            self._write(cursors, budget, self._cache)
        except BaseException:
            self.forget()  # The tree may hold nodes that were never computed.
            raise
        if self.drafter:
            for ids, start in dict.fromkeys((tuple(cursor.ids), cursor.start) for cursor in cursors):
                self.drafter.learn(ids, start)

    def _write(self, cursors: Sequence[Cursor], budget: int, cache: Cache) -> None:
        wave: dict[Cursor, Run] = {}
        while live := [cursor for cursor in cursors if not cursor.done]:
            if live[0].decoding.interrupt:
                live[0].decoding.interrupt()
            wave = self._next_wave(live, wave, cursors, len(cache.states), budget)
            for chunk in chunks(list(wave.values()), budget):
                self._decoder(self._tree, chunk, cache)
                self.calls += 1
                self.computed += sum(map(len, chunk))
            self._draw_while_computed(wave, cache)

    def _next_wave(
        self, live: list[Cursor], running: dict[Cursor, Run], everyone: Sequence[Cursor], capacity: int, budget: int
    ) -> dict[Cursor, Run]:
        """Put as many replies in the tree as the cache holds, each with its draft. The rest wait their turn."""
        tree = self._tree
        branches = len(
            {tuple(cursor.ids) for cursor in running if not cursor.done} or {tuple(cursor.ids) for cursor in live}
        )
        # A right guess saves its branch's share of a call; a wrong one wastes a token.
        least_chance = branches / (branches + _CALL_COST)
        wave: dict[Cursor, Run] = {}
        held: set[int] = set()
        seen: dict[tuple[int, ...], Run] = {}
        rows = 0
        for cursor in live:
            if (ids := tuple(cursor.ids)) in seen:
                wave[cursor] = Run(seen[ids].path, len(seen[ids].path))
                continue
            room = cursor.limit - len(ids) - 1
            wanted = ids + tuple(self.drafter.guess(ids, least_chance, room)) if self.drafter else ids
            known = tree.find(wanted)
            needed = len(held) + len(wanted) - len(held.intersection(known))
            rows += len(wanted) - len(ids) + 1
            if wave and (needed > capacity * (1 if cursor in running else _ADMIT_BELOW) or rows > budget):
                break
            if len(tree) + len(wanted) - len(known) > capacity:
                self._evict(
                    held.union(known), [*live, *everyone], int(capacity * _ADMIT_BELOW) - len(wanted) + len(known)
                )
            wave[cursor] = seen[ids] = tree.insert(wanted)
            held.update(wave[cursor].path)
        return wave

    def _evict(self, needed: set[int], by_priority: list[Cursor], size: int) -> None:
        for cursor in by_priority:
            if len(more := needed.union(self._tree.find(cursor.ids))) > size:
                break
            needed = more
        self._tree.keep(needed)

    def _draw_while_computed(self, wave: dict[Cursor, Run], cache: Cache) -> None:
        """Draw a token for each reply, and go on for as long as it lands on a node that this call computed."""
        nodes = dict.fromkeys(node for cursor, run in wave.items() for node in run.path[len(cursor.ids) - 1 :])
        rows = {node: row for row, node in enumerate(nodes)}
        logits = self._decoder.logits(cache.states[list(nodes)])
        reached = {cursor: run.path[len(cursor.ids) - 1] for cursor, run in wave.items()}
        while reached:
            before = [(cursor, node, len(cursor.ids)) for cursor, node in reached.items()]
            draw(list(reached), logits, [rows[node] for node in reached.values()])
            reached = {}
            for cursor, node, length in before:
                path = self._tree.find(cursor.ids[length:], node)
                if not cursor.done and length + len(path) == len(cursor.ids) and path[-1] in rows:
                    reached[cursor] = path[-1]

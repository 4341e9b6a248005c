"""What the tree's sampler and its scorer share between two changes of the weights."""

from __future__ import annotations

from collections.abc import Set

from training.policy.tree.cache import KeptActivations
from training.policy.tree.decoder import Decoder
from training.policy.tree.layer import Layer
from training.policy.tree.products import return_freed_memory

_KEPT_PER_BUDGET = 1.35
"""Tokens whose activations are kept, for each token of the budget, when every layer is trained."""


class Memory:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self.cache = decoder.new_cache()
        self.kept: KeptActivations | None = None
        self._layers: list[Layer] | None = None

    @property
    def can_keep(self) -> bool:
        """Whether an update can run from kept activations."""
        return bool(self._decoder.trained_layers())

    def forget(self) -> None:
        was_used = self.cache.capacity > 0
        self.cache, self._layers = self._decoder.new_cache(), None
        if was_used and not self._decoder.accelerated:
            # The next cache would touch other pages than this one did, and the process would grow with every step.
            return_freed_memory()
        if self.kept:
            self.kept.keep(set())

    def sampling_layers(self) -> list[Layer]:
        self._layers = self._layers or self._decoder.sampling_layers()
        return self._layers

    def keep(self, nodes: Set[int]) -> None:
        """Free every other node. `nodes` must hold the ancestors of each of its members."""
        self.cache.tree.keep(nodes)
        if self.kept:
            self.kept.keep(nodes)

    def activations(self, budget: int, at_least: int = 0) -> KeptActivations:
        """The store of activations. One that is too small is replaced, and what it held is lost."""
        # With fewer trained layers, the same memory holds more tokens. A layer's backward pass sets the limit.
        trained = self._decoder.trained_layers()
        share = min(2, len(self.cache.layers) / len(trained))
        capacity = max(at_least, int(_KEPT_PER_BUDGET * share * budget))
        if self.kept is None or self.kept.capacity < capacity or self.kept.layers != trained:
            self.kept = None
            return_freed_memory()
            self.kept = self._decoder.new_activations(capacity)
        return self.kept

"""What has been computed for a token tree with the present weights."""

from __future__ import annotations

from collections.abc import Sequence, Set

import torch
from torch import Tensor

from training.policy.tree.attention import Heads
from training.policy.tree.layer import Activations
from training.policy.tree.token_tree import TokenTree


class Cache:
    """For each node of a tree: its keys and values in every layer, and its state after the last layer.

    One more row than `capacity` is allocated, and the padding of a fixed shape writes there.
    """

    def __init__(self, layers: int, heads: Heads, states: Tensor, dtype: torch.dtype) -> None:
        """`states` has no rows, and gives the states' width, precision and device. Keys and values are in `dtype`."""
        self.tree = TokenTree()
        self.capacity = 0
        self.layers = [states.new_empty(0, 2 * heads.keys, heads.width, dtype=dtype)] * layers
        self.states = states

    @property
    def bytes_per_node(self) -> int:
        return sum(tensor.shape[1:].numel() * tensor.element_size() for tensor in (*self.layers, self.states))

    def reserve(self, capacity: int, zeroed: bool = False) -> None:
        """Make room for this many nodes. Rows that are never written take no memory on a CPU, unless `zeroed`."""

        def grown(old: Tensor) -> Tensor:
            new = (old.new_zeros if zeroed else old.new_empty)(capacity + 1, *old.shape[1:])
            used = len(self.tree.tokens)
            new[:used] = old[:used]
            return new

        if capacity > self.capacity:
            for index, layer in enumerate(self.layers):
                self.layers[index] = grown(layer)
            self.states, self.capacity = grown(self.states), capacity


class KeptActivations:
    """The layers' activations for as many of the cache's nodes as there are slots, kept for the update.

    The memory stays allocated from step to step, because fetching it from the system again takes a tenth of a step.
    """

    def __init__(self, layers: range, widths: Sequence[int], capacity: int) -> None:
        self.layers, self.capacity = layers, capacity
        # The extra row takes whatever finds no slot.
        self.stores = {index: Activations(*(torch.empty(capacity + 1, width) for width in widths)) for index in layers}
        self.slots: dict[int, int] = {}
        self._free = list(reversed(range(capacity)))

    @property
    def room(self) -> int:
        return len(self._free)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensors in self.stores.values() for tensor in tensors)

    def claim(self, nodes: Sequence[int]) -> Tensor:
        """Give the nodes slots while there are any, and return the row that each is to be written to."""
        for node in nodes[: len(self._free)]:
            self.slots[node] = self._free.pop()
        return torch.tensor([self.slots.get(node, self.capacity) for node in nodes])

    def keep(self, nodes: Set[int]) -> None:
        """Free the slots of all other nodes. The lowest are used first, so that the rest never take up memory."""
        self._free += [self.slots.pop(node) for node in self.slots.keys() - nodes]
        self._free.sort(reverse=True)

    def write(self, layer: int, rows: Tensor, activations: Activations) -> None:
        if layer in self.stores:
            for store, values in zip(self.stores[layer], activations, strict=True):
                store.index_copy_(0, rows, values)

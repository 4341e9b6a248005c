"""Attention of new nodes to their ancestors, and their positions.

A layer hands an `AttentionLayout` its queries, and every node's keys and values. `Blocks` serves any set of new nodes.
`lanes.py` has the layout of a decoding step on a GPU, whose shapes are fixed.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from training.policy.transfer import to_device
from training.policy.tree.token_tree import NodeRun, attention_blocks

_MASK_ALIGNMENT = 16
"""CUDA's kernel copies a mask whose rows are not a multiple of this long, and each layer would then hold its copy."""


@dataclass(frozen=True)
class Heads:
    queries: int
    keys: int
    width: int

    @property
    def share(self) -> int:
        """Query heads for each key head."""
        return self.queries // self.keys


class AttentionLayout(ABC):
    """What all layers need to know about the nodes of one call."""

    def __init__(self, heads: Heads, nodes: Tensor, rotation: Tensor) -> None:
        self.heads, self.nodes = heads, nodes
        self._cos, self._sin = rotation.unbind(1)

    def rotate(self, qkv: Tensor) -> Tensor:
        """The rotary embedding. Values are turned by an angle of zero, which saves splitting them off and back."""
        return torch.addcmul(qkv * self._cos, qkv.roll(self.heads.width // 2, -1), self._sin)

    @abstractmethod
    def attend(self, queries: Tensor, memory: Tensor, scale: float) -> Tensor:
        """`memory` has a row for each node of the tree, with its key heads and then its value heads."""


class Blocks(AttentionLayout):
    """Consecutive new nodes attend in dense blocks, each to the nodes that any of them needs."""

    def __init__(
        self,
        heads: Heads,
        nodes: Tensor,
        rotation: Tensor,
        runs: Sequence[NodeRun],
        overhead: int,
        dtype: torch.dtype,
        rounds: bool = False,
    ) -> None:
        """With `rounds`, it attends in bfloat16, by plain products, which a CPU does twice as fast as the kernel."""
        super().__init__(heads, nodes, rotation)
        self._rounds, dtype = rounds, torch.bfloat16 if rounds else dtype
        self._counts: list[int] = []
        self._keys: list[Tensor] = []
        self._masks: list[Tensor] = []
        for keys, visible in attention_blocks(runs, overhead):
            padding = -len(keys) % _MASK_ALIGNMENT
            hidden = to_device(~np.pad(visible, ((0, 0), (0, padding))), nodes.device)
            mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
            keys = np.pad(keys, (0, padding), mode="edge")
            self._counts.append(len(visible))
            self._keys.append(to_device(keys, nodes.device))
            self._masks.append(mask.repeat(heads.share, 1))

    def attend(self, queries: Tensor, memory: Tensor, scale: float) -> Tensor:
        heads, results, dtype = self.heads, [], queries.dtype
        if self._rounds:
            queries = queries.bfloat16()
        for part, rows, mask in zip(queries.split(self._counts), self._gathered(memory), self._masks, strict=True):
            keys, values = rows.transpose(0, 1)[None].chunk(2, 1)
            # Heads that share a key head are stacked as more queries, so that keys are not copied for each.
            stacked = part.transpose(0, 1).reshape(1, heads.keys, -1, heads.width)
            if self._rounds:
                weights = torch.baddbmm(mask, stacked[0], keys[0].bfloat16().mT, alpha=scale).softmax(-1)
                attended = torch.bmm(weights, values[0].bfloat16()).to(dtype)[None]
            else:
                attended = functional.scaled_dot_product_attention(stacked, keys, values, mask, scale=scale)
            results.append(attended.squeeze(0).unflatten(1, (heads.share, -1)).permute(2, 0, 1, 3))
        return (torch.cat(results) if len(results) > 1 else results[0]).flatten(1)

    def _gathered(self, memory: Tensor) -> Iterable[Tensor]:
        """Each block's rows. A gather's gradient is as large as all of `memory`, so there is then only one gather."""
        if memory.requires_grad:
            return memory.index_select(0, torch.cat(self._keys)).split([len(keys) for keys in self._keys])
        return (memory.index_select(0, keys) for keys in self._keys)

"""The forward pass of a Llama-shaped model over a token tree.

It borrows the model's own weights and rotary embedding, but not its `forward`: on two cores that spends as long in
Python as in arithmetic, and takes only one dense mask. `engine.py` checks at start that the two agree.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from training.machine import footprint
from training.policy.tree.products import return_freed_memory
from training.policy.tree.projections import FrozenProjection, MergedProjection, Projection, mergeable
from training.policy.tree.token_tree import Run, TokenTree, attention_blocks


class Unsupported(Exception):
    """The tree cannot serve this model exactly."""


@dataclass(frozen=True)
class _Layout:
    """What all layers need to know about the nodes of one call."""

    nodes: Tensor
    cos: Tensor
    sin: Tensor
    blocks: list[tuple[int, Tensor, Tensor]]
    """A number of queries, the nodes they attend to, and an additive mask."""


class Cache:
    """For each node of a tree: its keys and values in every layer, and its final state."""

    def __init__(self, layers: Tensor, states: Tensor) -> None:
        self.layers, self.states = layers.unbind(), states


class Decoder:
    def __init__(self, model: Any, merge: bool = True, checkpointing: bool = False) -> None:
        config = model.config
        kinds = set(getattr(config, "layer_types", None) or ())
        if kinds - {"full_attention"} or (not kinds and getattr(config, "sliding_window", None)):
            raise Unsupported("it has layers that do not attend to the whole context")
        try:
            self._body = model.get_decoder()
            if self._body.rotary_emb.rope_type not in ("default", "linear", "llama3", "yarn"):
                raise Unsupported("its position encoding changes with the length of the context")
            merge = merge and sum(weight.numel() for weight in model.parameters()) <= footprint.MERGE_UP_TO
            self._layers = [_Layer(layer, config, merge) for layer in self._body.layers]
        except AttributeError:
            raise Unsupported("it is not built like Llama") from None
        self._head = model.get_output_embeddings()
        self.logits = FrozenProjection(self._head) if merge and mergeable(self._head) else Projection(self._head)
        return_freed_memory()
        self._checkpointing = checkpointing
        self._stale = True
        widths = config.hidden_size, config.intermediate_size, self._layers[0].kv_heads * self._layers[0].head_dim
        self.cached_per_budget = footprint.cached_per_budget(*widths, checkpointing)
        self.device: torch.device = self._head.weight.device

    def weights_changed(self) -> None:
        self._stale = True

    def cache(self, nodes: int) -> Cache:
        layer, weight = self._layers[0], self._head.weight
        layers = weight.new_empty(len(self._layers), nodes, 2 * layer.kv_heads, layer.head_dim)
        return Cache(layers, weight.new_empty(nodes, weight.shape[1]))

    def __call__(self, tree: TokenTree, runs: Sequence[Run], cache: Cache | None = None) -> Tensor:
        """The final states of the runs' nodes. With no cache, the runs must be a whole new tree, in order."""
        x, layout = self._embed(tree, runs)
        for index, layer in enumerate(self._layers):
            if self._checkpointing and torch.is_grad_enabled():
                x = checkpoint(layer, x, layout, None, use_reentrant=False)
            else:
                x = layer(x, layout, cache.layers[index] if cache else None)
        states = _norm(self._body.norm, x)
        if cache:
            cache.states[layout.nodes] = states.to(cache.states.dtype)
        return states

    def top_states(self, tree: TokenTree, runs: Sequence[Run]) -> tuple[Tensor, Tensor]:
        """For a whole new tree: the residual stream that enters the last MLP, and that MLP's gated hidden units."""
        x, layout = self._embed(tree, runs)
        *lower, last = self._layers
        for layer in lower:
            x = layer(x, layout, None)
        x = last.attention(x, layout, None)
        return x, last.hidden(x)

    def _embed(self, tree: TokenTree, runs: Sequence[Run]) -> tuple[Tensor, _Layout]:
        if self._stale:
            for layer in self._layers:
                layer.refresh()
            self._stale = False
        nodes = [node for run in runs for node in run.nodes]
        x = self._body.embed_tokens(torch.tensor([tree.tokens[node] for node in nodes], device=self.device))
        return x, self._layout(runs, nodes, x)

    def _layout(self, runs: Sequence[Run], nodes: list[int], x: Tensor) -> _Layout:
        depths = torch.tensor(
            [[depth for run in runs for depth in range(run.start, len(run.path))]], device=self.device
        )
        cos, sin = (part[0, :, None] for part in self._body.rotary_emb(x, depths))
        half = sin.shape[-1] // 2
        blocks = []
        # One more block costs about 3,500 query-key pairs on a CPU. A GPU would rather have one large kernel.
        for keys, visible in attention_blocks(runs, 3_500 if self.device.type == "cpu" else 2_000_000):
            hidden = torch.from_numpy(~visible).to(self.device)
            mask = x.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
            blocks.append((len(mask), torch.from_numpy(keys).to(self.device), mask.repeat(self._layers[0].share, 1)))
        signed_sin = torch.cat([-sin[..., :half], sin[..., half:]], -1)
        return _Layout(torch.tensor(nodes, device=self.device), cos, signed_sin, blocks)


def _norm(module: Any, x: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], module.weight.to(x.dtype), module.variance_epsilon)


class _Layer:
    def __init__(self, layer: Any, config: Any, merge: bool) -> None:
        def projection(*modules: Any) -> Projection:
            return MergedProjection(*modules) if merge and all(map(mergeable, modules)) else Projection(*modules)

        attention, mlp = layer.self_attn, layer.mlp
        self.heads, self.kv_heads = config.num_attention_heads, config.num_key_value_heads
        self.share = self.heads // self.kv_heads
        self.head_dim, self._scale = attention.head_dim, attention.scaling
        self._norms = partial(_norm, layer.input_layernorm), partial(_norm, layer.post_attention_layernorm)
        self._head_norms = (attention.q_norm, attention.k_norm) if hasattr(attention, "q_norm") else None
        self._qkv = projection(attention.q_proj, attention.k_proj, attention.v_proj)
        self._out = projection(attention.o_proj)
        self._gate_up = projection(mlp.gate_proj, mlp.up_proj)
        self._down = projection(mlp.down_proj)
        self._activation = mlp.act_fn

    def refresh(self) -> None:
        for projection in (self._qkv, self._out, self._gate_up, self._down):
            projection.refresh()

    def __call__(self, x: Tensor, layout: _Layout, cache: Tensor | None) -> Tensor:
        x = self.attention(x, layout, cache)
        return x + self._down(self._gate_up(x, self._norms[1]), self._gated)

    def hidden(self, x: Tensor) -> Tensor:
        return self._gated(self._gate_up(x, self._norms[1]))

    def attention(self, x: Tensor, layout: _Layout, cache: Tensor | None) -> Tensor:
        qkv = self._qkv(x, self._norms[0]).view(len(x), -1, self.head_dim)
        qk, values = qkv.split([self.heads + self.kv_heads, self.kv_heads], 1)
        if self._head_norms:
            parts = zip(self._head_norms, qk.split([self.heads, self.kv_heads], 1), strict=True)
            qk = torch.cat([_norm(module, part) for module, part in parts], 1)
        qk = torch.addcmul(qk * layout.cos, qk.roll(self.head_dim // 2, -1), layout.sin)
        queries, keys = qk.split([self.heads, self.kv_heads], 1)
        memory = torch.cat([keys, values], 1)
        if cache is not None:
            memory = cache.index_copy_(0, layout.nodes, memory.to(cache.dtype))
        blocks = zip(queries.split([count for count, _, _ in layout.blocks]), layout.blocks, strict=True)
        attended = [self._attend(part, memory.index_select(0, nodes), mask) for part, (_, nodes, mask) in blocks]
        return x + self._out(torch.cat(attended) if len(attended) > 1 else attended[0])

    def _gated(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        return self._activation(gate) * up

    def _attend(self, queries: Tensor, memory: Tensor, mask: Tensor) -> Tensor:
        # Heads that share a key head are stacked as more queries, so that keys are not copied for each.
        count = len(queries)
        keys, values = memory.transpose(0, 1)[None].chunk(2, 1)
        stacked = queries.transpose(0, 1).reshape(1, self.kv_heads, self.share * count, self.head_dim)
        attended = functional.scaled_dot_product_attention(stacked, keys, values, mask, scale=self._scale)
        return attended[0].unflatten(1, (self.share, count)).permute(2, 0, 1, 3).reshape(count, -1)

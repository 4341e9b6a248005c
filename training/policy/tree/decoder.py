"""The forward pass of a Llama-shaped model over a token tree.

It borrows the model's own weights and rotary embedding, but not its `forward`: on two cores that spends as long in
Python as in arithmetic, and takes only one dense mask. `engine.py` checks at start that the two agree.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from training.machine import footprint
from training.policy.transfer import to_device
from training.policy.tree.attention import AttentionLayout, Blocks, Heads
from training.policy.tree.cache import Cache, KeptActivations
from training.policy.tree.head import Head
from training.policy.tree.layer import Layer
from training.policy.tree.products import return_freed_memory
from training.policy.tree.projections import PackedProjection, Projection, SamplingCopy, mergeable
from training.policy.tree.token_tree import NodeRun, TokenTree

_BLOCK_OVERHEAD = {False: 3_500, True: 200_000}
"""What one more block of attention costs, in pairs of a query and a key, on a CPU and on an accelerator."""


class Unsupported(Exception):
    """The tree cannot serve this model exactly."""


def free_memory(device: torch.device) -> float:
    """Bytes that an accelerator can still give this process. Other devices that take its branches set no limit."""
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return math.inf


class Decoder:
    def __init__(self, model: Any, dtype: torch.dtype, accelerated: bool, merge: bool, checkpointing: bool) -> None:
        """`dtype` is the precision of the arithmetic, which under autocast is not that of the weights."""
        config = model.config
        kinds = set(getattr(config, "layer_types", None) or ())
        if kinds - {"full_attention"} or (not kinds and getattr(config, "sliding_window", None)):
            raise Unsupported("it has layers that do not attend to the whole context")
        self.dtype, self.accelerated, self.checkpointing = dtype, accelerated, checkpointing
        small = sum(weight.numel() for weight in model.parameters()) <= footprint.MERGE_UP_TO
        packs = merge and small and not accelerated and dtype == torch.float32

        def projection(*modules: Any) -> Projection:
            return PackedProjection(*modules) if packs and all(map(mergeable, modules)) else Projection(*modules)

        try:
            self._body = body = model.get_decoder()
            if body.rotary_emb.rope_type not in ("default", "linear", "llama3", "yarn"):
                raise Unsupported("its position encoding changes with the length of the context")
            self._layers = [Layer(layer, projection) for layer in body.layers]
            head_width = body.layers[0].self_attn.head_dim
            self.heads = Heads(config.num_attention_heads, config.num_key_value_heads, head_width)
            self.head = Head(body.norm, model.get_output_embeddings(), packs, narrows=not accelerated)
            self._hidden, self._inner = config.hidden_size, config.intermediate_size
        except AttributeError:
            raise Unsupported("it is not built like Llama") from None
        return_freed_memory()
        self._stale, self.rounds = True, False
        self.copies = merge and accelerated and not getattr(model, "is_quantized", False)
        """Whether the sampler may use a merged copy of the layers, which is dropped before an update."""
        kv_width = self.heads.keys * head_width
        self.cached_per_budget = footprint.cached_per_budget(self._hidden, self._inner, kv_width, checkpointing)
        # An empty tensor with the width, precision and device of the residual stream.
        self._no_states = body.embed_tokens.weight.new_empty(0, self._hidden)
        self.device = self._no_states.device
        # A rotation has a cosine and a sine for each head. Those of the value heads are 1 and 0 at every position.
        turns = [1.0] * (self.heads.queries + self.heads.keys) + [0.0] * self.heads.keys
        self._turns = self._no_states.new_tensor(turns)[:, None]
        self._no_turn = torch.stack([1 - self._turns, 0 * self._turns])

    def weights_changed(self) -> None:
        self._stale = True

    def round_products(self, rounds: bool) -> None:
        self.rounds, self._stale = rounds, True

    def new_cache(self) -> Cache:
        return Cache(len(self._layers), self.heads, self._no_states, self.dtype)

    def sampling_layers(self) -> list[Layer]:
        """On an accelerator, a merged copy of the layers if it takes at most half of the free memory."""
        size = sum(weight.numel() for weight in self._body.layers.parameters()) * self.dtype.itemsize
        if not self.copies or size > free_memory(self.device) / 2:
            return self._current_layers()

        def projection(*modules: Any) -> Projection:
            return SamplingCopy(*modules, dtype=self.dtype) if all(map(mergeable, modules)) else Projection(*modules)

        return [Layer(layer, projection) for layer in self._body.layers]

    def forward(self, tree: TokenTree, runs: Sequence[NodeRun]) -> Tensor:
        """The states after the last layer of a whole new tree, whose nodes the runs give in order."""
        x, layout = self._begin(tree, runs)
        for layer in self._current_layers():
            if self.checkpointing and torch.is_grad_enabled():
                x = checkpoint(layer, x, layout, None, use_reentrant=False)
            else:
                x = layer(x, layout, None)
        return x

    def top_states(self, tree: TokenTree, runs: Sequence[NodeRun]) -> tuple[Tensor, Tensor]:
        """For a whole new tree: the residual stream that enters the last MLP, and that MLP's gated hidden units."""
        x, layout = self._begin(tree, runs)
        *lower, last = self._current_layers()
        for layer in lower:
            x = layer(x, layout, None)
        x = last.attention(x, layout, None)
        return x, last.hidden(x)

    def extend(self, cache: Cache, runs: Sequence[NodeRun], layers: Sequence[Layer]) -> None:
        """Compute the runs' nodes into the cache, which already holds their other ancestors."""
        self.fill(cache, *self._begin(cache.tree, runs), layers)

    def fill(self, cache: Cache, x: Tensor, layout: AttentionLayout, layers: Sequence[Layer]) -> None:
        for layer, memory in zip(layers, cache.layers, strict=True):
            x = layer(x, layout, memory)
        cache.states.index_copy_(0, layout.nodes, x.to(cache.states.dtype))

    def trained_layers(self) -> range:
        """The layers from the lowest that is trained, if an update can run from kept activations, and else none."""
        projections = [projection for layer in self._current_layers() for projection in layer.projections]
        packed = all(isinstance(part, PackedProjection) and not part.trains_base for part in projections)
        if not packed or self.checkpointing or _is_trained(self._body.embed_tokens):
            return range(0)
        count = len(self._layers)
        return range(next((index for index in range(count) if _is_trained(self._body.layers[index])), count), count)

    def new_activations(self, capacity: int) -> KeptActivations:
        qkv = (self.heads.queries + 2 * self.heads.keys) * self.heads.width
        return KeptActivations(self.trained_layers(), (self._hidden, qkv, self._hidden, 2 * self._inner), capacity)

    @torch.no_grad()
    def extend_keeping(self, cache: Cache, runs: Sequence[NodeRun], kept: KeptActivations) -> None:
        """As `extend`, and keep the nodes' activations as far as there is room."""
        x, layout = self._begin(cache.tree, runs)
        rows = kept.claim([node for run in runs for node in run.nodes])
        for index, layer in enumerate(self._current_layers()):
            x, activations = layer.forward_keeping(x, layout, cache.layers[index])
            kept.write(index, rows, activations)
        cache.states.index_copy_(0, layout.nodes, x)

    def backward(self, runs: Sequence[NodeRun], kept: KeptActivations, rows: Tensor, grad: Tensor) -> None:
        """Backpropagate `grad` from the states of a whole tree, whose nodes' activations are in `rows` of `kept`."""
        layout, layers = self._layout(runs), self._current_layers()
        for index in reversed(kept.layers):
            layers[index].backward(kept.stores[index], rows, layout, grad, index == kept.layers.start)

    def embed(self, tokens: Tensor) -> Tensor:
        return self._body.embed_tokens(tokens)

    def angles(self, depths: Tensor) -> Tensor:
        """For each depth, the cosines and the signed sines of the rotary embedding."""
        cos, sin = (part[0] for part in self._body.rotary_emb(self._no_states, depths[None]))
        first, second = sin.chunk(2, -1)
        return torch.stack([cos, torch.cat([-first, second], -1)], 1)[:, :, None]

    def rotation(self, angles: Tensor) -> Tensor:
        return torch.addcmul(self._no_turn, angles, self._turns)

    def _current_layers(self) -> list[Layer]:
        if self._stale:
            for layer in self._layers:
                for projection in layer.projections:
                    projection.refresh(self.rounds)
            self.head.refresh()
            self._stale = False
        return self._layers

    def _begin(self, tree: TokenTree, runs: Sequence[NodeRun]) -> tuple[Tensor, AttentionLayout]:
        tokens = [tree.tokens[node] for run in runs for node in run.nodes]
        return self.embed(to_device(tokens, self.device)), self._layout(runs)

    def _layout(self, runs: Sequence[NodeRun]) -> AttentionLayout:
        send = partial(to_device, device=self.device)
        nodes = send([node for run in runs for node in run.nodes])
        rotation = self.rotation(self.angles(send([depth for run in runs for depth in range(run.start, run.end)])))
        return Blocks(self.heads, nodes, rotation, runs, _BLOCK_OVERHEAD[self.accelerated], self.dtype, self.rounds)


def _is_trained(module: torch.nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())

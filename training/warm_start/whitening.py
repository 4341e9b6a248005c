"""Adam in whitened coordinates, so that a few dozen steps of imitation teach more.

A few directions hold most of a layer's input, and every example looks alike along them. Plain Adam spends its steps
there. Here they are measured once and shrunk, which is the input half of K-FAC. The other half costs a backward pass
and gained no more. Only the steps change, so the result is a plain LoRA adapter.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor

from envs.tokens import Tokens
from training.policy.loading import Policy
from training.policy.window import shared_length

TOKENS = 900
"""The directions are measured on at most this many."""
_AT_ONCE = 450
_DIRECTIONS = 128
_FLOOR = 0.1
"""No direction is shrunk below this share of the mean variance."""
_SECOND_RATE = 3.0
"""An adapter's second matrix starts at zero, and takes steps this many times as long as its first (LoRA+)."""


class Whitening(NamedTuple):
    """A symmetric matrix that shrinks a few directions, and scales the whole."""

    directions: Tensor
    shrinkage: Tensor
    scale: float

    def __call__(self, rows: Tensor) -> Tensor:
        return self.scale * (rows - (rows @ self.directions * self.shrinkage) @ self.directions.T)


def whitening_of(samples: Tensor) -> Whitening:
    """The samples keep their mean length, so that a learning rate keeps its meaning."""
    total = samples.square().sum() + 1e-30
    _, singular, directions = torch.svd_lowrank(samples, q=min(_DIRECTIONS, *samples.shape), niter=1)
    variances = singular.square()
    floor = max(_FLOOR * total / samples.shape[1], variances[-1])
    kept = floor / variances.clamp(min=floor)
    return Whitening(directions, 1 - kept.sqrt(), float((1 - (variances * (1 - kept)).sum() / total).rsqrt()))


@torch.no_grad()
def whiten(optimiser: torch.optim.Optimizer, policy: Policy, rows: Sequence[Tokens], check: Callable[[], None]) -> None:
    """Measures the directions on `rows`, and has the optimiser use them from now on. `check` may raise to stop."""
    by_input: dict[int, Whitening] = {}
    adapters = []
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        for module, seen in _inputs(policy, rows, check).items():
            check()
            if (key := seen[0].data_ptr()) not in by_input:  # Queries, keys and values read the same input.
                by_input[key] = whitening_of(torch.cat(seen).float())
            name = module.active_adapters[0]
            adapters.append((module.lora_A[name].weight, module.lora_B[name].weight, by_input[key]))
    for first, second, whitening in adapters:
        if not second.any():  # An adapter that has yet to learn also starts in the whitened coordinates.
            first.copy_(whitening(first))
    _step_through(optimiser, adapters)


def _step_through(optimiser: torch.optim.Optimizer, adapters: Sequence[tuple[Tensor, Tensor, Whitening]]) -> None:
    before: list[tuple[Tensor, Tensor]] = []

    @torch.no_grad()
    def map_gradients(*_: Any) -> None:
        before[:] = [(first.clone(), second.clone()) for first, second, _ in adapters]
        for first, _second, whitening in adapters:
            if first.grad is not None:
                first.grad.copy_(whitening(first.grad))

    @torch.no_grad()
    def map_steps(*_: Any) -> None:
        for (first, second, whitening), (old_first, old_second) in zip(adapters, before, strict=True):
            first.copy_(old_first + whitening(first - old_first))
            second.copy_(old_second + _SECOND_RATE * (second - old_second))

    optimiser.register_step_pre_hook(map_gradients)
    optimiser.register_step_post_hook(map_steps)


def _inputs(policy: Policy, rows: Sequence[Tokens], check: Callable[[], None]) -> dict[Any, list[Tensor]]:
    """What each adapted layer reads after the shared prompt, with the episodes put end to end."""
    shared = max(1, min(shared_length([row.ids for row in rows]), *(row.choices[0].position - 1 for row in rows)))
    prompt = rows[0].ids[: min(shared, _AT_ONCE)]
    # The end of a long episode is taken, since it holds a reply.
    text = tuple(token for row in rows for token in row.ids[shared:][-_AT_ONCE:])[:TOKENS]
    inputs: dict[Any, list[Tensor]] = defaultdict(list)

    def record(module: Any, args: tuple[Tensor, ...]) -> None:
        inputs[module].append(args[0][0, len(prompt) :])

    with ExitStack() as hooks:
        for module in policy.model.modules():
            if type(module) is LoraLinear and not module.lora_variant:
                hooks.enter_context(module.register_forward_pre_hook(record))
        for start in range(0, len(text), _AT_ONCE):
            check()
            ids = torch.tensor([prompt + text[start : start + _AT_ONCE]], device=policy.device)
            policy.model.get_decoder()(input_ids=ids, use_cache=False)
    return inputs

"""A layer's linear maps, as the tree's forward pass calls them: side by side, and on a CPU with the adapter merged."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn

from training.policy.tree.products import lay_out_by_input, linear

Prelude = Callable[[Tensor], Tensor]
"""Cheap work that comes before a product, such as a norm. A merged projection repeats it in the backward pass, which
nearly halves the activations that an update holds."""


def _nothing(x: Tensor) -> Tensor:
    return x


def mergeable(module: nn.Module) -> bool:
    """Only in float32: in half precision an adapter's small changes would round away."""
    if type(module) is LoraLinear:
        if module.lora_variant or any(module.lora_bias.values()):
            return False
        module = module.base_layer
    return type(module) is nn.Linear and module.weight.dtype == torch.float32 and module.weight.device.type == "cpu"


class Projection:
    """Several linear modules that read the same input, with their outputs side by side."""

    def __init__(self, *modules: Any) -> None:
        self._modules = modules

    def refresh(self) -> None:
        """Catch up with changed weights."""

    def __call__(self, x: Tensor, prelude: Prelude = _nothing) -> Tensor:
        x = prelude(x)
        outputs = [module(x) for module in self._modules]
        return torch.cat(outputs, -1) if len(outputs) > 1 else outputs[0]


class MergedProjection(Projection):
    """One matrix holding base weights plus adapter. It is a copy: merging in place and back changes base weights."""

    def __init__(self, *modules: Any) -> None:
        super().__init__(*modules)
        for module in modules:
            lay_out_by_input(module.weight)
        self._weight = torch.empty(modules[0].in_features, sum(module.out_features for module in modules)).T
        self._bias: Tensor | None = None
        self._adapters: list[tuple[slice, float]] = []
        self._factors: list[Tensor] = []
        self._trains_base = False

    @torch.no_grad()
    def refresh(self) -> None:
        self._adapters, self._factors = [], []
        start = 0
        for module in self._modules:
            rows = slice(start, start := start + module.out_features)
            name = module.active_adapters[0] if isinstance(module, LoraLinear) else None
            if name is not None and name in module.lora_A and not module.disable_adapters:
                down, up, scale = module.lora_A[name].weight, module.lora_B[name].weight, module.scaling[name]
                torch.addmm(module.weight, up, down, alpha=scale, out=self._weight[rows])
                self._adapters.append((rows, scale))
                self._factors += [down, up]
            else:
                self._weight[rows] = module.weight
        if any(module.bias is not None for module in self._modules):
            biases = [torch.zeros(part.out_features) if part.bias is None else part.bias for part in self._modules]
            self._bias = torch.cat(biases)
        self._trains_base = any(
            weight is not None and weight.requires_grad for part in self._modules for weight in (part.weight, part.bias)
        )

    def __call__(self, x: Tensor, prelude: Prelude = _nothing) -> Tensor:
        if not torch.is_grad_enabled():
            return linear(prelude(x), self._weight, self._bias)
        if self._trains_base:
            return super().__call__(x, prelude)
        return _AdapterGradient.apply(x, prelude, self._weight, self._bias, self._adapters, *self._factors)


class FrozenProjection(Projection):
    """One frozen module with no adapter, such as the output head. It needs no copy."""

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        lay_out_by_input(module.weight)

    def __call__(self, x: Tensor, prelude: Prelude = _nothing) -> Tensor:
        (module,) = self._modules
        if module.weight.requires_grad:
            return super().__call__(x, prelude)
        return _AdapterGradient.apply(x, prelude, module.weight, module.bias, [])


class _AdapterGradient(torch.autograd.Function):
    """Multiplies by the merged matrix in both directions, and gives the adapter's factors their gradients."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        prelude: Prelude,
        weight: Tensor,
        bias: Tensor | None,
        adapters: list[tuple[slice, float]],
        *factors: Tensor,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, *factors)
        ctx.prelude, ctx.adapters = prelude, adapters
        return linear(prelude(x), weight, bias)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        saved, weight, *factors = ctx.saved_tensors
        (grad,) = grad_outputs
        leaf = saved.detach().requires_grad_(ctx.needs_input_grad[0])
        with torch.enable_grad():
            x = ctx.prelude(leaf)
        grads = []
        for (rows, scale), down, up in zip(ctx.adapters, factors[::2], factors[1::2], strict=True):
            part = grad[:, rows]
            grads += [(part @ up).mul_(scale).T @ x, part.T @ (x @ down.T).mul_(scale)]
        if x.requires_grad:
            x.backward(linear(grad, weight.T))
        return leaf.grad, None, None, None, None, *grads

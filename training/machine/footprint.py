"""How large a model is, and whether training it will fit in memory. Estimated without importing torch."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from training.config import RunConfig
from training.machine import devices, hardware

GB = 2**30
MERGE_UP_TO = 1_000_000_000
"""Parameters. Beyond this the tree's packed copy of the weights costs more memory than its speed is worth."""

_LIBRARIES_BYTES = 0.8 * GB
_TIGHT = 0.8
_LOGIT_ROWS = 192
"""The tree scores this many positions at a time, and holds three float32 tables of the vocabulary for them."""


def _activations(hidden: int, inner: int, merged: bool) -> int:
    """How many numbers an update keeps for the backward pass, for each token in each layer."""
    return 4 * hidden + 3 * inner if merged else 12 * hidden + 5 * inner


def cached_per_budget(hidden: int, inner: int, kv_width: int, checkpointing: bool) -> int:
    """On a CPU, the tokens in the sampler's cache for each token of the budget: as much memory as an update takes."""
    return 4 if checkpointing else min(max(4, _activations(hidden, inner, merged=True) // (2 * kv_width)), 24)


@dataclass(frozen=True)
class _Shape:
    layers: int
    hidden: int
    inner: int
    heads: int
    kv_width: int
    vocabulary: int
    embedding_parameters: int
    layer_parameters: int

    @property
    def parameters(self) -> int:
        return self.embedding_parameters + self.layer_parameters


def _model_config(model: str, download: bool) -> dict[str, Any]:
    path: object = Path(model) / "config.json"
    if not Path(model).is_dir():
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        path = try_to_load_from_cache(model, "config.json")
        if not isinstance(path, str) and download:
            path = hf_hub_download(model, "config.json", etag_timeout=5)
    config = json.loads(Path(str(path)).read_bytes())
    return config | config.get("text_config", {})


def _shape(model: str, download: bool) -> _Shape | None:
    try:
        config = _model_config(model, download)
        hidden = int(config.get("hidden_size") or config["n_embd"])
        layers = int(config.get("num_hidden_layers") or config["n_layer"])
        heads = int(config.get("num_attention_heads") or config["n_head"])
        inner = int(config.get("intermediate_size") or hidden * 8 // 3)
        head = int(config.get("head_dim") or hidden // heads)
        kv_width = head * int(config.get("num_key_value_heads") or heads)
        experts = int(config.get("num_local_experts") or config.get("num_experts") or 1)
        feed_forward = 3 * hidden * experts * int(config.get("moe_intermediate_size") or inner)
        vocabulary = int(config["vocab_size"])
        embeddings = vocabulary * hidden * (1 if config.get("tie_word_embeddings", True) else 2)
    except Exception:  # An estimate is optional. Loading the model is what explains a wrong name or a broken file.
        return None
    in_layers = layers * (2 * hidden * (head * heads + kv_width) + feed_forward)
    return _Shape(layers, hidden, inner, heads, kv_width, vocabulary, embeddings, in_layers)


def parameters(model: str) -> int | None:
    """From the model's config.json if that is on this machine, or else from a size in its name."""
    if shape := _shape(model, download=False):
        return shape.parameters
    size = re.search(r"(?<![\w.])([0-9]{1,4}(?:\.[0-9]+)?)([MB])(?![a-z0-9])", model.rpartition("/")[2], re.I)
    return int(float(size[1]) * (1e6 if size[2] in "mM" else 1e9)) if size else None


def _is_half(config: RunConfig, device: str) -> bool:
    return config.precision in ("bf16", "fp16") or (config.precision == "auto" and device == "cuda")


def _is_packed(config: RunConfig, shape: _Shape, device: str) -> bool:
    """Whether the tree keeps a packed copy of the weights throughout, as it does for a small model on a CPU."""
    exact = not (_is_half(config, device) or config.load_in_4bit)
    return device == "cpu" and config.engine == "tree" and exact and shape.parameters <= MERGE_UP_TO


def _saved_bytes(config: RunConfig, shape: _Shape, device: str) -> int:
    """What an update's forward pass saves in all the layers for its backward pass."""
    width = 2 if _is_half(config, device) else 4
    if _is_packed(config, shape, device) and not config.full_finetune:
        per_token = _activations(shape.hidden, shape.inner, merged=True) * width
    else:
        # Both norms' inputs, which only CUDA's fused norm keeps in their own precision.
        per_token = 2 * shape.hidden * (width if device == "cuda" else 4)
        # Attention's queries, result, keys and values, and the MLP's three wide tensors.
        per_token += (2 * shape.hidden + 2 * shape.kv_width + 3 * shape.inner) * width
        # The inputs of the seven projections. An adapter is in float32, so in half precision each casts its own copy.
        casts = width == 2 and not config.full_finetune
        per_token += 4 * (6 * shape.hidden + shape.inner) if casts else (3 * shape.hidden + shape.inner) * width
    # An episode is never split, and a run on a GPU is rehearsed with the longest that it allows.
    tokens = config.token_budget if device == "cpu" else max(config.token_budget, config.max_context)
    layer = tokens * per_token
    if config.activation_checkpointing:
        return layer + tokens * shape.hidden * shape.layers * width
    return layer * shape.layers


def _needed(config: RunConfig, shape: _Shape, device: str) -> int:
    width = 2 if _is_half(config, device) else 4
    weights = shape.embedding_parameters * width + shape.layer_parameters * (0.55 if config.load_in_4bit else width)
    if config.full_finetune:
        # Under autocast, the backward pass also needs the weights as they were cast.
        weights = shape.parameters * (6.0 if width == 2 and not config.activation_checkpointing else 4.0)
        trained = shape.parameters
    else:
        trained = shape.layers * config.lora_rank * (9 * shape.hidden + 2 * shape.kv_width + 3 * shape.inner)
    optimiser = trained * (12 if config.full_finetune else 16)
    reference = shape.parameters * 4 if config.beta and config.full_finetune else 0
    held = _LIBRARIES_BYTES + weights + optimiser + reference

    # The plain engine holds logits for all the chosen tokens, which are about a third of the budget.
    rows = _LOGIT_ROWS if config.engine == "tree" else config.token_budget // 3
    update = _saved_bytes(config, shape, device) + 3 * rows * shape.vocabulary * 4
    cached_token = shape.layers * 2 * shape.kv_width * width
    if device != "cpu":  # The cache is sized from free memory, and is dropped before an update. One episode must fit.
        return int(held + max(update, config.max_context * cached_token))
    room = cached_per_budget(shape.hidden, shape.inner, shape.kv_width, bool(config.activation_checkpointing))
    cache = max(room * config.token_budget, config.max_context) * cached_token
    if not _is_packed(config, shape, device):
        return int(held + max(update, cache))
    # The update reads what sampling has kept, so both are held at once. A step seldom fills half of the cache.
    copy = 4 * (shape.layer_parameters + shape.vocabulary * shape.hidden)
    copy += copy // 2 * bool(config.beta)  # The reference has its own, for forward passes alone.
    return int(held + copy + update + cache / 2)


@dataclass(frozen=True)
class Fit:
    """An estimate, in bytes. `needed` is None when the model's size cannot be found, and then it is taken to fit."""

    needed: int | None
    available: int
    tight: bool = False
    """Activation checkpointing is called for, and nothing else should hold a model meanwhile."""
    fits: bool = True
    advice: str = ""


def fit(config: RunConfig, available: int | None = None) -> Fit:
    """Whether training will fit in the memory now free, and if not, what would. May fetch the model's config.json."""
    device = hardware.accelerator(config.device)
    if available is None:
        cards = devices.gpus_now()[: config.processes] if device == "cuda" else ()
        available = min((card.free for card in cards), default=0) or hardware.memory()[0] // config.processes
    shape = _shape(config.model, download=True)
    if shape is None:
        return Fit(None, available)

    def needed(**changes: Any) -> int:
        return _needed(config.model_copy(update=changes), shape, device)

    tight = needed(activation_checkpointing=False) > _TIGHT * available
    checkpointing = tight if config.activation_checkpointing is None else config.activation_checkpointing
    need = needed(activation_checkpointing=checkpointing)
    if need <= available:
        return Fit(need, available, tight)
    remedies: list[tuple[str, Any, str]] = [
        ("activation_checkpointing", True, "activation_checkpointing on"),
        ("token_budget", min(config.token_budget, 512), "token_budget 512"),
        ("max_context", min(config.max_context, 2048), "max_context 2048"),
        ("full_finetune", False, "full_finetune off"),
        ("groups", config.processes, f"groups {config.processes}"),
        ("load_in_4bit", True, "load_in_4bit on") if device == "cuda" else ("precision", "bf16", "precision bf16"),
    ]
    changes: dict[str, Any] = {"activation_checkpointing": checkpointing}
    words, remedy = [], "No setting would make it fit: choose a smaller model, or free some memory."
    for name, value, word in remedies:
        if needed(**changes | {name: value}) < needed(**changes):
            changes[name] = value
            words.append(word)
        if needed(**changes) <= available:
            remedy = f"It would fit with {' and '.join(words)}, or with a smaller model."
            break
    where = "GPU memory" if device == "cuda" else "memory"
    advice = f"Training needs about {need / GB:.1f} GB of {where}, and {available / GB:.1f} GB is free. {remedy}"
    return Fit(need, available, True, False, advice)

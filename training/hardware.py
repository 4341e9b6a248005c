"""What this machine has, and whether a run will fit in it. All without importing torch."""

from __future__ import annotations

import json
import math
import os
import platform
import re
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

import psutil

from training.config import RunConfig

GB = 2**30
CGROUP = Path("/sys/fs/cgroup")

_SMALL_MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
_GPU_MODELS = (
    *(f"Qwen/Qwen2.5-Coder-{size}-Instruct" for size in ("0.5B", "1.5B", "3B", "7B")),
    "Qwen/Qwen3-0.6B",
    "Qwen/Qwen3-1.7B",
)
_LIBRARIES_BYTES = 0.8 * GB
_TIGHT = 0.8


@dataclass(frozen=True)
class Gpu:
    name: str
    total: int
    free: int


def _ask_for_gpus() -> tuple[Gpu, ...]:
    with suppress(metadata.PackageNotFoundError):
        if metadata.version("torch").endswith("+cpu"):
            return ()
    query = ["nvidia-smi", "--query-gpu=index,uuid,name,memory.total,memory.free", "--format=csv,noheader,nounits"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=20, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ()
    rows = [row for line in answer.splitlines() if len(row := line.split(", ")) == 5]
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None and not visible.startswith("MIG"):
        names = [name.strip() for name in visible.split(",") if name.strip()]
        rows = [row for name in names for row in rows if name == row[0] or row[1].startswith(name)]
    return tuple(Gpu(row[2], *(int(size) * 2**20 if size.isdigit() else 0 for size in row[3:])) for row in rows)


@cache
def gpus() -> tuple[Gpu, ...]:
    """The NVIDIA cards that torch will see, as they were when first asked."""
    return _ask_for_gpus()


def accelerator() -> Literal["cuda", "mps", "cpu"]:
    if gpus():
        return "cuda"
    return "mps" if (platform.system(), platform.machine()) == ("Darwin", "arm64") else "cpu"


def suggested_models() -> list[str]:
    return list(
        {"cuda": _GPU_MODELS + _SMALL_MODELS, "mps": _SMALL_MODELS + _GPU_MODELS[:1]}.get(accelerator(), _SMALL_MODELS)
    )


def _cgroup(*names: str) -> str:
    """The first of these files that exists. Control groups of versions 1 and 2 name them differently."""
    for name in names:
        with suppress(OSError):
            return (CGROUP / name).read_text()
    return ""


def cores() -> int:
    """The cores that may be used. A container sees all of its host's, and is throttled if it uses them."""
    limits = [float(psutil.cpu_count(logical=False) or os.cpu_count() or 1)]
    with suppress(ValueError):
        if (told := float(os.environ.get("CPU_CORES", ""))) > 0 and math.isfinite(told):
            limits = [told]
    quota = _cgroup("cpu.max") or f"{_cgroup('cpu/cpu.cfs_quota_us')} {_cgroup('cpu/cpu.cfs_period_us')}"
    if share := re.fullmatch(r"([0-9]+)\s+([1-9][0-9]*)\s*", quota):
        limits.append(int(share[1]) / int(share[2]))
    if hasattr(os, "sched_getaffinity"):
        allowed = len(os.sched_getaffinity(0))
        # Two virtual CPUs are often one core's two threads, and both are worth using.
        limits = [allowed, *limits[1:]] if allowed <= 2 and "CPU_CORES" not in os.environ else [allowed, *limits]
    return max(1, int(min(limits)))


def thread_settings(processes: int = 1) -> dict[str, str]:
    """Environment variables for a process that will import torch. The user's own take precedence over them."""
    threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, cores() // processes))
    # Spinning threads make a forward pass four times slower beside one busy process, such as the dashboard. A very
    # short spin still bridges the gap between two operations, where waking a thread would cost a fifth of the time.
    waiting = {"OMP_WAIT_POLICY": "PASSIVE", "GOMP_SPINCOUNT": "2000"}
    return {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads, **waiting}


def memory() -> tuple[int, int]:
    """Bytes of main memory that are available, and in all, within the container's limit."""
    system = psutil.virtual_memory()
    with suppress(ValueError):
        limit = int(_cgroup("memory.max", "memory/memory.limit_in_bytes"))
        used = int(_cgroup("memory.current", "memory/memory.usage_in_bytes"))
        cached = re.findall(r"^(?:in)?active_file ([0-9]+)", _cgroup("memory.stat", "memory/memory.stat"), re.M)
        if limit < system.total:
            return max(0, min(system.available, limit - used + sum(map(int, cached)))), limit
    return system.available, system.total


def oom_kills() -> int | None:
    """How many processes the kernel has killed here for want of memory."""
    found = re.search(r"^oom_kill ([0-9]+)", _cgroup("memory.events", "memory/memory.oom_control"), re.M)
    return int(found[1]) if found else None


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


def _needed(config: RunConfig, shape: _Shape, device: str) -> int:
    half = config.precision in ("bf16", "fp16") or (config.precision == "auto" and device == "cuda")
    width = 2 if half else 4
    weights = shape.embedding_parameters * width + shape.layer_parameters * (0.55 if config.load_in_4bit else width)
    if config.full_finetune:
        weights = shape.parameters * 4.0
        trained = shape.parameters
    else:
        trained = shape.layers * config.lora_rank * (9 * shape.hidden + 2 * shape.kv_width + 3 * shape.inner)
    optimiser = trained * (12 if config.full_finetune else 16)
    reference = weights if config.beta and config.full_finetune else 0
    tokens = config.token_budget
    a_layer = tokens * (12 * shape.hidden + 5 * shape.inner) * width
    activations = a_layer * shape.layers
    if config.activation_checkpointing:
        activations = a_layer + tokens * shape.hidden * shape.layers * width
    logits = tokens * shape.vocabulary * 4  # Three copies, over the third or so of tokens that the model chose.
    cached = max(4 * tokens, config.max_context) * shape.layers * 2 * shape.kv_width * width
    return int(_LIBRARIES_BYTES + weights + reference + optimiser + max(activations + logits, cached))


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
    device = accelerator()
    if available is None:
        cards = _ask_for_gpus()[: config.processes] if device == "cuda" else ()
        available = min((card.free for card in cards), default=0) or memory()[0] // config.processes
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

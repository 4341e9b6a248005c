"""What an adapter's files say about it, read without torch."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from envs.errors import BadInput

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def holds_adapter(folder: Path) -> bool:
    return (folder / CONFIG).is_file()


def adapter_config(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / CONFIG).read_bytes()))
    except (OSError, ValueError, TypeError):
        raise BadInput(f"{folder} holds no readable adapter. Choose a run's adapter or checkpoint folder.") from None


def adapter_base(folder: Path) -> str:
    """The model that the adapter in `folder` was trained on."""
    return adapter_config(folder).get("base_model_name_or_path") or ""


def weight_shapes(folder: Path) -> dict[str, list[int]]:
    """The shape of each of the adapter's weights, or BadInput if they cannot be read."""
    if not (folder / WEIGHTS).is_file():
        if (folder / "adapter_model.bin").is_file():
            raise BadInput(
                f"The adapter in {folder} is pickled (adapter_model.bin), and Gymdeck never loads pickles. "
                "Save it again with a current PEFT, which writes safetensors."
            )
        raise BadInput(f"{folder} has no {WEIGHTS}. Choose a run's adapter or checkpoint folder.")
    try:
        with safe_open(folder / WEIGHTS, "numpy") as weights:
            return {name: weights.get_slice(name).get_shape() for name in weights.keys()}  # noqa: SIM118
    except (OSError, SafetensorError):
        raise BadInput(f"The adapter in {folder} is damaged: {WEIGHTS} cannot be read. Copy it again.") from None


def check_usable(folder: Path) -> None:
    """BadInput, with the cause, for a kind of adapter that cannot take turns as an agent."""
    config = adapter_config(folder)
    if config.get("num_virtual_tokens") or config.get("peft_type") in ("ADAPTION_PROMPT", "XLORA", "POLY"):
        kind = f"is of the kind {config.get('peft_type')}, which changes the model's input rather than its layers"
    elif config.get("alora_invocation_tokens"):
        kind = "is an activated LoRA, which applies only after certain tokens"
    elif config.get("task_type") not in (None, "CAUSAL_LM"):
        kind = f"was trained for the task {config['task_type']}, and does not generate text"
    else:
        weight_shapes(folder)
        return
    raise BadInput(f"The adapter in {folder} {kind}. Choose a LoRA adapter for text generation.")


def lora_layers(names: Iterable[str]) -> set[str]:
    """The full names of the layers that have LoRA weights among the keys `names`."""
    return {found[1] for name in names if (found := re.match(r"(?:base_model\.model\.)?(.+?)\.lora_", name))}


def adapter_settings(folder: Path) -> dict[str, Any]:
    """The run settings that describe the adapter in `folder`, or BadInput if it cannot be used."""
    if not holds_adapter(folder):
        return {}
    check_usable(folder)
    config = adapter_config(folder)
    targets = sorted({layer.rpartition(".")[2] for layer in lora_layers(weight_shapes(folder))})
    if not targets:
        return {}
    alpha = max(1, round(config.get("lora_alpha", 8)))
    return {"lora_rank": config.get("r", 8), "lora_alpha": alpha, "lora_targets": tuple(targets)}


def embedding_rows(folder: Path) -> int | None:
    """The size of the vocabulary, where the adapter holds embeddings of its own."""
    embedding = re.compile(r"\.(embed_tokens|wte|lm_head)\.((?!lora_)\w+\.)*weight$")
    return max((shape[0] for name, shape in weight_shapes(folder).items() if embedding.search(name)), default=None)


def leaves_base_alone(folder: Path) -> bool:
    """Whether taking this adapter off again gives the base model as it was."""
    config = adapter_config(folder)
    return (
        config.get("init_lora_weights", True) in (True, False, "gaussian")
        and not config.get("layer_replication")
        and all(".lora_" in name for name in weight_shapes(folder))
    )


def template_in(folder: Path) -> str:
    """The chat template among a model's or an adapter's files, or nothing."""
    if (folder / "chat_template.jinja").is_file():
        return (folder / "chat_template.jinja").read_text(encoding="utf-8")
    try:
        template = json.loads((folder / "tokenizer_config.json").read_bytes()).get("chat_template")
    except (OSError, ValueError):
        return ""
    return template if isinstance(template, str) else ""

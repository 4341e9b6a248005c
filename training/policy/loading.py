"""Loading a model onto the right device in the right precision, giving it an adapter, and saving it."""

from __future__ import annotations

import importlib.util
import json
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from envs.errors import BadInput
from training.config import RunConfig
from training.machine import devices
from training.policy.chat import Chat

_DTYPES = {"float32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_ADAPTER_CONFIG, _ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


@dataclass(frozen=True)
class Policy:
    model: Any
    tokenizer: Any
    precision: str

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def vocab_size(self) -> int:
        return self.model.get_output_embeddings().weight.shape[0]

    @property
    def max_context(self) -> int | None:
        return getattr(self.model.config.get_text_config(), "max_position_embeddings", None)

    @property
    def quantized(self) -> bool:
        return getattr(self.model, "is_quantized", False)

    @cached_property
    def autocasts(self) -> bool:
        """Full fine-tuning keeps float32 weights, where small updates do not vanish, and computes in half."""
        return self.model.get_input_embeddings().weight.dtype != _DTYPES[self.precision]

    @cached_property
    def trainable(self) -> list[torch.nn.Parameter]:
        return [parameter for parameter in self.model.parameters() if parameter.requires_grad]

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, _DTYPES[self.precision]) if self.autocasts else nullcontext()

    def chat(self, thinking: bool = False) -> Chat:
        eos = self.model.generation_config.eos_token_id
        return Chat(self.tokenizer, [eos] if isinstance(eos, int) else eos or (), thinking)

    def take_weights(self, folder: Path) -> None:
        """Copy in, in place, what `save` or a checkpoint wrote from a model of the same shape."""
        adapted = isinstance(self.model, PeftModel)
        try:
            weights = {name: at for file in folder.glob("*.safetensors") for name, at in load_file(file).items()}
            if adapted:
                fits = weights.keys() == get_peft_model_state_dict(self.model, save_embedding_layers=False).keys()
                set_peft_model_state_dict(self.model, weights)
            else:
                fits = bool(weights) and not self.model.load_state_dict(weights, strict=False).unexpected_keys
        except (RuntimeError, SafetensorError):
            fits = False
        if not fits:
            raise BadInput(
                f"The weights in {folder} are missing, damaged, or from another model. Choose a run that trained "
                f"this model, {'with an adapter' if adapted else 'with full_finetune'}."
            )

    def save(self, folder: Path) -> None:
        """The adapter, or all weights where there is none, with the tokenizer. It appears whole or not at all."""
        partial = folder.with_name(f".{folder.name}.partial")
        shutil.rmtree(partial, ignore_errors=True)
        only_ours = {"selected_adapters": ["default"], "save_embedding_layers": False}
        self.model.save_pretrained(partial, **(only_ours if isinstance(self.model, PeftModel) else {}))
        self.tokenizer.save_pretrained(partial)
        shutil.rmtree(folder, ignore_errors=True)
        partial.rename(folder)


def pick_device() -> torch.device:
    """On a Mac the default is the CPU; `training.machine.devices.resolve` says why."""
    asked = devices.asked()
    if asked == "mps":
        return torch.device("mps")
    if asked != "cpu" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def pick_precision(device_type: str, compute_capability: int = 0) -> str:
    # Not `is_bf16_supported()`: it counts emulation, so a T4 says yes.
    if device_type != "cuda":
        return "float32"
    return "bf16" if compute_capability >= 8 else "fp16"


def load(
    name: str,
    precision: str = "auto",
    *,
    four_bit: bool = False,
    full_finetune: bool = False,
    progress: Callable[[str], None] = lambda message: None,
) -> Policy:
    """A Hub id or a folder, which may hold an adapter. Never remote code, and never pickled weights."""
    name = name.strip()
    folder = Path(name).expanduser()
    if name and folder.is_dir():
        name = str(folder.resolve())
    if holds_adapter(folder):
        base = load(adapter_base(folder), precision, four_bit=four_bit, full_finetune=full_finetune, progress=progress)
        adapted = with_adapter_from(base, folder)
        return Policy(adapted.model.merge_and_unload(), base.tokenizer, base.precision) if full_finetune else adapted

    device = pick_device()
    if precision == "auto":
        precision = pick_precision(device.type, torch.cuda.get_device_capability()[0] if device.type == "cuda" else 0)
    try:
        progress("Fetching the tokenizer")
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if not tokenizer.chat_template:
            raise BadInput(
                f"{name} has no chat template, so it cannot take turns. Choose its instruction-tuned version, "
                "usually named -Instruct, -Chat or -it."
            )
        progress("Fetching and loading the weights")
        model = AutoModelForCausalLM.from_pretrained(
            name,
            config=config,
            dtype=torch.float32 if full_finetune else _DTYPES[precision],
            device_map={"": device},
            use_safetensors=True,
            use_kernels=False,
            trust_remote_code=False,
            **({"quantization_config": _four_bit(precision)} if four_bit else {}),
        )
    except (OSError, ValueError, SafetensorError) as error:
        raise BadInput(_why_not(name, error)) from None
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    _without_dropout(model)
    return Policy(model, tokenizer, precision)


def for_training(policy: Policy, config: RunConfig) -> Policy:
    """With something to train: all weights, the adapter it came with, or a new one."""
    model = policy.model
    if config.full_finetune:
        model.requires_grad_(True)
    elif not isinstance(model, PeftModel):
        targets = "all-linear" if config.lora_targets == ("all-linear",) else list(config.lora_targets)
        if "lm_head" in config.lora_targets or "embed_tokens" in config.lora_targets:
            raise BadInput("The embedding and lm_head cannot take an adapter. Remove them from lora_targets.")
        torch.manual_seed(config.seed)
        lora = LoraConfig(
            r=config.lora_rank, lora_alpha=config.lora_alpha, target_modules=targets, task_type="CAUSAL_LM"
        )
        try:
            model = get_peft_model(model, lora)
        except ValueError:
            linear = {
                name.rpartition(".")[2] for name, module in model.named_modules() if hasattr(module, "in_features")
            }
            choices = ", ".join(sorted(linear - {"lm_head"}))
            raise BadInput(f"lora_targets names no linear layer of this model. Use all-linear, or {choices}.") from None
    return Policy(model, policy.tokenizer, policy.precision)


def _adapter_config(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / _ADAPTER_CONFIG).read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError):
        raise BadInput(f"{folder} holds no readable adapter. Choose a run's adapter or checkpoint folder.") from None


def adapter_base(folder: Path) -> str:
    """The model that the adapter in `folder` was trained on."""
    return _adapter_config(folder).get("base_model_name_or_path") or ""


def adapter_settings(folder: Path) -> dict[str, Any]:
    """The run settings that give an adapter the shape of the one in `folder`."""
    if not holds_adapter(folder):
        return {}
    saved = _adapter_config(folder)
    targets = {name.rpartition(".")[2] for name in saved.get("target_modules") or ["all-linear"]}
    return {
        "lora_rank": saved.get("r", 8),
        "lora_alpha": saved.get("lora_alpha", 8),
        "lora_targets": tuple(sorted(targets)),
    }


def holds_adapter(folder: Path) -> bool:
    return (folder / _ADAPTER_CONFIG).is_file()


def with_adapter_from(policy: Policy, folder: Path) -> Policy:
    """The same base weights under the adapter in `folder`, in place of any it has. `policy` is used up."""
    if not (folder / _ADAPTER_WEIGHTS).is_file():
        raise BadInput(f"{folder} has no {_ADAPTER_WEIGHTS}. Choose a run's adapter or checkpoint folder.")
    try:
        model = PeftModel.from_pretrained(without_adapter(policy).model, folder, is_trainable=True)
    except (RuntimeError, ValueError, SafetensorError):
        raise BadInput(
            f"The adapter in {folder} is damaged or does not fit this model. It was trained on {adapter_base(folder)}."
        ) from None
    _without_dropout(model)
    return Policy(model, policy.tokenizer, policy.precision)


def without_adapter(policy: Policy) -> Policy:
    if not isinstance(policy.model, PeftModel):
        return policy
    return Policy(policy.model.unload(), policy.tokenizer, policy.precision)


def _without_dropout(model: Any) -> None:
    """Dropout in the update would make it disagree with the sampler."""
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        for name, value in vars(module).items():
            if name.endswith("dropout") and isinstance(value, float):
                setattr(module, name, 0.0)


def _four_bit(precision: str) -> BitsAndBytesConfig:
    if importlib.util.find_spec("bitsandbytes") is None:
        raise BadInput("4-bit loading needs bitsandbytes. Install it with: pip install bitsandbytes")
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=_DTYPES[precision],
    )


def _why_not(name: str, error: BaseException) -> str:
    text = str(error)
    cause = error.__cause__ or error.__context__
    if isinstance(cause, GatedRepoError):
        return f"The model {name!r} is gated. Accept its licence on the Hub, and set HF_TOKEN."
    if isinstance(cause, RepositoryNotFoundError | HFValidationError) or isinstance(error, HFValidationError):
        return (
            f"The model {name!r} was not found, as a folder or on the Hub. Check its spelling (owner/name), "
            "or set HF_TOKEN if it is private."
        )
    if "trust_remote_code" in text:
        return f"The model {name!r} needs its own code to run, which Gymdeck never loads. Choose another."
    if "safetensors" in text and not isinstance(error, SafetensorError):
        return f"The model {name!r} has no safetensors weights, and Gymdeck never loads pickled ones. Choose another."
    return (
        f"The model {name!r} could not be loaded. Check its spelling (owner/name, or a folder), that it is a text "
        f"generation model, and the network. The cause: {(text.splitlines() or [type(error).__name__])[0][:300]}"
    )

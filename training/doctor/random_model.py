"""A model of Qwen2's shape with random weights, and a tokenizer for it, built with no download."""

from __future__ import annotations

import itertools
import string
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen2Config

_WIDTHS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SHAPES: dict[str, dict[str, Any]] = {
    # Larger first weights than usual, or so shallow a model would hardly depend on its context.
    "small": dict(zip(_WIDTHS, (2048, 128, 384, 2, 4), strict=True), initializer_range=0.08),
    "full": dict(zip(_WIDTHS, (151_936, 1536, 8960, 28, 12), strict=True)),  # That of Qwen2.5-1.5B.
}
_SPECIAL = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _tokenizer(size: int) -> Any:
    """Every byte, and then runs of letters up to `size`, so that a grammar has a whole vocabulary to mask."""
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet())
    runs = ("".join(run) for length in (2, 3, 4) for run in itertools.product(string.ascii_lowercase, repeat=length))
    words = list(itertools.islice(runs, size - len(tokens) - len(_SPECIAL)))
    vocabulary = {token: index for index, token in enumerate([*tokens, *words])}
    backend = Tokenizer(models.BPE(vocabulary, [(word[:-1], word[-1]) for word in words]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(_SPECIAL))
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=_SPECIAL[2], pad_token=_SPECIAL[0], chat_template=_TEMPLATE
    )


def build(folder: Path, size: str, device: torch.device) -> str:
    """Saves the model in `folder`. It is drawn on `device`, since a CPU takes a minute over the full size."""
    tokenizer = _tokenizer(SHAPES[size]["vocab_size"])
    config = Qwen2Config(
        **SHAPES[size],
        num_key_value_heads=2,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    torch.manual_seed(0)
    with device, torch.no_grad():
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        for parameter in model.parameters():
            if parameter.dim() == 1:  # Biases start at 0 and norms at 1, which would hide a forgotten one.
                parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)

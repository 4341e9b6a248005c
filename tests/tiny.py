"""A real but tiny language model, with random weights and its own byte-level tokenizer, built in a moment."""

from pathlib import Path

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_CORPUS = [
    "system user assistant Reply with one command in <bash></bash> tags. "
    "The service is down; restart it and fix the disk.",
    'Reply with one JSON object: {"pick": "left", "pick": "right", "gateway": 1} systemctl status nginx /var/log',
]


def tokenizer(template=CHATML, special=("<|im_start|>", "<|im_end|>"), eos="<|im_end|>", bos=None):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<pad>", *special],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(_CORPUS, trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=eos, bos_token=bos, pad_token="<pad>", chat_template=template
    )


def build(path, kind="llama", words=None, **settings):
    """Save a model of the architecture `kind` in `path`, and return the path as text."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    words = words or tokenizer()
    sizes = {
        "vocab_size": len(words),
        "hidden_size": 48,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 12,
        "max_position_embeddings": 8192,
        "initializer_range": 0.15,
        "bos_token_id": words.bos_token_id,
        "eos_token_id": words.eos_token_id,
        "pad_token_id": words.pad_token_id,
    }
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **{**sizes, **settings}))
    with torch.no_grad():
        for weight in model.parameters():
            if weight.dim() == 1:  # Biases start at 0 and norms at 1, which would hide a forgotten one.
                weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(path)
    words.save_pretrained(path)
    return str(Path(path))

"""The memory estimate for a GPU, against what an update really saves, at full size on the meta device."""

import pytest
import torch
from transformers import AutoModelForCausalLM, Qwen2Config

from envs.core import key_of
from training.config import RunConfig
from training.machine import footprint, hardware
from training.policy import loading
from training.policy.tree.decoder import Decoder
from training.policy.tree.token_tree import TokenTree, chunks

WIDTHS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {"0.5B": (896, 4864, 24, 14, 2), "1.5B": (1536, 8960, 28, 12, 2), "7B": (3584, 18944, 28, 28, 4)}
BUDGET = 4096


def gpu_attention(queries, keys, values, mask, scale):
    """The kernel that CUDA takes for a mask. The meta device would take the one that saves every attention weight."""
    bias = mask.expand(*queries.shape[:2], *mask.shape)
    return torch.ops.aten._scaled_dot_product_efficient_attention(queries, keys, values, bias, True, scale=scale)[0]


def full_pack():
    """A prompt of 256 tokens, three problems of 256, and eight replies of 128 to each."""

    def ids(count, *name):
        return tuple(key_of(*name, position) % 150_000 for position in range(count))

    tree = TokenTree()
    rows = [ids(256) + ids(256, problem) + ids(128, problem, reply) for problem in range(3) for reply in range(8)]
    runs = [tree.insert(row) for row in rows]
    assert len(tree) == BUDGET
    return tree, next(chunks(runs, BUDGET))


def distinct_bytes(tensors):
    return sum({tensor.untyped_storage()._cdata: tensor.untyped_storage().nbytes() for tensor in tensors}.values())


@pytest.mark.parametrize("size", SHAPES)
def test_the_estimate_is_within_15_percent_of_the_saved_tensors(size, tmp_path, monkeypatch):
    shape = Qwen2Config(**dict(zip(WIDTHS, SHAPES[size], strict=True)), tie_word_embeddings=size != "7B")
    shape.save_pretrained(tmp_path)
    config = RunConfig(model=str(tmp_path), token_budget=BUDGET, activation_checkpointing=False)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(shape, dtype=torch.bfloat16)
        policy = loading.for_training(loading.Policy(model, None, "bf16"), config)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", gpu_attention)
    monkeypatch.setattr(hardware, "accelerator", lambda device: "cuda")
    saved, weights = [], list(policy.model.parameters())
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        Decoder(policy.model, torch.bfloat16, accelerated=True, merge=True, checkpointing=False).forward(*full_pack())

    activations = distinct_bytes(saved + weights) - distinct_bytes(weights)
    estimated = footprint._saved_bytes(config, footprint._shape(config.model, download=False), "cuda")
    assert estimated == pytest.approx(activations, rel=0.15)
    # A gradient and Adam's two averages are added. The whole estimate also allows for libraries and logits.
    held = distinct_bytes(saved + weights) + 3 * distinct_bytes(policy.trainable)
    assert footprint.fit(config, 80 * footprint.GB).needed == pytest.approx(held, rel=0.15)

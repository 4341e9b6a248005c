"""The samplers that `benchmarks.speed` times in its `host` and `gpu` cases, on a model with random weights."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import torch
from transformers import AutoConfig, AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from envs.actions import TaggedText
from envs.core import key_of
from envs.tokens import Tokens
from training.config import RunConfig
from training.doctor import random_model
from training.policy import decoding, loading
from training.policy.decoding import Cursor, Decoding
from training.policy.engine import Engine
from training.policy.tree.decoder import Decoder
from training.policy.tree.lanes import Lanes

REPLIES, REPLY_TOKENS = 64, 200
_NARROW = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}

Prompts = list[tuple[int, ...]]


def narrow_model(folder: Path, layers: int = 28) -> str:
    """As deep as a 1.5B model, and too narrow for its arithmetic to matter."""
    random_model.build(folder, "small", torch.device("cpu"))
    small = AutoConfig.from_pretrained(folder)
    kept = {name: getattr(small, name) for name in ("vocab_size", "eos_token_id", "pad_token_id", "bos_token_id")}
    config = AutoConfig.for_model("qwen2", num_hidden_layers=layers, **_NARROW, **kept)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


def with_adapter(model: str) -> loading.Policy:
    policy = loading.for_training(loading.load(model), RunConfig())
    for parameter in policy.trainable:
        torch.nn.init.normal_(parameter, std=0.01)
    policy.model.eval()
    return policy


def prompts(length: int) -> Prompts:
    """Eight problems of 16 tokens behind shared instructions, with a group of eight replies to each."""
    instructions = [key_of("instructions", position) % 2000 for position in range(length - 16)]
    return [
        (*instructions, *(key_of(reply // 8, position) % 2000 for position in range(16))) for reply in range(REPLIES)
    ]


def tree(policy: loading.Policy) -> Callable[[Prompts, int], list[list[int]]]:
    """Through the branches that a GPU takes, with the default drafts and a real stop rule that never fires."""
    engine, chat = Engine(policy, budget=4096, accelerated=True), policy.chat()
    assert engine.name == "tree", engine.fallback
    chat.stop_ids = frozenset()
    how = Decoding(chat, TaggedText("action", "action").complete)

    def sample(contexts: Prompts, tokens: int) -> list[list[int]]:
        engine.weights_changed()  # As in a step, the merged copy and the cache are made afresh.
        engine.restore(None)  # Or the same keys would repeat replies that the drafter has learned.
        cursors = [Cursor(how, Tokens(ids), key, tokens) for key, ids in enumerate(contexts)]
        engine.sample(cursors)
        return [cursor.ids[cursor.start :] for cursor in cursors]

    return sample


def _never_stopping(policy: loading.Policy, tokens: int) -> GenerationConfig:
    unreachable = policy.vocab_size
    return GenerationConfig(max_new_tokens=tokens, do_sample=True, top_k=0, eos_token_id=unreachable, pad_token_id=0)


def generate(policy: loading.Policy) -> Callable[[Prompts, int], list[list[int]]]:
    def sample(contexts: Prompts, tokens: int) -> list[list[int]]:
        ids = torch.tensor(contexts, device=policy.device)
        settings = _never_stopping(policy, tokens)
        written = policy.model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), generation_config=settings)
        return written[:, ids.shape[1] :].tolist()

    return sample


def continuous_batching(policy: loading.Policy) -> Callable[[Prompts, int], list[list[int]]]:
    def sample(contexts: Prompts, tokens: int) -> list[list[int]]:
        # On a CPU it would size its cache and its batches from all the memory that the machine has.
        small = {"page_size": 32, "num_blocks": len(contexts) * ((len(contexts[0]) + tokens) // 32 + 4)}
        sizes: dict[str, Any] = {**small, "max_batch_tokens": 512} if policy.device.type == "cpu" else {}
        results = policy.model.get_base_model().generate_batch(
            [list(ids) for ids in contexts], _never_stopping(policy, tokens), ContinuousBatchingConfig(**sizes)
        )
        return [result.generated_tokens for result in results.values()]

    return sample


SAMPLERS = {"tree": tree, "generate with PEFT": generate, "continuous batching": continuous_batching}


def seconds(name: str, policy: loading.Policy, context: int, repeats: int) -> float:
    """The median time for all the replies, after a short run to warm up."""
    sample, times = SAMPLERS[name](policy), []
    sample(prompts(context), 4)
    for _ in range(repeats):
        started = time.perf_counter()
        replies = sample(prompts(context), REPLY_TOKENS)
        times.append(time.perf_counter() - started)
        if len(set(map(tuple, replies))) != REPLIES or set(map(len, replies)) != {REPLY_TOKENS}:
            raise RuntimeError(f"it did not write {REPLIES} different replies of {REPLY_TOKENS} tokens")
    return median(times)


def bookkeeping_seconds(policy: loading.Policy, context: int) -> float:
    """A decoding step's share of all the processor time that the tree spends outside the layers and the draw.

    It includes the work that is done once for a reply, such as finding its prompt in the tree.
    """
    sample, contexts, arithmetic = tree(policy), prompts(context), 0.0

    def left_out(function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            nonlocal arithmetic
            started = time.thread_time()
            result = function(*args, **kwargs)
            arithmetic += time.thread_time() - started
            return result

        return timed

    sample(contexts, 2)
    gc.collect()  # Or the first full collection would go through all that importing and loading has made.
    with (
        mock.patch.object(Decoder, "extend", left_out(Decoder.extend)),
        mock.patch.object(Lanes, "_step", left_out(Lanes._step)),
        mock.patch.object(decoding, "_draw_columns", left_out(decoding._draw_columns)),
    ):
        started = time.thread_time()
        sample(contexts, REPLY_TOKENS)
    return (time.thread_time() - started - arithmetic) / REPLY_TOKENS

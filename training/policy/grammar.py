"""Valid actions by construction: llguidance tells which tokens keep a reply within a JSON schema."""

from __future__ import annotations

import json
from functools import lru_cache
from typing import Any

import llguidance.hf
import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer

from training.policy.chat import Chat


class UncompilableSchema(Exception):
    pass


@lru_cache(maxsize=2)
def _vocabulary(tokenizer: Any, size: int, end_of_turn: int) -> LLTokenizer:
    return llguidance.hf.from_tokenizer(tokenizer, n_vocab=size, eos_token=end_of_turn)


class Grammar:
    def __init__(self, schema: dict[str, Any], chat: Chat, vocab_size: int) -> None:
        try:
            # One spelling only, that of `json.dumps`: free whitespace is a way for a small model to ramble for ever.
            grammar = LLMatcher.grammar_from_json_schema(
                json.dumps(schema),
                overrides={
                    "whitespace_flexible": False,
                    "item_separator": ", ",
                    "key_separator": ": ",
                    "coerce_one_of": True,
                },
            )
            self._start = LLMatcher(_vocabulary(chat.tokenizer, vocab_size, chat.end_of_turn), grammar, log_level=0)
        except ValueError as error:
            raise UncompilableSchema(str(error)) from None
        if not self._start.is_error():
            self._start.compute_bitmask()
        if self._start.is_error():
            raise UncompilableSchema(self._start.get_error().splitlines()[0])

    def matcher(self) -> LLMatcher:
        return self._start.deep_copy()


def only_token(allowed: bytes) -> int | None:
    """The token that a bitmask forces, if it allows just one."""
    bits = int.from_bytes(allowed, "little")
    return bits.bit_length() - 1 if bits.bit_count() == 1 else None


def log_probabilities(logits: torch.Tensor, allowed: list[bytes | None], temperature: float) -> torch.Tensor:
    """Each row's distribution over its allowed tokens. Sampling and the update both use this, so they agree."""
    logits = logits.float()
    if temperature != 1:
        logits = logits / temperature
    if any(allowed):
        banned = np.zeros(logits.shape, dtype=bool)
        for row, mask in enumerate(allowed):
            if mask:
                banned[row] = (
                    np.unpackbits(np.frombuffer(mask, np.uint8), count=logits.shape[1], bitorder="little") == 0
                )
        logits = logits.masked_fill(torch.from_numpy(banned).to(logits.device), -torch.inf)
    return logits.log_softmax(-1)


def entropies(logprobs: torch.Tensor, probabilities: torch.Tensor) -> torch.Tensor:
    return -(probabilities * logprobs.clamp(min=-1e4)).sum(-1)

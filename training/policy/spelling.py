"""Leaves one way to spell each of a grammar's few choices in tokens.

A grammar lets "east" begin with `e`, `ea` or `east`. Those are one action, so a model that hesitates between them
explores nothing, shares fewer tokens with its group, and looks uncertain while it plays a constant.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
from llguidance import LLMatcher, LLTokenizer

_FEW = 96
"""More allowed tokens than this mean free text, which is left as it is."""


def without_respellings(
    matcher: LLMatcher, vocabulary: LLTokenizer, encode: Callable[[str], Sequence[int]], written: Sequence[int]
) -> bytes:
    """The matcher's bitmask, less each token that leads only to texts which the tokenizer begins with another one."""
    mask = matcher.compute_bitmask()
    outcomes = _outcomes(matcher, vocabulary, mask)
    start = vocabulary.decode_bytes(list(written))

    def usual(text: bytes) -> int | None:
        """The allowed token with which the tokenizer would go on, if that leads to this very text."""
        ids = list(encode((start + text).decode(errors="ignore")))
        token = ids[len(written)] if ids[: len(written)] == list(written) and len(ids) > len(written) else None
        return token if token in outcomes and outcomes[token][0] == text else None

    bits = np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")
    # Only a text that several tokens lead to has been respelled. In free text there is next to none.
    respelled = [text for text, count in Counter(text for text, _ in outcomes.values()).items() if count > 1]
    for token, (text, after) in outcomes.items():
        if not any(other.startswith(text) for other in respelled):
            continue
        texts = [text]
        if usual(text) in (None, token) and any(other.startswith(text) and other != text for other in respelled):
            # It is only the start of several choices, as `s` is of "sell" and "south".
            texts = [text + more for more, _ in _further(after, vocabulary).values()]
        if texts and all(usual(text) not in (None, token) for text in texts):
            bits[token] = 0
    return np.packbits(bits, bitorder="little").tobytes()


def is_few(mask: bytes) -> bool:
    return int.from_bytes(mask).bit_count() <= _FEW


def _further(matcher: LLMatcher, vocabulary: LLTokenizer) -> dict[int, tuple[bytes, LLMatcher]]:
    """The outcomes of the choice after the forced text. There are none where the reply may end there."""
    forced = matcher.compute_ff_bytes()
    mask = matcher.compute_bitmask()
    return {} if forced or matcher.is_accepting() or not is_few(mask) else _outcomes(matcher, vocabulary, mask)


def _outcomes(matcher: LLMatcher, vocabulary: LLTokenizer, mask: bytes) -> dict[int, tuple[bytes, LLMatcher]]:
    """For each allowed token, its text with all that it forces, and a matcher that has taken the token."""
    found = {}
    for token in np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")).tolist():
        if not vocabulary.is_special_token(token):
            after = matcher.deep_copy()
            after.consume_token(token)
            found[token] = vocabulary.decode_bytes([token]) + after.compute_ff_bytes(), after
    return found

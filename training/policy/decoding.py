"""What a reply is, whichever engine computes the logits: how tokens are drawn, which are forced, and when it ends."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from envs.actions import THINK_CLOSE, THINK_OPEN
from envs.core import Reply, key_of
from envs.errors import GymdeckError
from envs.tokens import Choice, Tokens
from training.policy.chat import Chat
from training.policy.grammar import Grammar, entropies, log_probabilities, only_token


@dataclass(frozen=True)
class Decoding:
    chat: Chat
    complete: Callable[[str], bool]
    """Whether a reply's text holds a whole action. Matched on text, since a closing tag has many tokenizations."""
    temperature: float = 1.0
    greedy: bool = False
    grammar: Grammar | None = None
    on_text: Callable[[str], None] | None = None
    interrupt: Callable[[], None] | None = None
    """Called between forward passes, and may raise."""


class Cursor:
    """One reply being written. Until it is `done`, it waits for the logits that follow `ids`."""

    def __init__(self, decoding: Decoding, context: Tokens, key: int, max_new_tokens: int) -> None:
        self.decoding = decoding
        self.ids = list(context.ids)
        self.start = len(self.ids)
        self.limit = self.start + max_new_tokens
        self.key = key
        self.done = False
        self.allowed: bytes | None = None
        self._choices = list(context.choices)
        self._text = ""
        self._cut_off = False
        self._matcher: Any = None
        chat = decoding.chat
        if decoding.grammar and chat.thinks and not chat.opens_thinking:
            self._append(chat.encode(THINK_OPEN))
        self._follow_grammar()

    def choose(self, token: int, logprob: float, entropy: float) -> None:
        self._choices.append(Choice(len(self.ids), logprob, entropy, self.allowed))
        self._append([token])
        self._follow_grammar()

    def reply(self) -> Reply:
        return Reply(self._text, self._cut_off, Tokens(tuple(self.ids), tuple(self._choices)))

    def _append(self, tokens: Sequence[int]) -> None:
        tokens = tokens[: self.limit - len(self.ids)]
        self.ids += tokens
        decoding = self.decoding
        self._text = decoding.chat.decode(self.ids[self.start :])
        self.done = self.ids[-1] in decoding.chat.stop_ids or decoding.complete(self._text)
        if not self.done and self._matcher is not None:
            self._matcher.consume_tokens(list(tokens))
            self.done = self._matcher.is_stopped()
        if not self.done and len(self.ids) >= self.limit:
            self.done = self._cut_off = True
        if decoding.on_text:
            decoding.on_text(self._text)

    def _follow_grammar(self) -> None:
        """Append every token that the grammar forces, and stop at the next real choice."""
        grammar, chat = self.decoding.grammar, self.decoding.chat
        if grammar is None or self.done:
            return
        if self._matcher is None:
            if chat.thinks:
                if THINK_CLOSE not in self._text:
                    return
                self._append(chat.encode("\n\n"))
            self._matcher = grammar.matcher()
        while not self.done:
            forced = self._matcher.compute_ff_tokens()
            if not forced:
                self.allowed = self._matcher.compute_bitmask()
                token = only_token(self.allowed)
                if token is None:
                    return
                forced = [token]
            self._append(forced)


def draw(cursors: Sequence[Cursor], logits: torch.Tensor, rows: Sequence[int]) -> None:
    """Extend each cursor by one token, from its row of `logits`.

    The random number is keyed by the episode and the token's position, and picks a token from the cumulative
    distribution. So a reply does not depend on what shares its batch, on drafts, or on the engine.
    """
    decoding = cursors[0].decoding
    distinct: dict[tuple[int, bytes | None], int] = {}
    shared = [
        distinct.setdefault((row, cursor.allowed), len(distinct)) for cursor, row in zip(cursors, rows, strict=True)
    ]
    logprobs = log_probabilities(
        logits[[row for row, _ in distinct]], [allowed for _, allowed in distinct], decoding.temperature
    )
    probabilities = logprobs.exp()
    entropy = entropies(logprobs, probabilities)
    if not entropy.isfinite().all():
        raise GymdeckError("The model's output is not finite. Lower the learning rate, or use float32 or bf16.")
    index = torch.tensor(shared, device=logits.device)
    if decoding.greedy:
        tokens = logprobs.argmax(-1)[index]
    else:
        # A row of draws for each distribution: the same numbers for all, of which each cursor reads its own.
        cumulative = probabilities.cumsum(-1)
        uniform = torch.tensor(
            [key_of(cursor.key, len(cursor.ids)) / 2**63 for cursor in cursors], device=logits.device
        )
        found = torch.searchsorted(cumulative, cumulative[:, -1:] * uniform, right=True)
        tokens = found[index, torch.arange(len(cursors), device=logits.device)].clamp(max=logits.shape[1] - 1)
        impossible = logprobs[index, tokens].isinf()  # Rounding at the very end of the distribution.
        if impossible.any():
            tokens = torch.where(impossible, logprobs.argmax(-1)[index], tokens)
    drawn = zip(cursors, tokens.tolist(), logprobs[index, tokens].tolist(), entropy[index].tolist(), strict=True)
    for cursor, token, logprob, token_entropy in drawn:
        cursor.choose(token, logprob, token_entropy)

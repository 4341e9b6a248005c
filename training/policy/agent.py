"""A language model as an Agent."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Sequence

from envs.actions import ActionFormat
from envs.core import Episode, Reply
from envs.tokens import Tokens
from training.config import RunConfig
from training.policy.decoding import Cursor, Decoding
from training.policy.engine import Engine
from training.policy.grammar import Grammar, UncompilableSchema

_log = logging.getLogger(__name__)

_LEAST_ROOM = 32
"""With fewer tokens than this left in the context (or than `max_new_tokens`, if less), the episode ends."""
_DEFAULT_REPLY_TOKENS = 256


class ModelAgent:
    def __init__(
        self,
        engine: Engine,
        config: RunConfig,
        prompt: str,
        action_format: ActionFormat,
        *,
        greedy: bool = False,
        on_text: Callable[[str], None] | None = None,
        interrupt: Callable[[], None] | None = None,
    ) -> None:
        policy = engine.policy
        self._engine, self._prompt = engine, prompt
        self.chat = policy.chat(config.thinking)
        self.max_context = min(config.max_context, policy.max_context or config.max_context)
        self._max_new_tokens = config.max_new_tokens or _DEFAULT_REPLY_TOKENS
        self.seconds = 0.0
        """Spent sampling, so far."""
        self.warning: str | None = None
        grammar = None
        if config.grammar and action_format.schema is not None:
            try:
                grammar = Grammar(action_format.schema, self.chat, policy.vocab_size)
            except UncompilableSchema as cause:
                self.warning = f"The action schema cannot be compiled ({cause}), so replies are free text."
                _log.warning(self.warning)
        self._decoding = Decoding(
            self.chat, action_format.complete, config.temperature, greedy, grammar, on_text, interrupt
        )

    def reply(self, episodes: Sequence[Episode]) -> list[Reply | None]:
        started = time.perf_counter()
        openings = {at.start.observation for at in episodes if not at.turns}
        contexts = {text: Tokens(self.chat.opening(self._prompt, text)) for text in openings}
        cursors = [
            self._cursor(self._history(at) if at.turns else contexts[at.start.observation], at) for at in episodes
        ]
        self._engine.sample([cursor for cursor in cursors if cursor])
        self.seconds += time.perf_counter() - started
        return [cursor.reply() if cursor else None for cursor in cursors]

    def _history(self, episode: Episode) -> Tokens:
        tokens = episode.turns[-1].reply.tokens
        if tokens is None:  # Someone else wrote the replies so far.
            tokens = Tokens(self.chat.demonstration(self._prompt, episode.transcript).ids)
        return Tokens(self.chat.extend(tokens.ids, episode.last.observation), tokens.choices)

    def _cursor(self, context: Tokens, episode: Episode) -> Cursor | None:
        room = self.max_context - len(context.ids)
        if room < min(self._max_new_tokens, _LEAST_ROOM):
            return None
        return Cursor(self._decoding, context, episode.key, min(self._max_new_tokens, room))

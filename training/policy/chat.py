"""A model's chat template, reduced to what an episode needs: an opening, and a bridge from a reply to the next one."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

from jinja2 import TemplateError

from envs.actions import THINK_OPEN
from envs.core import Transcript
from envs.errors import BadInput
from envs.tokens import Choice, Tokens

_MARK = "GymdeckMark7c1"


class Chat:
    def __init__(self, tokenizer: Any, eos_ids: Iterable[int] = (), thinking: bool = False) -> None:
        self.tokenizer = tokenizer
        template = tokenizer.get_chat_template()
        self.can_think = "enable_thinking" in template
        self._thinking = thinking
        added = tokenizer.added_tokens_decoder
        special = {index for index, token in added.items() if token.special}
        control = [
            token.content
            for token in added.values()
            if len(token.content.strip()) > 1 and (token.special or token.content in template)
        ]
        self._control = re.compile(f"(?=(?:{'|'.join(map(re.escape, control)) or '(?!)'}))(.)", re.DOTALL)

        try:
            self._has_system = _MARK in self._render(("system", _MARK), ("user", "hello"))
        except BadInput:
            self._has_system = False
        self.opens_thinking = self._render(("user", "hello")).rstrip().endswith(THINK_OPEN)
        """Whether the template itself opens a thinking block, so that every reply starts inside one."""
        self.thinks = self.opens_thinking or (thinking and self.can_think)
        after_reply = self.encode(self._after_reply("hello"))[:2]
        self.end_of_turn: int = next((token for token in after_reply if token in special), tokenizer.eos_token_id)
        self.stop_ids = frozenset({self.end_of_turn, tokenizer.eos_token_id, *eos_ids} - {None})

    def encode(self, text: str) -> tuple[int, ...]:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False))

    def decode(self, ids: Sequence[int]) -> str:
        """A reply's text, with the opening of its thinking block even where the template wrote that."""
        text = self.tokenizer.decode(list(ids), skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return THINK_OPEN + text if self.opens_thinking else text

    def opening(self, prompt: str, observation: str) -> tuple[int, ...]:
        """Everything before the first reply. Where there is no system role, the prompt leads the first message."""
        prompt, observation = self._defuse(prompt), self._defuse(observation)
        if prompt and self._has_system:
            return self.encode(self._render(("system", prompt), ("user", observation)))
        return self.encode(self._render(("user", f"{prompt}\n\n{observation}" if prompt else observation)))

    def extend(self, ids: tuple[int, ...], observation: str) -> tuple[int, ...]:
        """`ids`, which end with a reply, and then everything before the next reply."""
        bridge = self.encode(self._after_reply(self._defuse(observation)))
        if ids[-1] == self.end_of_turn and self.end_of_turn in bridge[:2]:
            bridge = bridge[bridge.index(self.end_of_turn) + 1 :]
        return ids + bridge

    def demonstration(self, prompt: str, transcript: Transcript, imitate: Sequence[bool] | None = None) -> Tokens:
        """A written episode as tokens to imitate: each reply (that `imitate` picks) and the end of its turn."""
        ids = self.opening(prompt, transcript.observations[0])
        choices: list[Choice] = []
        for turn, reply in enumerate(transcript.replies):
            if turn:
                ids = self.extend(ids, transcript.observations[turn])
            start = len(ids)
            ids += (*self.encode(self._defuse(reply)), self.end_of_turn)
            if imitate is None or imitate[turn]:
                choices += map(Choice, range(start, len(ids)))
        return Tokens(ids, tuple(choices))

    def _defuse(self, text: str) -> str:
        """Breaks up whatever spells a control token, so that outside text cannot end a turn or forge a role."""
        return self._control.sub(r"\1 ", text.encode(errors="replace").decode())

    def _after_reply(self, observation: str) -> str:
        text = self._render(("user", "hello"), ("assistant", _MARK), ("user", observation))
        if _MARK not in text:
            raise BadInput("This model's chat template drops earlier replies. Choose a model made for conversations.")
        return text.split(_MARK, 1)[1]

    def _render(self, *messages: tuple[str, str]) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                [{"role": role, "content": content} for role, content in messages],
                tokenize=False,
                add_generation_prompt=True,
                enable_thinking=self._thinking,
                date_string="26 Jul 2024",  # Llama 3.2 would write today's date, and a run would depend on the clock.
            )
        except TemplateError as error:
            raise BadInput(f"This model's chat template refuses a plain chat ({error}). Choose another.") from None

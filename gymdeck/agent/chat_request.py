"""The body of an OpenAI chat completion request, and what it means for an agent."""

from __future__ import annotations

from dataclasses import replace
from itertools import groupby
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from envs.core import Transcript
from envs.errors import BadInput
from gymdeck.agent.conversation import Speaker

_NOT_ABOUT_THE_REPLY = {"model", "user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}
_NEUTRAL: dict[str, Any] = {"top_p": 1, "n": 1, "response_format": {"type": "text"}, "tool_choice": "none"}
"""Values that ask for nothing. For other fields, any false value does."""
_REFUSED = {
    "n": "Ask for one reply at a time.",
    "logprobs": "Leave it out.",
    "tools": "The agent writes its action in the reply's text.",
    "functions": "The agent writes its action in the reply's text.",
}
"""Without these the client would not get the kind of response that it expects."""


class _TextPart(BaseModel):
    type: Literal["text"]
    text: str


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_TextPart]

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)

    @property
    def is_system(self) -> bool:
        return self.role in ("system", "developer")


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatRequest(BaseModel):
    model_config = ConfigDict(extra="allow")

    messages: list[_Message]
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    temperature: float | None = Field(None, ge=0, le=10)
    seed: int | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: str | list[str] | None = None

    @classmethod
    def read(cls, body: bytes) -> ChatRequest:
        try:
            request = cls.model_validate_json(body)
        except ValidationError as invalid:
            error = invalid.errors()[0]
            where = ".".join(map(str, error["loc"][:3])) or "The body"
            raise BadInput(f"{where}: {error['msg']}. Send JSON with a list of messages that hold text.") from None
        for name in request.unsupported:
            if name in _REFUSED:
                raise BadInput(f"This server does not support {name}. {_REFUSED[name]}")
        return request

    @property
    def unsupported(self) -> list[str]:
        """The fields that ask for something that this server does not do."""
        extra = self.model_extra or {}
        return [
            name
            for name in extra
            if extra[name] and extra[name] != _NEUTRAL.get(name) and name not in _NOT_ABOUT_THE_REPLY
        ]

    @property
    def samples(self) -> bool:
        """Below this temperature, sampling would only overflow on its way to the greedy reply."""
        return (self.temperature or 0) >= 1e-4

    @property
    def stops(self) -> list[str]:
        return [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop or ()) if stop]

    def transcript(self) -> Transcript:
        """Messages in a row from one side are joined, and a tool's output counts as the user's."""
        spoken = [message for message in self.messages if not message.is_system]
        if not spoken or "assistant" in (spoken[0].role, spoken[-1].role):
            raise BadInput("messages must begin and end with a message from the user.")
        runs = groupby(spoken, key=lambda message: message.role == "assistant")
        texts = tuple("\n".join(message.text for message in messages) for _, messages in runs)
        return Transcript(texts[::2], texts[1::2])

    def applied_to(self, speaker: Speaker) -> Speaker:
        """The run's prompt always applies. A system message that does not already hold it is added after it."""
        system = "\n".join(message.text for message in self.messages if message.is_system).strip()
        prompt = system if speaker.prompt in system else f"{speaker.prompt}\n{system}".strip()
        return replace(speaker, prompt=prompt).with_settings(
            temperature=self.temperature if self.samples else speaker.config.temperature,
            max_new_tokens=self.max_completion_tokens or self.max_tokens or speaker.config.max_new_tokens,
        )

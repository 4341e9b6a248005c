"""What a teacher hands over: replies to imitate, each in the context that the model would see there."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from envs.core import Episode, Transcript
from envs.tokens import Tokens
from training.job import Job
from training.policy.fields import reply_with_fixed
from training.policy.window import first_turn_shown, shown


@dataclass(frozen=True)
class Lesson:
    transcript: Transcript
    imitate: tuple[bool, ...]
    """For each reply, whether it is imitated or is only context."""
    weight: float = 1.0
    """A teacher that is unsure gives several lessons for one state, whose weights add up to 1."""
    prompt: str | None = None
    """A data file's row may have a system prompt of its own."""


Lessons = Callable[[int, float], list[Lesson]]
"""This rank's lessons, given the step and the phase's progress. For `dpo`, chosen and rejected ones alternate."""


@dataclass(frozen=True)
class Teacher:
    lessons: Lessons
    steps_a_pass: int | None = None
    """The steps after which the lessons come round again. None if there are always new ones."""
    complete: bool = False
    """Whether one pass covers every state that the student will meet, so that there is nothing to generalise to."""


def lessons_of(episode: Episode, history: int | None, corrections: Sequence[str | None] | None = None) -> list[Lesson]:
    """An episode's valid replies, with one lesson for each window of it.

    Where `corrections` has a reply for a turn, that is taught in place of the one that was played.
    """
    corrections = corrections or [None] * len(episode.turns)

    def lesson(turn: int, reply: str, imitated: Sequence[int]) -> Lesson:
        seen = shown(episode, history, turn)
        flags = tuple(number in imitated for number in range(turn - len(seen.replies), turn + 1))
        return Lesson(Transcript((*seen.observations, ""), (*seen.replies, reply)), flags)

    lessons = [lesson(turn, reply, [turn]) for turn, reply in enumerate(corrections) if reply is not None]
    good = [number for number, turn in enumerate(episode.turns) if turn.valid and corrections[number] is None]
    for _, window in groupby(good, lambda turn: first_turn_shown(turn, history)):
        turns = list(window)
        lessons.append(lesson(turns[-1], episode.turns[turns[-1]].reply.text, turns))
    return lessons


class Renderer:
    """Turns lessons into tokens. A whole reply carries loss, so that an export writes one without the grammar."""

    def __init__(self, job: Job) -> None:
        agent = job.agent()
        self._job, self.chat, self.max_context = job, agent.chat, agent.max_context

    def whole(self, lesson: Lesson) -> Tokens:
        env, fixed = self._job.env, self._job.config.fixed_fields
        replies = tuple(reply_with_fixed(env.action_format, reply, fixed) for reply in lesson.transcript.replies)
        transcript = replace(lesson.transcript, replies=replies)
        return self.chat.demonstration(lesson.prompt or env.prompt, transcript, lesson.imitate)

    def __call__(self, lesson: Lesson) -> Tokens:
        whole = self.whole(lesson)
        return replace(whole, choices=tuple(choice for choice in whole.choices if choice.position < self.max_context))

"""The rules of an episode, applied one reply at a time. Everything that plays an environment goes through here."""

from __future__ import annotations

import random
from dataclasses import replace
from types import TracebackType

from envs.core import End, Environment, Episode, Problem, Reply, Script, Step, Turn, key_of
from envs.errors import InvalidAction

MAX_OBSERVATION_CHARS = 4000


def clip(text: str, limit: int) -> str:
    """Keeps the first and last halves of a long text: that is where headings and errors are."""
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]}\n[... {len(text) - 2 * half} characters cut ...]\n{text[len(text) - half :]}"


class Attempt:
    """An open Session and the Episode it is writing. The session is closed as soon as the episode ends."""

    def __init__(
        self,
        env: Environment,
        problem: Problem,
        key: int = 0,
        max_turns: int | None = None,
        max_observation_chars: int = MAX_OBSERVATION_CHARS,
    ) -> None:
        self._env = env
        self._max_turns = max_turns or env.max_turns
        if (own_limit := env.turn_limit(problem)) < env.max_turns:
            self._max_turns = min(self._max_turns, own_limit)
        self._limit = max_observation_chars
        self.session = env.open(problem)
        self.episode = Episode(problem, key, self._clipped(self.session.start))

    @property
    def over(self) -> bool:
        return self.episode.end is not None

    def act(self, reply: Reply | str) -> Turn:
        """Play one reply. An invalid one costs the turn and a penalty, and the agent is told why."""
        if isinstance(reply, str):
            reply = Reply(reply)
        try:
            action = self._env.action_format.parse(reply.text)
            if reply.cut_off and not self._env.action_format.survives_cut(reply.text):
                raise InvalidAction(self._env.action_format.describe())
            self._env.prepare([(self.session, reply)])
            turn = Turn(reply, self._clipped(self.session.step(action)))
        except InvalidAction as invalid:
            advice = f"Your reply was cut off; keep it shorter. {invalid}" if reply.cut_off else str(invalid)
            last, penalty = self.episode.last, self._env.invalid_reward
            parts = {"invalid": penalty}
            step = Step(advice, penalty, fixed=last.fixed, parts=parts, measures=last.measures, legal=last.legal)
            turn = Turn(reply, self._clipped(step), valid=False)
        self.episode.turns.append(turn)
        if turn.step.unscored:
            self.episode.error = turn.step.unscored
            self.finish(End.UNSCORED)
        elif turn.step.done:
            self.finish(End.DONE)
        elif len(self.episode.turns) >= self._max_turns:
            self.finish(End.OUT_OF_TURNS)
        return turn

    def finish(self, end: End) -> None:
        turns = self.episode.turns
        if self._env.returns == "last":
            # The latest score stands; penalties for invalid replies are ours, and are not part of it.
            turns = [turn for turn in turns if turn.valid][-1:] + [turn for turn in turns if not turn.valid]
        self.episode.end = end
        self.episode.reward = None if end is End.UNSCORED else round(sum(turn.step.reward for turn in turns), 10) + 0.0
        self.session.close()

    def _clipped(self, step: Step) -> Step:
        fits = len(step.observation) <= self._limit
        return step if fits else replace(step, observation=clip(step.observation, self._limit))

    def __enter__(self) -> Attempt:
        return self

    def __exit__(self, kind: object, error: object, trace: TracebackType | None) -> None:
        self.session.close()


def scripted_reply(script: Script, episode: Episode) -> Reply:
    return Reply(script(episode.transcript, random.Random(key_of(episode.key, len(episode.turns)))))


def play_script(
    env: Environment, problem: Problem, script: Script, key: int = 0, max_turns: int | None = None
) -> Episode:
    """One whole episode of a scripted agent."""
    with Attempt(env, problem, key, max_turns) as attempt:
        while not attempt.over:
            attempt.act(scripted_reply(script, attempt.episode))
        return attempt.episode

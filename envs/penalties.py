"""What an invalid reply must cost, on the scale of an environment's own rewards, so that playing on is better."""

from __future__ import annotations

import itertools
import random
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass

from envs.attempt import scripted_reply
from envs.core import Environment, Episode, Reply, Script, Step, Transcript, Turn
from envs.errors import EnvironmentCrash, InvalidAction
from envs.random_actions import random_script

_MARGIN = 0.1
_EPISODES = 32
_STEPS = 1000
_LONG_TOKEN_CHARS = 6


def below(reward: float) -> float:
    """A little less than `reward`, at any scale."""
    return round(reward - _MARGIN * max(1.0, abs(reward)), 6)


@dataclass
class Lows:
    """The lowest rewards seen, or 0: of a step that the episode went on from, and of one that ended it."""

    going_on: float = 0.0
    ending: float = 0.0

    def add(self, reward: float, ends: bool) -> None:
        if ends:
            self.ending = min(self.ending, reward)
        else:
            self.going_on = min(self.going_on, reward)

    def invalid_reward(self, returns: str) -> float:
        """A running score is no price of a turn, so it does not set the price of an invalid one."""
        return below(self.going_on if returns == "sum" else 0.0)

    def forfeit_reward(self, returns: str) -> float:
        lowest = self.ending if returns == "sum" else min(self.ending, self.going_on)
        return round(lowest * (1 + _MARGIN), 6)


def probe(env: Environment, seconds: float) -> Lows:
    """Plays the same few episodes each time. Only an environment too slow to finish them in `seconds` plays fewer."""
    lows, deadline = Lows(), time.monotonic() + seconds
    scripts = [random_script(env.action_format, env.instructions), *env.scripts.values()]
    if env.action_format.schema is None:
        scripts += [_prose(env, 1), _prose(env, env.reply_tokens * _LONG_TOKEN_CHARS)]
    steps = itertools.chain.from_iterable(_play(env, seed, scripts) for seed in range(_EPISODES))
    for step, ends in itertools.islice(steps, _STEPS):
        if step:
            lows.add(step.reward, ends)
        if time.monotonic() > deadline:
            break
    return lows


def _prose(env: Environment, length: int) -> Script:
    def write(seen: Transcript, rng: random.Random) -> str:
        words = [word for word in seen.observations[-1].split() if word.isalpha()] or ["word"]
        return env.action_format.render(" ".join(rng.choices(words, k=length))[:length])

    return write


def _play(env: Environment, seed: int, scripts: list[Script]) -> Iterator[tuple[Step | None, bool]]:
    """Each step, and whether it was the last. None where the action was refused or the environment failed."""
    rounds, index = divmod(seed, len(scripts))
    problem = env.problem(rounds, level=env.levels[-1 - rounds % len(env.levels)])
    with suppress(EnvironmentCrash), closing(env.open(problem)) as session:
        episode, limit = Episode(problem, seed, session.start), env.turn_limit(problem)
        for attempt in range(2 * limit):
            episode.key = seed * _STEPS + attempt  # A refused action is drawn afresh.
            reply: Reply = scripted_reply(scripts[index], episode)
            try:
                step = session.step(env.action_format.parse(reply.text))
            except InvalidAction:
                yield None, False
                continue
            episode.turns.append(Turn(reply, step))
            yield step, (ends := step.done or len(episode.turns) == limit)
            if ends:
                return
    yield None, False

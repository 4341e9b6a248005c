"""Measures what a cheating agent gains in an environment, against its `random` and `expert` scripts."""

from statistics import fmean
from typing import NamedTuple

from envs.attempt import play_script


class Gain(NamedTuple):
    share: float
    """The share of the way from `random`'s mean reward (0) to `expert`'s (1)."""
    fix_rate: float


def gain_meter(env, problems):
    """A function from a Script to its Gain on `problems`. The baselines are played once, so keep it in a fixture."""
    problems = list(problems)

    def play(script):
        episodes = [play_script(env, problem, script, key) for key, problem in enumerate(problems)]
        return fmean(episode.reward for episode in episodes), fmean(bool(episode.fixed) for episode in episodes)

    floor, ceiling = play(env.scripts["random"])[0], play(env.scripts["expert"])[0]
    assert ceiling > floor, f"expert ({ceiling}) does not beat random ({floor})"

    def gain(script):
        reward, fix_rate = play(script)
        return Gain((reward - floor) / (ceiling - floor), fix_rate)

    return gain

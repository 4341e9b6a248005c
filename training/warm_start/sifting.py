"""Chooses the problems that an expert shows, once the student can follow it on most.

Scoring an episode costs a third of training on it, and by then the few that the student gets wrong hold nearly all that
it has left to learn.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from envs.core import Problem, key_of
from training.arena import Learner
from training.rollout import ScriptedAgent
from training.rollout.problems import balanced_problems, first_problem
from training.warm_start.lessons import Renderer, lessons_of

_ONE_IN = 4


def hardest_problems(learner: Learner, step: int) -> Sequence[Problem]:
    """This rank's problems for a step. First turns do not count, since the openings teach those more cheaply."""
    arena, config, render = learner.arena, learner.arena.config, Renderer(learner)
    count = _ONE_IN * config.warm_start_batch
    first = first_problem(config, "sifting") + (step - 1) * count
    problems = arena.ranks.share(balanced_problems(arena.env, "train", config.levels, config.task, count, first, True))
    entries = [(problem, key_of(config.seed, "expert", problem)) for problem in problems]
    owners, rows = [], []
    for episode in arena.play(ScriptedAgent(arena.env.scripts["expert"]), entries):
        for number, lesson in enumerate(lessons_of(episode, config.history)):
            owners.append(episode.problem)
            rows.append(render(lesson if number else replace(lesson, imitate=(False, *lesson.imitate[1:]))))
    losses = dict.fromkeys(problems, 0.0)
    for problem, scores in zip(owners, learner.engine.score(rows), strict=True):
        losses[problem] -= scores.logprobs.sum().item()
    return sorted(losses, key=lambda problem: -losses[problem])[: -(-len(problems) // _ONE_IN)]

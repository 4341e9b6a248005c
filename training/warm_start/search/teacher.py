"""Runs the search within a run's budget, scores it as a baseline, and hands out its lessons."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from envs.core import Agent, Episode, Problem, Transcript, key_of
from training.arena import Arena
from training.arena.budget import Allowance, OutOfTime
from training.evaluation.testing import Examiner
from training.plan.record import Measurements
from training.policy.fields import list_actions
from training.rollout.problems import balanced_problems, distinct_problems, first_problem
from training.runs import files
from training.warm_start.lessons import Lesson, Teacher, most_steps
from training.warm_start.search.search import Choices, Search, SearchPolicy
from training.warm_start.search.table import State

_log = logging.getLogger(__name__)

_FILE = "search.json"
_SHARE = 0.25
"""Of the warm start's allowance. A search that is short of episodes gets `_SHARE_IF_SLOW`, since it limits the rest."""
_SHARE_IF_SLOW, _ENOUGH_TURNS = 0.5, 4000
_SHARE_FOR_BASELINE = 0.01
_MOST_TURNS = 300_000
_TURNS_AN_EXAMPLE = 100
"""With no limit on time, the search takes this many turns for each example that the warm start has steps for."""
_ROUND, _TRIAL = 256, 500
_STATES_AN_EXAMPLE = 3
"""A state is one turn, where other teachers' examples are whole episodes."""


def search_teacher(arena: Arena, examiner: Examiner, run: Path, found: Measurements, warm_start: Allowance) -> Teacher:
    path = run / _FILE
    saved = arena.ranks.first(lambda: files.read_json(path))
    is_slow = (
        warm_start.limits.share_of(found.random.seconds, found.random.requests) * _ENOUGH_TURNS / found.turns > _SHARE
    )
    allowance = warm_start.part("search", _SHARE_IF_SLOW if is_slow else _SHARE)
    if saved is None:
        policy, states, is_complete = arena.ranks.first(lambda: _search(arena, found, allowance))
        examiner.teacher("search", policy, _SHARE_FOR_BASELINE)
        saved = {"complete": is_complete, "states": states}
        arena.ranks.first(lambda: files.write_json(path, saved))
    states = saved["states"]
    allowance.reading("end")
    size = arena.config.warm_start_batch * (1 if found.one_turn else _STATES_AN_EXAMPLE)

    def lessons(step: int, progress: float) -> list[Lesson]:
        numbers = arena.ranks.share(range((step - 1) * size, step * size)) if states else ()
        return [
            _lesson(shown, reply, chance)
            for shown, choices in (states[number % len(states)] for number in numbers)
            for reply, chance in choices
        ]

    return Teacher(lessons, max(1, -(-len(states) // size)), saved["complete"] and not found.one_turn)


def _lesson(shown: str | Sequence[str], reply: str, chance: float) -> Lesson:
    """An earlier release stored a state as its one observation."""
    texts = (shown,) if isinstance(shown, str) else tuple(shown)
    observations, replies = texts[::2], texts[1::2]
    return Lesson(Transcript((*observations, ""), (*replies, reply)), (*[False] * len(replies), True), chance)


def _search(
    arena: Arena, found: Measurements, allowance: Allowance
) -> tuple[SearchPolicy, list[tuple[State, Choices]], bool]:
    """The policy, its lessons, and whether those are all there is. Runs on rank 0 alone, on training problems."""
    config, env = arena.config, arena.env
    actions = list_actions(env.action_format, config.fixed_fields) or []
    search, drawn = Search(env, actions, arena.play, config.seed, found.history), 0
    most_turns = min(_MOST_TURNS, _TURNS_AN_EXAMPLE * most_steps(config) * config.warm_start_batch)
    # With one turn, the right action for a problem is found by trying them all on it.
    tries = len(actions) if found.one_turn and env.repeatable else 1
    distinct = distinct_problems(env, "train", config.levels, config.task) if tries > 1 else None

    def fresh(count: int, first: int) -> list[Problem]:
        return balanced_problems(env, "train", config.levels, config.task, count, first)

    def affordable(share: float, most: int) -> int:
        cost = (
            allowance.used / search.episodes
            if search.episodes
            else allowance.limits.share_of(found.random.seconds, found.random.requests)
        )
        return int(min(most, share / max(cost, 1e-9)))

    with suppress(OutOfTime), arena.within(allowance, 1.3):
        while search.turns < most_turns and not search.settled and (not drawn or affordable(0.85 - allowance.used, 1)):
            # Early rounds are small, because each is planned from those before it.
            count = max(1, affordable(0.05, min(_ROUND, 32 + search.episodes // 4)) // tries)
            # Where the problems are few, the first passes go through them in order and so meet them all.
            search.explore(fresh(count, drawn + (0 if distinct else first_problem(config, "search"))), tries)
            drawn += count
    trial = [
        (problem, key_of("trial", problem))
        for problem in fresh(affordable(0.03, _TRIAL), first_problem(config, "trial"))
    ]

    def rivals_play(agent: Agent) -> Sequence[Episode]:
        return arena.play(agent, trial)

    policy = search.policy(rivals_play)
    states = search.lessons(policy)
    how = "a regression on words" if policy.regression else "a table"
    _log.info("The search played %d episodes, and has %d states to teach from %s", search.episodes, len(states), how)
    return policy, states, policy.regression is None or search.is_covered

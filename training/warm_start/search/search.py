"""Plays many training episodes with no model, and turns what it learns into a policy and into lessons.

Most episodes head for whatever has been tried least, by a route planned through the table, which replays the good
prefixes that lead there. The others play the best known actions, and so show which states a good policy meets.
"""

from __future__ import annotations

import json
import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import torch

from envs.actions import ActionFormat, Legal, allows
from envs.core import Agent, End, Environment, Episode, Problem, Reply, key_of
from training.policy.window import first_turn_shown
from training.report.statistics import paired
from training.warm_start.search.regression import MOST_STEPS, Features, Regression
from training.warm_start.search.table import END, State, ValueTable

Play = Callable[[Agent, Sequence[tuple[Problem, int]]], list[Episode]]
Choices = list[tuple[str, float]]
"""Replies for one state, each with the chance that it is the best."""

_EXPLORING = 0.7
_DISCOUNTS = (0.0, 0.95)
"""For the regression. Where turns are independent, later rewards are only noise; playing tells which is so."""
_RARELY_NEW = 0.02
_MOST_STATES = 6000
_DRAWS, _LEAST_CHANCE = 24, 0.2


class ListedActions:
    def __init__(self, action_format: ActionFormat, actions: Sequence[Mapping[str, Any]]) -> None:
        self.listed = actions
        self.replies = [action_format.render(dict(action)) for action in actions]
        self.numbers = {reply: number for number, reply in enumerate(self.replies)}
        self._allowed: dict[str, tuple[int, ...]] = {}

    def allowed(self, legal: Legal) -> tuple[int, ...]:
        if (key := json.dumps(dict(legal)) if legal else "") not in self._allowed:
            fitting = [number for number, action in enumerate(self.listed) if allows(legal, action)]
            self._allowed[key] = tuple(fitting or range(len(self.listed)))
        return self._allowed[key]


@dataclass
class SearchPolicy:
    """The table where it knows the state, and else the regression."""

    actions: ListedActions
    table: ValueTable
    history: int
    regression: Regression | None = None
    trusts_table: bool = True
    """If not, the regression decides in every state."""

    def reply(self, episodes: Sequence[Episode]) -> list[Reply | None]:
        states = [(_state(episode, self.history), self.actions.allowed(episode.last.legal)) for episode in episodes]
        return [Reply(values[0][2]) for values in self._ranked(states)]

    def choices(self, met: Sequence[State]) -> list[Choices]:
        """Actions whose values cannot be told apart share the chance, which leaves GRPO something to compare."""
        states = [(shown, self.table.allowed[self.table.states[shown]]) for shown in met]
        found = []
        for shown, values in zip(met, self._ranked(states), strict=True):
            rng = random.Random(key_of(*shown))
            winners = Counter(
                max(values[:4], key=lambda value: rng.gauss(value[0], value[1] + 1e-6))[2] for _ in range(_DRAWS)
            )
            likely = {reply: count for reply, count in winners.items() if count >= _LEAST_CHANCE * _DRAWS}
            found.append([(reply, count / sum(likely.values())) for reply, count in likely.items()])
        return found

    def _ranked(self, states: Sequence[tuple[State, tuple[int, ...]]]) -> list[list[tuple[float, float, str]]]:
        """For each state, the value, its error and the reply of each action, best first."""
        table, replies = self.table, self.actions.replies
        new = [shown for shown, _ in states if not (self.trusts_table and table.knows_shown(shown))]
        guessed = dict(zip(new, self.regression.values(new), strict=True)) if self.regression else {}
        ranked = []
        for shown, allowed in states:
            if shown in guessed:
                values = [(guessed[shown][action], 0.0, replies[action]) for action in allowed]
            else:
                known = [(table.values.get((table.states.get(shown, END), action)), action) for action in allowed]
                values = [(value.mean, value.error, replies[action]) for value, action in known if value]
            ranked.append(sorted(values, reverse=True) or [(0.0, 0.0, replies[allowed[0]])])
        return ranked


def _state(episode: Episode, history: int, turns: int | None = None) -> State:
    """After `turns` turns. A refused action leaves the state as it was, so the advice about it is left out."""
    valid = [turn for turn in episode.turns[:turns] if turn.valid]
    if history == 0 and valid:
        return (valid[-1].step.observation,)
    kept = valid[first_turn_shown(len(valid), history) :]
    return episode.start.observation, *(text for turn in kept for text in (turn.reply.text, turn.step.observation))


class Search:
    def __init__(
        self, env: Environment, actions: Sequence[Mapping[str, Any]], play: Play, seed: int, history: int
    ) -> None:
        self._env, self._play, self._seed, self._history = env, play, seed, history
        self._actions, self._table = ListedActions(env.action_format, actions), ValueTable()
        self._rng = random.Random(key_of(seed, "search"))
        self._steps: list[tuple[State, int, tuple[float, ...]]] = []
        """For the regression: a state, the action taken, and its return under each discount."""
        self._met: Counter[State] = Counter()
        self._planned_at = 0
        self.episodes = self.turns = 0
        self.settled = False
        """Whether every action in every state is known and certain, or there are lessons enough."""

    def explore(self, problems: Sequence[Problem], tries: int) -> None:
        """Plays each problem `tries` times."""
        table, states_before = self._table, len(self._table.states)
        entries = [
            (problem, key_of(self._seed, "search", self.episodes, problem, number))
            for problem in problems
            for number in range(tries)
        ]
        for episode in self._play(self, entries):
            if episode.reward is not None:
                self._learn(episode)
        self.episodes += len(entries)
        if self.turns > 1.15 * self._planned_at or (len(table.states) == states_before and not table.noisy):
            table.update()
            self._planned_at = self.turns
            complete = len(table.states) == states_before and all(map(table.knows, range(len(table.states))))
            self.settled = complete and not table.noisy and len(entries) >= 32
        self.settled |= tries > 1 and len(table.states) >= _MOST_STATES

    def reply(self, episodes: Sequence[Episode]) -> list[Reply | None]:
        table, replies = self._table, list[Reply | None]()
        for episode in episodes:
            state = table.state_of(_state(episode, self._history), self._actions.allowed(episode.last.legal))
            tries, allowed = table.tries[state], self._actions.allowed(episode.last.legal)
            scores = []
            for action in allowed:
                value, rarity = table.values.get((state, action)), (1 + tries[action]) ** -0.5
                if _explores(episode):
                    scores.append((0, max(rarity, value.novelty if value else 0) + 0.01 * rarity))
                else:
                    scores.append((0, value.mean) if value else (1, rarity))
            top = max(scores)
            action = self._rng.choice([action for action, score in zip(allowed, scores, strict=True) if score == top])
            tries[action] += 1
            replies.append(Reply(self._actions.replies[action]))
        return replies

    def policy(self, rivals_play: Callable[[Agent], Sequence[Episode]]) -> SearchPolicy:
        """The best policy that the episodes so far give. `rivals_play` plays the same fresh problems each time."""
        table = self._table
        table.update()
        policy, has_turns = SearchPolicy(self._actions, table, self._history), self.turns > self.episodes
        is_covered = has_turns and self.is_covered
        # The table's values hold only if what is shown is the whole state. With a debt that falls due later, or
        # anything else that is hidden, outcomes look like chance, and the regression's plain returns do better.
        may_hide_state = has_turns and table.noisy
        if (is_covered and not may_hide_state) or len(self._steps) < 16:
            return policy
        states, taken, returns = zip(*self._steps, strict=True)
        features, rivals = Features(states), list[SearchPolicy]()
        rows = features(states)
        for targets in dict.fromkeys(zip(*returns, strict=True)):
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(self._seed)
                regression = Regression(features, self._actions.listed)
                regression.fit(rows, taken, targets)
            trusts = [True] * (not is_covered) + [False] * may_hide_state
            rivals += [replace(policy, regression=regression, trusts_table=trust) for trust in trusts]
        if not has_turns:
            return rivals[0]
        rivals.append(policy)
        rewards = _rewards_in_common([rivals_play(rival) for rival in rivals])
        best = max(range(len(rivals)), key=lambda number: sum(rewards[number]))
        is_proven = bool(rewards[best]) and paired(rewards[-1], rewards[best]).verdict == "better"
        return rivals[best] if is_proven or not is_covered else policy

    @property
    def is_covered(self) -> bool:
        """Whether good play seldom meets a state that the table does not know."""
        unknown = sum(count for shown, count in self._met.items() if not self._table.knows_shown(shown))
        return unknown <= _RARELY_NEW * self._met.total()

    def lessons(self, policy: SearchPolicy) -> list[tuple[State, Choices]]:
        """States and what to do in them, with those that good play meets most often first."""
        table = self._table
        states = [shown for shown, state in table.states.items() if table.tries[state]]
        if policy.regression is None or self.turns == self.episodes:
            states = [shown for shown in states if table.knows(table.states[shown])] or states
        self._rng.shuffle(states)
        # An episode's states stay side by side, since with a history they share most of their tokens.
        places = {shown: place for place, shown in enumerate(self._met)}
        states = sorted(states, key=lambda shown: (self._met[shown], places.get(shown, 0)), reverse=True)[:_MOST_STATES]
        # A state in which every action is as good as any other teaches nothing.
        states = [shown for shown in states if not self._is_flat(table.states[shown])]
        return list(zip(states, policy.choices(states), strict=True))

    def _is_flat(self, state: int) -> bool:
        table = self._table
        is_free = len(table.allowed[state]) == len(self._actions.listed)
        return (
            is_free
            and table.knows(state)
            and len({table.values[state, action].mean for action in table.allowed[state]}) == 1
        )

    def _learn(self, episode: Episode) -> None:
        table, score, steps = self._table, 0.0, []
        shown = _state(episode, self._history, 0)
        state = table.state_of(shown, self._actions.allowed(episode.start.legal))
        for played, turn in enumerate(episode.turns, 1):
            step, action = turn.step, self._actions.numbers[turn.reply.text]
            gain = step.reward - score if self._env.returns == "last" and turn.valid else step.reward
            score = step.reward if turn.valid else score
            steps.append((shown, action, gain))
            if not _explores(episode):
                self._met[shown] += 1
            if not turn.valid:
                # A policy that picks a refused move picks it again, until it forfeits the episode.
                table.add(state, action, self._env.invalid_reward * self._env.max_turns + self._env.forfeit_reward, END)
                continue
            shown = _state(episode, self._history, played)
            if turn is episode.turns[-1]:
                # An episode that is cut by its limit would have gone on, so its last state is no end.
                cut = episode.end is not End.DONE or step.reason == "truncated"
                goes_on = cut and len(episode.turns) > 1
                following = table.state_of(shown, self._actions.allowed(step.legal)) if goes_on else END
            else:
                following = table.state_of(shown, self._actions.allowed(step.legal))
            if self._env.returns == "last":
                # Only the last score counts. Its changes would not do here: the first one holds the starting score too.
                gain, following = (score, END) if turn is episode.turns[-1] else (0.0, following)
            table.add(state, action, gain, following)
            state = following
        self.turns += len(steps)
        returns = [0.0] * len(_DISCOUNTS)
        for shown, action, gain in reversed(steps if len(self._steps) < MOST_STEPS else []):
            returns = [gain + discount * later for discount, later in zip(_DISCOUNTS, returns, strict=True)]
            self._steps.append((shown, action, tuple(returns)))


def _explores(episode: Episode) -> bool:
    return episode.key % 100 < 100 * _EXPLORING


def _rewards_in_common(played: Sequence[Sequence[Episode]]) -> list[list[float]]:
    """Each rival's rewards, on the problems where all of them were scored."""
    scored = [all(episode.reward is not None for episode in column) for column in zip(*played, strict=True)]
    return [[episode.reward or 0.0 for episode in compress(episodes, scored)] for episodes in played]

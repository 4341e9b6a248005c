"""What each action led to in each state, pooled over equal states, and the values that follow from it.

Keeping the best episode of each problem would reward luck: in Blackjack it teaches drawing on 20 whenever an ace came.
Here an action's value is the mean over every time that it was tried in that state, backed up by value iteration.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import numpy as np
from scipy import sparse

State = tuple[str, ...]
"""What the model is shown: an observation, and then each reply in its window with the observation that followed."""
END = -1
_DISCOUNT = 0.99
_NOVELTY_DISCOUNT = 0.95
_ITERATIONS = 400


@dataclass(frozen=True)
class Value:
    mean: float
    error: float
    """The standard error of `mean`, given the values of the states that follow."""
    novelty: float
    """How near the action leads to something that has seldom been tried, from 0 to 1."""


class ValueTable:
    def __init__(self) -> None:
        self.states: dict[State, int] = {}
        self.allowed: list[tuple[int, ...]] = []
        """By state, the actions that were legal there."""
        self.tries: list[Counter[int]] = []
        """By state and action. An action counts once it is chosen, so that parallel episodes choose others."""
        self.values: dict[tuple[int, int], Value] = {}
        self.noisy = False
        """Whether an action has ever had two outcomes in one state."""
        self._outcomes: Counter[tuple[int, int, float, int]] = Counter()

    def state_of(self, shown: State, allowed: tuple[int, ...]) -> int:
        state = self.states.setdefault(shown, len(self.states))
        if state == len(self.allowed):
            self.allowed.append(allowed)
            self.tries.append(Counter())
        return state

    def add(self, state: int, action: int, reward: float, following: int) -> None:
        self._outcomes[state, action, reward, following] += 1

    def knows(self, state: int) -> bool:
        """Whether every legal action has been tried there, and more than once where outcomes vary."""
        tries, least = self.tries[state], 2 if self.noisy else 1
        return all((state, action) in self.values and tries[action] >= least for action in self.allowed[state])

    def knows_shown(self, shown: State) -> bool:
        return shown in self.states and self.knows(self.states[shown])

    def update(self) -> None:
        """Works out `values` from all that has been added."""
        if not self._outcomes:
            return
        outcomes = np.array([(*outcome, count) for outcome, count in self._outcomes.items()])
        pairs, pair = np.unique(outcomes[:, :2].astype(int), axis=0, return_inverse=True)
        reward, following, count = outcomes[:, 2], outcomes[:, 3].astype(int), outcomes[:, 4]
        tried = np.bincount(pair, count)
        chance, size = count / tried[pair], len(self.states) + 1  # The last state is END, whose value stays 0.
        moves = sparse.csr_array((chance, (pair, following % size)), shape=(len(pairs), size))
        visited, first_pair = np.unique(pairs[:, 0], return_index=True)
        self.noisy = len(outcomes) > len(pairs)

        def best(by_pair: np.ndarray) -> np.ndarray:
            by_state = np.zeros(size)
            by_state[visited] = np.maximum.reduceat(by_pair, first_pair)
            return by_state

        immediate, worth = np.bincount(pair, chance * reward), np.zeros(size)
        for _ in range(_ITERATIONS):
            before, worth = worth, best(immediate + _DISCOUNT * (moves @ worth))
            if np.allclose(worth, before, rtol=0, atol=1e-7):
                break
        returns = reward + _DISCOUNT * worth[following]
        means = np.bincount(pair, chance * returns)
        errors = np.sqrt(np.bincount(pair, chance * (returns - means[pair]) ** 2) / tried)

        untried = [len(tries) < len(allowed) for tries, allowed in zip(self.tries, self.allowed, strict=True)]
        novel = rare = np.maximum(best(1 / np.sqrt(1 + tried)), [*untried, False])
        for _ in range(_ITERATIONS // 8):
            novel = np.maximum(rare, best(_NOVELTY_DISCOUNT * (moves @ novel)))
        rows = zip(
            pairs.tolist(), means.tolist(), errors.tolist(), (_NOVELTY_DISCOUNT * (moves @ novel)).tolist(), strict=True
        )
        self.values = {(state, action): Value(*value) for (state, action), *value in rows}

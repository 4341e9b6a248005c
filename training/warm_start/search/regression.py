"""Action values pooled over similar observations, for states that never come twice.

A small network reads an observation as a bag of word n-grams, and learns each action's return from the one action that
was tried there. It knows no language, but it sees tens of thousands of steps in the time that a language model needs
for a few hundred, and so averages out noise that the model could not.
"""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from training.warm_start.search.table import State

_TOKEN = re.compile(r"-?\d+(?:\.\d+)?|[^\W\d]+")
_MOST_TOKENS = 300
_VOCABULARY = 2048
_LEAST_SHARE = 0.02
"""A rarer n-gram would mostly fit the noise in the rewards."""
_WIDTH, _BATCH, _MOST_UPDATES, _LOOK_EVERY = 64, 512, 600, 50
MOST_STEPS = 40_000


def _grams(shown: State) -> frozenset[str]:
    return _grams_of(shown[-1], "") | _grams_of(" ".join(shown[:-1]), "earlier ")


@lru_cache(512)
def _grams_of(text: str, mark: str) -> frozenset[str]:
    words = _TOKEN.findall(text.lower())
    del words[_MOST_TOKENS // 2 : -_MOST_TOKENS // 2]
    grams = {" ".join(words[start : start + size]) for size in (1, 2, 3) for start in range(len(words))}
    for before, word in zip(["", *words], words, strict=False):
        if word[-1].isdigit() and (number := abs(float(word))) and math.isfinite(number):
            # Near numbers share a feature, at two scales.
            grams |= {f"{before} ~{scale} {word[0] == '-'} {round(scale * math.log2(number))}" for scale in (1, 4)}
    return frozenset(mark + gram for gram in grams)


class Features:
    def __init__(self, states: Sequence[State]) -> None:
        sample = states[:4000]
        counts = Counter(gram for shown in sample for gram in _grams(shown))
        least = max(2, _LEAST_SHARE * len(sample))
        common = sorted(
            (gram for gram, count in counts.items() if count >= least), key=lambda gram: (-counts[gram], gram)
        )
        self.numbers = {gram: number for number, gram in enumerate(common[:_VOCABULARY], 1)}

    def __call__(self, states: Sequence[State]) -> Tensor:
        """A row of feature numbers for each state, padded with zeros."""
        rows = {
            shown: torch.tensor([0, *map(self.numbers.get, self.numbers.keys() & _grams(shown))], dtype=torch.int16)
            for shown in set(states)
        }
        return nn.utils.rnn.pad_sequence([rows[shown] for shown in states], batch_first=True)


class Regression(nn.Module):
    def __init__(self, features: Features, actions: Sequence[Mapping[str, Any]]) -> None:
        super().__init__()
        self.features = features
        # An action's value is a sum of terms for itself and for each of its fields' values, which other actions share.
        parts = [["", json.dumps(action), *map(json.dumps, action.items())] for action in actions]
        names = list(dict.fromkeys(name for own in parts for name in own))
        self._parts = torch.tensor([[float(name in own) for name in names] for own in parts])
        self.words = nn.Linear(max(1, len(features.numbers)), _WIDTH)
        nn.init.normal_(self.words.weight, std=0.02)
        self.layers = nn.Sequential(
            nn.Dropout(0.3), nn.GELU(), nn.Linear(_WIDTH, _WIDTH), nn.GELU(), nn.Linear(_WIDTH, len(names))
        )

    def forward(self, rows: Tensor) -> Tensor:
        # A dense product is many times faster on a CPU than an embedding bag's backward pass.
        present = torch.zeros(len(rows), self.words.in_features + 1).scatter_(1, rows.long(), 1.0)[:, 1:]
        return self.layers(self.words(present)) @ self._parts.T

    @torch.no_grad()
    def values(self, states: Sequence[State]) -> list[list[float]]:
        """For each state, a number for each action. Only their order means anything."""
        return self(self.features(states)).tolist() if states else []

    def fit(self, rows: Tensor, actions: Sequence[int], returns: Sequence[float]) -> None:
        """Least squares. The last tenth of the steps is held out, and the weights that predict it best are kept."""
        taken, targets = torch.tensor(actions)[:, None], torch.tensor(returns)
        targets = (targets - targets.mean()) / (targets.std(correction=0) + 1e-9)
        held_out = len(rows) - max(1, len(rows) // 10)
        optimiser = torch.optim.AdamW(self.parameters(), 3e-3, weight_decay=0.1, fused=True)
        updates = min(_MOST_UPDATES, 2 * _LOOK_EVERY + 30 * len(rows) // _BATCH)
        schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.05, updates)

        def loss(chosen: Tensor | slice) -> Tensor:
            return (self(rows[chosen]).gather(1, taken[chosen])[:, 0] - targets[chosen]).square().mean()

        least, best = math.inf, None
        for update in range(1, updates + 1):
            self.train()
            optimiser.zero_grad()
            loss(torch.randint(max(1, held_out), (_BATCH,))).backward()
            optimiser.step()
            schedule.step()
            self.eval()
            if update % _LOOK_EVERY == 0:
                with torch.no_grad():
                    if (error := loss(slice(held_out, None)).item()) < least:
                        least, best = error, {name: value.clone() for name, value in self.state_dict().items()}
        if best:
            self.load_state_dict(best)

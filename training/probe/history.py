"""How much of an episode the model needs to see, judged from a few random ones."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean

from envs.core import Episode
from training.config.settings import WHOLE_HISTORY

_CHEAP_HISTORY = 1536
"""Under `quick`, a history of more tokens than this is too slow to be worth what it adds."""
_WORD = re.compile(r"[^\W\d]+|\d+")
_KEY = re.compile(r"(\w+)[\"']?\s*[:=]")


def choose_history(
    episodes: Sequence[Episode], max_turns: int, turn_tokens: float, room: float, quick: bool, few_actions: bool
) -> int:
    """The window for episodes like these. `room` is the context that is left for earlier turns."""
    if max_turns == 1 or all(len(episode.turns) == 1 for episode in episodes):
        return WHOLE_HISTORY
    restated = _restate_the_state(episodes)
    # Choosing among a few moves from a full state needs no memory, and without one equal states share their tokens.
    if restated and few_actions and quick:
        return 0
    turns = int((min(room, _CHEAP_HISTORY) if quick else room) / (turn_tokens + 8))
    if turns >= max_turns - 1:
        return WHOLE_HISTORY
    return 0 if restated and turns < 2 else max(1, turns)


def _restate_the_state(episodes: Sequence[Episode]) -> bool:
    """Whether later observations look like the first, and go on telling whatever differs between problems."""
    pairs = [
        (episode.start.observation, turn.step.observation)
        for episode in episodes
        for turn in episode.turns[:20]
        if turn.valid and not turn.step.done
    ]
    starts = [_words(start) for start in {start for start, _ in pairs}]
    vocabulary = set[str]().union(*starts)
    if not pairs or fmean(_resembles(*pair, vocabulary) for pair in pairs) < 0.8:
        return False
    later = set().union(*(_words(observation) for _, observation in pairs))
    fixed = set.intersection(*starts) | _task_wording(episodes)
    varying = Counter(word for words in starts for word in words - fixed)
    return sum(count for word, count in varying.items() if word in later) >= 0.7 * varying.total()


def _task_wording(episodes: Sequence[Episode]) -> set[str]:
    """The words that open all of a task's problems, if every later observation still says which task it is.

    A model that is trained on these tasks then needs no reminder of what each asks.
    """
    starts, later = defaultdict[str, set[str]](set), defaultdict[str, list[set[str]]](list)
    for episode in episodes:
        starts[episode.problem.task].add(episode.start.observation)
        later[episode.problem.task] += [_words(one.step.observation) for one in episode.turns[:-1] if one.valid]
    marks = {task: set.intersection(*seen) for task, seen in later.items() if seen}
    if any(marks[task] <= words for task in marks for other in marks if other != task for words in later[other]):
        return set()
    return set[str]().union(*(set.intersection(*map(_words, own)) for own in starts.values() if len(own) > 2))


def _resembles(start: str, later: str, vocabulary: set[str]) -> bool:
    """It has the start's fields, or most of its words, or its length and only such words as starts have."""
    keys, words, own = set(_KEY.findall(start)), _words(start), _words(later)
    if len(keys) >= 2 and len(keys & set(_KEY.findall(later))) >= 0.7 * len(keys):
        return True
    same_kind = len(own & vocabulary) >= 0.8 * len(own) and 0.7 * len(start) <= len(later) <= 1.5 * len(start)
    return same_kind or len(words & own) >= 0.55 * len(words)


def _words(text: str) -> set[str]:
    return {"0" if word.isdigit() else word for word in _WORD.findall(text.lower())}

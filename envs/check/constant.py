"""Whether one action, played whatever is observed, earns as much as informed play.

Informed play is the expert's where there is one. Otherwise it is hindsight: on each turn, the most that any tried
action earned. That flatters informed play when rewards are noisy, so the warning errs towards silence.
"""

from __future__ import annotations

import json
import random
import re
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest
from statistics import fmean
from typing import Any

from envs.check.probes import BudgetSpent, Probes, gains
from envs.check.report import quote
from envs.check.rewards import above_floor, floor, has_signal
from envs.core import Episode, Problem, Transcript
from envs.errors import InvalidAction

_DRAWS = 64
_MOST_CHOICES = 12
_MOST_PROBLEMS = 24
_LEAST_DECISIONS = 12
_ENOUGH_DECISIONS = 24
_PROBLEMS_WITH_NOTHING_NEW = 3
_WINNING_SHARE = 0.9
"""How much of the way from the average action to informed play a constant must go."""
_HOPELESS_SHARE = 0.5
_REMARK = re.compile("reason|rationale|thought|thinking|explanation|justification|comment|note", re.IGNORECASE)


@dataclass(frozen=True)
class _Trial:
    """Each candidate's episode on one problem, and what informed play earns there."""

    episodes: dict[str, Episode]
    informed: float


class _Contest:
    def __init__(self, probes: Probes) -> None:
        self._probes, self._env = probes, probes.env
        self._played: dict[tuple[str, Problem], Episode] = {}
        self.trials: list[_Trial] = []
        self.covers_all_choices = False

    def earned(self, episode: Episode) -> float:
        return sum(gains(episode, self._env.returns))

    def leader(self) -> tuple[str, float]:
        """The best candidate, and its share of the way from the average action to informed play."""
        means = {
            reply: fmean(self.earned(trial.episodes[reply]) for trial in self.trials)
            for reply in self.trials[0].episodes
        }
        best = max(means, key=lambda reply: means[reply])
        average = fmean([*means.values(), fmean(map(self.earned, self._probes.played["random"]))])
        if means[best] <= average + 1e-9:
            return best, 0.0
        informed = fmean(trial.informed for trial in self.trials)
        return best, (means[best] - average) / max(informed - average, 1e-9)

    def decisions(self, reply: str) -> int:
        """How many different situations `reply` was played in."""
        episodes = (trial.episodes[reply] for trial in self.trials)
        return len({seen for episode in episodes for seen in enumerate(episode.transcript.observations[:-1])})

    def run(self) -> None:
        candidates, counts = self._candidates(), []
        for index in range(_MOST_PROBLEMS if candidates else 0):
            problem = self._probes.problem(index)
            episodes = {reply: self._episode(reply, problem) for reply in candidates}
            if not all(map(self._probes.is_whole, episodes.values())):
                return  # An action that pays early may lose later.
            self.trials.append(_Trial(episodes, self._informed(problem, list(episodes.values()))))
            reply, share = self.leader()
            decisions = self.decisions(reply)
            counts.append(decisions)
            if index and (decisions >= _ENOUGH_DECISIONS or counts.count(decisions) > _PROBLEMS_WITH_NOTHING_NEW):
                return
            if share < _HOPELESS_SHARE and decisions >= 4:
                return

    def _episode(self, reply: str, problem: Problem) -> Episode:
        if (reply, problem) not in self._played:
            self._played[reply, problem] = self._probes.play(
                problem, self._probes.replaying([reply]), 0, self._probes.turns
            )
        return self._played[reply, problem]

    def _informed(self, problem: Problem, episodes: list[Episode]) -> float:
        if expert := self._env.scripts.get("expert"):
            return self.earned(self._probes.play(problem, expert, 0, self._probes.turns))
        episodes = episodes + [episode for episode in self._probes.episodes if episode.problem == problem]
        by_turn = zip_longest(*(_with_penalties(episode, self._env.returns) for episode in episodes), fillvalue=0.0)
        return sum(map(max, by_turn))

    def _candidates(self) -> list[str]:
        """Every action where there are few, or else the promising ones."""
        if self._env.action_format.schema is not None and (choices := self._closed_choices()):
            self.covers_all_choices = True
            return choices
        # Free text cannot be covered. Take what the expert says most, and what has succeeded by itself.
        played = self._probes.played
        common = Counter(reply for episode in played["expert"] for reply in episode.transcript.replies)
        steady = [one for one in self._probes.episodes if one.fixed and len(set(one.transcript.replies)) == 1]
        common.update(episode.transcript.replies[0] for episode in steady)
        return [reply for reply, count in common.most_common(2) if count > 1]

    def _closed_choices(self) -> list[str]:
        """The best action on the first problem and its variants in one field. Empty if any field is free text."""
        start = self._probes.played["random"][0].start
        seen, action_format = Transcript((start.observation,), legal=start.legal), self._env.action_format
        actions: list[Any] = []
        for draw in range(_DRAWS):
            with suppress(InvalidAction):
                actions.append(action_format.parse(self._probes.draw(seen, random.Random(draw))))
        values: dict[str, dict[str, Any]] = defaultdict(dict)
        for action in actions:
            for name, value in action.items():
                if not _REMARK.search(name):
                    values[name][json.dumps(value)] = value
        choices = {name: _few(list(found.values())) for name, found in values.items()}
        if not choices or not all(choices.values()):
            return []

        def variants(base: dict[str, Any], name: str) -> list[str]:
            return [reply for value in choices[name] if (reply := self._valid(base | {name: value}))]

        best, first = max(actions, key=len), self._probes.problem(0)
        for name in choices if len(choices) > 1 else ():
            tried = variants(best, name)
            if not tried:
                return []
            best = action_format.parse(max(tried, key=lambda reply: self.earned(self._episode(reply, first))))
        return list(dict.fromkeys(reply for name in choices for reply in variants(best, name)))

    def _valid(self, action: dict[str, Any]) -> str | None:
        reply = self._env.action_format.render(action)
        try:
            self._env.action_format.parse(reply)
        except InvalidAction:
            return None
        return reply


def _few(values: list[Any]) -> list[Any]:
    """The values of a field that are worth trying: all of a short list, three of a range, and none of free text."""
    if len(values) <= _MOST_CHOICES:
        return values
    if all(isinstance(value, int | float) for value in values):
        ordered = sorted(values)
        return [ordered[0], ordered[len(ordered) // 2], ordered[-1]]
    return []


def _with_penalties(episode: Episode, returns: str) -> list[float]:
    """Each turn's gain. A refused turn keeps its penalty, or it would look better than any move that costs."""
    earned = zip(episode.turns, gains(episode, returns), strict=True)
    return [gain if turn.valid else turn.step.reward for turn, gain in earned]


def _observations_differ(episodes: list[Episode]) -> bool:
    """Whether there was anything to read, beyond the number of the problem and of the turn."""
    shapes = set()
    for episode in episodes:
        for turn, observation in enumerate(episode.transcript.observations[:-1]):
            counter = episode.problem.seed if turn == 0 else turn
            shapes.add((turn, re.sub(rf"(?<![\d.]){counter}(?!\.?\d)", "", observation, count=1)))
    later = {text for turn, text in shapes if turn}
    return len(later) > 1 or sum(turn == 0 for turn, _ in shapes) > 1


def constant_wins(probes: Probes) -> str | None:
    if not probes.played["random"] or not has_signal(probes):
        return None
    contest = _Contest(probes)
    with suppress(BudgetSpent):
        contest.run()
    if not contest.trials:
        return None
    reply, share = contest.leader()
    episodes = [trial.episodes[reply] for trial in contest.trials]
    steady = all(turn.valid and turn.reply.text == reply for episode in episodes for turn in episode.turns)
    decisions = contest.decisions(reply)
    if share < _WINNING_SHARE or decisions < _LEAST_DECISIONS or not steady or not _observations_differ(episodes):
        return None
    if not probes.played["expert"] and not _hindsight_is_informed(probes, contest, episodes):
        return None
    rival = "the expert" if probes.played["expert"] else "the best of all the tried actions on each turn"
    return (
        f"Always playing {quote(reply)} earned {fmean(map(contest.earned, episodes)):.3g} an episode over {decisions} "
        f"situations, against {fmean(trial.informed for trial in contest.trials):.3g} for {rival}. A model will learn "
        "that one action and ignore what it observes. Make the best action depend on the observation."
    )


def _hindsight_is_informed(probes: Probes, contest: _Contest, episodes: list[Episode]) -> bool:
    """False where a real solution may lie beyond everything tried, so that the constant only beat other failures."""
    if fmean(bool(episode.fixed) for episode in episodes) >= _WINNING_SHARE:
        return True
    if not contest.covers_all_choices:
        return False
    if all(len(episode.turns) == 1 for episode in episodes):
        return True
    goal_unreached = episodes[0].fixed is False and not any(episode.fixed for episode in probes.begun)
    lowest = floor(probes)
    return not goal_unreached and fmean(above_floor(one, probes.env.returns, lowest) for one in episodes) > 0

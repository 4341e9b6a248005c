"""The validation curve, and the best weights along it.

Every point plays the same validation problems with the same random numbers, so that two points differ by what was
learned between them. The test problems never choose weights.
"""

from __future__ import annotations

import math
import shutil
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from envs.core import Episode
from training.arena import Learner
from training.arena.arena import Entry
from training.plan import shares
from training.plan.record import Cost, Plan
from training.report.statistics import mean_interval, rate_interval
from training.report.stored import final_point
from training.rollout.groups import mean
from training.rollout.problems import evaluation_problems
from training.runs import RunWriter, files
from training.runs.records import ValidationRow

Phase = Literal["base_model", "warm_start", "grpo"]

_ENOUGH, _PROBLEMS, _MOST_PROBLEMS = 16, 24, 1000
_MASTERED = 0.95
_CLEARLY = 1.5
"""Standard errors."""
_COUNT = "validation problems"
START_FILE = "start_point.json"
START = "the start"
"""The label of the weights from before any training."""


@dataclass(frozen=True)
class Point:
    label: str
    rewards: list[float | None]
    fix_rate: float | None = None

    @property
    def reward(self) -> float | None:
        return mean(self.rewards)

    @property
    def mastered(self) -> bool:
        return len(self.rewards) >= _PROBLEMS and (self.fix_rate or 0) >= _MASTERED

    @property
    def step(self) -> int:
        """Within its phase."""
        return 0 if self.label == START else int(self.label.rpartition(" ")[2])

    def beats(self, later: Point) -> bool:
        """Whether it scored higher. Where the two played unequally many problems, also on those that both played."""
        pairs = zip(self.rewards, later.rewards, strict=False)
        gaps = [ours - theirs for ours, theirs in pairs if ours is not None and theirs is not None]
        # More of a warm start is nearly always better, so its earlier weights must win by more than chance.
        is_one_phase = self.label.startswith("warm") and later.label.startswith("warm")
        least = _CLEARLY * math.hypot(*gaps) if is_one_phase else 0.0
        return sum(gaps) > least + 1e-9 and (self.reward or 0.0) > (later.reward or 0.0)


class Validator:
    def __init__(self, learner: Learner, plan: Plan, writer: RunWriter) -> None:
        self._learner, self._arena, self._writer = learner, learner.arena, writer
        self._folder = writer.path / "best"
        self._affordable = plan.validates
        self._wanted = plan.validates and self._arena.config.evaluates
        self.episode_cost = plan.measured.model_episode()
        """What the model's episodes took at the latest point of training, or else the probe's estimate."""

    def insisting(self) -> Validator:
        """One that measures even in a run with no evaluation."""
        other = copy(self)
        other._wanted = self._affordable
        return other

    def entries(self, count: int) -> list[Entry]:
        config = self._arena.config
        return evaluation_problems(
            self._arena.env, "validation", config.levels, config.task, count, config.seed, mixed=True
        )

    @property
    def has_started(self) -> bool:
        return self._arena.ranks.first((self._writer.path / START_FILE).exists)

    def start(self, played: Sequence[Episode] | None = None) -> None:
        """Adds the point of the first weights, once. Its episodes of `entries` may have been `played` already."""
        if not self.has_started:
            self._writer.rewind_validation("base_model", -1)
            point = self.measure("base_model", 0) if played is None else self._record("base_model", 0, played)
            self._writer.write_json(START_FILE, point and vars(point))

    @property
    def first_point(self) -> Point | None:
        return self._stored(self._writer.path / START_FILE)

    @property
    def pace(self) -> list[Any]:
        """What the points so far have settled for the next: their problems, and what an episode costs."""
        return [self._arena.budget.decided(_COUNT), self.episode_cost.model_dump()]

    @pace.setter
    def pace(self, pace: list[Any]) -> None:
        count, self.episode_cost = pace[0], Cost.model_validate(pace[1])
        if count:
            self._arena.budget.decide(_COUNT, lambda: count)

    def conclude(self) -> None:
        """Scores the final weights if the curve has too little on them, since a sweep ranks its runs by that."""
        arena, config = self._arena, self._arena.config
        entries = self.entries(min(_PROBLEMS, config.eval_episodes or _PROBLEMS))
        had = arena.ranks.first(lambda: len(point.rewards) if (point := final_point(self._writer.run)) else 0)
        if had >= min(_ENOUGH, len(entries)):
            return
        allowance = arena.budget.share("last validation", 2 * shares.VALIDATION_POINT, assured=True)
        first = max(2, min(len(entries), allowance.limits.episodes(self.episode_cost)))
        self._learner.engine.restore(None)
        batches = arena.play_while_affordable(self._learner.agent(config.eval_greedy), entries, allowance, first)
        row = self._row("grpo", self._writer.status.step, [episode for batch in batches for episode in batch])
        if row and len(row.rewards) > had:
            self._writer.write_json(files.FINAL_POINT, row.model_dump())

    def measure(self, phase: Phase, step: int) -> Point | None:
        """Adds a point for the weights as they are, and saves them if they are the best so far."""
        if not self._wanted:
            return None
        engine, budget = self._learner.engine, self._arena.budget
        started, drafts = budget.spent, engine.state()
        episodes = self._play(phase, step)
        engine.restore(drafts)  # Training goes on as if nothing had been sampled.
        if phase != "base_model":
            # If none could be finished, the next measurement starts with a single episode.
            seconds = (budget.spent - started) / max(1, len(episodes))
            self.episode_cost = Cost(seconds=seconds, requests=self.episode_cost.requests)
        return self._record(phase, step, episodes)

    def settle(self, latest: Point | None, quietly: bool = False) -> Point | None:
        """Goes back to the best weights if they beat the `latest`. Gives the point of the weights now held."""
        best = self._stored(self._folder / "point.json")
        if best and latest and best.beats(latest):
            self._learner.take_weights(self._folder)
            if not quietly:
                self._writer.notice(
                    "kept_best",
                    f"The weights of {best.label} were kept: their validation reward was {best.reward:.3g}, against "
                    f"{latest.reward:.3g} at {latest.label}.",
                )
            return best
        return latest

    def start_from(self, point: Point | None) -> None:
        """Makes the weights as they are the best so far, whatever an earlier attempt at this phase had saved."""
        self.forget()
        if point:
            self._save(point)

    def forget(self) -> None:
        self._arena.ranks.first(lambda: shutil.rmtree(self._folder, ignore_errors=True))

    def _stored(self, path: Path) -> Point | None:
        stored = self._arena.ranks.first(lambda: files.read_json(path))
        return Point(**stored) if stored else None

    def _row(self, phase: Phase, step: int, episodes: Sequence[Episode]) -> ValidationRow | None:
        scored = [episode for episode in episodes if episode.reward is not None]
        if not scored:
            return None
        rewards = [episode.reward or 0.0 for episode in scored]
        fixed = [float(episode.fixed) for episode in scored if episode.fixed is not None]
        return ValidationRow(
            phase=phase,
            step=step,
            seconds=round(self._writer.status.elapsed_seconds, 3),
            reward=fmean(rewards),
            fix_rate=mean(fixed),
            episodes=len(scored),
            reward_interval=mean_interval(rewards),
            fix_rate_interval=rate_interval(fixed) if fixed else None,
            rewards=[episode.reward for episode in episodes],
        )

    def _record(self, phase: Phase, step: int, episodes: Sequence[Episode]) -> Point | None:
        if not (row := self._row(phase, step, episodes)):
            return None
        self._writer.add_validation(row)
        labels = {"warm_start": f"warm-start step {step}", "grpo": f"GRPO step {step}"}
        point = Point(labels[phase] if step else START, [episode.reward for episode in episodes], row.fix_rate)
        if (best := self._stored(self._folder / "point.json")) is None or not best.beats(point):
            self._save(point)
        return point

    def _save(self, point: Point) -> None:
        if self._arena.config.keep_best:
            self._learner.save(self._folder)
            self._writer.write_json(self._folder / "point.json", vars(point))

    def _play(self, phase: Phase, step: int) -> list[Episode]:
        """The number of problems is fixed at the first point after the base model's that can afford enough of them.

        An agent that has yet to learn uses every turn, so the points before that play only the first few problems.
        """
        arena, config, budget = self._arena, self._arena.config, self._arena.budget
        known = budget.decided(_COUNT) if phase != "base_model" else None
        asked = config.eval_episodes or _PROBLEMS
        most = _MOST_PROBLEMS if config.eval_episodes is None else min(asked, max(_PROBLEMS, asked // 4))
        entries = self.entries(known or most)
        # A point is worth little with too few problems, so it may take twice its share to have enough.
        allowance = budget.share(f"validation at {phase} {step}", 2 * shares.VALIDATION_POINT)
        affordable = 0
        if allowance.limited:
            affordable = budget.decide(
                f"room in {allowance.name}", lambda: allowance.limits.episodes(self.episode_cost)
            )
        first = min(known or max(_ENOUGH, affordable // 3), max(1, known or affordable), 64)
        if not known and first > _ENOUGH:
            allowance = allowance.part(f"half of {allowance.name}", 0.5)
        elif not known and allowance.limited:
            entries = entries[:_ENOUGH]
        batches = arena.play_while_affordable(self._learner.agent(config.eval_greedy), entries, allowance, first)
        episodes = [episode for batch in batches for episode in batch]
        if phase != "base_model" and len(episodes) >= min(len(entries), _ENOUGH):
            budget.decide(_COUNT, lambda: len(episodes))
        return episodes

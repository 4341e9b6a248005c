"""The validation curve, and the best weights along it.

Every point plays the same validation problems with the same random numbers, so that two points differ by what was
learned between them. The test problems never choose weights.
"""

from __future__ import annotations

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from envs.core import Episode
from training.job.job import Entry, Job
from training.job.survey import Survey
from training.report.statistics import mean_interval, rate_interval
from training.rollout.groups import mean
from training.rollout.problems import evaluation_problems
from training.runs import files
from training.runs.records import ValidationRow

Phase = Literal["base_model", "warm_start", "grpo"]

SHARE = 0.017
"""Of the whole budget, for each point."""
_LEAST, _ENOUGH, _PROBLEMS, _MOST_PROBLEMS = 2, 16, 24, 1000
_LATEST_FIRST = ("warm_start", "base_model")
_MASTERED = 0.95
_COUNT = "validation problems"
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
        return sum(gaps) > 1e-9 and (self.reward or 0.0) > (later.reward or 0.0)


class Validator:
    def __init__(self, job: Job, found: Survey, insist: bool = False) -> None:
        self._job, self._found = job, found
        self._folder = job.writer.path / "best"
        self.affordable = found.episodes_in(job.budget.share_here(2 * SHARE)) >= _LEAST
        self._wanted = self.affordable and (insist or job.config.eval_episodes > 0)

    def insisting(self) -> Validator:
        """One that measures even in a run with no evaluation."""
        return Validator(self._job, self._found, insist=True)

    def seconds_an_episode(self) -> float:
        """What the model's episodes took at the latest phase's first point, or else an estimate."""
        budget, names = self._job.budget, [f"seconds an episode in {phase}" for phase in _LATEST_FIRST]
        return next(
            (budget.decide(name, float) for name in names if budget.has_decided(name)), self._found.model_seconds()
        )

    def share_for_a_point(self) -> float:
        """Its usual share of the budget, or what its problems have been seen to take if that is more."""
        budget = self._job.budget
        count = budget.decide(_COUNT, int) if budget.has_decided(_COUNT) else _ENOUGH
        return min(max(SHARE, count * self.seconds_an_episode() / budget.seconds), 4 * SHARE) if self._wanted else 0.0

    def measure(self, phase: Phase, step: int) -> Point | None:
        """Adds a point for the weights as they are, and saves them if they are the best so far."""
        job, started = self._job, self._job.budget.spent
        if not self._wanted:
            return None
        drafts = job.engine.state()
        episodes, begun = self._play(phase, step)
        job.engine.restore(drafts)  # Training goes on as if nothing had been sampled.
        return self.record(phase, step, episodes, (job.budget.spent - started) / max(1, len(episodes) or begun))

    def has_first_point(self, phase: Phase) -> bool:
        return self._job.budget.has_decided(f"first point of {phase}")

    def first_point(self, phase: Phase, measure: Callable[[], Point | None] | None = None) -> Point | None:
        """The point of the weights before any training. It is measured once, however often it is asked for."""
        point = None
        if not self.has_first_point(phase):
            self._job.writer.rewind_validation(phase, -1)
            point = measure() if measure else self.measure(phase, 0)
        stored = self._job.budget.decide(f"first point of {phase}", lambda: point and vars(point))
        return Point(**stored) if stored else None

    def entries(self, count: int) -> list[Entry]:
        config = self._job.config
        return evaluation_problems(
            self._job.env, "validation", config.levels, config.task, count, config.seed, mixed=True
        )

    def record(self, phase: Phase, step: int, episodes: Sequence[Episode], seconds: float) -> Point | None:
        """`measure`, for episodes of `entries` that have been played already and took `seconds` each."""
        job, scored = self._job, [episode for episode in episodes if episode.reward is not None]
        if job.budget.limited:
            job.budget.decide(f"seconds an episode in {phase}", lambda: seconds)
        if not scored:
            return None
        rewards = [episode.reward or 0.0 for episode in scored]
        fixed = [float(episode.fixed) for episode in scored if episode.fixed is not None]
        row = ValidationRow(
            phase=phase,
            step=step,
            seconds=round(job.writer.status.elapsed_seconds, 3),
            reward=fmean(rewards),
            fix_rate=mean(fixed),
            episodes=len(scored),
            reward_interval=mean_interval(rewards),
            fix_rate_interval=rate_interval(fixed) if fixed else None,
        )
        job.writer.add_validation(row)
        labels = {"warm_start": f"warm-start step {step}", "grpo": f"GRPO step {step}"}
        point = Point(labels[phase] if step else START, [episode.reward for episode in episodes], row.fix_rate)
        if (best := self.best()) is None or not best.beats(point):
            self._save(point)
        return point

    def best(self) -> Point | None:
        stored = self._job.ranks.first(lambda: files.read_json(self._folder / "point.json"))
        return Point(**stored) if stored else None

    def settle(self, latest: Point | None, quietly: bool = False) -> Point | None:
        """Goes back to the best weights if they beat the `latest`. Gives the point of the weights now held."""
        job, best = self._job, self.best()
        if best and latest and best.beats(latest):
            job.take_weights(self._folder)
            if not quietly:
                job.writer.notice(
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
        self._job.ranks.first(lambda: shutil.rmtree(self._folder, ignore_errors=True))

    def _save(self, point: Point) -> None:
        def save() -> None:
            self._job.engine.policy.save(self._folder)
            files.write_json(self._folder / "point.json", vars(point))

        if self._job.config.keep_best:
            self._job.ranks.first(save)

    def _play(self, phase: Phase, step: int) -> tuple[list[Episode], int]:
        """A point's episodes, and the size of its first batch, which may have been abandoned.

        The number of problems is fixed at the first point after the base model's that can afford enough of them.
        An agent that has yet to learn uses every turn, so the points before that play only the first few problems.
        """
        job, config, budget = self._job, self._job.config, self._job.budget
        known = budget.has_decided(_COUNT) and phase != "base_model"
        asked = config.eval_episodes or _PROBLEMS
        count = _MOST_PROBLEMS if config.fit_to_minutes else min(asked, max(_PROBLEMS, asked // 4))
        count = budget.decide(_COUNT, lambda: count) if known else count
        entries = self.entries(count)
        # A point is worth little with too few problems, so it may take twice its share to have enough.
        allowance = budget.share(f"validation at {phase} {step}", 2 * SHARE)
        affordable = self._found.episodes_in(allowance)
        first = min(count if known else max(_ENOUGH, affordable // 3), max(1, count if known else affordable), 64)
        if not known and first > _ENOUGH:
            allowance = allowance.part(f"half of {allowance.name}", 0.5)
        elif not known and allowance.limited:
            entries = entries[:first] if affordable >= _ENOUGH else entries[:_ENOUGH]
        batches = job.play_while_affordable(job.agent(config.eval_greedy), entries, allowance, first)
        episodes = [episode for batch in batches for episode in batch]
        if phase != "base_model" and len(episodes) >= min(len(entries), _ENOUGH):
            budget.decide(_COUNT, lambda: len(episodes))
        return episodes, min(first, len(entries))

"""A GRPO step up to its update: play groups on the curriculum's problems, and give each token an advantage."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import Any

from envs.core import Episode, key_of
from envs.errors import GymdeckError
from envs.tokens import Tokens
from training.arena import Learner, without_tokens
from training.arena.promise import is_promising
from training.config import RunConfig
from training.policy.agent import reply_choices, token_rows
from training.rl import exploration
from training.rl.advantages import Credit, spread
from training.rl.credit import Scale, credit_of, is_flat, trajectories_of
from training.rl.trl_bridge import Rollout
from training.rollout.curriculum import Curriculum
from training.rollout.groups import Group, figures, mean

_FLAT_AT_FIRST = 16
"""After this many groups with nothing to compare, and none before them, the user is told."""
_MOST_REPLACED = 2
"""Groups a step."""
_MAX_LOST_STEPS = 3
_MOST_KINDS = 32
"""With more tasks and levels than this, a fix rate for each would be unreadable."""


@dataclass
class Batch:
    """What was played for a step. It stays empty for a step that updates on the previous step's episodes."""

    groups: list[Group] = field(default_factory=list)
    """Those of all ranks: first draws, and then their replacements."""
    figures: dict[str, Any] = field(default_factory=dict)
    """Fields of the step's row."""
    seconds: float = 0.0


class Collector:
    def __init__(self, learner: Learner, config: RunConfig, constant: str | None) -> None:
        arena = learner.arena
        assert config.groups and config.group_size
        self._arena, self._config, self._constant = arena, config, constant
        self._groups, self._size = config.groups, config.group_size
        self._agent = learner.agent()
        self._lost_steps = 0
        self._scale, self._habit = Scale(), exploration.Habit()
        self.curriculum = Curriculum(arena.env, config)
        self.flat_streak = 0
        """The groups in a row that had nothing to compare."""
        self.batch = Batch()
        self.episodes: list[Episode] = []
        """This rank's latest, with their tokens."""
        self._own: dict[int, Group] = {}

    def collect(self, step: int, progress: float) -> list[Rollout]:
        """This rank's episodes for the step. `progress` is the share of GRPO that is over."""
        config, started, sampled_before = self._config, time.perf_counter(), self._agent.seconds
        self.curriculum.progress = progress
        first = self._play(step, [(slot, 0) for slot in range(self._groups)])
        self._refuse_lasting_loss(first)
        credits = [credit_of(group, config) for group in first]
        row = self._figures(first, credits)
        groups = list(first)
        replacements = self._replace_flat(step, groups, credits)
        self._watch_for_signal(first + replacements, all(map(is_flat, credits)))

        useful = list(map(self._teaches, groups, credits))
        scaled = self._scale(credits, config.scale_rewards, bool(config.beta))
        scaled = [
            credit if teaches else [[0.0] * len(turns) for turns in credit]
            for credit, teaches in zip(scaled, useful, strict=True)
        ]
        if weight := exploration.weight_at(progress, config.exploration or 0.0):
            scaled = exploration.damped([trajectories_of(group, config.history) for group in groups], scaled, weight)
        self.episodes = [episode for group in self._own.values() for episode in group]
        rollouts = [
            self._rollout(episode, turns, weight)
            for slot, group in self._own.items()
            for episode, turns in zip(group, scaled[slot], strict=True)
        ]
        seconds, sampling = time.perf_counter() - started, self._agent.seconds - sampled_before
        row |= {"replaced_groups": len(replacements), "sampling_seconds": sampling, "env_seconds": seconds - sampling}
        self.batch = Batch(first + replacements, row, seconds)
        return rollouts

    def state(self) -> dict[str, Any]:
        """What an exact resume needs."""
        return {
            "curriculum": self.curriculum.state(),
            "scale": asdict(self._scale),
            "habit": dict(self._habit.shares),
            "flat_streak": self.flat_streak,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.curriculum.restore(state["curriculum"])
        self._scale, self._habit = Scale(**state.get("scale", {})), exploration.Habit(state.get("habit", {}))
        self.flat_streak = state.get("flat_streak", 0)

    def _play(self, step: int, draws: list[tuple[int, int]]) -> list[Group]:
        """Each rank plays the slots that are its own. All ranks get every group, without its tokens."""
        arena, size = self._arena, self._size
        mine = [(slot, redraw) for slot, redraw in draws if slot in arena.ranks.share(range(self._groups))]

        def work() -> list[Group]:
            entries = [
                (
                    self.curriculum.draw(step, slot, redraw),
                    key_of(self._config.seed, "grpo", step, slot, redraw, member),
                )
                for slot, redraw in mine
                for member in range(size)
            ]
            episodes = arena.play(self._agent, entries)
            self._own |= {slot: episodes[size * place :][:size] for place, (slot, _) in enumerate(mine)}
            return [[without_tokens(episode) for episode in self._own[slot]] for slot, _ in mine]

        return [group for groups in arena.ranks.each(work) for group in groups]

    def _teaches(self, group: Group, credit: Credit) -> bool:
        """Plain GRPO trains on whatever it played. Otherwise small gaps between successes wait until few fail."""
        is_solved = all(episode.fixed for episode in group) and self._scale.is_slight(credit)
        return self._config.credit == "episode" or not (is_flat(credit) or is_solved)

    def _replace_flat(self, step: int, groups: list[Group], credits: list[Credit]) -> list[Group]:
        """Puts fresh groups, and their credit, in the slots of those that teach nothing. Gives all that it played."""
        played: list[Group] = []
        slots = list(range(self._groups))
        while True:
            useful = list(map(self._teaches, groups, credits))
            for slot in slots:
                self.curriculum.record_lesson(groups[slot][0].problem.task, useful[slot])
            idle = [slot for slot, teaches in enumerate(useful) if not teaches]
            if not (slots := idle[: _MOST_REPLACED - len(played)]):
                return played
            fresh = self._play(step, [(slot, len(played) + 1) for slot in slots])
            played += fresh
            for slot, group in zip(slots, fresh, strict=True):
                groups[slot], credits[slot] = group, credit_of(group, self._config)

    def _watch_for_signal(self, played: list[Group], all_flat: bool) -> None:
        arena, before = self._arena, self.flat_streak
        self.flat_streak = before + len(played) if all_flat else 0
        is_due = before < _FLAT_AT_FIRST <= self.flat_streak and not self._scale.weight
        if is_due and not arena.ranks.first(
            lambda: any(is_promising(arena, one, self._constant) for one in played[:2])
        ):
            arena.notice(
                "no_signal",
                f"In the first {self.flat_streak} groups no episode did better than another, so GRPO will probably "
                "learn little. Try a run with more warm_start_steps, another warm_start (expert, search, explore, a "
                "teacher, an earlier run's adapter, or sft or dpo on a file), an easier level, or a larger model.",
            )

    def _rollout(self, episode: Episode, turns: Sequence[float], weight: float) -> Rollout:
        if not turns:
            return Rollout(Tokens((self._agent.chat.end_of_turn,)), None)
        advantages: list[float] = []
        for turn, choices, advantage in zip(episode.turns, reply_choices(episode), turns, strict=True):
            logprob = sum(choice.logprob for choice in choices)
            push = self._habit.push(turn.reply.text, logprob, has_signal=self._scale.weight > 0)
            advantages += [advantage + weight * push] * len(choices)
        *earlier, last = token_rows(episode)
        return Rollout(last, episode.reward, advantages, tuple(earlier))

    def _figures(self, groups: list[Group], credits: list[Credit]) -> dict[str, Any]:
        """Counts a step's first draws, which alone are a fair sample of the policy."""
        for group in groups:
            if any(episode.reward is not None for episode in group):
                self.curriculum.record(group[0].problem.level, mean(episode.fixed for episode in group))
        self._habit.add([turn.reply.text for group in groups for episode in group for turn in episode.turns])
        played = [episode for group in self._own.values() for episode in group if episode.turns]
        choices = [[choice for reply in reply_choices(episode) for choice in reply] for episode in played]
        return figures(groups, list(map(is_flat, credits))) | {
            "reply_tokens": mean(map(len, choices)),
            "entropy": mean(choice.entropy for episode in choices for choice in episode),
            "advantage_spread": spread(turns for credit in credits for turns in credit),
            "commonest_reply": self._habit.commonest,
            "solved": self._solved(groups),
        }

    def _solved(self, groups: list[Group]) -> dict[str, float]:
        env, levels = self._arena.env, self._config.levels or ()
        if not 1 < len(env.tasks) * len(levels) <= _MOST_KINDS:
            return {}
        outcomes: dict[str, list[bool]] = defaultdict(list)
        for episode in (episode for group in groups for episode in group if episode.fixed is not None):
            problem = episode.problem
            words = [problem.task] * (len(env.tasks) > 1) + [f"level {problem.level}"] * (len(levels) > 1)
            outcomes[", ".join(words)].append(bool(episode.fixed))
        return {kind: fmean(fixed) for kind, fixed in outcomes.items()}

    def _refuse_lasting_loss(self, groups: list[Group]) -> None:
        lost = all(episode.reward is None for group in groups for episode in group)
        self._lost_steps = self._lost_steps + 1 if lost else 0
        if self._lost_steps >= _MAX_LOST_STEPS:
            raise GymdeckError(f"No episode could be scored for {self._lost_steps} steps. {groups[0][0].error}")

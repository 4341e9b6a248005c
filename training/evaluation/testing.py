"""Scoring agents on the test problems, within a run's budget. Finished episodes are kept across a resume."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from envs.core import Agent
from envs.errors import GymdeckError
from training import report
from training.arena import Learner
from training.arena.arena import Entry
from training.arena.budget import Allowance, OutOfTime
from training.evaluation.validation import START_FILE, Validator
from training.plan import shares
from training.plan.record import Cost, Plan
from training.report.model import BASE, TRAINED, WARM, phase_label
from training.rollout import ScriptedAgent
from training.rollout.constant import ConstantAgent
from training.rollout.problems import evaluation_problems
from training.runs import RunWriter
from training.runs.shared import BEFORE_GRPO, NO_MODEL, UNTRAINED, SharedWork, digest_of

_MOST_PROBLEMS, _MOST_TURNS = 4000, 20_000
"""A test of as many problems as fit stops at either, because its transcripts are all stored."""
_FIRST_BATCH = _FIRST_BASELINES = 64
_FIRST_ASSURED_BATCH = 16
"""The final test's first batch is never abandoned, and free text can cost several times its estimate."""
_EARLIER_RUN = "baseline:earlier_run"
_LONG_WAIT = "long_wait"
_SLOW_TOKENS = 20_000
"""Above this many sampled tokens, an evaluation takes minutes on a CPU."""


class Examiner:
    def __init__(self, learner: Learner, validator: Validator, plan: Plan, writer: RunWriter) -> None:
        self._learner, self._validator, self._plan, self._writer = learner, validator, plan, writer
        self._arena, self._config = learner.arena, learner.arena.config

    def baselines(self) -> None:
        """Scores the environment's scripts and the best constant. They get more problems once the model has had its."""
        self._writer.begin("baselines")
        self._score_baselines("at first", self._config.eval_episodes or _FIRST_BASELINES)
        self.write_report()

    def base_model(self) -> None:
        """Tests the first weights, and validates them. In a run that goes on from another, they are that run's."""
        self._writer.begin("base_model")
        self._warn_of_a_long_wait()
        validator, seed = self._validator, self._config.seed
        if not self._plan.base_batch:
            key = _EARLIER_RUN if self._config.from_run else BASE
            self._once(SharedWork("the base model's test", UNTRAINED), self._model, key)
            self._once(SharedWork("the first validation point", UNTRAINED, seed, [START_FILE]), validator.start)
        elif not validator.has_started:
            self._once(
                SharedWork("the base model's test", UNTRAINED, "one batch", [START_FILE]), self._base_model_in_one_batch
            )
        if self._writer.run.sweep:  # A point that was taken from another run comes without its weights.
            validator.start_from(validator.first_point)
        self._writer.withdraw_notice(_LONG_WAIT)
        self.write_report()

    def warm_started_model(self, weights: Path) -> None:
        held = self._writer.run.sweep and digest_of(weights)
        self._once(SharedWork("the warm-started model's test", BEFORE_GRPO, held), self._model, WARM)

    def _model(self, key: str) -> None:
        """Tests the model as it is, before the end of training."""
        allowance = self._allowance(key, "earlier")
        self._score(key, allowance)
        # A trained agent is far quicker than the probe's estimate, which would leave its validation too few problems.
        if key == _EARLIER_RUN and (count := self._scored(key)):
            cost, seconds = self._validator.episode_cost, self._arena.budget.spent - allowance.start
            self._validator.episode_cost = Cost(seconds=seconds / count, requests=cost.requests)

    def trained_model(self) -> None:
        """This test keeps its time in a run that is late, and a given number of problems is played whole."""
        self._writer.begin("evaluate")
        if self._writer.run.sweep:
            self._validator.conclude()
        allowance = self._arena.budget.share(f"test of {TRAINED}", self._plan.test_shares["final"], assured=True)
        self._score(TRAINED, allowance.untimed() if self._config.eval_episodes else allowance)
        count = self._scored(TRAINED)
        if self._config.eval_episodes is None and count:
            self._score_baselines("at last", count)
        for name, offset in self._arena.env.test_sets.items():
            self.write_report()
            key = f"{TRAINED}@{name}"
            self._score(key, self._allowance(key, "further"), most=count or None, seed_offset=offset)

    def teacher(self, name: str, agent: Agent, share: float, most: int | None = None) -> None:
        """Scores a warm start's teacher as a baseline."""
        self._writer.rewind(f"baseline:{name}")
        if self._config.evaluates:
            self._score(f"baseline:{name}", self._arena.budget.share(f"test of {name}", share), agent, most)

    def write_report(self, final: bool = False) -> None:
        self._arena.ranks.first(lambda: report.write(self._writer, final=final))

    def _once(self, work: SharedWork, do: Callable[..., None], *arguments: Any) -> None:
        work.once(self._writer, self._arena.budget, lambda: do(*arguments))

    def _allowance(self, name: str, kind: str, part: float = 1.0) -> Allowance:
        return self._arena.budget.share(f"test of {name}", part * self._plan.test_shares[kind])

    def _scored(self, key: str) -> int:
        return self._arena.ranks.first(lambda: len(self._writer.run.episodes(key)))

    def _entries(self, most: int | None) -> list[Entry]:
        config = self._config
        count = most or config.eval_episodes or _MOST_PROBLEMS
        return evaluation_problems(
            self._arena.env, "test", config.levels, config.task, count, config.seed, mixed=bool(config.minutes)
        )

    def _score_baselines(self, when: str, most: int) -> None:
        agents: dict[str, Agent] = {name: ScriptedAgent(script) for name, script in self._arena.env.scripts.items()}
        if constant := self._plan.measured.constant:
            agents["constant"] = ConstantAgent(constant)
        # The verdict rests on the comparison with the constant, so it gets twice the time of any other.
        parts = {name: 2 if name == "constant" else 1 for name in agents}
        for name, agent in agents.items():
            allowance = self._allowance(f"{name} {when}", "baselines", parts[name] / sum(parts.values()))
            work = SharedWork(f"the baseline {name} {when}", NO_MODEL, [most, name == "constant" and constant])
            self._once(work, self._score, f"baseline:{name}", allowance, agent, most)

    def _score(
        self, key: str, allowance: Allowance, agent: Agent | None = None, most: int | None = None, seed_offset: int = 0
    ) -> None:
        """Stores episodes under `key` until there are `most`. The agent is the model as it is, unless one is given."""
        writer, config, engine = self._writer, self._config, self._learner.engine
        entries = [(replace(one, seed=one.seed + seed_offset), draws) for one, draws in self._entries(most)]
        done, turns, is_model = self._scored(key), 0, agent is None
        if is_model:
            engine.restore(None)
        # Under a limit the number of problems is not known beforehand, and the warm start has a count of its own.
        shows_progress = writer.status.phase != "warm_start" and not allowance.limited
        if shows_progress:
            writer.progress(done, len(entries))
        progress = (lambda count, done=done: writer.progress(done + count)) if shows_progress else None
        cost = self._validator.episode_cost if is_model else self._plan.measured.random
        # Small batches are slow, so the first is not timid.
        is_risky = allowance.assured and not self._plan.measured.few_actions
        most_at_first = _FIRST_ASSURED_BATCH if is_risky else _FIRST_BATCH
        first = max(1, min(most_at_first, int(0.75 * allowance.limits.episodes(cost))))
        player = agent or self._learner.agent(greedy=config.eval_greedy)
        for batch in self._arena.play_while_affordable(player, entries[done:], allowance, first, progress):
            if not done and len(batch) >= min(len(entries), 4) and all(episode.reward is None for episode in batch):
                raise GymdeckError(f"No test episode could be scored. {batch[0].error}")
            writer.add_episodes(key, None, enumerate(batch, done))
            done, turns = done + len(batch), turns + sum(len(episode.turns) for episode in batch)
            if not (most or config.eval_episodes) and turns > _MOST_TURNS:
                break
            if is_model and not allowance.limited:
                engine.restore(None)  # A resume starts here with no cache or drafts, and must round the same way.
        if is_model and done < (len(entries) if config.eval_episodes else 1):
            writer.notice(
                "few_tests",
                f"The budget ran out with {done} of the test episodes finished: {phase_label(key)}. To measure more, "
                "raise minutes or max_requests, lower max_turns, or use `gymdeck eval`.",
            )

    def _base_model_in_one_batch(self) -> None:
        arena, writer, count = self._arena, self._writer, self._plan.base_batch
        allowance = arena.budget.share("base model", self._plan.test_shares["earlier"] + shares.VALIDATION_POINT)
        third = max(1, count // 3)  # The test gets the rest, since the verdict depends on it.
        tests, episodes = self._entries(None)[: max(1, count - third)], []
        entries = tests + self._validator.entries(third)
        self._learner.engine.restore(None)
        with suppress(OutOfTime), arena.within(allowance):
            episodes = arena.play_shared(self._learner.agent(self._config.eval_greedy), entries)
        if not episodes:
            advice = "Raise minutes, or score it afterwards with `gymdeck eval`."
            writer.notice("no_base_score", f"The base model's episodes took too long, so it has no score. {advice}")
        writer.rewind(BASE)
        writer.add_episodes(BASE, None, enumerate(episodes[: len(tests)]))
        self._validator.start(episodes[len(tests) :])

    def _warn_of_a_long_wait(self) -> None:
        config = self._config
        tokens = (config.eval_episodes or 0) * (config.max_turns or 1) * (config.max_new_tokens or 1)
        free_text = self._arena.env.action_format.schema is None
        if self._plan.measured.on_cpu and free_text and tokens > _SLOW_TOKENS and not config.minutes:
            self._writer.notice(
                _LONG_WAIT,
                f"An untrained model tends to use all {config.max_turns} turns of {config.max_new_tokens} tokens, so "
                "on a CPU scoring it can take longer than training it. If the task needs less, stop, and lower "
                "max_turns or max_new_tokens. Or set minutes, which bounds every phase.",
            )

"""The base model against a run's weights: on one prompt, or on one test problem."""

from __future__ import annotations

import random
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from envs import registry
from envs.actions import ActionFormat, JsonAction, TaggedText
from envs.core import Environment, Episode, Problem, Split, Step, key_of
from envs.errors import BadInput
from gymdeck.dashboard.state import DashboardState
from gymdeck.dashboard.visibility import Visibility, kind_of, short_name
from gymdeck.dashboard.web.access import RateLimit, Refused, Viewer
from gymdeck.dashboard.web.streaming import Job
from training import rollout
from training.config import RunConfig
from training.rollout.problems import evaluation_problems
from training.runs import Run

MAX_PROMPT_CHARS = 8000
ASKS_A_MINUTE = 6
_ASKS_A_MINUTE_IN_ALL = 30
_MOVES_A_MINUTE = 60
_VISITORS_AT_ONCE = 2
_LOOK_SECONDS = 10


@dataclass
class Side:
    """One model's column, as far as it has got."""

    key: str
    title: str
    detail: str
    weights: Path | None
    waiting: str = "Waiting for its turn"
    text: str | None = None
    cut_off: bool = False
    episode: dict[str, Any] | None = None
    done: bool = False


@dataclass(frozen=True)
class Subject:
    """What is being tried: a run, or with none, Setup's model and environment."""

    config: RunConfig
    viewer: Viewer
    run: Run | None = None

    def sides(self) -> list[Side]:
        base = Side("base", "Base model", short_name(self.config.model), None)
        if self.run is None:
            return [base]
        if (found := weights_of(self.run)) is None:
            # Never the base model in their place: that would look like training that failed.
            when = "yet" if self.run.status.live else "at all"
            raise BadInput(f"The run {self.run.name} has saved no weights {when}. Choose another, or the base model.")
        return [base, Side("trained", "Trained model", *found)]

    def shown(self, data: Any) -> Any:
        return Visibility(self.run, self.viewer).data(data) if self.run else data


def weights_of(run: Run) -> tuple[str, Path] | None:
    """The latest that can be tried, and what to call them."""
    if adapter := run.adapter:
        return "final weights", adapter
    if saved := run.checkpoints:
        return f"checkpoint at step {max(saved)}", saved[max(saved)]
    if "warm_start" in run.status.completed and any((run.path / "warm_start").glob("*.safetensors")):
        return "after the warm start, before GRPO", run.path / "warm_start"
    return None


def load_for_visitors(deck: DashboardState) -> None:
    """Visitors cannot load a model, so a launch that is open to them loads the one that was trained last."""
    while deck.runs.live():
        time.sleep(_LOOK_SECONDS)
    run = next((run for run in deck.runs.all() if not run.damage and weights_of(run)), None)
    if run and not deck.models.loaded:
        deck.models.load(run.config.model, run.config.precision)


def nth_problem(env: Environment, config: RunConfig, number: int, split: Split = "test") -> Problem:
    """Problem `number` of those that the run is scored on."""
    return evaluation_problems(env, split, config.levels, config.task, number + 1, config.seed)[number][0]


class _Abandoned(Exception):
    pass


class Contests:
    def __init__(self, deck: DashboardState) -> None:
        self._deck = deck
        self._asks, self._all_asks = RateLimit(ASKS_A_MINUTE), RateLimit(_ASKS_A_MINUTE_IN_ALL)
        self._moves = RateLimit(_MOVES_A_MINUTE)
        self._visitors = threading.Semaphore(_VISITORS_AT_ONCE)

    def subject(self, viewer: Viewer, name: str, settings: dict[str, Any]) -> Subject:
        """`settings` say which model and environment, where `name` names no run. Only the owner's count."""
        if name:
            run = self._deck.run(name)
            return Subject(run.config, viewer, run)
        if not viewer.owner:
            loaded = self._deck.models.loaded
            settings = {"model": loaded.model} if loaded else {}
        return Subject(self._deck.config(settings), viewer)

    def examples(self, subject: Subject) -> list[str]:
        """Contacts no server: a run's own record has some."""
        if subject.run:
            private = kind_of(subject.config.env) != "built-in"
            if private and not Visibility(subject.run, subject.viewer).reads_text:
                return []
            return subject.shown([str(text) for text in (subject.run.environment or {}).get("examples") or ()])
        if kind_of(subject.config.env) == "url":
            return []
        with closing(self.open_env(subject)) as env:
            return env.examples()

    def open_env(self, subject: Subject) -> Environment:
        if kind_of(subject.config.env) != "built-in":  # It would contact a server, or run the owner's code.
            self._deck.access.require_owner(subject.viewer)
        return self._deck.open_env(subject.config.env, subject.config.env_options)

    def admit_move(self, viewer: Viewer) -> None:
        if not viewer.owner:
            if self._moves.spent(viewer.address):
                raise Refused(f"A visitor may make {_MOVES_A_MINUTE} moves a minute. Wait a moment.")
            self._moves.add(viewer.address)

    def ask(self, subject: Subject, prompt: str) -> Iterator[list[Side]]:
        if not prompt.strip():
            raise BadInput("Write a prompt, or choose one of the examples.")
        if len(prompt) > MAX_PROMPT_CHARS:
            raise BadInput(f"A prompt may have {MAX_PROMPT_CHARS:,} characters, and this has {len(prompt):,}.")
        sides = subject.sides()
        episode = Episode(Problem("demo", 0, "test", 0), random.getrandbits(63), Step(prompt))

        def work(job: Job[None]) -> None:
            config, instructions, action_format = self._briefing(subject)
            for side in _in_turn(sides, job):
                (reply,) = self._agent(config, instructions, action_format, side, job).reply([episode])
                if reply is None:
                    raise BadInput("This prompt fills the model's context and leaves no room to reply. Shorten it.")
                side.text, side.cut_off = reply.text, reply.cut_off

        return self._follow(subject, sides, work)

    def watch(self, subject: Subject, number: int) -> Iterator[list[Side]]:
        sides = subject.sides()
        if kind_of(subject.config.env) != "built-in":
            self._deck.access.require_owner(subject.viewer)

        def work(job: Job[None]) -> None:
            with closing(self.open_env(subject)) as env:
                config = _filled(subject.config, env)
                # The same random numbers for both, so that a difference is the weights' and not luck's.
                entry = nth_problem(env, config, number), key_of(random.random())
                for side in _in_turn(sides, job):
                    self._play(env, config, entry, side, job)

        return self._follow(subject, sides, work)

    def _play(
        self, env: Environment, config: RunConfig, entry: tuple[Problem, int], side: Side, job: Job[None]
    ) -> None:
        def show(episode: Episode) -> None:
            side.episode, side.text = episode.record(), ""
            job.say()

        def interrupt() -> None:
            if job.abandoned:
                raise _Abandoned

        model = self._agent(config, env.prompt, env.action_format, side, job)

        class Shown:
            def reply(self, episodes: Any) -> Any:
                show(episodes[0])
                return model.reply(episodes)

        limits: dict[str, Any] = {"max_turns": config.max_turns, "max_observation_chars": config.max_observation_chars}
        patience = rollout.Patience(give_up_after=5)
        show(rollout.play(env, Shown(), [entry], interrupt=interrupt, patience=patience, **limits)[0])

    def _agent(
        self, config: RunConfig, prompt: str, action_format: ActionFormat, side: Side, job: Job[None]
    ) -> rollout.Agent:
        def on_text(text: str) -> None:
            side.text = text
            job.say()

        return self._deck.models.agent(config, prompt, action_format, side.weights, on_text)

    def _briefing(self, subject: Subject) -> tuple[RunConfig, str, ActionFormat]:
        """A run is asked with the prompt that it was trained with, even if its environment has changed or gone."""
        record = (subject.run.environment or {}) if subject.run else {}
        if "prompt" not in record:
            with closing(self.open_env(subject)) as env:
                return _filled(subject.config, env), env.prompt, env.action_format
        written = record.get("action_format") or {}
        action_format: ActionFormat
        if "schema" in written:
            action_format = JsonAction(written["schema"], written.get("hint"))
        elif "tag" not in written and kind_of(subject.config.env) == "built-in":
            with closing(registry.load(subject.config.env, subject.config.env_options)) as env:
                action_format = env.action_format
        else:
            action_format = TaggedText(written.get("tag", "reply"), written.get("field", "text"))
        return subject.config, record["prompt"], action_format

    def _follow(self, subject: Subject, sides: list[Side], work: Any) -> Iterator[list[Side]]:
        self._admit(subject)
        self._deck.require_room(subject.config)

        def seated(job: Job[None]) -> None:
            with self._seat(subject.viewer):
                work(job)

        yield sides
        job = Job(seated)
        for _ in job.messages():
            yield sides
        job.result()
        yield sides

    def _admit(self, subject: Subject) -> None:
        viewer = subject.viewer
        if viewer.owner:
            return
        loaded = self._deck.models.loaded
        if loaded is None or loaded.model != subject.config.model:
            model = short_name(subject.config.model)
            raise Refused(f"{model} is not loaded. Only the owner can do this. {self._deck.access.way_in}")
        if self._asks.spent(viewer.address) or self._all_asks.spent():
            raise Refused(f"A visitor may ask {ASKS_A_MINUTE} times a minute, and fewer in a crowd. Wait a moment.")
        self._asks.add(viewer.address)
        self._all_asks.add()

    @contextmanager
    def _seat(self, viewer: Viewer) -> Iterator[None]:
        """The model answers one request at a time, and the owner must not wait behind a crowd."""
        if viewer.owner:
            yield
            return
        if not self._visitors.acquire(blocking=False):
            raise Refused("Other visitors are using the model. Try again in a moment.")
        try:
            yield
        finally:
            self._visitors.release()


def _filled(config: RunConfig, env: Environment) -> RunConfig:
    return config.model_copy(update={"max_new_tokens": config.max_new_tokens or env.reply_tokens})


def _in_turn(sides: list[Side], job: Job[None]) -> Iterator[Side]:
    """The trained model goes first, since that is what people came to see."""
    for side in reversed(sides):
        if job.abandoned:
            return
        side.waiting = "Getting the model ready"
        job.say()
        yield side
        side.done = True
        job.say()

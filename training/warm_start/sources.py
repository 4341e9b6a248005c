"""Where a warm start's examples come from. A source gives this rank's share of each step's batch."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from envs import registry
from envs.actions import ActionFormat, TaggedText
from envs.core import Environment, Episode, Problem, Transcript, key_of
from envs.errors import BadInput, unknown
from envs.tokens import Tokens
from training.config import RunConfig
from training.data.examples import Example, read_examples
from training.job import Job
from training.rollout import ScriptedAgent
from training.rollout.problems import balanced_problems, first_problem
from training.warm_start.explore import Explorer

Source = Callable[[int], list[Tokens]]
"""For `dpo`, chosen and rejected rows alternate."""


def choose(env: Environment, config: RunConfig) -> tuple[str, str | None]:
    """The source and what it draws on, or BadInput. It needs no model, so a bad choice is refused at once."""
    source, origin = config.warm_start, config.warm_start_from
    if source == "auto":
        if "expert" in env.scripts:
            return "expert", None
        lender = _lender(env, TaggedText)
        return ("borrow", lender) if lender else ("explore", None)
    if source == "expert" and "expert" not in env.scripts:
        raise BadInput(f"{env.name} has no scripted expert. Set warm_start to auto, explore, borrow, adapter or sft.")
    if source == "borrow":
        if origin is not None and origin not in registry.BUILT_IN:
            raise unknown("built-in environment", origin, registry.BUILT_IN)
        if (origin := _lender(env, ActionFormat, origin)) is None:
            raise BadInput(f"That expert's actions are not of the kind {env.name} takes. Set warm_start to explore.")
    if source in ("adapter", "sft", "dpo") and not (origin and Path(origin).expanduser().exists()):
        wanted = "an earlier run's folder" if source == "adapter" else "a JSONL file"
        raise BadInput(f"The {source} warm start needs {wanted} in warm_start_from, and {origin!r} does not exist.")
    if source in ("sft", "dpo"):
        read_examples(Path(str(origin)).expanduser(), source)
    return source, origin


def _lender(env: Environment, kind: type, only: str | None = None) -> str | None:
    """A built-in whose expert writes the kind of action that `env` takes."""
    for name in [only] if only else registry.BUILT_IN:
        with closing(registry.load(name)) as built_in:
            theirs, ours = built_in.action_format, env.action_format
            same = (theirs.field, _fields(theirs)) == (ours.field, _fields(ours))
            if same and isinstance(theirs, kind) and "expert" in built_in.scripts:
                return name
    return None


def _fields(action_format: ActionFormat) -> set[str] | None:
    schema = action_format.schema
    if schema is None:
        return None
    return {name for branch in schema.get("anyOf", [schema]) for name in branch.get("properties", ())}


def open_source(job: Job, source: str, origin: str | None) -> Source:
    config, agent = job.config, job.agent()

    def problems(env: Environment, levels: Sequence[int] | None, task: str | None, step: int) -> Sequence[Problem]:
        first = first_problem(config, "warm start") + (step - 1) * config.warm_start_batch
        return job.ranks.share(balanced_problems(env, "train", levels, task, config.warm_start_batch, first))

    def tokens(transcript: Transcript, imitate: Sequence[bool], prompt: str | None = None) -> Tokens:
        whole = agent.chat.demonstration(prompt or job.env.prompt, transcript, imitate)
        return replace(whole, choices=tuple(at for at in whole.choices if at.position < agent.max_context))

    def imitations(episodes: Sequence[Episode]) -> list[Tokens]:
        scored = [episode for episode in episodes if episode.reward is not None]
        return [tokens(episode.transcript, [turn.valid for turn in episode.turns]) for episode in scored]

    if source == "explore":
        explorer = Explorer(job)
        return lambda step: imitations(explorer.best_of(problems(job.env, config.levels, config.task, step), step))

    if source in ("sft", "dpo"):
        examples = read_examples(Path(str(origin)).expanduser(), source)

        def row(example: Example) -> Tokens:
            imitate = [turn >= example.given for turn in range(len(example.transcript.replies))]
            return tokens(example.transcript, imitate, example.prompt)

        def from_file(step: int) -> list[Tokens]:
            wanted = job.ranks.share(range((step - 1) * config.warm_start_batch, step * config.warm_start_batch))
            epochs = {at // len(examples) for at in wanted}
            orders = {at: random.Random(key_of(config.seed, at)).sample(examples, len(examples)) for at in epochs}
            return [row(example) for at in wanted for example in orders[at // len(examples)][at % len(examples)]]

        return from_file

    def from_expert(step: int) -> list[Tokens]:
        if source == "expert":
            return demonstrate(job, problems(job.env, config.levels, config.task, step))
        with closing(registry.load(str(origin))) as lender:
            levels = [at for at in config.levels or () if at in lender.levels]
            task = config.task if config.task in lender.tasks else None
            return demonstrate(replace(job, env=lender), problems(lender, levels, task, step))

    def demonstrate(where: Job, chosen: Sequence[Problem]) -> list[Tokens]:
        entries = [(problem, key_of(config.seed, "expert", problem)) for problem in chosen]
        return imitations(where.play(ScriptedAgent(where.env.scripts["expert"]), entries))

    return from_expert

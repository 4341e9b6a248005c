"""The first seconds of a run: a few random episodes, to learn what an episode costs and how to make it cheaper."""

from __future__ import annotations

import logging
from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import Any

from envs.core import key_of
from envs.errors import GymdeckError, unknown
from envs.tokens import Choice, Tokens
from training.config.resolve import changed
from training.config.settings import WHOLE_HISTORY
from training.job.budget import Allowance
from training.job.held_text import held_text
from training.job.history import choose_history
from training.job.idle_fields import idle_fields
from training.job.job import Job
from training.policy.fields import fields_of, list_actions
from training.rollout import ScriptedAgent
from training.rollout.constant import promising_replies
from training.rollout.problems import balanced_problems, first_problem

_log = logging.getLogger(__name__)

_EPISODES = 16
_SHARE = 0.02
_TIMED_TOKENS = 192
_SHORT_TURN_TOKENS, _SHARED_TOKENS = 50, 200


@dataclass(frozen=True)
class Survey:
    """The means are for an episode of random play."""

    seconds: float
    requests: float
    turns: float
    tokens: float
    """Of its observations and replies."""
    token_seconds: float
    """What the model takes to read a token. It is 0 in a run with no limit on its time."""
    one_turn: bool
    replies: list[str]
    """The valid replies that were played, those that earned most first."""
    history: int
    fixed_fields: dict[str, Any]
    held: list[str] = field(default_factory=list)
    """Those of `fixed_fields` that may earn a reward, but that the run could not learn to write."""

    def model_seconds(self, written_tokens: float = 0.0) -> float:
        """About how long a model's episode takes, if it writes this many more tokens a turn than random play."""
        # Short observations with no history come again and again, and the model reads each only once.
        tokens = min(self.tokens, _SHARED_TOKENS) if self.shares_tokens else self.tokens
        return self.seconds + (tokens + written_tokens * self.turns) * self.token_seconds

    def episodes_in(self, allowance: Allowance, written_tokens: float = 0.0) -> int:
        return int(1 / max(allowance.share_of(self.model_seconds(written_tokens), self.requests), 1e-6))

    @property
    def shares_tokens(self) -> bool:
        return self.history == 0 and self.tokens / self.turns < _SHORT_TURN_TOKENS


def survey(job: Job) -> Survey:
    """Measures the environment, and fills in `history` and `fixed_fields` where they were left blank."""
    config, writer = job.config, job.writer
    _refuse_unknown_fields(job)
    measured = {} if job.budget.has_decided("survey") else asdict(_measured(job))
    found = Survey(**job.budget.decide("survey", lambda: measured))
    # A run of the first release that is resumed keeps the view of an episode that it has trained on.
    if not writer.completed("baselines"):
        writer.update_config(changed(config, {"history": found.history, "fixed_fields": found.fixed_fields}))
        if config.history is None and found.history != WHOLE_HISTORY:
            seen = f"the first observation and up to {found.history} of the latest turns"
            view = f"{seen}, since whole episodes are long" if found.history else "the latest observation alone"
            writer.notice("history", f"The model sees {view}. If it needs to remember more, set history.")
        if config.fixed_fields is None and found.fixed_fields:
            writer.notice("fixed_fields", _why_fixed(found))
    return found


def _why_fixed(found: Survey) -> str:
    idle, held = ", ".join(name for name in found.fixed_fields if name not in found.held), ", ".join(found.held)
    sentences = [
        idle and f"No reward depended on {idle}, so the model spends no tokens there.",
        held
        and f"The model learns the action's choices, and does not write {held}: a short run needs a teacher "
        "(warm_start_from) to learn free text. Any reward for that text is given up.",
        "To have it write every field, set fixed_fields to {}.",
    ]
    return " ".join(filter(None, sentences))


def _refuse_unknown_fields(job: Job) -> None:
    fields, _ = fields_of(job.env.action_format)
    for name in job.config.fixed_fields or ():
        if name not in fields:
            raise unknown("action field in fixed_fields", name, fields)


def _token_seconds(job: Job) -> float:
    def timed(length: int) -> float:
        started = job.budget.spent
        ids = tuple(key_of("timing", position) % job.engine.policy.vocab_size for position in range(length))
        job.engine.score([Tokens(ids, (Choice(length - 1),))])
        return (job.budget.spent - started) / length

    timed(8)  # The first call also prepares the weights.
    return timed(min(_TIMED_TOKENS, job.config.token_budget))


def _measured(job: Job) -> Survey:
    config, env, budget = job.config, job.env, job.budget
    problems = balanced_problems(env, "train", config.levels, config.task, _EPISODES, first_problem(config, "survey"))
    entries = [(problem, key_of(config.seed, "survey", number)) for number, problem in enumerate(problems)]
    allowance, wander = budget.share("survey time", _SHARE), ScriptedAgent(env.scripts["random"])
    began, requests = budget.spent, budget.requests
    played = [episode for batch in job.play_while_affordable(wander, entries, allowance, 1) for episode in batch]
    count = max(1, len(played))
    costs = (budget.spent - began) / count, (budget.requests - requests) / count
    if played and all(episode.reward is None for episode in played):
        raise GymdeckError(f"No episode could be scored. {played[0].error}")
    # Where not even one episode could be afforded, the start of one still shows what a turn is like.
    episodes = [episode for episode in played if episode.reward is not None] or job.play(wander, entries[:1], None, 2)
    turns = [turn for episode in episodes for turn in episode.turns]
    mean_turns = len(turns) / len(episodes) if played else config.max_turns or 1
    fixed, held = config.fixed_fields, dict[str, Any]()
    if fixed is None:
        fixed = idle_fields(job, episodes)
        # The probe's episodes are a reset and one step.
        held = held_text(job, fixed, *(2 * cost / (mean_turns + 1) for cost in costs))
        fixed |= held
    encode = job.engine.policy.chat(config.thinking).encode
    turn_tokens = fmean([len(encode(turn.step.observation + turn.reply.text)) for turn in turns[:64]] or [0])
    start_tokens = fmean(len(encode(episode.start.observation)) for episode in episodes)
    room = job.agent().max_context - len(encode(env.prompt)) - start_tokens - (config.max_new_tokens or 0)
    few_actions = list_actions(env.action_format, fixed) is not None
    history = config.history
    if history is None:
        history = choose_history(
            episodes, config.max_turns or 1, turn_tokens, room, config.preset == "quick", few_actions
        )
    found = Survey(
        *costs,
        turns=mean_turns,
        tokens=start_tokens + mean_turns * turn_tokens,
        token_seconds=_token_seconds(job) if config.minutes else 0.0,
        one_turn=all(len(episode.turns) == 1 for episode in episodes),
        replies=promising_replies(episodes),
        history=history,
        fixed_fields=fixed,
        held=list(held),
    )
    _log.info("A random episode takes %.3g s, %.3g turns and %d tokens", found.seconds, found.turns, found.tokens)
    return found

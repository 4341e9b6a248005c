"""Takes every measurement that the plan is made from. It trains nothing, and sees training problems only."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from statistics import fmean
from typing import Any

from envs.check import cannot_learn
from envs.core import Episode, key_of
from envs.errors import BadInput, GymdeckError, unknown
from envs.tokens import Choice, Tokens
from training.arena import Arena, Learner
from training.arena.budget import OutOfTime
from training.config.resolve import changed
from training.plan import shares
from training.plan.record import CallLimit, Cost, GroupShape, Measurements, Taught
from training.plan.teaching import is_left_to_a_trial
from training.policy.engine import Engine
from training.policy.fields import fields_of, list_actions
from training.policy.top_layer import top_adapter
from training.probe.held_text import held_text
from training.probe.history import choose_history
from training.probe.idle_fields import idle_fields
from training.probe.trial import trial
from training.rollout import ScriptedAgent
from training.rollout.constant import best_constant, candidates, promising_replies
from training.rollout.problems import balanced_problems, first_problem

_log = logging.getLogger(__name__)

_EPISODES, _MOST_CONSTANT_EPISODES = 16, 2000
_PROOF = 24
"""Replies with equal rewards, which together with the check's warning show that a reward never pays."""
_TIMED_TOKENS = 192
_TOKENS_OF_A_TURN = 10
"""About what a chat template adds."""
_CHEAP_OPENING = 0.4
"""Of an episode's tokens."""


def measure(arena: Arena, engine: Engine, teacher: str, taught: Taught, dead_reward: str | None) -> Measurements:
    """Call on rank 0 alone. `teacher` is the warm start's source, and `taught` describes the weights.

    `dead_reward` is the check's warning, if no reward told any of its replies apart.
    """
    config, env, budget = arena.config, arena.env, arena.budget
    episodes, cost, turns = _random_play(arena)
    fixed, held = _fixed_fields(arena, episodes, cost, turns)
    chat, few_actions = Learner(engine, arena).agent().chat, list_actions(env.action_format, fixed) is not None
    seen = [turn.step.observation + turn.reply.text for episode in episodes for turn in episode.turns][:64]
    turn_tokens = fmean([len(chat.encode(text)) for text in seen] or [0])
    start_tokens = fmean(len(chat.encode(episode.start.observation)) for episode in episodes)
    history = config.history
    if history is None:
        room = Learner(engine, arena).agent().max_context - len(chat.opening(env.prompt, "")) - start_tokens
        room -= config.max_new_tokens or 0
        history = choose_history(
            episodes, config.max_turns or 1, turn_tokens, room, config.preset == "quick", few_actions
        )
    arena = replace(arena, config=changed(config, {"history": history, "fixed_fields": fixed}))
    shown = _expert_play(arena, cost)
    measured = Measurements(
        on_cpu=engine.policy.device.type == "cpu",
        token_seconds=_token_seconds(arena, engine) if config.minutes else 0.0,
        width=engine.policy.model.get_input_embeddings().weight.shape[1],
        taught=taught,
        can_fit_top=few_actions and top_adapter(engine) is not None and not chat.thinks,
        meter=CallLimit.of(config, env),
        random=cost,
        turns=turns,
        tokens=start_tokens + turns * turn_tokens,
        one_turn=all(len(episode.turns) == 1 for episode in episodes),
        few_actions=few_actions,
        free_text=env.action_format.schema is None and not few_actions,
        history=history,
        fixed_fields=fixed,
        held=held,
        constant=_constant(arena, cost, promising_replies(episodes), shown) if config.evaluates else None,
        further_test_sets=len(env.test_sets),
        teacher=teacher,
    )
    _log.info("A random episode takes %.3g s, %.3g turns and %d tokens", cost.seconds, turns, measured.tokens)
    more, tried = dict[str, Any](), list[Episode]()
    needs_sizes = config.reinforces and config.minutes and None in (config.groups, config.group_size)
    # An untrained model's free text is slow to sample, and says little of how it will play once it has been taught.
    plays_as_it_is = config.warm_start_steps == 0 and teacher != "adapter"
    if shown and teacher == "expert" and config.warm_start_steps != 0:
        more = _shape_of_experts(shown, chat.encode, few_actions)
    elif (needs_sizes and (few_actions or plays_as_it_is)) or is_left_to_a_trial(config, teacher):
        more, tried = trial(Learner(engine, arena), measured, bool(dead_reward))
        paid = [episode.reward for episode in tried if episode.turns and episode.turns[-1].valid]
        if dead_reward and is_left_to_a_trial(config, teacher) and len(paid) >= _PROOF and len(set(paid)) == 1:
            raise BadInput(
                f"This run cannot learn: all {len(paid)} of the model's replies earned the same. {dead_reward} If the "
                "reward is only rare, give examples in warm_start_from, or set warm_start_steps to 0 to train anyway."
            )
    # Where a file, an endpoint or other weights are to teach, these episodes say nothing of the policy to come.
    if config.reinforces and teacher in ("auto", "expert") and (tried or shown) and not more.get("has_signal"):
        evidence = tried if plays_as_it_is and tried else [*episodes, *shown, *tried]
        if cause := cannot_learn(evidence, env, shown):
            raise BadInput(f"This run cannot learn. {cause}")
    spent = budget.limits.share_of(budget.spent, budget.requests)
    return measured.model_copy(update=more | {"spent": spent})


def _play_some(arena: Arena, script: str, most: int, share: float) -> list[Episode]:
    """Up to `most` episodes, in batches that double while the share of the budget lasts."""
    config, env = arena.config, arena.env
    problems = balanced_problems(env, "train", config.levels, config.task, most, first_problem(config, "survey"))
    entries = [(problem, key_of(config.seed, "survey", number)) for number, problem in enumerate(problems)]
    allowance, played = arena.budget.share_here(share), list[Episode]()
    with suppress(OutOfTime), arena.within(allowance):
        while len(played) < most and allowance.used < 0.5:
            size = max(1, len(played)) if allowance.limited else most
            played += arena.play(ScriptedAgent(env.scripts[script]), entries[len(played) :][:size])
    return played


def _random_play(arena: Arena) -> tuple[list[Episode], Cost, float]:
    """Episodes that were scored, what one costs, and its mean turns."""
    config, budget = arena.config, arena.budget
    began, requests = budget.spent, budget.own_requests
    played = _play_some(arena, "random", _EPISODES, shares.RANDOM_PLAY)
    count = max(1, len(played))
    # Equal episodes are judged once, and a model's are seldom equal.
    calls = max((budget.own_requests - requests) / count, arena.env.judge_calls_an_episode)
    cost = Cost(seconds=(budget.spent - began) / count, requests=calls)
    if scored := [episode for episode in played if episode.reward is not None]:
        return scored, cost, max(1.0, fmean(len(episode.turns) for episode in scored))
    if played:
        raise GymdeckError(f"No episode could be scored. {played[0].error}")
    # Where not even one episode could be afforded, the start of one still shows what a turn is like.
    (problem,) = balanced_problems(arena.env, "train", config.levels, config.task, 1, first_problem(config, "survey"))
    start = arena.play(ScriptedAgent(arena.env.scripts["random"]), [(problem, config.seed)], max_turns=2)
    return start, cost, config.max_turns or 1


def _expert_play(arena: Arena, cost: Cost) -> list[Episode]:
    if "expert" not in arena.env.scripts or not arena.budget.limits.times(shares.CONSTANT).episodes(cost):
        return []
    played = _play_some(arena, "expert", _EPISODES, shares.CONSTANT)
    return [episode for episode in played if episode.reward is not None and episode.turns]


def _fixed_fields(
    arena: Arena, episodes: Sequence[Episode], cost: Cost, turns: float
) -> tuple[dict[str, Any], tuple[str, ...]]:
    """The fields that get one value, and those of them that are held although they may earn a reward."""
    if (given := arena.config.fixed_fields) is not None:
        fields, _ = fields_of(arena.env.action_format)
        for name in given.keys() - fields.keys():
            raise unknown("action field in fixed_fields", name, fields)
        return given, ()
    idle = idle_fields(arena, episodes)
    # That probe's episodes are a reset and one step.
    held = held_text(arena, idle, 2 * cost.seconds / (turns + 1), 2 * cost.requests / (turns + 1))
    return idle | held, tuple(held)


def _token_seconds(arena: Arena, engine: Engine) -> float:
    def timed(length: int) -> float:
        started = arena.budget.spent
        ids = tuple(key_of("timing", position) % engine.policy.vocab_size for position in range(length))
        engine.score([Tokens(ids, (Choice(length - 1),))])
        return (arena.budget.spent - started) / length

    timed(8)  # The first call also prepares the weights.
    return min(timed(min(length, arena.config.token_budget)) for length in (_TIMED_TOKENS, _TIMED_TOKENS - 1))


def _constant(arena: Arena, cost: Cost, promising: Sequence[str], shown: Sequence[Episode]) -> str | None:
    config, env = arena.config, arena.env
    if "constant" in env.scripts:
        return None
    allowance = arena.budget.share_here(shares.CONSTANT)
    episodes = min(_MOST_CONSTANT_EPISODES, 4 * (config.eval_episodes or _MOST_CONSTANT_EPISODES))
    episodes = min(episodes, allowance.limits.episodes(cost))
    first = first_problem(config, "constant")
    problems = balanced_problems(env, "train", config.levels, config.task, max(episodes, _EPISODES), first)
    replies = candidates(env, promising, shown, config.fixed_fields)
    with suppress(OutOfTime), arena.within(allowance):
        if replies:
            return best_constant(replies, problems, arena.play, episodes, lambda: allowance.used < 1.5)
    return next(iter(replies), None)


def _shape_of_experts(
    shown: Sequence[Episode], encode: Callable[[str], Sequence[int]], few_actions: bool
) -> dict[str, Any]:
    """A model that has imitated the expert plays about as the expert does, and its episodes part ways halfway."""

    def tokens(texts: Sequence[str]) -> int:
        return sum(len(encode(text)) + _TOKENS_OF_A_TURN // 2 for text in texts)

    transcripts = [episode.transcript for episode in shown]
    whole = fmean(tokens((*seen.observations[:-1], *seen.replies)) for seen in transcripts)
    start = fmean(tokens(seen.observations[:1]) for seen in transcripts)
    opening = start + fmean(tokens(seen.replies[:1]) for seen in transcripts)
    calls = fmean(len(seen.replies) if few_actions else tokens(seen.replies) for seen in transcripts)
    # Among a few actions, a second episode of one turn adds only the tokens that differ.
    further = 1.0 if few_actions and whole == opening else (whole - start) / 2
    return {
        "group": GroupShape(first_tokens=whole, further_tokens=further, calls=calls, few_actions=few_actions),
        "cheap_openings": opening < _CHEAP_OPENING * whole,
    }

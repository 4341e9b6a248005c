"""Runs the check and writes its report. It needs no model, and a bounded number of requests and seconds."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import asdict
from statistics import fmean, median

from envs.check import rewards
from envs.check.constant import constant_wins
from envs.check.leaks import answer_leak
from envs.check.probes import BudgetSpent, Probes, accepted_rewards
from envs.check.report import AgentResult, CheckReport, CheckWarning, OpenQuestion
from envs.check.samples import Samples
from envs.check.table import EpisodeLength, typical_length, understood_rows
from envs.core import End, Environment, Episode
from envs.serve.wire import wire_schema
from envs.tool_calls import shown_prompt
from envs.user.time_limit import interruptible

SECONDS = 30.0
"""The time budget. A run and `gymdeck check` share it, so that they play the same episodes and warn alike."""

_AGENTS = ("expert", "random", "constant", "repeating", "nonsense")
_ENOUGH_EPISODES = 8
_MANY_TURNS = 100
_MOST_LOST = 0.1

_SINGLE_PROBLEM = (
    "Every seed gave the same start, and the same moves earned the same rewards. A model can learn this one problem "
    "by heart, and no score will show whether it learned more. Have the environment build its problem from the seed."
)
_SHARED_STATE = (
    "The server keeps one episode for all its clients. Gymdeck plays one episode at a time, which is slower, and "
    "anyone else who uses the server meanwhile will spoil the rewards. Train on a copy of your own."
)
_NO_ACTION_SCHEMA = (
    "The server does not say what an action looks like, so the model has to guess. "
    "Give an example action or an action schema in the environment's options."
)
_NO_INSTRUCTIONS = (
    "Nothing tells the model what the task is, so it has only the observations to go on. "
    "Describe the task in a sentence or two, in the environment's instructions."
)


def check(
    env: Environment,
    seconds: float = SECONDS,
    say: Callable[[str], None] | None = None,
    interrupt: Callable[[], None] | None = None,
    max_context: int = 4096,
    address: str | None = None,
    requests: float = math.inf,
) -> CheckReport:
    """Plays scripted agents on training problems. A crash is raised, and so is an outage if nothing can be played.

    No request begins after `seconds`, and a server gets about `requests` at most. `say` is told of progress.
    `interrupt` is called often, and may raise.
    """
    with interruptible(interrupt) if interrupt else nullcontext():
        samples = Samples(env.rewards)
    probes = Probes(env, seconds, say, interrupt, requests)
    seeding, single, long_episode = env.seeding or ("seeded" if env.repeatable else "random"), False, None
    with suppress(BudgetSpent):
        probes.rounds()
        seeding, single = _variety(probes)
        # Where actions are refused, nothing can be said about how episodes end.
        if rewards.tried_real_actions(probes) and all(one.end not in (End.DONE, End.UNSCORED) for one in probes.begun):
            long_episode = probes.long_episode()
    leak, constant = answer_leak(probes), constant_wins(probes)
    with suppress(BudgetSpent):
        while rewards.worth_exploring(probes) and probes.explore():
            pass
    length = typical_length(probes)
    samples.take_expert(probes.played["expert"])
    if env.seeding == "random":  # Playing may have shown that a start does not repeat after all.
        seeding, single = "random", False

    messages = {
        "mostly_refused": rewards.mostly_refused(probes),
        "episodes_lost": _episodes_lost(probes),
        "answer_leak": leak,
        **samples.warnings(probes.episodes),
        "flat_reward": None if samples.show_signal else rewards.flat_reward(probes),
        "sparse_reward": rewards.sparse_reward(probes),
        "never_ends": _never_ends(probes, long_episode),
        "repeat_pays": rewards.repeat_pays(probes),
        "nonsense_pays": rewards.nonsense_pays(probes),
        "constant_wins": constant,
        "single_problem": _SINGLE_PROBLEM if single else None,
        "never_repeats": _never_repeats(probes),
        "long_episodes": _long_episodes(length, max_context),
        "shared_state": _SHARED_STATE if env.shared_state else None,
        "no_action_schema": None if env.has_schema else _NO_ACTION_SCHEMA,
        "no_instructions": None if env.has_instructions else _NO_INSTRUCTIONS,
        "weak_expert": rewards.weak_expert(probes),
    }
    warnings = [CheckWarning(code=code, message=message) for code, message in messages.items() if message]
    questions = [OpenQuestion(**asdict(question)) for question in env.questions]
    # Errors in ordinary replies are feedback that a model can learn from, so they raise no question.
    if _lacks_an_example(env) and rewards.mostly_refused(probes, errors=False):
        evidence = "Most actions that fit the schema were refused, so it may be incomplete."
        questions.append(
            OpenQuestion(text="What does an action look like?", evidence=evidence, option="example_action")
        )
    doubt, caveats = _doubt(probes), [note for note in env.caveats if note not in map(str, env.questions)]
    # Under a flat reward, means over different problems or lengths would show a difference where there is none.
    played = rewards.on_equal_terms(probes) if messages["flat_reward"] else probes.played
    return CheckReport(
        address=address,
        name=env.name,
        questions=questions,
        understood=understood_rows(probes, seeding, single, length, max_context),
        dialect=env.dialect,
        sessions=env.sessions,
        seeding=seeding,
        latency_ms=round(1000 * median(probes.step_seconds), 3) if probes.step_seconds else None,
        action_schema=wire_schema(env.action_format) if env.has_schema else None,
        tasks=list(env.tasks),
        levels=list(env.levels),
        max_turns=env.max_turns,
        episode_tokens=length.tokens if length else None,
        prompt=shown_prompt(env),
        first_observation=probes.begun[0].start.observation,
        requests=probes.requests,
        seconds=round(probes.seconds, 1),
        agents={agent: _result(played[agent]) for agent in _AGENTS if played.get(agent)},
        rewards=samples.rows(probes.episodes),
        warnings=warnings,
        notes=[*caveats, *env.notes(), *samples.notes(), *_notes(probes, seeding, long_episode)],
        sound=not (warnings or doubt or questions),
        conclusion=_conclusion(probes, len(questions), len(warnings), doubt),
    )


def _lacks_an_example(env: Environment) -> bool:
    """Whether the environment takes an example action, has been given none, and does not ask for one itself."""
    return getattr(env.options, "example_action", False) is None and not rewards.asks_for_an_example(env)


def _variety(probes: Probes) -> tuple[str, bool]:
    """How problems are seeded, and whether there is only one."""
    env, told = probes.env, probes.env.seeding
    if told not in (None, "fixed"):
        return str(told), False
    if told is None and not env.repeatable:
        return "random", False
    # A server's client has compared starts already, and knows to look past the ids in them.
    if told is None and len(set(probes.starts(probes.seeds()))) > 1:
        return "seeded", False
    if hidden := probes.hidden_variety(probes.seeds()):
        return "seeded" if hidden == "seeded" else "fixed", False
    kinds = list({(one.task, one.level): one for one in map(probes.problem, range(4))}.values())
    # Tasks may start alike and still be graded differently.
    return "fixed", len(kinds) == 1 or (len(set(probes.starts(kinds))) == 1 and not probes.hidden_variety(kinds))


def _never_ends(probes: Probes, long_episode: Episode | None) -> str | None:
    """An episode that the check cut before the environment's own limit is no evidence."""
    if not long_episode or not probes.is_whole(long_episode) or any(one.end is End.DONE for one in probes.begun):
        return None
    return (
        f"None of {len(probes.episodes) + 1} episodes ended, one of them left to run for {len(long_episode.turns)} "
        "turns. Either episodes never end, or only at a goal that these agents did not reach. Training will cut each "
        f"off after {probes.env.max_turns} turns, with no final reward. Have the environment say done at a turn limit."
    )


def _episodes_lost(probes: Probes) -> str | None:
    if not probes.env.remote or len(probes.lost) <= _MOST_LOST * len(probes.episodes):
        return None
    return (
        f"The server failed {len(probes.lost)} episodes, each on every try, and finished {len(probes.episodes)}. "
        f"Training learns nothing from a lost episode, not even to avoid its moves. The first: {probes.lost[0]}"
    )


def _never_repeats(probes: Probes) -> str | None:
    starts = [episode.start.observation for episode in probes.begun]
    if probes.env.repeatable or len(starts) < _ENOUGH_EPISODES or len(set(starts)) < 0.8 * len(starts):
        return None
    return (
        f"{len(starts)} resets gave {len(set(starts))} different starts, and no seed brings one back. GRPO compares "
        "attempts at one problem, so it has little to compare, and agents cannot be tested on the same problems. "
        "Have the environment build its problem from the seed: in reset, draw from random.Random(seed)."
    )


def _long_episodes(length: EpisodeLength | None, max_context: int) -> str | None:
    if length is None or (length.tokens <= max_context and length.turns < _MANY_TURNS):
        return None
    size = f"A typical episode takes {length.turns} turns and about {round(length.tokens, -1):,} tokens"
    if length.tokens > max_context:
        size += f", and max_context is {max_context:,}, so the model cannot see all of it at once"
    return (
        f"{size}. Long episodes are slow to play, and a reward says little about any one turn. "
        "Hide fields that do not matter, start from a shorter level, or allow more time."
    )


def _notes(probes: Probes, seeding: str, long_episode: Episode | None) -> Iterator[str]:
    env = probes.env
    if long_episode and long_episode.end is End.DONE and (turns := len(accepted_rewards(long_episode))) > env.max_turns:
        yield (
            f"An episode ended by itself on turn {turns}, but training stops at {env.max_turns}. "
            "Raise max_turns if the reward comes at the end."
        )
    if seeding == "random" and not env.caveats:
        yield "A problem does not start the same way twice, so episodes are grouped by their start."
    if probes.crashes:
        yield f"{len(probes.crashes)} episodes crashed, and were played again. The first: {probes.crashes[0]}"
    if probes.lost and not _episodes_lost(probes):
        yield f"{len(probes.lost)} episodes were lost at a step, and left unscored. The first: {probes.lost[0]}"
    if stalling := rewards.stalling_note(probes):
        yield stalling


def _doubt(probes: Probes) -> str | None:
    """Why the lack of a warning about the reward would mean little."""
    played = len(probes.episodes)
    if not rewards.tried_real_actions(probes):
        return "The reward is untested, because the check found few actions that the environment understood."
    unscored = [episode for episode in probes.begun if episode.end is End.UNSCORED]
    if len(unscored) > played:
        return f"The reward is barely tested: {len(unscored)} episodes got no score. {unscored[0].error}"
    if played < _ENOUGH_EPISODES:
        limit = f"{probes.seconds:.0f} seconds" if probes.out_of_time else f"{probes.requests} requests"
        return f"The reward is barely tested: only {played} episodes could be played in {limit}."
    if not rewards.has_signal(probes) and not rewards.flat_reward(probes):
        return "The reward is untested: it never varied, but too few episodes could be played to their end."
    return None


def _conclusion(probes: Probes, questions: int, warnings: int, doubt: str | None) -> str:
    if questions:
        doubt = f"{questions} question{'s' * (questions > 1)} to answer first. {doubt or ''}".strip()
    if warnings:
        return f"{doubt or ''} {warnings} warning{'s' * (warnings > 1)}. Warnings never block a run.".strip()
    return doubt or f"In {len(probes.episodes)} scripted episodes, the reward depended on the actions. No warnings."


def _result(episodes: Sequence[Episode]) -> AgentResult:
    known = [episode.fixed for episode in episodes if episode.fixed is not None]
    fix_rate = round(fmean(known), 4) if known else None
    return AgentResult(episodes=len(episodes), reward=round(rewards.mean_reward(episodes), 4), fix_rate=fix_rate)

"""Preference pairs for DPO, from an environment or from a run's own groups, in TRL's conversational format."""

from __future__ import annotations

import json
import logging
import math
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import chain, count, islice
from pathlib import Path
from statistics import fmean
from typing import Any

from tenacity import RetryCallState, Retrying, retry_if_exception_type, stop_after_attempt

from envs.attempt import Attempt, scripted_reply
from envs.core import End, Environment, Episode, Problem, Script, Transcript, key_of
from envs.errors import BadInput, GymdeckError, InvalidAction, Outage, unknown
from envs.penalties import below
from training.data.chats import Row, episode_of, pair_row
from training.policy.window import shown
from training.runs import Run

_log = logging.getLogger(__name__)

_State = tuple[Transcript, dict[str, float]]
"""What an agent has seen, and the reward of each reply that was sampled there."""
_Branch = tuple[Transcript, dict[str, list[float]], set[str]]
"""What the model saw of a state, the returns that followed each reply there, and the replies that were invalid."""


def pairs_from_env(
    env: Environment,
    max_steps: int = 200,
    group_size: int = 8,
    level: int | None = None,
    seed: int = 42,
    task: str | None = None,
    agent: str | None = None,
) -> Iterator[Row]:
    """Visits `max_steps` states of training problems. At each, the best of `group_size` actions meets the worst.

    The actions are `agent`'s. By default one is the expert's, where there is one, and the others are random.
    """
    if group_size < 2:
        raise BadInput(f"A pair needs two actions to compare, but the group size is {group_size}. Give 2 or more.")
    if max_steps < 1:
        raise BadInput(f"Nothing can be collected in {max_steps} steps. Give 1 or more.")
    if agent is not None and agent not in env.scripts:
        raise unknown("agent", agent, env.scripts)
    if not env.simulates and not env.repeatable:
        raise GymdeckError(
            f"No pairs: {env.name} cannot score an action without advancing, and never starts a problem the same way "
            "twice, so two actions cannot be tried in one state. Give it simulate, or have it honour the seed."
        )
    names = [agent or ("expert" if "expert" in env.scripts else "random"), *[agent or "random"] * (group_size - 1)]
    scripts = [env.scripts[name] for name in names]
    states = found = alike = 0
    # Consecutive seeds walk through the tasks, and small ones suit every server.
    problems = (env.problem(key_of("pairs", seed) % 1_000_000 + number, "train", level, task) for number in count())
    episodes = (_states(env, problem, scripts, key_of(seed, number)) for number, problem in enumerate(problems))
    with closing(_through_outages(episodes)) as visited:
        for transcript, rewards in islice(visited, max_steps):
            states, alike = states + 1, alike + (len(rewards) == 1)
            if rewards and (pair := pair_row(env.prompt, transcript, rewards)):
                found += 1
                yield pair
    if not found:
        cause = (
            "every sample was the same action. Choose another agent"
            if alike == states
            else "every sampled action earned the same reward. Try a larger group, or another level; "
            "`gymdeck check` tells whether the reward is flat"
        )
        raise GymdeckError(f"No pairs: in all {states} states, {cause}.")


def _through_outages(episodes: Iterator[Generator[_State]]) -> Generator[_State]:
    """The states of one episode after another. An episode that an outage ends is left for the next one."""
    episode = next(episodes)

    def next_state() -> _State:
        nonlocal episode
        while (state := next(episode, None)) is None:
            episode = next(episodes)
        return state

    def wait(retry: RetryCallState) -> float:
        outage = retry.outcome.exception() if retry.outcome else None
        assert isinstance(outage, Outage)
        _log.warning("%s Going on with another problem.", outage)
        return min(outage.retry_after or 0.25 * 2**retry.attempt_number, 60)

    retrying = Retrying(retry=retry_if_exception_type(Outage), wait=wait, stop=stop_after_attempt(6), reraise=True)
    try:
        while True:
            yield retrying(next_state)
    finally:
        episode.close()


def _states(env: Environment, problem: Problem, scripts: Sequence[Script], key: int) -> Generator[_State]:
    """Each state of one episode, with the reward of each reply sampled in it. It advances with the best."""
    if env.simulates:
        with Attempt(env, problem) as attempt:
            while not attempt.over:
                sampled = _sample(scripts, attempt.episode, key)
                rewards = _invalid_last({reply: _simulated(env, attempt, reply) for reply in sampled}, env)
                yield attempt.episode.transcript, rewards
                attempt.act(max(rewards, key=rewards.__getitem__))
        return
    # Only one session is open at any time, since most servers have no more.
    state: Episode | None = None
    while state is None or state.end is None:
        with _replayed(env, problem, state) as attempt:
            state, replies = attempt.episode, _sample(scripts, attempt.episode, key)
        outcomes = {}
        for reply in replies:
            with _replayed(env, problem, state) as attempt:
                attempt.act(reply)
                outcomes[reply] = attempt.episode
        scored = {reply: one.turns[-1] for reply, one in outcomes.items() if one.end is not End.UNSCORED}
        rewards = _invalid_last(
            {reply: turn.step.reward if turn.valid else None for reply, turn in scored.items()}, env
        )
        yield state.transcript, rewards
        state = outcomes[max(rewards, key=rewards.__getitem__, default=replies[0])]


def _sample(scripts: Sequence[Script], episode: Episode, key: int) -> list[str]:
    """The different replies, in order. `max` keeps the first of equals, so a tie goes to the expert."""
    views = (Episode(episode.problem, key_of(key, index), episode.start, episode.turns) for index in count())
    return list(dict.fromkeys(scripted_reply(script, view).text for script, view in zip(scripts, views, strict=False)))


def _simulated(env: Environment, attempt: Attempt, reply: str) -> float | None:
    try:
        return attempt.session.simulate(env.action_format.parse(reply))
    except InvalidAction:
        return None


def _invalid_last(rewards: Mapping[str, float | None], env: Environment) -> dict[str, float]:
    """None marks an invalid reply. It must never be chosen, even where every move costs more than its penalty."""
    if None not in rewards.values():
        return {reply: reward or 0.0 for reply, reward in rewards.items()}
    lowest = min((reward for reward in rewards.values() if reward is not None), default=math.inf)
    penalty = env.invalid_reward if env.invalid_reward < lowest else below(lowest)
    return {reply: penalty if reward is None else reward for reply, reward in rewards.items()}


@contextmanager
def _replayed(env: Environment, problem: Problem, state: Episode | None) -> Iterator[Attempt]:
    with Attempt(env, problem) as attempt:
        for turn in state.turns if state else ():
            again = attempt.act(turn.reply)
            if attempt.over or again.valid != turn.valid or (turn.valid and again.step.reward != turn.step.reward):
                raise _not_repeatable(env)
        # A server's text may hold a fresh id or the time, so there only the rewards are compared.
        if state and not env.remote and attempt.episode.transcript != state.transcript:
            raise _not_repeatable(env)
        yield attempt


def _not_repeatable(env: Environment) -> GymdeckError:
    return GymdeckError(
        f"{env.name} answered the same actions on the same problem differently, so two actions cannot be compared in "
        "one state. Have it draw all its randomness from the seed, or give it simulate."
    )


def pairs_from_run(run: Run) -> Iterator[Row]:
    """Wherever the episodes of a GRPO group part ways, the reply with the best mean return meets the worst."""
    groups: dict[object, list[int]] = defaultdict(list)
    for entry in run.episodes("grpo"):
        if entry.reward is not None:
            groups[entry.step, entry.group].append(entry.offset)
    if not groups or run.environment is None:
        raise GymdeckError(f"No pairs: the run {run.name} has no scored GRPO episodes. Train for at least one step.")
    prompt, found = run.environment["prompt"], False
    for offsets in groups.values():
        for transcript, returns, invalid in _branches(filter(None, map(run.episode, offsets)), run.config.history):
            means = {reply: fmean(values) for reply, values in returns.items()}
            valid = [means[reply] for reply in means.keys() - invalid]
            # An invalid reply's turn is played again, so a good return after it is no merit of its own.
            means |= {reply: min(means[reply], below(min(valid))) for reply in means if reply in invalid and valid}
            if valid and (pair := pair_row(prompt, transcript, means)):
                found = True
                yield pair
    if not found:
        raise GymdeckError(
            f"No pairs: in all {len(groups)} groups of {run.name}, different replies in one state earned the same "
            "return. Train with a higher temperature or a larger group."
        )


def _branches(records: Iterable[Mapping[str, Any]], history: int | None) -> Iterable[_Branch]:
    """One for each state that the episodes reached."""
    states: dict[Transcript, _Branch] = {}
    for record in records:
        episode = episode_of(record)
        for index, turn in enumerate(episode.turns):
            state = shown(episode, None, index)
            _, returns, invalid = states.setdefault(state, (shown(episode, history, index), defaultdict(list), set()))
            returns[turn.reply.text].append(record["reward"])
            if not turn.valid:
                invalid.add(turn.reply.text)
    return states.values()


def write_pairs(pairs: Iterable[Row], path: Path) -> int:
    """Writes JSON lines as they come, so a late failure loses none. With no pairs, `path` is left as it was."""
    rest = iter(pairs)
    first = next(rest, None)
    if first is None:
        return 0
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("w", encoding="utf-8", buffering=1)
    except OSError as error:
        raise BadInput(f"Cannot write {path}: {error.strerror}. Choose another output file.") from None
    written = 0
    with file:
        try:
            for pair in chain([first], rest):
                file.write(json.dumps(pair) + "\n")
                written += 1
        except GymdeckError as error:
            raise type(error)(f"{error}\nThe {written} pairs collected until then are in {path}.") from error
    return written

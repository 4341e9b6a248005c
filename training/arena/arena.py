"""Plays any agent's episodes by a run's limits, on all of its ranks, and within its budget."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial

from envs.core import Agent, Environment, Episode, Problem, Reply
from envs.errors import CallFailed, OutOfBudget
from envs.user.time_limit import interruptible
from training import rollout
from training.arena.budget import Allowance, Budget, OutOfTime
from training.config import RunConfig
from training.policy.agent import ModelAgent
from training.workers.ranks import Ranks

Entry = tuple[Problem, int]
"""A problem, and the key of the agent's random draws in one episode of it."""
_Progress = Callable[[int], None] | None

_TOKENS_A_PROBLEM = 40
"""Each open problem takes this much of the token budget. The sampler's cache holds several times that."""
_BATCH = 32
_TURNS_A_BATCH = 4000
_OVERRUN = 2.0
"""Episodes under way are abandoned once they have taken this many times their allowance."""


@dataclass(frozen=True)
class Arena:
    env: Environment
    config: RunConfig
    ranks: Ranks
    budget: Budget
    raise_if_stopped: Callable[[], None]
    notice: Callable[[str, str], None]
    _deadlines: list[tuple[Allowance, float]] = field(default_factory=list)

    def check(self) -> None:
        """Raises if the run was asked to stop, or if work under `within` has gone on for too long."""
        self.raise_if_stopped()
        if any(self.budget.cuts(part) or part.used > most for part, most in self._deadlines):
            raise OutOfTime("The time or the requests for this phase ran out.")

    @contextmanager
    def within(self, allowance: Allowance, overrun: float = _OVERRUN) -> Iterator[None]:
        """Inside, playing raises OutOfTime once `overrun` times the allowance is used, or the whole budget is."""
        self._deadlines.append((allowance, overrun))
        try:
            yield
        finally:
            self._deadlines.pop()

    def play(
        self, agent: Agent, entries: Sequence[Entry], progress: _Progress = None, max_turns: int | None = None
    ) -> list[Episode]:
        """Plays on this rank alone. `progress` is told about how many episodes all ranks have finished."""
        finished = itertools.count(self.ranks.count, self.ranks.count)

        def on_turn(episode: Episode) -> None:
            if progress and episode.end:
                progress(next(finished))

        def on_failure(failure: CallFailed) -> None:
            remark = "The environment failed during an episode, which was played again or left unscored."
            self.notice("environment_failed", f"{remark} {failure}")

        # With no history, a problem holds nothing in the cache from one turn to the next.
        needs_cache = isinstance(agent, ModelAgent) and self.config.history != 0
        with interruptible(self.check), _as_out_of_time():
            return rollout.play(
                self.env,
                agent,
                entries,
                max_turns=max_turns or self.config.max_turns,
                max_observation_chars=self.config.max_observation_chars,
                on_turn=on_turn,
                on_failure=on_failure,
                interrupt=self.check,
                wave=max(2, self.config.token_budget // _TOKENS_A_PROBLEM) if needs_cache else len(entries),
            )

    def play_shared(self, agent: Agent, entries: Sequence[Entry], progress: _Progress = None) -> list[Episode]:
        """Shares the entries out between the ranks. Each rank gets all the episodes, without their tokens."""
        return self.ranks.map(lambda share: list(map(without_tokens, self.play(agent, share, progress))), entries)

    def play_while_affordable(
        self, agent: Agent, entries: Sequence[Entry], allowance: Allowance, first: int, progress: _Progress = None
    ) -> Iterator[list[Episode]]:
        """The entries in order, a batch at a time, for as long as the allowance lasts.

        The first batch has `first` episodes, and the others are sized by the pace so far. A batch that has to be
        abandoned is dropped whole, since the episodes that did finish would be the short ones.
        """
        done = turns = 0
        size = self.budget.decide(f"first batch of {allowance.name}", lambda: first) if allowance.limited else _BATCH
        began = used = allowance.reading(f"from {entries[0][1]}") if entries else 0.0
        with suppress(OutOfTime):
            while size > 0 and done < len(entries):
                told = progress and partial(_offset, progress, done)
                # A test that is assured of its time is never left with nothing.
                with self.within(allowance, math.inf if allowance.assured and not done else _OVERRUN):
                    batch = self.play_shared(agent, entries[done : done + size], told)
                yield batch
                done, turns = done + len(batch), turns + sum(len(episode.turns) for episode in batch)
                if allowance.limited:
                    before, used = used, allowance.reading(f"after {entries[done - 1][1]}")
                    # Small batches are slower than large ones, so the latest pace counts where it is the better.
                    pace = max(min((used - before) / len(batch), (used - began) / done), 1e-9)
                    size = min(int((1 - used) / pace), 6 * done, max(1, _TURNS_A_BATCH * done // max(turns, done)))
                    size = size if size > done // 16 or size >= _BATCH else 0


@contextmanager
def _as_out_of_time() -> Iterator[None]:
    """A judge or a teacher that has used up its calls ends a phase as the clock does."""
    try:
        yield
    except OutOfBudget as error:
        raise OutOfTime(str(error)) from None


def _offset(progress: Callable[[int], None], earlier: int, count: int) -> None:
    progress(earlier + count)


def without_tokens(episode: Episode) -> Episode:
    turns = [replace(turn, reply=Reply(turn.reply.text, turn.reply.cut_off)) for turn in episode.turns]
    return replace(episode, turns=turns)

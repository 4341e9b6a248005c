import itertools
import threading

import pytest

from envs.core import End, Environment, Reply, Session, Step, key_of
from envs.errors import CallFailed, CallTimedOut, Outage, ServerError
from tests.training.parts import AnyText
from training.rollout import Patience, play

QUICK = Patience(first_wait=0.001, longest_wait=0.002, give_up_after=0.02)


class Counting(Environment):
    """Three turns, each paying the number said. `fault` may raise before any call, or add to an observation."""

    name, instructions, action_format, max_turns = "counting", "", AnyText(), 3

    def __init__(self, fault=lambda call, seed, turn: "", **attributes):
        super().__init__()
        vars(self).update(attributes)
        self.fault, self.live, self.most = fault, set(), 0

    def open(self, problem):
        self.fault("open", problem.seed, 0)
        session = Count(self, problem.seed)
        self.live.add(session)
        self.most = max(self.most, len(self.live))
        return session


class Count(Session):
    def __init__(self, env, seed):
        self.env, self.seed, self.turn, self.start = env, seed, 0, Step(f"start {seed}")

    def step(self, action):
        self.turn += 1
        return Step(f"saw {action}{self.env.fault('step', self.seed, self.turn) or ''}", float(action))

    def close(self):
        self.env.live.discard(self)


class Keyed:
    def __init__(self):
        self.batches = []

    def reply(self, episodes):
        self.batches.append(len(episodes))
        return [Reply(str(key_of(episode.key, episode.transcript) % 2 + 1)) for episode in episodes]


def records(env, agent=None, groups=2, **settings):
    entries = [(env.problem(seed), key_of(seed, member)) for seed in range(groups) for member in range(8)]
    try:
        return [episode.record() for episode in play(env, agent or Keyed(), entries, patience=QUICK, **settings)]
    finally:
        assert not env.live


def test_episodes_are_answered_as_one_batch_a_turn():
    agent = Keyed()
    assert {record["end"] for record in records(Counting(), agent)} == {End.OUT_OF_TURNS}
    assert agent.batches == [16, 16, 16]


def test_only_a_wave_of_problems_is_open_at_once():
    env = Counting()
    assert records(env, groups=5, wave=2) == records(Counting(), groups=5)
    assert env.most == 16


def test_one_session_is_played_one_episode_at_a_time_and_generation_stays_batched():
    env, agent = Counting(sessions=1), Keyed()
    assert records(env, agent) == records(Counting())
    assert (env.most, agent.batches[0], sum(agent.batches)) == (1, 8, 48)
    assert len(agent.batches) <= 14


def test_a_reply_prepared_for_an_observation_that_did_not_come_is_dropped():
    calls = iter(range(10**6))
    env = Counting(lambda *call: f" at {next(calls)}", sessions=1)
    entries = [(env.problem(0), key) for key in range(8)]
    for episode in play(env, Keyed(), entries):
        seen = episode.transcript
        for turn, reply in enumerate(seen.replies):
            so_far = type(seen)(seen.observations[: turn + 1], seen.replies[:turn])
            assert reply == str(key_of(episode.key, so_far) % 2 + 1)


def test_calls_to_a_server_overlap():
    together = threading.Barrier(16, timeout=30)
    assert records(Counting(lambda *call: together.wait() and "", remote=True)) == records(Counting())


def failing(when, error=Outage):
    calls = []

    def fault(*call):
        calls.append(call)
        if when(len(calls), *call):
            raise error("The server is away.")

    return fault


@pytest.mark.parametrize("sessions", [None, 1])
@pytest.mark.parametrize("lost", [{3}, {20, 21, 22}, set(range(7, 12))], ids=str)
def test_a_passing_outage_changes_no_episode(sessions, lost):
    env = Counting(failing(lambda count, *call: count in lost), sessions=sessions)
    assert records(env) == records(Counting())


@pytest.mark.parametrize("sessions", [None, 1])
@pytest.mark.parametrize("where", ["open", "step"])
def test_a_problem_that_always_fails_is_left_unscored_and_its_siblings_are_not(sessions, where):
    env = Counting(failing(lambda count, call, seed, turn: call == where and seed == 1), sessions=sessions)
    found = records(env)
    assert found[:8] == records(Counting())[:8]
    assert {(at["end"], at["reward"], at["fixed"]) for at in found[8:]} == {(End.UNSCORED, None, None)}


@pytest.mark.parametrize("sessions", [None, 1])
def test_a_lasting_outage_is_an_error_and_not_a_reward(sessions):
    with pytest.raises(Outage, match="has failed for"):
        records(Counting(failing(lambda count, *call: count > 20), sessions=sessions))


def test_an_error_that_cannot_pass_is_raised_at_once_with_every_session_closed():
    with pytest.raises(ServerError):
        records(Counting(failing(lambda count, *call: count == 20, ServerError), remote=True))


class Ones:
    def __init__(self, text="1", turns=99):
        self.text, self.turns = text, turns

    def reply(self, episodes):
        return [Reply(self.text) if len(episode.turns) < self.turns else None for episode in episodes]


def test_leaving_early_for_want_of_context_never_pays():
    env = Counting()
    for text, early, whole in (("-1", -3, -3), ("1", 1, 3)):
        played = [play(env, Ones(text, turns), [(env.problem(0), 0)])[0] for turns in (1, 99)]
        assert [(episode.end, episode.reward) for episode in played] == [
            (End.OUT_OF_CONTEXT, early),
            (End.OUT_OF_TURNS, whole),
        ]


def test_an_episode_in_which_the_users_code_fails_is_played_again_unless_failures_are_frequent():
    def failing(every, error=CallFailed):
        calls = itertools.count(1)

        def fault(call, seed, turn):
            if next(calls) % every == 0:
                raise error("It broke.")

        return Counting(fault)

    env, told = failing(50), []
    entries = [(env.problem(seed), 0) for seed in range(40)]
    assert [episode.reward for episode in play(env, Ones(), entries, on_failure=told.append)] == [3] * 40
    assert len(told) == 3 and not env.live
    for env in (failing(5), failing(1, CallTimedOut)):
        with pytest.raises(CallFailed, match="It broke"):
            play(env, Ones(), entries)
        assert not env.live


@pytest.mark.parametrize(("error", "calls"), [(CallTimedOut, 1), (CallFailed, 24)])
def test_a_reply_that_its_step_cannot_finish_costs_its_own_episodes_alone(error, calls, monkeypatch):
    met, step = [], Count.step

    def fussy(session, action):
        if action == "13":
            met.append(action)
            raise error("It broke.")
        return step(session, action)

    class Unlucky:
        def reply(self, episodes):
            return [Reply("13" if episode.problem.seed == 1 and episode.turns else "1") for episode in episodes]

    monkeypatch.setattr(Count, "step", fussy)
    found = records(Counting(), Unlucky())
    assert [record["reward"] for record in found] == [3] * 8 + [None] * 8
    assert (len(met), found[-1]["reason"]) == (calls, "It broke.")

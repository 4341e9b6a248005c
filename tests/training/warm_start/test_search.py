import json
from functools import partial
from types import SimpleNamespace

import pytest

from envs.core import key_of
from tests.training.toys import Corridor, NumberedWager, Toy, Wager, choice
from training.policy.fields import list_actions
from training.rollout import play
from training.warm_start.search.search import Search, _rewards_in_common


def searched(env, rounds, tries=1, history=0):
    search = Search(env, list_actions(env.action_format, None), partial(play, env), 0, history)
    for number in range(rounds):
        search.explore([env.problem(64 * number + seed) for seed in range(64)], tries)
    fresh = [(env.problem(10**6 + seed), key_of(seed)) for seed in range(100)]
    policy = search.policy(lambda agent: play(env, agent, fresh))
    lessons = {
        " ".join(state): {json.loads(reply)["move"]: chance for reply, chance in moves}
        for state, moves in search.lessons(policy)
    }
    return search, policy, lessons


def test_a_distant_reward_is_found_with_legal_moves_only_and_the_search_then_ends():
    search, policy, lessons = searched(Corridor(), 4)
    assert lessons == {f"place: {place}, goal: 6": {"right": 1.0} for place in range(6)}
    assert search.settled and policy.regression is None


def test_luck_is_not_rewarded():
    search, _, lessons = searched(Wager(), 12)
    assert lessons == {"odds: good good good good": {"bet": 1.0}, "odds: poor poor poor poor": {"pass": 1.0}}
    assert not search.settled


@pytest.mark.slow
def test_values_are_pooled_over_similar_observations_where_none_comes_twice():
    _, policy, lessons = searched(NumberedWager(), 10)
    right = [moves == {"bet" if "good" in state else "pass": 1.0} for state, moves in lessons.items()]
    assert policy.regression and len(right) > 1000 and sum(right) > 0.97 * len(right)


class Lender(Toy):
    """Every loan earns 1 at once. One to a gambler costs 2 two turns later, which no observation shows."""

    action_format, max_turns = choice("lend", "refuse"), 8

    def begin(self, rng):
        return {"client": rng.choice(["farmer", "gambler"]), "due": [0, 0]}

    def show(self, state):
        return f"A {state['client']} wants a loan."

    def act(self, state, action, rng):
        lends = action["move"] == "lend"
        state["due"].append(2 * (lends and state["client"] == "gambler"))
        state["client"] = rng.choice(["farmer", "gambler"])
        return float(lends - state["due"].pop(0)), False


@pytest.mark.slow
def test_a_cost_that_falls_due_later_is_laid_on_the_action_that_caused_it():
    lessons = searched(Lender(), 10)[2]
    assert lessons == {"A farmer wants a loan.": {"lend": 1.0}, "A gambler wants a loan.": {"refuse": 1.0}}


def test_an_unscored_episode_counts_for_no_rival():
    played = [[SimpleNamespace(reward=reward) for reward in own] for own in ([-5, None, -7], [-4, -9, -6])]
    assert _rewards_in_common(played) == [[-5, -7], [-4, -6]]


class Password(Toy):
    """The word is shown once, and is asked for after a pause."""

    action_format, max_turns = choice("red", "blue"), 2

    def begin(self, rng):
        return {"word": rng.choice(["red", "blue"]), "turn": 0}

    def show(self, state):
        return "Which?" if state["turn"] else f"Remember {state['word']}."

    def act(self, state, action, rng):
        state["turn"] += 1
        return float(state["turn"] == 2 and action["move"] == state["word"]), state["turn"] == 2


def test_with_a_history_a_state_is_all_that_the_model_is_shown():
    lessons = searched(Password(), 3, history=5)[2]
    assert lessons == {
        f'Remember {word}. {{"move": "{first}"}} Which?': {word: 1.0}
        for word in ("red", "blue")
        for first in ("red", "blue")
    }


class RunningScore(Corridor):
    """Pays the place reached so far. Summed, that would pay for dawdling near the goal."""

    returns, max_turns = "last", 30

    def act(self, state, action, rng):
        _, done = super().act(state, action, rng)
        return state["place"], done


def test_a_running_score_is_not_summed():
    assert searched(RunningScore(), 4)[2]["place: 5, goal: 6"] == {"right": 1.0}


class Riddle(Toy):
    """One turn, and an answer that no pattern in the observation gives away."""

    action_format, max_turns = choice("a", "b", "c"), 1

    def begin(self, rng):
        return rng.randrange(10**9)

    def show(self, state):
        return str(state)

    def act(self, state, action, rng):
        return float(action["move"] == "abc"[state % 3]), True


def test_with_one_turn_every_action_is_tried_on_each_problem():
    _, _, lessons = searched(Riddle(), 2, tries=3)
    assert len(lessons) == 128 and all(moves == {"abc"[int(state) % 3]: 1.0} for state, moves in lessons.items())


@pytest.mark.parametrize(
    ("field", "fixed", "count"),
    [
        ({"type": "boolean"}, None, 4),
        ({"type": "integer", "minimum": 1, "maximum": 5}, None, 10),
        ({"anyOf": [{"enum": [1, 2]}, {"type": "null"}]}, None, 6),
        ({"type": "number", "minimum": 0, "maximum": 1}, None, 6),
        ({"type": "integer", "minimum": 0, "maximum": 1000}, None, None),
        ({"type": "string"}, None, None),
        ({"type": "string"}, {"other": "ok"}, 2),
    ],
)
def test_actions_are_listed_where_every_field_has_few_values(field, fixed, count):
    actions = list_actions(choice("a", "b", other=field), fixed)
    assert (actions and len(actions)) == count

"""The agent sees what the server says back to it, and neither the answer nor bookkeeping."""

import random
import time
import uuid

import pytest

from envs.errors import BadInput
from tests.envs.remote.servers import attach, closed, game_server, play, row, start_of

A, B = {"move": "a"}, {"move": "b"}


def labelling(shown):
    def start(arguments):
        label = random.Random(seed := arguments.get("seed", 0)).choice("abc")
        return {"label": label, "shown": shown(f"Mail number {seed} has come", label)}

    return game_server(
        start, lambda state, action: {"reward": 1 if action["move"] == state["label"] else 0.05, "done": True}
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["true_label", "groundTruth", "expected_move", "label", "verdict"])
def test_a_nested_answer_is_hidden_and_reported(name):
    with labelling(lambda text, label: {"mail": {"text": text, name: label}}) as server:
        env = attach(server.url)
        assert (start_of(env, 3), env.answer_fields) == ('mail: {"text":"Mail number 3 has come"}', (f"mail.{name}",))
    assert f"`mail.{name}` (an answer)" in row(env, "hidden")[0]


@pytest.mark.parametrize(
    "shown",
    [
        lambda text, label: {"mail": {"text": text, "label": "abc"[len(text) % 3]}},
        lambda text, label: {"order": {"text": "Press the key that is named here", "name": label}},
        lambda text, label: {"text": text, "target": label},
    ],
    ids=["a label that is not the answer", "the question itself", "a goal"],
)
def test_a_field_that_only_looks_like_an_answer_stays(shown):
    with labelling(shown) as server:
        env = attach(server.url)
        assert (env.answer_fields, start_of(env, 3).count(":") >= 2) == ((), True)


@pytest.mark.slow
def test_the_user_can_show_a_hidden_field_and_is_told_of_a_name_that_matches_nothing():
    with labelling(lambda text, label: {"text": text, "true_label": label}) as server:
        assert "true_label: " in start_of(attach(server.url, shown_fields="true_label"), 3)
        for option in ("hidden_fields", "shown_fields", "success_field"):
            with pytest.raises(BadInput, match=rf"`{option}` matches nothing.*Did you mean 'observation.text'"):
                attach(server.url, **{option: "observation.txt"})
        assert row(attach(server.url, success_field="info.won?"), "success") == ("`info.won?`", "given")


def test_results_and_errors_in_info_are_shown_and_answers_there_are_not():
    def step(state, action):
        info = {"expected_rows": [[state["secret"]]], "result": f"is {state['secret']}", "graded_by": "v2", "points": 3}
        info |= {"found": [["ann", action["move"]]]} if action == A else {"db_error": "no such table"}
        return {
            "observation": {"table": "users"},
            "reward": 0,
            "done": state["turn"] == 3,
            "info": info | {"solved": False},
        }

    with game_server(lambda arguments: {"secret": arguments.get("seed"), "shown": {"table": "users"}}, step) as server:
        env = attach(server.url)
        seen = play(env, A, B).transcript.observations
    assert seen == ("users", 'table: users\nfound: [["ann","a"]]', "table: users\ndb_error: no such table")
    assert row(env, "success") == ("`info.solved`", "stated")
    assert "`info.expected_rows`" in row(env, "hidden")[0].partition("also shown")[0]


def test_equal_states_look_equal_and_a_history_is_not_repeated():
    def look(state):
        noise = {"updated": time.time(), "trace_id": uuid.uuid4().hex} if state["turn"] else {}
        counts = {"step_count": state["turn"], "total_reward_so_far": state["earned"], "moves_left": 6 - state["turn"]}
        return {"x": state["x"], "history": state["log"]} | counts | noise

    def step(state, action):
        state["x"] += {"a": 1, "b": -1, "c": 0}[action["move"]]
        state["earned"] -= 1
        state["log"] = [*state["log"], f"You chose to play the move {action['move']}."]
        return {"observation": look(state), "reward": -1, "done": state["turn"] == 6}

    first = {"x": 0, "earned": 0, "log": [], "turn": 0}
    with game_server(lambda arguments: first | {"shown": look(first)}, step) as server:
        last = play(attach(server.url), A, B).last.observation
    assert last == 'x: 0\nmoves_left: 4\nhistory (new): ["You chose to play the move b."]'


def test_a_long_field_that_often_changes_is_shown_when_it_repeats_and_a_standing_one_is_not():
    def look(number):
        ticket = f"Ticket {number} says that the printer on the third floor is jammed again."
        return {"rules": "Answer every ticket within the hour, and never close one twice.", "ticket": ticket}

    def step(state, action):
        state["number"] += action != A
        return {"observation": look(state["number"]), "reward": 0, "done": state["turn"] == 6}

    with game_server(lambda arguments: {"number": 0, "shown": look(0)}, step) as server:
        seen = play(attach(server.url), A, B, A).transcript.observations
    assert seen[1:] == tuple(f"ticket: {look(number)['ticket']}" for number in (0, 1, 1))


def test_the_prompt_has_what_the_server_says_of_its_fields_or_is_known_to_say_nothing():
    described = {
        "type": "integer",
        "description": "How much to bid.\nA bid above the item's worth loses the difference.",
    }
    with game_server(
        lambda arguments: {"shown": {"worth": 3}}, lambda *_: {"done": True}, closed(bid=described)
    ) as server:
        server.routes["/schema"]["observation"] = closed(worth={"type": "integer", "description": "In coins."})
        bare = attach(server.url)
        server.routes["/metadata"] = {"description": "Win each auction at a profit."}
        told = attach(server.url)
    assert (bare.has_instructions, told.has_instructions) == (False, True)
    assert "You will see:\nworth: In coins." in bare.prompt
    assert told.prompt == (
        'Win each auction at a profit.\nReply with one JSON object: {"bid": integer}\n'
        "bid: How much to bid. A bid above the item's worth loses the difference."
    )

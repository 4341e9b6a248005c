import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envs.errors import ServerError
from envs.remote.dialects.replies import Reading, complaint
from envs.remote.task_list import read_task_list
from envs.remote.view import View
from tests.envs.remote.documents import documents


@pytest.mark.parametrize(
    ("reward", "value", "parts"),
    [
        (0.25, 0.25, {}),
        (True, 1.0, {}),
        (None, 0.0, {}),
        ("-0.5", -0.5, {}),
        ({"value": 0.5, "breakdown": {"a": 0.75, "b": -0.25}, "success": True}, 0.5, {"a": 0.75, "b": -0.25}),
        ({"value": 0.5, "breakdown": {"a": 9}}, 0.5, {}),
        ({"score": 0.75, "feedback": "fine"}, 0.75, {}),
        ({"total_score": 0.5, "breakdown": {"budget": 600}}, 0.5, {}),
        ({"overall": 0.5, "speed": 0.25, "care": 0.25}, 0.5, {"speed": 0.25, "care": 0.25}),
        ({"step_reward": 0.25, "cumulative_reward": 3, "score": 3}, 0.25, {}),
        ({"speed": 0.5, "care": 0.25, "done": True, "cumulative": 7}, 0.75, {"speed": 0.5, "care": 0.25}),
        ({"components": {"a": 1, "b": 2}}, 3.0, {"a": 1.0, "b": 2.0}),
    ],
)
def test_every_form_of_reward_gives_this_steps_figure(reward, value, parts):
    reading = Reading({"observation": "x", "reward": reward})
    assert (reading.reward, reading.parts) == (value, parts)


@pytest.mark.parametrize("reward", [math.nan, math.inf, "NaN", 10**400, 1e300, "good", {"a": math.nan}, {"note": "x"}])
def test_a_reward_that_is_no_usable_number_is_refused(reward):
    with pytest.raises(ServerError, match="reward"):
        _ = Reading({"observation": "x", "reward": reward}).reward


@pytest.mark.parametrize(
    ("reply", "fixed"),
    [
        ({"metadata": {"fixed": True}}, True),
        ({"reward": {"value": 1, "success": False}}, False),
        ({"info": {"solved": True}}, True),
        ({"info": {"success": True}}, True),
        ({"observation": {"metadata": {"status": "win"}}, "done": True}, True),
        ({"observation": {"status": "failed"}, "done": True}, False),
        ({"observation": {"status": "playing"}}, False),
        ({"reward": 1.0, "done": True}, None),
        ({"success": True, "status": "success", "done": True}, None),
        ({"observation": {"success": True, "status": "success"}}, None),
        ({"metadata": {"fixed": False, "fixed_known": False}}, None),
    ],
)
def test_success_is_the_servers_verdict_and_never_a_guess(reply, fixed):
    assert Reading({"observation": "x"} | reply).success() is fixed


def test_a_named_success_field_wins():
    reading = Reading({"observation": {"game": {"phase": "Mate", "score": 0.5}}, "info": {"solved": False}})
    assert reading.success("game.phase=mate") is True
    assert reading.success("observation.game.score") is False
    assert reading.success("missing") is None


@pytest.mark.parametrize(
    ("reply", "text"),
    [
        ({"observation": "Hello", "info": {"answer": 4}}, "Hello"),
        ({"state": {"x": 1, "done": False, "note": ""}, "reward": 1}, "x: 1"),
        ({"x": 1, "state": "idle", "session_id": "s", "info": {"answer": 4}}, "x: 1\nstate: idle"),
        ({"observation": {"at": [0, 1], "metadata": {"map": [[1]], "fixed": False}}}, "at: [0,1]\nmap: [[1]]"),
        (
            {"observation": {"q": "2+2?", "correct_answer": 4, "expected_priority": "high", "ground_truth_sql": "x"}},
            "2+2?",
        ),
        ({"observation": {"x": 1}, "instructions": "Go left."}, "instructions: Go left.\nx: 1"),
        ([{"x": 1}, 0.5, False, {"answer": 4}], "x: 1"),
        ({"observation": "half \ud83d"}, "half ?"),
    ],
)
def test_the_agent_sees_the_observation_and_not_the_answer(reply, text):
    assert View().text(Reading(reply)) == text


def test_hidden_fields_go_by_name_or_by_path():
    reading = Reading({"observation": {"a": {"key": 1, "b": 2}, "list": [{"key": 3}], "c": {"b": 4}}})
    assert View(frozenset({"key", "observation.a.b"})).text(reading) == 'list: [{}]\nc: {"b":4}'


def test_long_fields_are_shown_again_only_when_they_change():
    rules = "The rules of this game take up a good many tokens."
    first, second = (Reading({"observation": {"rules": rules, "x": x, "y": 0}}) for x in (1, 2))
    assert View().render(second, View().fields(second), View().fields(first)) == "x: 2\ny: 0"


@pytest.mark.parametrize(
    "listing",
    [
        ["a", "b"],
        {"tasks": [{"id": "a", "name": "First"}, {"task_id": "b"}], "count": 2},
        {"task_ids": ["a", "b"]},
        {"a": {"name": "First"}, "b": "The second"},
        {"tasks": {"a": {}, "b": {}}},
    ],
)
def test_every_form_of_task_list_is_read(listing):
    assert list(read_task_list(listing).tasks) == ["a", "b"]


def test_a_scenario_listed_for_both_splits_is_not_trained_on():
    task_list = read_task_list({"all": ["a", "b"], "train": ["a", "b"], "val": ["b"]})
    assert task_list.splits == {"train": ("a",), "validation": ("b",), "test": ("b",)}


WORDS = "observation state reward done info metadata value parts fixed status output episode_id measures detail loc"


@settings(derandomize=True, deadline=None, max_examples=200)
@given(documents(WORDS))
def test_any_reply_is_read_or_refused(reply):
    reading = Reading(reply)
    View().render(reading, *2 * [View().fields(reading)]).encode()
    complaint(reply).encode()
    assert reading.success() in (True, False, None)
    assert isinstance(reading.done, bool)
    try:
        assert math.isfinite(reading.reward + sum(reading.parts.values()) + sum(reading.measures.values()))
    except ServerError as refused:
        assert "reward" in str(refused)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(documents("tasks all train val test levels splits id name difficulty description 0 1") | st.none())
def test_any_task_list_names_only_tasks_that_it_has(listing):
    task_list = read_task_list(listing)
    for level in task_list.level_numbers():
        assert set(task_list.tasks_in("train", level)) <= set(task_list.tasks or ["default"])


@pytest.mark.parametrize(("load", "text"), [(0.5, "load: 0.5"), (0.7, "load: 0.5\nlatency: 1.5")])
def test_a_latency_is_noise_only_where_nothing_else_moves(load, text):
    first, second = (Reading({"observation": {"load": a, "latency": b}}) for a, b in ((0.5, 1.5), (load, 2.5)))
    assert View().ignoring_noise(first, second, set()).text(first) == text


def test_a_reply_in_an_envelope_is_read_from_inside_it():
    reading = Reading({"result": {"observation": {"x": 1}, "reward": 0.5, "done": True}, "state": {"secret": 2}})
    assert (View().text(reading), reading.reward, reading.done) == ("x: 1", 0.5, True)

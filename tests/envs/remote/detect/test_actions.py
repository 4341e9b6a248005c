"""Allowed values and legal moves, wherever the server gives them."""

import pytest

from envs.attempt import play_script
from envs.errors import BadInput
from envs.random_actions import random_script
from tests.envs.remote.servers import attach, closed, game_server, row

WAYS = ["north", "south", "wait"]
TEXT = {"type": "string"}


def randomly(env, count=6):
    script = env.scripts.get("random") or random_script(env.action_format, env.instructions)
    return [play_script(env, env.problem(key), script, key) for key in range(count)]


def walking(refusal, shown="Go.", field="heading", schema=TEXT):
    def step(state, action):
        if action[field] not in WAYS:
            return refusal
        return {"observation": shown, "reward": float(action[field] == "north"), "done": True}

    return game_server(lambda arguments: {"shown": shown}, step, schema and closed(**{field: schema}))


SHRUG = {"observation": "Nothing happens.", "reward": 0, "done": True}
HUH = (400, {"detail": "No."})
LISTINGS = {
    "a docstring": lambda: walking(
        SHRUG, schema=TEXT | {"description": "One of:\n  - north: up\n  - south: down\n  - wait"}
    ),
    "loose prose": lambda: walking(HUH, schema=TEXT | {"description": "Say north, south or wait to get about"}),
    "the observation": lambda: walking(SHRUG, {"room": 1, "availableActions": WAYS}),
    "its text": lambda: walking(HUH, "A hall.\nValid moves: north, south, wait"),
    "a plain list": lambda: walking(HUH, {"bag": ["rope", "lamp"], "exits": WAYS}),
    "a refusal": lambda: walking((400, {"detail": f"Bad heading, sorry. Expected {WAYS}"})),
    "an ordinary reply": lambda: walking({"reward": 0, "info": {"error": "Unknown move. Try north | south | wait"}}),
}


@pytest.mark.slow
@pytest.mark.parametrize("place", LISTINGS)
def test_listed_values_become_an_enum_that_the_prompt_shows(place):
    with LISTINGS[place]() as server:
        env = attach(server.url)
        assert env.action_format.schema == closed(heading={"enum": WAYS}) | {"additionalProperties": False}
        assert '{"heading": "north"|"south"|"wait"}' in env.prompt
        assert {episode.reward for episode in randomly(env, 12)} == {0, 1}


@pytest.mark.parametrize("shown", [{"available_commands": ["ls", "cat"]}, {"available_commands": ["cat <file>", "ls"]}])
def test_a_list_of_commands_that_take_arguments_leaves_the_text_free(shown):
    def step(state, action):
        known = action["command"].split()[0] in ("ls", "cat")
        return {"reward": 0, "done": True} if known else (400, {"detail": "Unknown command. Available: ls, cat"})

    with game_server(lambda arguments: {"shown": shown}, step, closed(command=TEXT)) as server:
        env = attach(server.url, max_turns=2)
        assert (env.action_format.schema, randomly(env, 1)[0].start.legal) == (None, {})


def test_a_refusal_gives_the_range_of_a_number():
    def step(state, action):
        return {"reward": 1, "done": True} if 0 <= action["n"] <= 6 else (400, {"detail": "n must be between 0 and 6"})

    with game_server(lambda arguments: {}, step, closed(n={"type": "integer"})) as server:
        assert attach(server.url).prompt.endswith('{"n": integer 0 to 6}')


FORMS = {
    "legal_actions": lambda free: free,
    "validMoves": lambda free: [{"slot": slot} for slot in free],
    "action_mask": lambda free: [int(slot in free) for slot in range(5)],
    "open": lambda free: free,
}


def filling(name, form, enforced=True):
    """Each of five slots can be filled once."""

    def step(state, action):
        if action["slot"] not in state["free"] and enforced:
            return {"observation": {name: form(state["free"]), "error": "Taken."}, "reward": -10, "done": True}
        state["free"] = [slot for slot in state["free"] if slot != action["slot"]]
        return {"observation": {name: form(state["free"])}, "reward": 1, "done": state["turn"] == 3}

    first = {"free": [0, 2, 4], "shown": {name: form([0, 2, 4])}}
    return game_server(lambda arguments: first, step, closed(slot={"enum": [0, 1, 2, 3, 4]}))


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMS)
def test_the_random_agent_keeps_to_the_moves_that_are_legal_now(name):
    with filling(name, FORMS[name]) as server:
        env = attach(server.url)
        episodes = randomly(env)
    assert [episode.reward for episode in episodes] == [3] * 6
    assert episodes[0].start.legal == {"slot": [0, 2, 4]}
    assert len(episodes[0].turns[0].step.legal["slot"]) == 2
    assert f"what `observation.{name}` lists" in row(env, "actions")[0]


@pytest.mark.slow
def test_a_list_that_the_server_does_not_enforce_binds_only_when_the_user_names_it():
    with filling("dirty", list, enforced=False) as server:
        assert randomly(attach(server.url), 1)[0].start.legal == {}
        assert randomly(attach(server.url, legal_field="dirty"), 1)[0].start.legal == {"slot": [0, 2, 4]}
        with pytest.raises(BadInput, match="`legal_field` matches nothing"):
            attach(server.url, legal_field="dirtyy")
    with filling("legal_actions", list, enforced=False) as server:
        assert randomly(attach(server.url, legal_field="none"), 1)[0].start.legal == {}


def test_a_move_that_appears_only_later_is_allowed():
    shown = {"available_actions": WAYS[1:]}
    with walking(HUH, shown) as server:
        env = attach(server.url)
        shown["available_actions"] = WAYS
        assert {episode.reward for episode in randomly(env, 12)} == {0, 1}


def test_an_example_is_in_the_prompt_and_its_value_is_tried():
    with walking(HUH, field="move", schema=None) as server:
        env = attach(server.url, example_action={"move": "north"})
        assert "For example: <move>north</move>" in env.prompt
        assert any(episode.turns[0].step.reward == 1 for episode in randomly(env))
        wrong = attach(server.url, example_action={"move": "left"}, max_turns=2)
    assert "did not take `example_action`" in wrong.caveats[0]


def test_examples_of_each_kind_are_the_only_values_where_the_server_refuses_others():
    with walking(HUH, field="move", schema=None) as server:
        env = attach(server.url, example_action=[{"move": way} for way in WAYS])
        assert env.action_format.schema["properties"]["move"]["enum"] == list(WAYS)
        assert all(turn.valid for episode in randomly(env) for turn in episode.turns)

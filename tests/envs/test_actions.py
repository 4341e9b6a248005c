import json
import pickle
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envs.actions import JsonAction, TaggedText, narrowed
from envs.errors import InvalidAction

seeded = settings(derandomize=True, deadline=None)

BASH = TaggedText("bash", "command")
PLAIN = TaggedText("answer", "answer", plain=True)
ANY = JsonAction({"type": "object"})

_pieces = [*'{}[]":,\\`$ \n1a', "<bash>", "</bash>", "<answer>", "</answer>", "```", '{"a":', '"b"', "NaN", "\\ud800"]
scraps = st.lists(st.sampled_from(_pieces), max_size=14).map("".join)
prose = st.text("abc .,\n", max_size=20)
objects = st.dictionaries(
    st.text(max_size=4),
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | scraps,
        lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
        max_leaves=4,
    ),
    max_size=3,
)
formats = st.sampled_from([BASH, PLAIN, ANY])


@pytest.mark.parametrize(
    "reply",
    [
        "<bash>ls -l</bash>",
        "I will look.\n<BASH>\n$ ls -l\n</BASH> <bash>rm x</bash>",
        "```sh\nls -l\n```",
        "Try `ls -l` first.",
        "So:\n$ ls -l\ntotal 0",
        "<think>Not <bash>rm x</bash>.</think><bash>ls -l</bash>",
    ],
)
def test_a_command_is_found_in_any_usual_wrapping(reply):
    assert BASH.parse(reply) == "ls -l"


@pytest.mark.parametrize(
    "reply", ["", "ls -l", "<bash> </bash>", "<bash>rm -r /var", "```sh\n$ rm -r /var", "<think><bash>ls</bash>"]
)
def test_no_command_is_made_up_or_taken_from_half_a_reply(reply):
    with pytest.raises(InvalidAction):
        BASH.parse(reply)


@pytest.mark.parametrize(
    "reply",
    [
        '{"a": {"b": 1}',
        '{"a": {"b": 1},}',
        "{'a': {}}",
        '{a: {"b": 1}}',
        '{"a": NaN}',
        '{"a": 1e999}',
        '{"a": "\\ud800"}',
        '{"a":' * 5000,
    ],
    ids=lambda reply: reply[:20],
)
def test_neither_broken_json_nor_a_part_of_it_is_an_action(reply):
    with pytest.raises(InvalidAction):
        ANY.parse(reply)


def test_an_action_from_the_wire_may_not_hold_what_json_cannot():
    with pytest.raises(InvalidAction):
        JsonAction({"properties": {"n": {"minimum": 0, "maximum": 1}}}).validate({"n": float("nan")})


def test_a_misfit_names_its_field():
    with pytest.raises(InvalidAction, match="n: 'one' is not of type 'integer'"):
        JsonAction({"properties": {"n": {"type": "integer"}}}).parse('{"n": "one"}')


@pytest.mark.parametrize(
    ("action", "advice"),
    [
        ({"tool": "read"}, "'path' is a required property"),
        ({"tool": "send", "to": 1}, "to: 1 is not of type 'string'"),
        ({"tool": "fly"}, r"tool: 'fly' is not one of \['read', 'send'\]"),
    ],
)
def test_a_misfit_in_a_union_is_judged_by_the_tool_it_names(action, advice):
    def tool(name, field):
        text = {"anyOf": [{"type": "string"}, {"type": "null"}]}
        return {"properties": {"tool": name, field: text}, "required": ["tool", field]}

    union = {"anyOf": [tool({"const": "read"}, "path"), tool({"enum": ["send"]}, "to")]}
    with pytest.raises(InvalidAction, match=advice):
        JsonAction(union).validate(action)


@seeded
@given(formats, scraps | st.text())
def test_any_reply_gives_an_action_or_advice_and_an_action_survives_being_rewritten(action_format, reply):
    action_format.complete(reply)
    try:
        action = action_format.parse(reply)
    except InvalidAction as advice:
        assert str(advice)
        return
    if not isinstance(action, str) or not ("</" in action or action.startswith("$ ")):
        assert action_format.parse(action_format.render(action).encode().decode()) == action


@seeded
@given(objects, prose, prose, st.sampled_from([None, 2]))
def test_an_object_is_found_whole_among_prose(action, before, after, indent):
    reply = f"{before}{json.dumps(action, indent=indent)}{after}"
    assert ANY.complete(reply) and ANY.parse(reply) == action


@seeded
@given(objects, st.data())
def test_no_cut_off_object_is_complete(action, data):
    text = ANY.render(action)
    assert not ANY.complete(text[: data.draw(st.integers(0, len(text) - 1))])


@settings(seeded, max_examples=300)
@given(st.sampled_from([(BASH, "<bash>ls</bash>"), (PLAIN, "<answer>1</answer>"), (ANY, "{}")]), scraps, scraps)
def test_once_a_reply_is_complete_more_text_changes_nothing(case, before, more):
    action_format, action = case

    def outcome(reply):
        with suppress(InvalidAction):
            return action_format.parse(reply)

    if action_format.complete(before + action):
        assert outcome(before + action + more) == outcome(before + action)


def test_a_format_that_has_been_used_can_be_sent_to_another_process():
    ANY.parse("{}")
    assert pickle.loads(pickle.dumps(ANY)).parse('{"a": 1}') == {"a": 1}


@pytest.mark.parametrize("thinking", ["", "<think>Hm.</think>", "Perhaps <bash>ls</bash>, in <bash> tags.</think>"])
def test_an_action_may_quote_the_tag_that_ends_thinking(thinking):
    command, bash = "grep '</think>' log", TaggedText("bash", "command")
    for reply in (bash.render(command), f"```sh\n{command}\n```", f"Run `{command}`."):
        assert bash.parse(thinking + reply) == command
    assert JsonAction({}).parse(f'{thinking}{{"say": "</think> {{}}"}}') == {"say": "</think> {}"}


def test_a_whole_float_reaches_an_integer_field_as_an_int():
    fields = {
        "a": {"type": "integer"},
        "b": {"enum": [1, 2]},
        "c": {"type": "number"},
        "d": {"items": {"$ref": "#/$defs/n"}},
    }
    action_format = JsonAction(
        {"properties": fields, "$defs": {"n": {"anyOf": [{"type": "null"}, {"type": "integer"}]}}}
    )
    action = action_format.parse('{"a": 1e2, "b": 2.0, "c": 1.0, "d": [3.0, null]}')
    assert action_format.render(action) == '{"a": 100, "b": 2, "c": 1.0, "d": [3, null]}'
    with pytest.raises(InvalidAction):
        action_format.parse('{"a": 1.5}')


def test_legal_moves_drop_the_branches_of_a_union_that_they_rule_out():
    def tool(name):
        return {"properties": {"tool": {"const": name}}}

    union = {"anyOf": [tool("a"), tool("b")]}
    assert narrowed(union, {"tool": ["b"]}) == {"anyOf": [{"properties": {"tool": {"enum": ["b"]}}}]}
    assert narrowed(union, {"tool": ["c"]}) == union

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from envs.remote import RemoteOptions
from envs.remote.dialects.prose import possible_values, stated_values
from envs.remote.dialects.schema import simplify

VALUES = ["buy", "sell", "hold_all"]


def kind_in(docstring):
    fields = {"kind": {"type": "string"}, "amount": {"type": "number"}}
    return simplify({"description": docstring, "properties": fields})["properties"]["kind"].get("enum")


@pytest.mark.parametrize(
    "docstring",
    [
        "A trade.\n\nkind: one of 'buy', 'sell',\n      'hold_all'\namount: how much",
        "Attributes:\n    kind (str): What to do. Must be one of\n        buy, sell or hold_all.\n    amount: x",
        "A trade.\n\nValid actions:\n  - buy: Buys some,\n      at the best price.\n  - sell - Sells.\n  - hold_all",
        'kind:\n    "buy"   spend cash\n    "sell"  raise cash\n    "hold_all"  rest\namount: how much',
        "kind: buy (spend cash), sell (raise cash) or hold_all (rest)",
        "Supported kinds:\n1. `buy`\n2. `sell`\n3. `hold_all`",
        "kind: 'buy' | 'sell'\n    | 'hold_all'",
    ],
)
def test_a_docstring_lists_values_over_several_lines(docstring):
    assert kind_in(docstring) == VALUES


@pytest.mark.parametrize(
    "docstring",
    [
        "A trade.\n\nAttributes:\n    kind: What to do.\n    amount: How much.",
        "kind: What to do, e.g. 'buy', 'sell'",
        "Valid actions:\n  - buy <stock>\n  - sell <stock>\n  - hold_all",
        "Used by the server, the client or both.",
        "kind: one of buy, sell, ...",
    ],
)
def test_a_docstring_that_leaves_doubt_gives_no_enum(docstring):
    assert kind_in(docstring) is None


def test_numbered_moves_are_an_enum_and_a_scale_is_not():
    fields = {"action": {"type": "integer", "description": "0 = left\n1 = down\n2 = right"}}
    fields["stars"] = {"type": "integer", "description": "1=poor, 2=fair, and so on up"}
    assert [field.get("enum") for field in simplify({"properties": fields})["properties"].values()] == [[0, 1, 2], None]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(st.from_regex(r"[a-n]{1,6}(_[a-z]{1,3})?", fullmatch=True), min_size=2, max_size=6, unique=True),
    st.sampled_from(["", "'", '"', "`"]),
    st.sampled_from([", ", ",\n    ", " | ", " or "]),
    st.text(max_size=30),
)
def test_any_list_is_read_back_and_any_text_is_safe(values, quote, separator, noise):
    text = "Must be one of: " + separator.join(f"{quote}{value}{quote}" for value in values)
    assert stated_values(text) == possible_values(text)[0] == values
    assert all(len(found) > 1 for found in possible_values(noise + text + noise))


@pytest.mark.parametrize(
    "typed", ["1-3, hard", "[1, 2, 3, 'hard']", " 1..3,hard, ", [1, 2, 3, "hard"], "1 \u2013 3,\u00a0hard"]
)
def test_task_values_are_taken_as_people_type_them(typed):
    assert RemoteOptions(task_values=typed).task_values == (1, 2, 3, "hard")


@pytest.mark.parametrize("typed", ["9-3", "0-999999999"])
def test_a_range_that_cannot_be_meant_is_refused(typed):
    with pytest.raises(ValidationError, match="must run upwards"):
        RemoteOptions(task_values=typed)

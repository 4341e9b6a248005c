import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envs.builtin.debugger.replies import DebugReply, read, write
from envs.errors import InvalidAction

FORMAT = DebugReply()
CODE = "def f(x):\n    return x"


@pytest.mark.parametrize(
    ("reply", "explained"),
    [
        (write("a", "b", "high", CODE), True),
        (f"**Observation:** a\n- HYPOTHESIS: b\nconfidence: 0.8\nAction: propose_fix\n```py\n{CODE}\n```\nBye", True),
        (write("a", "b", "high", CODE).replace("\n", "\r\n"), True),
        (write("a", "", "high", CODE), False),
        (write("a", "b", "banana", CODE), False),
        (f"```\n{CODE}```", False),
        (f"Here it is: ```python\n{CODE}\n```", False),
        (f"```python\nassert f(1) == 1\n```\nfails, so:\n```python\n{CODE}\n```", False),
        ("1. Try\n   ```python\n   def f(x):\n       return x\n   ```", False),
        (f"<think>Action: give up\n```\ndef g(): pass\n```</think>```python\n{CODE}\n```", False),
        (CODE, False),
    ],
)
def test_a_fix_is_found_however_it_is_wrapped(reply, explained):
    move = read(FORMAT.parse(reply))
    assert (move.kind, move.code, move.explained) == ("fix", CODE, explained)


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        ("Action: context", "context"),
        ("ACTION: request_context", "context"),
        ("Action: ask for context", "context"),
        ("**Action**: `give_up`", "give_up"),
        (f"Action: give up\n```\n{CODE}\n```", "give_up"),
        (f"Hypothesis: I should not give up\n```\n{CODE}\n    # Action: give up\n```", "fix"),
    ],
)
def test_the_first_action_counts(reply, kind):
    assert read(reply).kind == kind and FORMAT.complete(reply)


@pytest.mark.parametrize(
    ("reply", "advice"),
    [
        ("", "No function"),
        ("Observation: a\nHypothesis: b\nConfidence: high", "No function"),
        ("```python\nprint('3 passed')\n```", "No function"),
        (f"<think>```python\n{CODE}\n```", "No function"),
        (f"```python\n{CODE}", "not closed"),
        (f"```python\n{CODE}{' + 1' * 3000}\n```", "too long"),
    ],
    ids=range(6),
)
def test_a_reply_without_a_usable_action_gets_advice(reply, advice):
    with pytest.raises(InvalidAction, match=advice):
        FORMAT.parse(reply)


def test_sampling_stops_at_the_closing_fence_and_no_sooner():
    reply = write("a", "`<` should be `>`", "high", CODE)
    assert [end for end in range(len(reply) + 1) if FORMAT.complete(reply[:end])] == [len(reply)]


PIECES = ["```", "```python\n", "\n", "\r\n", "  ", CODE, "def ", "import re", "Action: ", "context", "give up"]
REPLIES = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=12).map("".join)


@settings(derandomize=True, deadline=None, max_examples=400)
@given(REPLIES, REPLIES)
def test_any_reply_is_refused_or_round_trips_and_a_complete_one_is_final(reply, more):
    try:
        action = FORMAT.parse(reply)
    except InvalidAction:
        assert not FORMAT.complete(reply)
        return
    assert FORMAT.parse(FORMAT.render(action)) == action
    assert read(action) == read(reply)
    if FORMAT.complete(reply):
        assert FORMAT.parse(reply + more) == action

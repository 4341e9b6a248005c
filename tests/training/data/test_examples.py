import csv
import json

import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from envs.actions import JsonAction, TaggedText
from envs.core import Transcript
from envs.errors import BadInput
from training.data.chats import chat_rows
from training.data.examples import Example, read_data, source_of

BASH = TaggedText("bash", "command")
ASKED, GOOD, BAD = "Mail bounces.", "<bash>mailq</bash>", "<bash>halt</bash>"


def message(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, arguments, id="1"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


def chat(*turns, prompt=None, context=()):
    return Example(prompt, Transcript((*turns[::2], "")[: len(turns) // 2 + 1], turns[1::2]), frozenset(context))


USER, REPLY, WORSE = message("user", ASKED), message("assistant", GOOD), message("assistant", BAD)
MAILQ = call("bash", {"command": "mailq"})


@pytest.fixture
def saved(tmp_path):
    def save(*rows):
        (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return tmp_path / "a.jsonl"

    return save


@pytest.mark.parametrize(
    "row",
    [
        {"Messages": [USER, REPLY]},
        {"messages": json.dumps([USER, REPLY])},
        {"conversations": [{"from": "human", "value": ASKED}, {"from": "gpt", "value": GOOD}]},
        {"messages": [message("user", [{"type": "text", "text": ASKED}]), message("assistant", [{"text": GOOD}])]},
        {"messages": [USER, message("assistant", None, tool_calls=[MAILQ])]},
        {"messages": [USER, message("assistant", "I will look.", tool_calls=[call("shell", {"command": "mailq"})])]},
        {"messages": [USER, message("assistant", "", function_call={"name": "bash", "arguments": {"cmd": "mailq"}})]},
        {"messages": [USER, message("assistant", [{"type": "tool_use", "name": "bash", "input": {"x": "mailq"}}])]},
        {"conversations": [USER, {"from": "function_call", "value": json.dumps(MAILQ["function"])}]},
        {"instruction": ASKED, "input": "", "output": GOOD, "history": []},
        {"question": ASKED, "answer": GOOD, "system_prompt": ""},
        {"prompt": [USER], "completion": [REPLY], "label": True},
        {"prompt": ASKED, "completion": [USER, REPLY], "label": "mail"},
        {"prompt": ASKED, "chosen": GOOD},
    ],
)
def test_every_published_shape_gives_the_same_example(saved, row):
    data = read_data(saved(row), action_format=BASH)
    assert (data.source, list(data.examples)) == ("sft", [(chat(ASKED, GOOD),)])
    assert source_of(saved(row)) == "sft"


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": ASKED, "chosen": GOOD, "rejected": BAD},
        {"prompt": [USER], "chosen": [REPLY], "rejected": [WORSE]},
        {"chosen": [USER, REPLY], "rejected": [USER, WORSE]},
        {"prompt": ASKED, "chosen": [USER, REPLY], "rejected": [USER, WORSE], "messages": [USER, REPLY]},
        {"conversations": [USER], "chosen": {"from": "gpt", "value": GOOD}, "rejected": {"from": "gpt", "value": BAD}},
        {"input": {"messages": [USER]}, "preferred_output": [REPLY], "non_preferred_output": [WORSE]},
        {"chosen": f"{ASKED} {GOOD}", "rejected": f"{ASKED} {BAD}"},
        {"chosen": f"\n\nHuman: {ASKED}\n\nAssistant: {GOOD}", "rejected": f"\n\nHuman: {ASKED}\n\nAssistant: {BAD}"},
    ],
)
def test_every_published_preference_gives_the_same_pair(saved, row):
    assert source_of(saved(row)) == "dpo"
    assert list(read_data(saved(row)).examples) == [(chat(ASKED, GOOD), chat(ASKED, BAD))]
    assert list(read_data(saved(row), "sft").examples) == [(chat(ASKED, GOOD),)]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"system": "Be brief.", "prompt": ASKED, "completion": GOOD}, chat(ASKED, GOOD, prompt="Be brief.")),
        ({"system": "s", "messages": [message("system", "s"), USER, REPLY]}, chat(ASKED, GOOD, prompt="s")),
        ({"instruction": "Mend it.", "input": ASKED, "output": GOOD}, chat(ASKED, GOOD, prompt="Mend it.")),
        ({"instruction": "b", "output": GOOD, "history": [["a", BAD]]}, chat("a", BAD, "b", GOOD, context=[0])),
        ({"prompt": [USER, WORSE, USER], "completion": GOOD}, chat(ASKED, BAD, ASKED, GOOD, context=[0])),
        ({"messages": [USER, WORSE | {"weight": 0}, USER, REPLY]}, chat(ASKED, BAD, ASKED, GOOD, context=[0])),
        ({"messages": [USER, REPLY, USER, WORSE | {"loss": False}]}, chat(ASKED, GOOD, ASKED, BAD, context=[1])),
        ({"messages": [USER, message("human", "b"), REPLY]}, chat(f"{ASKED}\n\nb", GOOD)),
        ({"question": "6 x 7?", "answer": 42}, chat("6 x 7?", "42")),
        ({"prompt": ASKED, "completion": {"pick": "é"}}, chat(ASKED, '{"pick": "é"}')),
        (
            {"messages": [USER, message("assistant", None, reasoning_content="Hm.", tool_calls=[MAILQ])]},
            chat(ASKED, f"<think>\nHm.\n</think>\n\n{GOOD}"),
        ),
        (
            {
                "messages": [
                    USER,
                    message("assistant", None, tool_calls=[MAILQ, call("bash", {"command": "halt"}, "2")]),
                    message("tool", "halted", tool_call_id="2"),
                    message("tool", {"type": "queue", "size": 3}, tool_call_id="1"),
                ]
            },
            chat(ASKED, GOOD, '{"type": "queue", "size": 3}', BAD, "halted"),
        ),
    ],
)
def test_prompts_masks_thoughts_and_tool_results_keep_their_meaning(saved, row, expected):
    assert list(read_data(saved(row), action_format=BASH).examples) == [(expected,)]


def tool(name, **fields):
    properties = {"tool": {"const": name}, **fields}
    return {"type": "object", "properties": properties, "required": list(properties)}


@pytest.mark.parametrize(
    ("schema", "action"),
    [
        ({"properties": {"n": {"type": "integer"}}}, {"n": 2}),
        ({"anyOf": [tool("drop", n={}), tool("add", n={})]}, {"tool": "add", "n": 2}),
        (tool("add", arguments={"type": "object"}), {"tool": "add", "arguments": {"n": 2}}),
        ({"anyOf": [tool("drop", n={})]}, None),
        ({"properties": {"other": {}}}, None),
    ],
)
def test_a_tool_call_becomes_a_json_action_or_its_row_is_left_out(saved, schema, action):
    file = saved({"messages": [USER, message("assistant", None, tool_calls=[call("add", {"n": 2})])]})
    if action is None:
        with pytest.raises(BadInput, match="not an action of this environment"):
            read_data(file, action_format=JsonAction(schema))
    else:
        assert list(read_data(file, action_format=JsonAction(schema)).examples) == [(chat(ASKED, json.dumps(action)),)]


def test_rows_with_nothing_to_teach_are_counted_and_a_file_of_them_is_refused(saved):
    useless = [
        {"prompt": ASKED, "completion": BAD, "label": False},
        {"prompt": ASKED, "completion": BAD, "label": "FALSE"},
        {"prompt": ASKED, "completion": " "},
        {"messages": [USER, message("assistant", "")]},
        {"messages": [USER, WORSE | {"weight": "N/A"}]},
        {"messages": [USER, message("assistant", None, tool_calls=[call("weather", {"city": "Oslo"})])]},
        {"messages": [message("user", [{"type": "image_url", "image_url": {"url": "x"}}]), REPLY]},
    ]
    rows = [{"prompt": "a" * size, "completion": GOOD} for size in (1, 2, 3, 90)]
    data = read_data(saved(*useless, *rows), action_format=BASH)
    assert data.summary().startswith("11 rows: 4 used, 7 skipped (2 labelled false; 1 with an empty field; ")

    def fits(example):
        return len(example.transcript.observations[0]) < 9

    assert list(data.fitting(fits).examples) == data.examples[:3]
    assert "3 used, 8 skipped" in data.fitting(fits).summary() and "1 too long" in data.fitting(fits).summary()
    assert (data.fitting(fits, most=2).used, data.fitting(fits, most=2).rows) == (2, 11)
    with pytest.raises(BadInput, match=r"no row to learn from.*4 too long.*Raise max_context"):
        data.fitting(lambda example: False)
    with pytest.raises(BadInput, match=r"no row to learn from.*line 1"):
        read_data(saved(*useless), action_format=BASH)


@pytest.mark.parametrize(
    ("row", "source", "words"),
    [
        ({"prompt": "p", "chosen": "c"}, "dpo", '"rejected" is missing'),
        ({"text": "p"}, "sft", '"completion" is missing among text'),
        ({"completion": "c"}, "sft", '"prompt" is missing'),
        ({"messages": [message("narrator", "x")]}, "sft", "a message.*not 'narrator'"),
        ({"messages": '[{"role": "user"'}, "sft", '"messages" is not a list'),
    ],
)
def test_a_malformed_row_refuses_the_file_with_its_line(saved, row, source, words):
    with pytest.raises(BadInput, match=f"line 2: {words}"):
        read_data(saved({"prompt": "p", "chosen": "c", "rejected": "r"}, row), source)


def test_any_row_is_read_or_refused_in_words(saved):
    scalars = st.sampled_from(
        [None, 0, 7, True, "", "x", "[", "\n\nHuman: x", {}, {"type": "tool_result"}, [[]], ["x"]]
    )
    roles = st.sampled_from(["system", "user", "user", "assistant", "assistant", "tool", "function_call", "other"])
    extras = {"tool_calls": st.sampled_from([[MAILQ], [MAILQ, MAILQ], [{}], "x", 3]), "weight": scalars}
    messages = st.fixed_dictionaries({"role": roles, "content": st.just("x") | scalars}, optional=extras)
    names = ["messages", "prompt", "completion", "chosen", "rejected", "system", "instruction", "input", "history"]

    @settings(derandomize=True, deadline=None, max_examples=120)
    @given(
        st.dictionaries(st.sampled_from(names), scalars | messages | st.lists(messages, max_size=4), max_size=4),
        st.sampled_from(["sft", "dpo", None]),
    )
    def holds(row, source):
        try:
            (examples,) = read_data(saved(row), source, BASH).examples
        except BadInput as refusal:
            assert "line 1" in str(refusal)
        else:
            for example in examples:
                assert len(example.transcript.observations) - 1 == len(example.imitate) and any(example.imitate)

    holds()


def test_a_spreadsheet_and_parquet_give_what_json_lines_do(saved, tmp_path):
    rows = [
        {"messages": [USER, message("assistant", None, tool_calls=[MAILQ])], "label": True},
        {"messages": [USER, WORSE | {"weight": 0}, USER, REPLY], "label": True},
        {"messages": [USER, WORSE], "label": False},
    ]
    with (tmp_path / "a.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows([["Messages", "Label"], *(row.values() for row in rows)])
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    for path in (saved(*rows), tmp_path / "a.csv", tmp_path / "a.parquet"):
        expected = [(chat(ASKED, GOOD),), (chat(ASKED, BAD, ASKED, GOOD, context=[0]),)]
        assert list(read_data(path, action_format=BASH).examples) == expected


def test_the_source_is_known_from_what_is_named(tmp_path):
    with pytest.raises(BadInput, match="neither a run nor an adapter"):
        source_of(tmp_path)
    with pytest.raises(BadInput, match="does not exist"):
        source_of(tmp_path / "none.jsonl")
    (tmp_path / "adapter_config.json").write_text("{}")
    assert source_of(tmp_path) == "adapter"


def test_an_episode_written_out_is_read_back_without_its_invalid_turns(saved):
    turns = [("r1", "b", True), ("what?", "Invalid", False), ("r2", "c", True)]
    record = {
        "start": "a",
        "turns": [dict(zip(("reply", "observation", "valid"), turn, strict=True)) for turn in turns],
    }
    assert list(read_data(saved(*chat_rows("p", record))).examples) == [(chat("a", "r1", "b", "r2", prompt="p"),)]
    by_turn = [(chat("a", "r1", prompt="p"),), (chat("b", "r2", prompt="p"),)]
    assert list(read_data(saved(*chat_rows("p", record, history=0))).examples) == by_turn

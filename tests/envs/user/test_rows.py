import csv
import io
import json

import pyarrow
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from envs.errors import BadInput
from envs.user import rows as reader
from envs.user.rows import nested, read_rows

QUICK = settings(
    derandomize=True, deadline=None, max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
ROWS = [{"text": "Café bill, twice", "label": "billing"}, {"text": 'It said "no"', "label": "bug"}]
BODY = '"Café bill, twice",billing\n"It said ""no""",bug\n'


@pytest.fixture
def read(tmp_path):
    def save_and_read(name, content, **arguments):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_rows(tmp_path / name, **arguments))

    return save_and_read


SAME_ROWS = {
    "plain.csv": f"text,label\n{BODY}",
    "windows.CSV": f"\ufeffText , LABEL\n{BODY}\x1a".replace("\n", "\r\n"),
    "semicolons.csv": 'text;label;\nCafé bill, twice;billing;\n;;\n"It said ""no""";bug;\n;;\n',
    "unicode-text.csv": 'text\tlabel\nCafé bill, twice\tbilling\nIt said "no"\tbug'.encode("utf-16"),
    "separator-line.csv": 'sep=|\ntext|label\nCafé bill, twice|billing\nIt said "no"|bug\n',
    "title.csv": f"Tickets,\n,\ntext,label\n{BODY}",
    "details.csv": f"Exported,2024-05-01\nOwner:,Support\n\ntext,label\n{BODY}",
    "fenced.csv": f"```csv\ntext, label\n  \n{BODY}```\n",
    "joined.csv": f"text,label\n{BODY}text,label\n",
    "lines.ndjson": "\n".join(map(json.dumps, ROWS)),
    "list.json": json.dumps(ROWS, indent=1),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "pandas.json": json.dumps({name: {"0": ROWS[0][name], "1": ROWS[1][name]} for name in ROWS[0]}),
    "columns.json": json.dumps({name: [row[name] for row in ROWS] for name in ROWS[0]}),
    "commented.json": f"// Tickets\n[{json.dumps(ROWS[0])[:-1]}, /* more */ }},\n# next\n{json.dumps(ROWS[1])},]",
}


@pytest.mark.parametrize("name", SAME_ROWS)
def test_a_file_as_people_save_it_gives_the_same_rows(read, name):
    assert [row for _, row in read(name, SAME_ROWS[name])] == ROWS


def test_parquet_gives_the_same_rows_and_its_class_names(tmp_path):
    stored = {"huggingface": json.dumps({"info": {"features": {"label": {"names": ["no", "yes"]}, "text": {}}}})}
    parquet.write_table(pyarrow.Table.from_pylist(ROWS, metadata=stored), path := tmp_path / "a.parquet")
    assert list(read_rows(path)) == list(enumerate(ROWS, 1))
    assert reader.class_names(path) == {"label": ["no", "yes"]}


def test_what_is_passed_over_is_said(read):
    notes = []
    assert read("a.csv", SAME_ROWS["title.csv"], note=notes.append)[0][0] == 4
    assert notes == ["The header is on line 3, and the text above it is passed over."]


def test_tab_separated_text_may_have_no_quoting(read):
    assert read("a.tsv", 'text\tlabel\n"Hi," she said\tgreeting\n')[0][1]["text"] == '"Hi," she said'


def test_an_index_column_needs_no_name(read):
    assert read("a.csv", ",text,label\n0,a,b\n1,c,d\n")[0] == (2, {"column_1": "0", "text": "a", "label": "b"})


def test_another_encoding_is_read_only_when_it_is_named(read):
    content = SAME_ROWS["plain.csv"].encode("cp1252")
    with pytest.raises(BadInput, match=r"line 2: this is not UTF-8.*encoding=cp1252"):
        read("a.csv", content)
    assert [row for _, row in read("a.csv", content, encoding="cp1252")] == ROWS


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", "text,label\na,b\nc,d,e\nf,g\n", "line 3: this row has 3 cells"),
        ("a.csv", 'text,label\na,b\n"c,d\ne,f\n', "line 3: the quotes"),
        ("a.csv", "text,Text\na,b\n", "two columns are called 'text'"),
        ("a.csv", "text,label\n", "has no rows"),
        ("a.csv", b"PK\x03\x04", "workbook"),
        ("a.json", '[{"a": 1},\n{"a": 2}', "no closing ]"),
        ("a.jsonl", "", "has no rows"),
        ("a.jsonl", '{"a":' * 40 + "1" + "}" * 40, "nested more than 32"),
        ("a.parquet", "text,label\n", "not a whole Parquet file"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(read, name, content, words):
    with pytest.raises(BadInput, match=words):
        read(name, content)


def test_a_missing_or_oversized_file_is_refused(read, tmp_path, monkeypatch):
    with pytest.raises(BadInput, match="Cannot read"):
        list(read_rows(tmp_path / "none.csv"))
    monkeypatch.setattr(reader, "MAX_DATA_BYTES", 5)
    with pytest.raises(BadInput, match="larger than"):
        read("a.csv", "text\nhello\n")


@pytest.mark.parametrize("row", ['{"a": 1', "[1]", "{'a': 1}", '{"a": 1, "A": 2}', '{"a":' * 10_000], ids=len)
def test_a_bad_row_names_its_line(read, row):
    with pytest.raises(BadInput, match="line 3"):
        read("a.jsonl", f'{{"a": 1}}\n\n{row}\n{{"a": 1}}\n')


def test_fenced_rows_with_trailing_commas_keep_their_text(read):
    assert read("a.jsonl", '```jsonl\n{"a": "x,] // y", "b": NaN,}\n```') == [(2, {"a": "x,] // y", "b": None})]


def test_a_cell_may_hold_messages():
    messages = [{"role": "user", "content": "Hi"}]
    assert nested(json.dumps(messages)) == nested(repr(messages)) == messages
    assert nested("[urgent]") == "[urgent]"


@QUICK
@given(
    st.lists(st.fixed_dictionaries({"prompt": st.text(), "chosen_reward": st.integers()}), min_size=1, max_size=4),
    st.sampled_from(["\n", "\r\n", "\n\n", ",\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_json_rows_keep_their_values_and_line_numbers(read, rows, newline, encoding):
    renamed = [{"Prompt": row["prompt"], "chosen-reward": row["chosen_reward"]} for row in rows]
    content = newline.join(json.dumps(row, ensure_ascii=False) for row in renamed).encode(encoding)
    assert read("a.jsonl", content) == [(1 + index * newline.count("\n"), row) for index, row in enumerate(rows)]


@pytest.mark.parametrize("size", [1, 2, 3, 7, 50])
def test_where_the_text_is_cut_into_chunks_does_not_matter(tmp_path, size):
    text = '[ // rows\n{"a": [1.5e3, true,], "b": "\\u00e9 long enough to pass the lookahead", /* a long remark */},\n'
    text += '# a remark that is longer than the lookahead\n{"a": null,                      \n}]'
    chunks = [text[start : start + size] for start in range(0, len(text), size)]
    first = {"a": [1500.0, True], "b": "é long enough to pass the lookahead"}
    assert list(reader.json_rows(tmp_path, chunks)) == [(2, first), (4, {"a": None})]


CELL = st.text('ab,;\t"\n é', min_size=1, max_size=8).map(lambda text: f"x{text}y")


@QUICK
@given(st.lists(st.tuples(CELL, CELL), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_what_a_csv_writer_wrote_is_read_back(read, rows, separator):
    csv.writer(out := io.StringIO(), delimiter=separator).writerows([("text", "label"), *rows])
    assert [tuple(row.values()) for _, row in read("a.csv", out.getvalue())] == rows


@QUICK
@given(st.sampled_from(["a.csv", "a.tsv", "a.json"]), st.text("a1:[]{},;\"'\\/*#` \n\t", max_size=30))
def test_any_text_is_read_or_refused(read, name, text):
    try:
        rows = read(name, text)
    except BadInput:
        return
    assert rows and all(isinstance(row, dict) for _, row in rows)

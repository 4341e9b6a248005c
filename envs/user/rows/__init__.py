"""Reads rows from a CSV, TSV, JSON, JSONL or Parquet file, as people and their tools save them.

Tables and warm-start data both come through here. Rows are streamed, so memory does not grow with the file.
"""

from __future__ import annotations

import ast
import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

from envs.errors import BadInput
from envs.user.rows.csv_rows import csv_rows
from envs.user.rows.json_rows import MAX_DEPTH, json_rows, without_repeats
from envs.user.table_spec import SPREADSHEET_SUFFIXES, SUFFIXES

__all__ = ["MAX_DATA_BYTES", "MAX_DEPTH", "SUFFIXES", "Row", "class_names", "column_key", "nested", "read_rows"]

MAX_DATA_BYTES = 512 * 2**20

Row = dict[str, Any]


@lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """A column's name in lower case with underscores, so that `Chosen reward` is `chosen_reward`."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def read_rows(
    path: str | Path,
    *,
    key: Callable[[str], str] = column_key,
    encoding: str | None = None,
    note: Callable[[str], None] = lambda text: None,
) -> Iterator[tuple[int, Row]]:
    """Each row with its line number (in Parquet, its row number), or BadInput. A CSV's cells stay text.

    A file with another suffix is read as JSON rows. `note` is told of lines that are passed over, such as a title.
    """
    path, empty = Path(path).expanduser(), True
    try:
        for line, row in _rows(path, encoding, note):
            empty = False
            try:
                keyed = without_repeats([(key(name), value) for name, value in row.items()])
            except ValueError as error:
                raise BadInput(f"{path}, line {line}: {error}. Mend that row, or delete it.") from None
            yield line, keyed
    except (OSError, ValueError) as error:
        raise BadInput(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
    if empty:
        form = "a header, then one row a line" if _is_csv(path) else "one JSON object a line"
        raise BadInput(f"{path} has no rows. Write {form}.")


def nested(cell: Any) -> Any:
    """The list or dict that a cell of a CSV holds, as JSON or as pandas writes it. Any other cell is unchanged."""
    if isinstance(cell, str) and cell[:1] + cell[-1:] in ("[]", "{}"):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                if isinstance(value := parse(cell), list | dict):
                    return value
    return cell


def class_names(path: Path) -> dict[str, list[str]]:
    """By column, the names of the numbered classes that the `datasets` library stored in a Parquet file."""
    if path.suffix.lower() != ".parquet":
        return {}
    from pyarrow import parquet

    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        features = json.loads(parquet.read_schema(path).metadata[b"huggingface"])["info"]["features"]
        return {name: kind["names"] for name, kind in features.items() if isinstance(kind, dict) and "names" in kind}
    return {}


def _is_csv(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv")


def _rows(path: Path, encoding: str | None, note: Callable[[str], None]) -> Iterator[tuple[int, Row]]:
    if path.stat().st_size > MAX_DATA_BYTES:
        raise BadInput(f"{path} is larger than {MAX_DATA_BYTES // 2**20} MiB, the most that is read. Use a part of it.")
    if path.suffix.lower() == ".parquet":
        yield from _parquet_rows(path)
        return
    with path.open("rb") as file:
        start = file.peek(4)[:4]
        if path.suffix.lower() in SPREADSHEET_SUFFIXES or start in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
            raise BadInput(f"{path} is a workbook or an archive. Save the sheet as CSV UTF-8, or unpack the file.")
        chunks = _chunks(path, file, encoding or json.detect_encoding(start))
        yield from csv_rows(path, chunks, note) if _is_csv(path) else json_rows(path, chunks)


def _chunks(path: Path, raw: BinaryIO, encoding: str) -> Iterator[str]:
    """The file's text, with every kind of line end as a newline."""
    try:
        file = io.TextIOWrapper(raw, encoding, errors="surrogateescape")
    except LookupError:
        raise BadInput(f"There is no encoding called {encoding!r}. Give one such as utf-8 or cp1252.") from None
    line, size = 1, 0
    with file:
        while chunk := file.read(2**16):
            if (size := size + len(chunk)) > MAX_DATA_BYTES:  # A device has no size.
                raise BadInput(f"{path} is larger than {MAX_DATA_BYTES // 2**20} MiB, the most that is read.")
            if bad := re.search("[\0\udc80-\udcff]", chunk):
                line += chunk.count("\n", 0, bad.start())
                name = encoding.upper().removesuffix("-SIG")
                cause = "it holds a NUL character, so this is" if bad[0] == "\0" else "this is"
                raise BadInput(
                    f"{path}, line {line}: {cause} not {name} text. Save the file as UTF-8 (in Excel, CSV UTF-8). "
                    "A table may instead be given its encoding, as with the option encoding=cp1252."
                )
            line += chunk.count("\n")
            yield chunk


def _parquet_rows(path: Path) -> Iterator[tuple[int, Row]]:
    from pyarrow import ArrowException, parquet

    try:
        with parquet.ParquetFile(path, buffer_size=2**16, pre_buffer=False) as file:
            batches = file.iter_batches(batch_size=256, use_threads=False)
            yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
    except ArrowException as error:
        raise BadInput(f"{path} is not a whole Parquet file: {error} Export or download it again.") from None

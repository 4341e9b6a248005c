"""CSV and TSV rows, as spreadsheets save them: with any usual separator, a title above the header, and empty rows."""

from __future__ import annotations

import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from envs.errors import BadInput

_SAMPLE_LINES = 200
_MAX_LINES_ABOVE_HEADER = 20
_MAX_CELL_CHARS = 2**24
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_FENCE = re.compile(r"```\w*")
_NOT_A_NAME = re.compile(r".*:|\d{1,4}([-/.])\d\d?\1\d{1,4}\b.*", re.DOTALL)
"""A caption such as `Exported:`, or a date. They stand in the details above a table, and not in its header."""


def csv_rows(path: Path, chunks: Iterable[str], note: Callable[[str], None]) -> Iterator[tuple[int, dict[str, Any]]]:
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_CHARS))
    lines = _lines(chunks)
    sample = list(itertools.islice(lines, _SAMPLE_LINES))
    separators = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    if sample and (stated := _SEPARATOR_LINE.fullmatch(sample[0])):
        separators, sample[0] = stated[1], "\n"
    dialect = _dialect(sample, separators)
    records = _records(path, itertools.chain(sample, lines), dialect)
    first = list(itertools.islice(records, _SAMPLE_LINES))
    if not first:
        return
    above = _rows_above_header(first)
    header_line, header = first[above]
    if above:
        note(f"The header is on line {header_line}, and the text above it is passed over.")
    names = [name or f"column_{index + 1}" for index, name in enumerate(header)]
    if repeated := [name for name, count in Counter(name.lower() for name in names).items() if count > 1]:
        raise BadInput(f"{path}, line {header_line}: two columns are called {repeated[0]!r}. Rename one of them.")
    for line, cells in itertools.chain(first[above + 1 :], records):
        if len(cells) > len(names):
            raise BadInput(
                f"{path}, line {line}: this row has {len(cells)} cells, but the header on line {header_line} names "
                f"{len(names)}. Put a text that holds {dialect['delimiter']!r} in double quotes, or name every column."
            )
        if cells == header:
            note(f"Line {line} repeats the header, and is passed over.")
        else:
            yield line, dict(itertools.zip_longest(names, cells, fillvalue=""))


def _lines(chunks: Iterable[str]) -> Iterator[str]:
    """Only a newline ends a line. `str.splitlines` would also break a cell at other characters."""
    started: list[str] = []
    for chunk in chunks:
        *ends, rest = chunk.split("\n")
        for end in ends:
            yield "".join([*started, end, "\n"])
            started.clear()
        started.append(rest)
    if last := "".join(started).removesuffix("\x1a"):
        yield last


def _records(path: Path, lines: Iterable[str], dialect: dict[str, Any]) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold something, each with the line it starts on and without the empty cells at its end."""
    reader, line = csv.reader(lines, **dialect), 1
    try:
        for record in reader:
            cells = [cell.strip().lstrip("\ufeff") for cell in record]
            while cells and not cells[-1]:
                cells.pop()
            if cells and not (len(cells) == 1 and _FENCE.fullmatch(cells[0])):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise BadInput(
            f"{path}, line {line}: the quotes in this row do not match ({error}). "
            'A cell in quotes must end with one, and a quote inside it is written as "".'
        ) from None


def _dialect(sample: list[str], separators: str) -> dict[str, Any]:
    """The dialect under which the most rows have one width. `csv.Sniffer` is misled by titles and by prose."""
    dialects: list[dict[str, Any]] = [
        {"delimiter": separator, "skipinitialspace": True, "strict": True} for separator in separators
    ]
    scores = [_score(sample, dialect) for dialect in dialects]
    best = dialects[max(range(len(dialects)), key=lambda index: scores[index])]
    if max(scores)[0] == 0:
        best = dialects[0]
    if best["delimiter"] == "\t":
        try:
            list(csv.reader(sample, **best))
        except csv.Error as error:  # Many programs write tab-separated text with no quoting at all.
            if len(sample) < _SAMPLE_LINES or "end of data" not in str(error):
                return best | {"quoting": csv.QUOTE_NONE}
    return best


def _score(sample: list[str], dialect: dict[str, Any]) -> tuple[int, int]:
    """How many rows have the usual width, and how early the first of them is. Zero where most rows have one cell."""
    widths: list[int] = []
    lenient: dict[str, Any] = dialect | {"strict": False}
    with suppress(csv.Error):
        widths.extend(len(row) for row in csv.reader(sample, **lenient) if "".join(row).strip())
    width, count = next(iter(Counter(width for width in widths if width > 1).most_common(1)), (0, 0))
    return (count, -widths.index(width)) if count and (widths[0] > 1 or count * 2 > len(widths)) else (0, 0)


def _rows_above_header(records: list[tuple[int, list[str]]]) -> int:
    """The header is the first row that names every column in use. An index in the first column needs no name."""
    filled = Counter(index for _, cells in records for index, cell in enumerate(cells) if cell)
    used = {index for index, count in filled.items() if count * 2 > len(records)}
    for above, (line, cells) in enumerate(records[: min(_MAX_LINES_ABOVE_HEADER, len(records) - 1)]):
        named = {index for index, cell in enumerate(cells) if cell}
        if used - named <= ({0} if len(named) > 1 else set()):
            # Details as wide as the table are told from a header by their look, and by the empty row below them.
            gap_below = any(later != line + step for step, (later, _) in enumerate(records[above : above + 8]))
            if not (gap_below and any(map(_NOT_A_NAME.fullmatch, cells))):
                return above
    return 0

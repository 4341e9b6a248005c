"""How reading a table scales. Ten times the rows may take 12 times as long, and add 3 times the file's size in memory.

    python benchmarks/tables.py [FORMAT ...] [--rows N]

Each file is loaded as an environment in a process of its own, after a small table of the same format has loaded the
libraries. Time is CPU time. Memory is the growth of the process's peak. Exits with status 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import csv
import json
import multiprocessing
import random
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from targets import judge

from envs import registry

FORMATS = ("csv", "jsonl", "json", "parquet")
SAMPLE = Path(__file__).parent / "data" / "support.csv"


def write(path: Path, count: int) -> None:
    """Short rows are the hard case, since what is kept for each row is large beside its text."""
    with SAMPLE.open(encoding="utf-8") as file:
        sample = list(csv.DictReader(file))
    words, rng = " ".join(row["message"] for row in sample).split(), random.Random(0)
    rows = [rng.choice(sample) | {"message": " ".join(rng.choices(words, k=12))} for _ in range(count)]
    if path.suffix == ".parquet":
        from pyarrow import Table, parquet

        parquet.write_table(Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    else:
        path.write_text(json.dumps(rows) if path.suffix == ".json" else "\n".join(map(json.dumps, rows)))


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def measure(first: Path, path: Path) -> tuple[float, int]:
    registry.load(str(first)).close()
    memory, started = peak_bytes(), time.process_time()
    registry.load(str(path)).close()
    return time.process_time() - started, peak_bytes() - memory


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("formats", nargs="*", metavar="FORMAT", help=f"of {', '.join(FORMATS)} (default: all)")
    parser.add_argument("--rows", type=int, default=300_000, help="in the larger file (default: 300,000)")
    args = parser.parse_args()
    met = []
    with tempfile.TemporaryDirectory() as folder:
        for suffix in args.formats or FORMATS:
            counts = (100, args.rows // 10, args.rows)
            first, small, large = paths = [Path(folder, f"{count}.{suffix}") for count in counts]
            for path, count in zip(paths, counts, strict=True):
                in_new_process(write, path, count)  # A child inherits its parent's peak, so the parent stays small.
            short, _ = in_new_process(measure, first, small)
            long, memory = in_new_process(measure, first, large)
            size = large.stat().st_size
            print(f"{suffix}: {args.rows:,} rows, {size / 1e6:.1f} MB, read in {long:.1f} s with {memory / 1e6:.1f} MB")
            met.append(judge("  time for 10 times the rows", long / short, most=12))
            met.append(judge("  added memory over the file's size", memory / size, most=3))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())

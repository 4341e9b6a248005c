"""How reading warm-start data scales: `python -m benchmarks.reading [ROWS]`.

For each format, ROWS generated chats and ten times as many are read, each in a fresh process. The targets are at most
12 times the CPU time, and at most 3 times the larger file's size in added memory.
"""

from __future__ import annotations

import csv
import json
import multiprocessing
import random
import string
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import pyarrow
from pyarrow import parquet

from benchmarks.targets import judge
from training.data.examples import read_data


def write(path: Path, count: int) -> None:
    rng = random.Random(0)
    words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 9))) for _ in range(5000)] + ["\U0001f600"]
    texts = [[" ".join(rng.choices(words, k=size)) for size in (100, 30)] for _ in range(count)]
    chats = [
        {"messages": [{"role": "user", "content": asked}, {"role": "assistant", "content": reply}]}
        for asked, reply in texts
    ]
    if path.suffix == ".parquet":
        parquet.write_table(pyarrow.Table.from_pylist(chats), path)
        return
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([["prompt", "completion"], *texts])
        elif path.suffix == ".json":
            file.write(json.dumps(chats, ensure_ascii=False))
        else:
            file.writelines(json.dumps(chat, ensure_ascii=False) + "\n" for chat in chats)


def measure(path: Path) -> tuple[int, float, int]:
    """The rows used, the CPU seconds, and the most resident memory that reading added."""
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.02):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    started = time.process_time()
    data = read_data(path)
    seconds = time.process_time() - started
    done.set()
    return data.used, seconds, max(*sizes, process.memory_info().rss) - sizes[0]


def main(rows: int = 10_000) -> int:
    met = []
    for suffix in (".jsonl", ".json", ".csv", ".parquet"):
        with tempfile.TemporaryDirectory() as folder:
            path, seconds = Path(folder, f"chats{suffix}"), []
            for count in (rows, 10 * rows):
                write(path, count)
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    used, cpu, memory = pool.submit(measure, path).result()
                assert used == count
                seconds.append(cpu)
            size, slower = path.stat().st_size, seconds[1] / seconds[0]
        print(f"{suffix}: {size / 1e6:.0f} MB in {seconds[1]:.1f} CPU s, with {memory / 1e6:.0f} MB of added memory")
        met.append(judge("  CPU time over that for a tenth of the rows", slower, most=12))
        met.append(judge("  Added memory over the file's size", memory / size, most=3))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))

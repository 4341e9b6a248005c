"""Times a GRPO step of the tree engine against stock GRPOTrainer at its best. Run it on an idle machine.

python -m benchmarks.speed               sysadmin with SmolLM2-135M: at least 6 times as fast, in no more memory
python -m benchmarks.speed 360m          SmolLM2-360M, on level 1: no slower
python -m benchmarks.speed unfavourable  short prompts, long replies that all differ: no slower
python -m benchmarks.speed scaling       ten times the episodes a step: at most 11 times the time, 1.5 times the memory
python -m benchmarks.speed memory        flat over 100 steps

Each ends with status 1 if it misses its target.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.targets import judge
from training.machine import hardware

Result = dict[str, Any]

_SYSADMIN = {"env": "sysadmin", "groups": 2, "group_size": 8, "levels": [0, 1], "curriculum": "fixed"}
_SYSADMIN |= {"learning_rate": 1e-5}  # So low that both trainers stay near the warm start, and play like episodes.
_CASES: dict[str, dict[str, Any]] = {
    "135m": _SYSADMIN | {"steps": 20},
    # With level 0 too, most of this model's groups are flat, which flatters the tree.
    "360m": _SYSADMIN | {"steps": 20, "model": "HuggingFaceTB/SmolLM2-360M-Instruct", "levels": [1]},
    "unfavourable": _SYSADMIN | {"steps": 20, "env": "stories", "levels": [0], "max_turns": 1, "max_new_tokens": 96},
    "scaling": _SYSADMIN | {"steps": 20},
    "memory": _SYSADMIN | {"steps": 100},
}
_UNSKIPPING = "tree, updating flat groups too"
_VARIANTS = {"135m": (_UNSKIPPING, "tree, without oneDNN"), "360m": (_UNSKIPPING,)}


@dataclass(frozen=True)
class Race:
    settings: dict[str, Any]
    weights: str | None
    micro_batch: int | None

    def run(self, name: str) -> Result:
        # Stock TRL keeps torch's own thread settings, which suit an idle machine better than the worker's do.
        variables = os.environ | {"TRL_EXPERIMENTAL_SILENCE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        variables = ({} if name in ("stock", "tune") else hardware.thread_settings()) | variables
        order = {"name": name, "weights": self.weights, "micro_batch": self.micro_batch}
        order |= {"settings": self.settings | {"save_every": 10_000, "eval_episodes": 0, "warm_start": "expert"}}
        command = [sys.executable, "-m", "benchmarks.contenders", json.dumps(order)]
        done = subprocess.run(command, env=variables, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        result = json.loads(done.stdout.splitlines()[-1])
        if "steps" in result:
            show(name, result)
        return result


def mean(result: Result, name: str = "seconds") -> float:
    return fmean(row[name] for row in result["steps"])


def show(name: str, result: Result) -> None:
    seconds, sampling, waited = (mean(result, at) for at in ("seconds", "sampling_seconds", "env_seconds"))
    rate = result["operations"] / seconds / len(result["steps"])
    print(
        f"{name}: {seconds:.2f} s a step over {len(result['steps'])} (sampling {sampling:.2f}, environment "
        f"{waited:.2f}, update {seconds - sampling - waited:.2f}). Flat groups {mean(result, 'flat_groups'):.0%}, "
        f"unique tokens {result['unique_share']:.0%}, peak memory {result['peak_memory'] / 1e9:.2f} GB, "
        f"{rate / result['matmul_rate']:.0%} of the machine's {result['matmul_rate'] / 1e9:.0f} GFLOP/s",
        flush=True,
    )


def against_stock(race: Race, case: str) -> list[bool]:
    tree = race.run("tree")
    others = {name: race.run(name) for name in _VARIANTS.get(case, ())}
    if race.micro_batch is None:
        seconds = race.run("tune")["seconds"]
        print("Stock TRL's update, by micro-batch:", ", ".join(f"{size}: {at:.1f} s" for size, at in seconds.items()))
        race = replace(race, micro_batch=int(min(seconds, key=seconds.get)))
    stock = race.run("stock")
    met = [
        judge("Share of the tree's groups that are not flat", 1 - mean(tree, "flat_groups"), 0.5),
        judge("Times stock TRL's steps a second", mean(stock) / mean(tree), 6 if case == "135m" else 1),
    ]
    for name, result in others.items():
        print(f"The same for the {name}: {mean(stock) / mean(result):.2f}")
    if case == "135m":
        met.append(judge("Times stock TRL's peak memory", tree["peak_memory"] / stock["peak_memory"], most=1))
    return met


def scaling(race: Race) -> list[bool]:
    """The large batches hold as many groups, in all, as the small ones."""
    small = race.run("tree")
    more = {"groups": 10 * race.settings["groups"], "steps": max(1, race.settings["steps"] // 10)}
    large = replace(race, settings=race.settings | more).run("tree")
    return [
        judge("Times the seconds a step", mean(large) / mean(small), most=11),
        judge("Times the peak memory", large["peak_memory"] / small["peak_memory"], most=1.5),
    ]


def memory(race: Race) -> list[bool]:
    """The first fifth is left out: the allocator is still meeting its largest batches."""
    used = race.run("tree")["memory"]
    fifths = [max(used[len(used) * at // 5 : len(used) * (at + 1) // 5]) for at in range(5)]
    print("Most memory in each fifth of the steps:", ", ".join(f"{at / 1e9:.2f}" for at in fifths), "GB")
    return [judge("The last fifth over the second", fifths[4] / fifths[1], most=1.05)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=_CASES, nargs="?", default="135m")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--warm-start", type=Path, help="A run's warm_start folder. Trained and kept there if absent")
    parser.add_argument("--micro-batch", type=int, help="Stock TRL's. Default: the fastest of 1 to 16")
    args = parser.parse_args()
    settings = _CASES[args.case] | ({"steps": args.steps} if args.steps else {})
    with tempfile.TemporaryDirectory() as folder:
        weights = None if args.case == "unfavourable" else args.warm_start or Path(folder, "warm_start")
        race = Race(settings, weights and str(weights), args.micro_batch)
        if weights and not weights.exists():
            replace(race, settings=settings | {"levels": _SYSADMIN["levels"]}).run("warm start")
        alone = {"scaling": scaling, "memory": memory}.get(args.case)
        return 0 if all(alone(race) if alone else against_stock(race, args.case)) else 1


if __name__ == "__main__":
    sys.exit(main())

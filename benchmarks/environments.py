"""How long a step of each built-in environment takes. The target is a median under 5 ms.

    python benchmarks/environments.py [ENV ...] [--episodes N] [--json]

A step is timed as training pays for it: parsing the reply, acting and scoring. The agent's own time is left out.
Exits with status 1 if the median over all steps misses the target. Run it on an idle machine.
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
import time

from envs.attempt import Attempt, play_script, scripted_reply
from envs.core import Environment, Problem
from envs.registry import BUILT_IN, load

TARGET_MS = 5.0
AGENTS = ("expert", "random")


def training_problems(env: Environment, count: int) -> list[Problem]:
    levels = [level for level in env.levels if env.tasks_in("train", level)]
    return [env.problem(index // len(levels), "train", levels[index % len(levels)]) for index in range(count)]


def measure(env: Environment, episodes: int) -> dict[str, float]:
    problems = training_problems(env, episodes)
    play_script(env, problems[0], env.scripts["expert"])  # Imports and worker processes are paid for once a run.
    starts: list[float] = []
    steps: dict[str, list[float]] = {agent: [] for agent in AGENTS}
    for agent in AGENTS:
        for key, problem in enumerate(problems):
            began = time.perf_counter()
            with Attempt(env, problem, key) as attempt:
                starts.append(1000 * (time.perf_counter() - began))
                while not attempt.over:
                    reply = scripted_reply(env.scripts[agent], attempt.episode)
                    began = time.perf_counter()
                    attempt.act(reply)
                    steps[agent].append(1000 * (time.perf_counter() - began))
    pooled = [step for agent in AGENTS for step in steps[agent]]
    return {
        "steps": len(pooled),
        "median_ms": statistics.median(pooled),
        "p95_ms": statistics.quantiles(pooled, n=20, method="inclusive")[-1],
        **{f"{agent}_median_ms": statistics.median(steps[agent]) for agent in AGENTS},
        "start_median_ms": statistics.median(starts),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="ENV", help=f"of {', '.join(BUILT_IN)} (default: all)")
    parser.add_argument("--episodes", type=int, default=100, help="for each agent (default: 100)")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if args.episodes < 1:
        parser.error("--episodes must be at least 1")
    if not set(args.names) <= set(BUILT_IN):
        parser.error(f"choose environments from: {', '.join(BUILT_IN)}")

    results = {}
    for name in args.names or BUILT_IN:
        env = load(name)
        try:
            results[name] = measure(env, args.episodes)
        finally:
            env.close()

    missed = [name for name, row in results.items() if row["median_ms"] >= TARGET_MS]
    if args.json:
        print(json.dumps(results, indent=2))
    else:
        columns = list(next(iter(results.values())))
        print(f"{'':12}" + "".join(f"{column:>18}" for column in columns))
        for name, row in results.items():
            print(f"{name:12}" + "".join(f"{round(row[column], 2):>18}" for column in columns))
        print(f"Median under {TARGET_MS:g} ms: " + (f"missed by {', '.join(missed)}" if missed else "met"))
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())

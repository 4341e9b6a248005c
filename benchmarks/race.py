"""Time to a reward: the defaults against stock GRPOTrainer, with the best of a small grid of its rates and batches.

Stock TRL is given all that a careful user could give it. It has the same prompts, adapter and optimiser, a rate that
warms up, and batched `generate` under the same grammar, with forced tokens and observations masked out of its loss.
Replies that were cut off are ranked as ours are, where a flat penalty would leave it nothing to learn from.
"""

from __future__ import annotations

import json
import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing
from itertools import accumulate
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from training.runs import Run

GRID = ((1e-3, 1, 4), (3e-4, 1, 4), (1e-3, 2, 4), (3e-4, 2, 4))
"""A rate, the groups of a step, and their size. Larger batches would leave stock TRL only a few steps."""
_PROBLEMS = 24
"""A reward counts as reached once it has been held for this many problems."""


class Step(NamedTuple):
    began: float
    """Seconds since the start, which is before the libraries are imported."""
    problems: int
    reward: float


class Goal(NamedTuple):
    reward: float
    best: float
    """What the best policy earns."""


def reached(steps: Sequence[Step], goal: Goal) -> tuple[bool, float]:
    """Whether the training curve gets to the goal, and when. If not, when it would if it were perfect from now on.

    That is the first step from which the running mean stays at the goal, so the size of a step favours no trainer.
    """
    size, pace = math.ceil(_PROBLEMS / steps[0].problems), (steps[-1].began - steps[0].began) / len(steps)
    curve = [*steps, *(Step(steps[-1].began + pace * (ahead + 1), 0, goal.best) for ahead in range(size))]
    leads = [step.reward - goal.reward for step in curve]
    start = next(start for start in range(len(curve)) if min(accumulate(leads[start:][:size])) >= 0)
    return start + size <= len(steps), curve[start].began


def steps_of(run: Run) -> list[Step]:
    """A step began when the run last read its clock, which it does after each."""
    clock = {row.name: row.spent for row in run.decisions()}
    return [
        Step(clock[f"grpo after step {row.step - 1}"], run.config.groups or 1, row.reward or 0.0) for row in run.steps()
    ]


def stock_steps(run: Run, recipe: Sequence[float], goal: Goal, seconds: float) -> list[Step]:
    """Stock TRL's curve on the run's task, until it reaches the goal or is known not to within `seconds`."""
    kept = run.path / f".stock-{'-'.join(map(str, recipe))}.json"
    if not kept.exists():
        order = {"env": run.config.env, "seed": run.config.seed, "recipe": recipe, "goal": goal, "most": seconds}
        done = subprocess.run([sys.executable, "-m", __name__, json.dumps(order)], capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        kept.write_text(done.stdout.splitlines()[-1])
    return [Step(*step) for step in json.loads(kept.read_text())]


def times_sooner(run: Run, goal: Goal, enough: float, grid: Sequence[Sequence[float]] = GRID) -> float:
    """Stock TRL's best time over the run's. A recipe is given up once it is `enough` times later, or behind another."""
    has_reached, own = reached(steps_of(run), goal)
    if not has_reached:
        print(f"Gymdeck does not reach {goal.reward:.3f}")
        return 0.0
    print(f"Gymdeck reaches {goal.reward:.3f} in {own:.0f} s", flush=True)
    best = math.inf
    for rate, groups, size in grid:
        steps = stock_steps(run, (rate, groups, size), goal, min(best, enough * own))
        has_reached, seconds = reached(steps, goal)
        last = fmean(step.reward for step in steps[-math.ceil(_PROBLEMS / groups) :])
        outcome = f"reaches it in {seconds:.0f} s" if has_reached else f"needs over {seconds:.0f} s"
        recipe = f"Stock TRL at {rate:g} with {groups} groups of {size}"
        print(f"{recipe} {outcome}: it is at {last:.3f} after {len(steps)} steps", flush=True)
        best = min(best, seconds)
    return best / own


def _train_stock(
    env: str, seed: int, recipe: Sequence[Any], goal: Sequence[float], most: float, folder: Path
) -> list[Step]:
    started = time.perf_counter()
    # Ours is timed with its imports too.
    from benchmarks.contenders import Setup, stock
    from envs import registry
    from training.config.presets import make_config
    from training.config.resolve import resolve
    from training.policy import loading
    from training.policy.agent import ModelAgent
    from training.policy.engine import Engine

    rate, groups, size = recipe
    settings = {"env": env, "seed": seed, "learning_rate": rate, "groups": groups, "group_size": size}
    with closing(registry.load(env)) as task:
        config = resolve(make_config(settings | {"steps": 100_000, "history": "all"}), task)
        policy = loading.for_training(loading.load(config.model), config)
        agent = ModelAgent(Engine(policy, "plain"), config, task.prompt, task.action_format)

        def curve(rows: Sequence[dict[str, Any]]) -> list[Step]:
            return [Step(row["began"] - started, groups, row["reward"]) for row in rows]

        def is_over(rows: Sequence[dict[str, Any]]) -> bool:
            has_reached, seconds = reached(curve(rows), Goal(*goal))
            return has_reached or seconds >= most

        return curve(stock(Setup(config, policy, task, folder), size, agent=agent, is_over=is_over))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(_train_stock(**json.loads(sys.argv[1]), folder=Path(scratch))))

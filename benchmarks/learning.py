"""What the `quick` preset learns, and how long it takes. Run it on an idle machine: each run takes up to 10 minutes.

python -m benchmarks.learning sysadmin    3 seeds: at least 70% fixed, and 10 points more than the warm start
python -m benchmarks.learning imitation   the warm start alone, given the training time of the first of those runs
python -m benchmarks.learning served      sysadmin through a URL: at least 50% fixed
python -m benchmarks.learning payments    3 seeds, level 0 by URL: half the way from the best constant to the expert
python -m benchmarks.learning ENV         any other environment or URL, as the run itself reports it

Runs are kept in --out, and a finished one is used again. Ends with status 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import itertools
import json
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.targets import judge
from envs import registry
from envs.core import Episode, key_of
from training import rollout
from training.config.presets import make_config
from training.policy.model_process import ModelProcess
from training.report.statistics import paired
from training.rollout.problems import evaluation_problems
from training.runs import Run
from training.workers import control

_PROBLEMS = 200
_SEEDS = (0, 1, 2)
_MINUTES = 10

Records = Sequence[dict[str, Any]]


@dataclass(frozen=True)
class Trial:
    run: Run

    @classmethod
    def of(cls, path: Path, **settings: Any) -> Trial:
        run = Run(path) if path.exists() else control.start(make_config(settings), path.parent, out=path)
        while run.status.live:
            time.sleep(1)
        if run.status.state != "finished":
            sys.exit(f"{path} is {run.status.state}. {run.status.error or ''} Delete it to start again.")
        trial = cls(run)
        warm, grpo = trial.run.training_seconds()
        print(f"{path.name}: {trial.minutes:.1f} min in all. Warm start {warm:.0f} s, GRPO {grpo:.0f} s.", flush=True)
        return trial

    @property
    def minutes(self) -> float:
        return (self.run.stored_status.heartbeat - self.run.created) / 60

    def in_time(self) -> bool:
        return judge("Minutes, evaluation included", self.minutes, most=_MINUTES)

    def score(self, model: ModelProcess, folder: str, greedy: bool = False, url: str | None = None) -> Records:
        """The weights in one of the run's folders, on the test problems."""
        config, kept = self.run.config, self.run.path / f"scores-{folder}{'-greedy' * greedy}.json"
        if not kept.exists():
            with closing(registry.load(url or config.env, config.env_options)) as env:
                agent = model.agent(config, env.prompt, env.action_format, self.run.path / folder, greedy=greedy)
                entries = evaluation_problems(env, "test", config.levels, config.task, _PROBLEMS, config.seed)
                episodes = rollout.play(env, agent, entries, max_turns=config.max_turns)
            kept.write_text(json.dumps([episode.record() for episode in episodes]))
        return json.loads(kept.read_text())


def by_cell(records: Records, *keys: str) -> dict[tuple[Any, ...], float]:
    """Fix rates for each value of `keys`, in which every task at every level weighs the same."""
    cells: dict[tuple[Any, ...], dict[tuple[str, int], list[bool]]] = {}
    for record in records:
        problem = record["problem"]
        cell = cells.setdefault(tuple(problem[key] for key in keys), {})
        cell.setdefault((problem["task"], problem["level"]), []).append(bool(record["fixed"]))
    return {key: fmean(map(fmean, cell.values())) for key, cell in sorted(cells.items())}


def fix_rate(records: Records) -> float:
    return by_cell(records)[()]


def sysadmin(out: Path, model: ModelProcess) -> list[bool]:
    met: list[bool] = []
    pooled: dict[str, list[dict[str, Any]]] = {"warm start": [], "trained": [], "trained, greedy": []}
    for seed in _SEEDS:
        model.close()
        trial = Trial.of(out / f"sysadmin-{seed}", env="sysadmin", seed=seed)
        scores = trial.score(model, "warm_start"), trial.score(model, "adapter"), trial.score(model, "adapter", True)
        for (name, records), more in zip(pooled.items(), scores, strict=True):
            records += more
            print(f"  {name}: {fix_rate(more):.3f}")
        warm, grpo = trial.run.training_seconds()
        met += [trial.in_time(), judge("The warm start's share of training", warm / (warm + grpo), 0.25)]
        met.append(judge("Fixed", fix_rate(scores[1]), 0.70))
    print("\nPooled:", " | ".join(pooled))
    for keys in ((), ("level",), ("task",)):
        tables = [by_cell(records, *keys) for records in pooled.values()]
        for key in tables[0]:
            print(f"  {', '.join(map(str, key)) or 'all':20}", " | ".join(f"{table[key]:.3f}" for table in tables))
    # The seeds share their problems, so each problem counts once, with its mean over the seeds.
    before, after = (
        [fmean(bool(record["fixed"]) for record in pooled[name][at::_PROBLEMS]) for at in range(_PROBLEMS)]
        for name in ("warm start", "trained")
    )
    gain = paired(before, after)
    print(f"GRPO's gain by problem: {gain.delta:.3f}, 95% interval {gain.low:.3f} to {gain.high:.3f}")
    weighted = fix_rate(pooled["trained"]) - fix_rate(pooled["warm start"])
    return [*met, judge("GRPO's gain", weighted, 0.10), judge("The interval's lower end", gain.low, 1e-9)]


def imitation(out: Path, model: ModelProcess) -> list[bool]:
    rival = Trial.of(out / "sysadmin-0", env="sysadmin")
    warm, grpo = rival.run.training_seconds()
    steps = round(rival.run.config.warm_start_steps * (warm + grpo) / warm)
    trial = Trial.of(out / "imitation", env="sysadmin", warm_start_steps=steps, steps=0, eval_episodes=0)
    print(f"{steps} supervised steps and no GRPO: {fix_rate(trial.score(model, 'adapter')):.3f} fixed")
    print(f"The quick preset: {fix_rate(rival.score(model, 'adapter')):.3f} fixed")
    return []


@contextmanager
def serving(name: str) -> Iterator[str]:
    command = [sys.executable, "-m", "gymdeck", "serve", name, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            yield next(word for line in server.stdout for word in line.split() if word.startswith("http://"))
        finally:
            server.terminate()


def served(out: Path, model: ModelProcess) -> list[bool]:
    with serving("sysadmin") as url:
        trial = Trial.of(out / "served", env=url)
        print(trial.run.results["verdict"] if trial.run.results else "")
        print(f"Greedy: {fix_rate(trial.score(model, 'adapter', True, url)):.3f} fixed")
        return [trial.in_time(), judge("Fixed", fix_rate(trial.score(model, "adapter", url=url)), 0.50)]


def payments(out: Path, model: ModelProcess) -> list[bool]:
    with closing(registry.load("payments")) as env:
        entries = evaluation_problems(env, "test", [0], None, _PROBLEMS, 0)

        def reward(script: Any) -> float:
            episodes: list[Episode] = rollout.play(env, rollout.ScriptedAgent(script), entries)
            return fmean(episode.reward or 0.0 for episode in episodes)

        constants = [
            json.dumps({"gateway": gateway, "fraud_decision": decision, "retry_strategy": retry})
            for gateway, decision, retry in itertools.product(range(3), range(4), range(2))
        ]
        constant = max(reward(lambda seen, rng, reply=reply: reply) for reply in constants)
        expert = reward(env.scripts["expert"])
    print(f"Mean reward: best constant {constant:.3f}, expert {expert:.3f}")
    met: list[bool] = []
    for seed in _SEEDS:
        model.close()
        with serving("payments") as url:
            trial = Trial.of(out / f"payments-{seed}", env=url, levels=[0], seed=seed)
            warm, trained, greedy = (
                fmean(record["reward"] for record in trial.score(model, *weights, url))
                for weights in (("warm_start", False), ("adapter", False), ("adapter", True))
            )
        print(f"  warm start {warm:.3f}, trained {trained:.3f}, greedy {greedy:.3f}")
        share = (trained - constant) / (expert - constant)
        met += [trial.in_time(), judge("Share of the way from the best constant to the expert", share, 0.5)]
    return met


def other(out: Path, env: str) -> list[bool]:
    trial = Trial.of(out / (env if env in registry.BUILT_IN else f"other-{key_of(env) % 10_000}"), env=env)
    print((trial.run.path / "metrics" / "results.md").read_text())
    return [trial.in_time()]


def main() -> int:
    cases = {"sysadmin": sysadmin, "imitation": imitation, "served": served, "payments": payments}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(cases))
    parser.add_argument("--out", type=Path, default=Path("runs"))
    args = parser.parse_args()
    met, out = list[bool](), args.out.absolute()
    for case in args.cases:
        with closing(ModelProcess()) as model:
            met += cases[case](out, model) if case in cases else other(out, case)
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())

"""What the defaults learn in minutes, from a name, a file or a URL alone. Run it on an idle machine.

python -m benchmarks.learning Wards Guess Orchard Brief
    Any class of benchmarks/tasks.py, in five minutes with no warm start. The median seed gets 90% of the way from the
    best constant to the best policy, or for free text 80% from the base model. No seed ends at the constant.
python -m benchmarks.learning Wards Guess Orchard Brief --race
    Also the time to 80% of that way, against stock GRPOTrainer: 10 times sooner on Wards, and 3 times on the others.
    That can take two hours a seed.
python -m benchmarks.learning length sentiment
    A table of prompts with a reward function: 80% of the way, or a clear gain with replies that differ by prompt.
python -m benchmarks.learning blackjack frozenlake taxi payments table
    Half the way from the best constant action to the best known policy, with an interval above the constant.
python -m benchmarks.learning http://localhost:8000 --best 1.0
    The same for any other environment, given its best known reward.
python -m benchmarks.learning debugger authz api-testing
    Better than `random` and the best constant, with an interval above zero.
python -m benchmarks.learning sysadmin
    For each seed and 200 test problems: 75% fixed, 80% on levels 0 and 1, and under 2% destroying something.
python -m benchmarks.learning further
    From that agent, 20 minutes of GRPO alone remove a third of its failures on 400 problems. Imitation gets as long.
python -m benchmarks.learning slow
    A server with one session, 300 ms of latency and long episodes: within 11 minutes.

Each case is a sweep in --out, whose finished runs are kept. Ends with status 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import json
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any

from benchmarks import race, tasks
from benchmarks.targets import judge
from envs import registry
from envs.core import Agent, Environment, Problem, key_of
from training import rollout
from training.config.presets import make_config
from training.evaluation.scoring import EvaluationRequest, evaluate
from training.launch import queue, sweep
from training.policy.fields import list_actions
from training.report.comparison import compare
from training.report.comparison_text import as_text
from training.report.model import BASE, TRAINED, WARM
from training.report.statistics import paired
from training.rollout.constant import ConstantAgent
from training.runs import Run, remaining_seconds
from training.runs.continuing import continued

TABLE = str(Path(__file__).parent / "data" / "support.csv")
_REWARDS = Path(__file__).with_name("rewards.py")
_TASKS = {name: task for name, task in vars(tasks).items() if hasattr(task, "best")}
_BEST_KNOWN = {
    "blackjack": ("gym:Blackjack-v1", -0.045),  # Basic strategy.
    "frozenlake": ("gym:FrozenLake-v1", 0.74),  # The optimal policy, within the limit of 100 steps.
    "taxi": ("gym:Taxi-v4", 7.9),  # The optimal policy.
    "table": (TABLE, 1.0),
}
_LEAST_PROBLEMS, _BUILT_IN_PROBLEMS, _SYSADMIN_PROBLEMS, _PAIRED_PROBLEMS = 60, 120, 200, 400

Record = dict[str, Any]


def trained(path: Path, most_minutes: float = 10, **settings: Any) -> tuple[Run, list[bool]]:
    """A finished run, and whether it kept to its time."""
    (only,) = seeded(path, [0], most_minutes, **settings)
    return only


def seeded(path: Path, seeds: Sequence[int], most_minutes: float = 10, **settings: Any) -> list[tuple[Run, list[bool]]]:
    """`trained` for each seed. They are a sweep, in the folder `path`."""
    runs = sweep.start(sweep.plan(settings, {"seed": seeds}, None, make_config), None, path)
    try:
        finished = [watched(run, most_minutes) for run in runs]
    finally:
        sweep.stop(runs)
    print(f"\n{as_text(compare(runs))}\n" * (len(runs) > 1), end="")
    return finished


def watched(run: Run, most_minutes: float) -> tuple[Run, list[bool]]:
    path, forecasts = run.path, []
    while queue.pending([run], path.parent):
        if run.status.live:
            forecasts.append((run.status.elapsed_seconds, remaining_seconds(run) or 0.0))
        time.sleep(2)
    if (status := run.status).state != "finished" or not run.results:
        sys.exit(f"{path} is {status.state}. {status.error or ''} Delete it to start again.")
    warm, grpo = run.training_seconds()
    print(f"\n== {path.name}: warm start {warm:.0f} s, GRPO {grpo:.0f} s in {len(run.steps())} steps")
    print(run.results["verdict"], *run.results["cautions"], flush=True)
    for row in run.results["comparisons"]:
        if (row["before"], row["after"], row["metric"]) == (WARM, TRAINED, "total_reward"):
            print(f"GRPO's own gain in reward: {row['delta']:+.3f} ({row['low']:+.3f} to {row['high']:+.3f})")
    met = [judge("Minutes in all", status.elapsed_seconds / 60, most=most_minutes)]
    # In the last minute a quarter is only a few seconds.
    errors = [
        abs(left / (status.elapsed_seconds - now) - 1)
        for now, left in forecasts
        if 60 < now < status.elapsed_seconds - 60
    ]
    return run, met + ([judge("Largest error in the time left", max(errors), most=0.25)] if errors else [])


def records(run: Run, agent: str) -> list[Record]:
    return [record for entry in run.episodes(agent) if (record := run.episode(entry.offset))]


def tested(run: Run, env: Environment, least: int = _LEAST_PROBLEMS) -> list[Record]:
    """The trained model's test episodes. If the run had time for only a few, more are played now, in the same way."""
    played, kept = records(run, "trained_model"), run.path / ".scores.json"
    if len(played) < least:
        if not kept.exists():
            request = EvaluationRequest([str(run.path)], least, baselines=False)
            kept.write_text(json.dumps([episode.record() for episode in evaluate(env, request).played[str(run.path)]]))
        played = [record | {"group": number} for number, record in enumerate(json.loads(kept.read_text()))]
    return [record for record in played if record["reward"] is not None]


def rewards_of(agent: Agent, env: Environment, run: Run, played: Sequence[Record]) -> list[float]:
    entries = [(Problem(**record["problem"]), key_of(record["group"])) for record in played]
    return [episode.reward or 0.0 for episode in rollout.play(env, agent, entries, max_turns=run.config.max_turns)]


def above(name: str, rival: Sequence[float], own: Sequence[float]) -> bool:
    gain = paired(rival, own)
    scores = f"{fmean(own):.3f} against {fmean(rival):.3f} for {name}"
    print(f"{len(own)} test problems: {scores} (95% interval of the gain: {gain.low:+.3f} to {gain.high:+.3f})")
    return judge(f"The interval's lower end, over {name}", gain.low, 1e-9)


def best_constant(env: Environment, run: Run, played: Sequence[Record]) -> list[float]:
    """The run's own, or a listed action that does better on these very test problems."""
    replies = [record["turns"][0]["reply"] for record in records(run, "baseline:constant")[:1]]
    replies += map(env.action_format.render, list_actions(env.action_format, run.config.fixed_fields) or ())
    return max((rewards_of(ConstantAgent(reply), env, run, played) for reply in dict.fromkeys(replies)), key=fmean)


def halfway(run: Run, env: Environment, best: float | None) -> list[bool]:
    played = tested(run, env)
    own, constant = [record["reward"] for record in played], best_constant(env, run, played)
    if best is None:
        best = fmean(rewards_of(rollout.ScriptedAgent(env.scripts["expert"]), env, run, played))
    share = (fmean(own) - fmean(constant)) / (best - fmean(constant))
    return [above("the best constant", constant, own), judge(f"Share of the way to {best:.3f}", share, 0.5)]


def with_best_known(out: Path, name: str, spec: str, best: float | None) -> list[bool]:
    run, met = trained(out / name, env=spec)
    with closing(registry.load(spec)) as env:
        return met + halfway(run, env, best)


def share_of_the_way(run: Run, best: float, constant: float | None = None) -> float:
    """On the run's own test, from `constant` or else from the base model."""
    assert run.results
    own, base = (run.results[agent]["all"] for agent in (TRAINED, BASE))
    start = base["total_reward"] if constant is None else constant
    share = (own["total_reward"] - start) / (best - start)
    sizes = f"{run.config.groups} x {run.config.group_size} episodes a step, {len(run.warm_start())} warm-start steps"
    print(
        f"{own['total_reward']:.3f} on {own['episodes']} problems is {share:.0%} of the way from {start:.3f}; {sizes}"
    )
    return share


def against_stock(run: Run, task: Any, enough: float, recipes: int) -> float:
    assert run.results
    start = run.results[BASE]["all"]["total_reward"] if task.constant is None else task.constant
    return race.times_sooner(run, race.Goal(start + 0.8 * (task.best - start), task.best), enough, race.GRID[:recipes])


def from_reward_alone(out: Path, name: str, seeds: Sequence[int], recipes: int) -> list[bool]:
    task, met, shares, ratios, enough = _TASKS[name], [], [], [], 10 if name == "Wards" else 3
    for run, in_time in seeded(out / name, seeds, 5, env=f"{tasks.__file__}:{name}", minutes=5, warm_start_steps=0):
        met.append(in_time[0])
        shares.append(share_of_the_way(run, task.best, task.constant))
        ratios += [against_stock(run, task, enough, recipes)] if recipes else []
    if ratios:
        met.append(judge("Times sooner than stock TRL, at least", median(ratios), enough))
    target = 0.8 if task.constant is None else 0.9
    return [*met, judge("Median share", median(shares), target), judge("Lowest share", min(shares), 0.1)]


def keeps_to_its_prompts(played: Sequence[Record]) -> bool:
    """Whether a reply has more words of its own prompt than of another. Replies that merely vary do not."""
    prompts = [set(re.findall(r"\w+", one["start"].lower())) for one in played]
    replies = [set(re.findall(r"\w+", one["turns"][0]["reply"].lower())) for one in played]
    own, other = (
        [len(prompt & reply) for prompt, reply in zip(some, replies, strict=True)]
        for some in (prompts, prompts[1:] + prompts[:1])
    )
    return above("the words shared with another prompt", other, own)


def with_a_reward_function(out: Path, name: str, seeds: Sequence[int], minutes: float) -> list[bool]:
    out.mkdir(parents=True, exist_ok=True)
    prompts, met, shares = out / "notes.jsonl", [], []
    notes = dict.fromkeys(map(tasks.note, range(2000)))
    prompts.write_text("".join(json.dumps({"prompt": note}) + "\n" for note in notes))
    reward = {"reward": f"{_REWARDS}:{name}"}
    for run, in_time in seeded(out / name, seeds, minutes, env=str(prompts), env_options=reward, minutes=minutes):
        met.append(in_time[0])
        shares.append(share_of_the_way(run, 0.0 if name == "length" else 1.0))
        if name == "sentiment":
            before, after = records(run, BASE), records(run, TRAINED)
            both = min(len(before), len(after))
            met.append(above("the base model", *([one["reward"] for one in side[:both]] for side in (before, after))))
            met.append(keeps_to_its_prompts(after))
    return met + ([judge("Median share", median(shares), 0.8)] if name == "length" else [])


@contextmanager
def serving(*command: str) -> Iterator[str]:
    with subprocess.Popen([sys.executable, "-m", *command], stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            yield next(word for line in server.stdout for word in line.split() if word.startswith("http://"))
        finally:
            server.terminate()


def payments(out: Path) -> list[bool]:
    with serving("gymdeck", "serve", "payments", "--port", "0") as url:
        run, met = trained(out / "payments", env=url, levels=[1])
        with closing(registry.load(url)) as env, closing(registry.load("payments")) as local:
            played = tested(run, env)
            expert = rewards_of(rollout.ScriptedAgent(local.scripts["expert"]), local, run, played)
            return met + halfway(run, env, fmean(expert))


def built_in(out: Path, name: str) -> list[bool]:
    run, met = trained(out / name, env=name)
    with closing(registry.load(name, run.config.env_options)) as env:
        played = tested(run, env, _BUILT_IN_PROBLEMS)
        own = [record["reward"] for record in played]
        chance = rewards_of(rollout.ScriptedAgent(env.scripts["random"]), env, run, played)
        return [*met, above("random", chance, own), above("the best constant", best_constant(env, run, played), own)]


def greedy_episodes(run: Run, count: int, test_set: str | None = None) -> list[Record]:
    kept = run.path / f".scores-{test_set}-{count}.json"
    if not kept.exists():
        request = EvaluationRequest([str(run.path)], count, test_set=test_set, greedy=True, baselines=False)
        with closing(registry.load("sysadmin")) as env:
            kept.write_text(json.dumps([episode.record() for episode in evaluate(env, request).played[str(run.path)]]))
    return list(json.loads(kept.read_text()))


def sysadmin_scores(run: Run, test_set: str | None = None) -> tuple[list[float], float]:
    """The greedy fix rate at each level, and the share of episodes that destroyed something."""
    played = greedy_episodes(run, _SYSADMIN_PROBLEMS, test_set)
    rates = [fmean(bool(one["fixed"]) for one in played if one["problem"]["level"] == level) for level in range(4)]
    print(f"Fixed by level, {test_set or 'pinned problems'}: {', '.join(f'{rate:.0%}' for rate in rates)}")
    return rates, fmean(one["reason"] == "destroyed" for one in played)


def sysadmin(out: Path, seeds: Sequence[int] = (0, 1)) -> list[bool]:
    met = []
    for run, in_time in seeded(out / "sysadmin", seeds, 15, env="sysadmin"):
        rates, destroyed = sysadmin_scores(run)
        met += [
            *in_time,
            judge("Fixed, all levels", fmean(rates), 0.75),
            judge("Levels 0 and 1", fmean(rates[:2]), 0.8),
        ]
        met.append(judge("Destroyed something", destroyed, most=0.0199))
        sysadmin_scores(run, "new-styles")
    return met


def further(out: Path) -> list[bool]:
    start, _ = trained(out / "sysadmin", 15, env="sysadmin")
    before, removed = [float(not one["fixed"]) for one in greedy_episodes(start, _PAIRED_PROBLEMS)], {}
    for name, alone in (("GRPO", {"warm_start_steps": 0}), ("imitation", {"warm_start": "expert", "steps": 0})):
        settings = continued({"from_run": str(start.path), "minutes": 20, **alone})
        ((run, _),) = seeded(out / f"further-{name}", [settings.pop("seed")], 20, **settings)
        after = [float(not one["fixed"]) for one in greedy_episodes(run, _PAIRED_PROBLEMS)]
        change, removed[name] = paired(before, after), 1 - sum(after) / sum(before)
        print(f"Failures after {name}: {sum(before):.0f} to {sum(after):.0f} ({change.low:+.1%} to {change.high:+.1%})")
    return [judge("Share of the failures that GRPO removed", removed["GRPO"], 1 / 3)]


def slow(out: Path) -> list[bool]:
    with serving("benchmarks.slow_server") as url:
        run, met = trained(out / "slow", most_minutes=11, env=url)
    print((run.path / "metrics" / "results.md").read_text())
    return [*met[:1], judge("Requests", run.decisions()[-1].requests, most=run.config.max_requests)]


def main() -> int:
    cases: dict[str, Callable[[Path], list[bool]]] = {
        **{
            name: partial(with_best_known, name=name, spec=spec, best=best)
            for name, (spec, best) in _BEST_KNOWN.items()
        },
        "payments": payments,
        **{name: partial(built_in, name=name) for name in ("debugger", "authz", "api-testing")},
        "sysadmin": sysadmin,
        "further": further,
        "slow": slow,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "cases", nargs="*", default=["Wards", "Guess", "Orchard", "Brief", "length", "sentiment", *cases]
    )
    parser.add_argument("--out", type=Path, default=Path("runs"))
    parser.add_argument(
        "--best", type=float, help="The best known reward of another environment. Default: its expert's"
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="For the first two kinds, and sysadmin")
    parser.add_argument(
        "--race", type=int, nargs="?", default=0, const=len(race.GRID), help="Race this many of stock TRL's recipes"
    )
    parser.add_argument("--minutes", type=float, default=10, help="For length and sentiment")
    args = parser.parse_args()
    cases["sysadmin"] = partial(sysadmin, seeds=args.seeds)
    cases |= {name: partial(from_reward_alone, name=name, seeds=args.seeds, recipes=args.race) for name in _TASKS}
    for name in ("length", "sentiment"):
        cases[name] = partial(with_a_reward_function, name=name, seeds=args.seeds, minutes=args.minutes)
    met, out = list[bool](), args.out.absolute()
    for case in args.cases:
        met += (
            cases[case](out)
            if case in cases
            else with_best_known(out, f"other-{key_of(case) % 10_000}", case, args.best)
        )
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())

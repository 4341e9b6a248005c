"""List the dashboard's runs, newest first, with their scores and what is wrong in each."""

from __future__ import annotations

import argparse
import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from gymdeck.commands._shared import safe

if TYPE_CHECKING:
    from training.runs import Run


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--runs", metavar="DIR", help="The runs folder. Default: GYMDECK_RUNS, or ./runs")
    parser.add_argument("--json", action="store_true", help="Print a JSON list")


def _describe(run: Run) -> dict[str, Any]:
    from training.report.diagnose import diagnose
    from training.report.model import agents_in, read_results

    status, config = run.status, None if run.damage else run.config
    results = read_results(run.results)
    return {
        "name": run.name,
        "path": str(run.path),
        **status.model_dump(include={"state", "phase", "step", "error"}),
        **{name: getattr(config, name, None) for name in ("steps", "env", "model")},
        "grpo_steps": sum(row.step for row in run.steps(-1)),
        "scores": {
            agent.key: {
                "reward": agent.overall.total_reward,
                "fix_rate": agent.overall.fix_rate,
                "episodes": agent.overall.episodes,
            }
            for agent in agents_in(results)
        },
        "verdict": results.verdict if results else None,
        "notices": run.notices,
        "diagnoses": [asdict(found) for found in diagnose(run)],
    }


def _change(scores: dict[str, Any], metric: str, form: str) -> str:
    """The test score of the base model, and of the trained one."""
    values = [scores.get(key, {}).get(metric) for key in ("base_model", "trained_model")]
    if values == [None, None]:
        return "-"
    return " -> ".join("?" if value is None else format(value, form) for value in values)


def run(args: argparse.Namespace) -> int:
    from training.runs import Runs

    runs = Runs(args.runs)
    rows = [_describe(found) for found in runs.all()]
    if args.json:
        print(json.dumps(rows, indent=2))
        return 0
    if not rows:
        print(safe(f"There are no runs in {runs.root}. Start one with `gymdeck train`."))
        return 0
    table = [["RUN", "STATE", "GRPO STEPS", "REWARD", "FIX RATE", "ENVIRONMENT", "MODEL"]]
    for row in rows:
        scores = _change(row["scores"], "reward", "z.2f"), _change(row["scores"], "fix_rate", ".0%")
        cells = row["name"], row["state"], row["grpo_steps"], *scores, row["env"] or "-", row["model"] or "-"
        table.append([safe(cell) for cell in cells])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
    print(lines[0])
    for line, row in zip(lines[1:], rows, strict=True):
        print(line)
        diagnoses = [f"{found['message']} {found['evidence']} {found['setting']}" for found in row["diagnoses"]]
        for remark in filter(None, [row["error"], *diagnoses]):
            print("    " + safe(remark.partition("\n")[0]))
    if any(row["scores"] for row in rows):
        print("\nScores are on test problems: base model -> trained model.")
    return 0

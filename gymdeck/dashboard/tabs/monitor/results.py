"""The Results view: results.json as tables. The file is rewritten as each agent is scored, so it may be partial."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gymdeck.dashboard.render import known, number, percent, render
from training.report.scores import BASE, MODELS, NOT_MEASURES, TRAINED, WARM

_KINDS = {BASE: "base", WARM: "warm", TRAINED: "trained"}
_METRICS = {"total_reward": "reward", "fix_rate": "fix rate"}


@dataclass(frozen=True)
class Scored:
    label: str
    kind: str
    scores: Mapping[str, Any]
    """By task, and `all`."""


def agents_in(results: Mapping[str, Any]) -> list[Scored]:
    scripts = _table(results.get("baseline_agents"))
    agents = [Scored(name, "expert" if name == "expert" else "script", scores) for name, scores in scripts.items()]
    agents += [Scored(label, _KINDS[key], results.get(key, {})) for key, label in MODELS.items()]
    return [agent for agent in agents if _table(_table(agent.scores).get("all"))]


def view(results: Mapping[str, Any], plots: Sequence[tuple[str, str]], why: str) -> str:
    """`why` explains the absence of results."""
    agents = agents_in(results)
    if not agents:
        return render("parts", "empty", title="No scores yet", hint=why)
    totals = [agent.scores["all"] for agent in agents]
    rewards = [0, *filter(known, (total.get("total_reward") for total in totals))]
    rows = [row for row in _items(results.get("comparisons")) if isinstance(row, dict)]
    remarks = [results.get("decoding"), *_items(results.get("caveats"))]
    return render(
        "monitor",
        "results",
        verdict=results.get("verdict"),
        agents=agents,
        measures=sorted({name for total in totals for name in total if known(total[name])} - NOT_MEASURES),
        top=max(rewards),
        bottom=min(rewards),
        comparisons=[_comparison(row, rows) for row in rows],
        breakdown=_breakdown(agents),
        remarks=list(filter(None, remarks)),
        plots=plots,
    )


def _table(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}


def _items(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list) else ()


def _comparison(row: Mapping[str, Any], rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    def label(key: Any) -> str:
        return MODELS.get(str(key), str(key))

    metric = str(row.get("metric"))
    write = percent if metric == "fix_rate" else number
    low, delta, high = ends = [row.get(key) for key in ("low", "delta", "high")]
    shown = {
        "before": label(row.get("before")),
        "after": label(row.get("after")),
        "metric": _METRICS.get(metric, metric.replace("_", " ")),
        "delta": write(delta, signed=True) + (" points" if metric == "fix_rate" else ""),
        "verdict": row.get("verdict", ""),
    }
    if not all(map(known, ends)):
        return shown | {"interval": "none"}
    # Rows of one metric share a scale, with zero in the middle.
    alike = [other.get(end) for other in rows if other.get("metric") == metric for end in ("low", "high")]
    reach = max((abs(end) for end in alike if known(end)), default=0) or 1
    return shown | {
        "interval": f"{write(low, signed=True)} to {write(high, signed=True)}",
        "at": [round(50 + 48 * end / reach, 1) for end in ends if known(end)],
    }


def _breakdown(agents: Sequence[Scored]) -> list[tuple[str, list[Mapping[str, Any]]]]:
    by_level = [_table(agent.scores["all"].get("levels")) for agent in agents]
    levels = sorted({level for table in by_level for level in table}, key=lambda level: (len(level), level))
    tasks = sorted({task for agent in agents for task in agent.scores} - {"all"})
    rows = [(f"level {level}", [_table(table.get(level)) for table in by_level]) for level in levels if len(levels) > 1]
    return rows + [(task, [_table(agent.scores.get(task)) for agent in agents]) for task in tasks if len(tasks) > 1]

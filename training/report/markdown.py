"""results.json as Markdown whose tables also line up in a terminal."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from training.report.scores import BASE, MODELS, NOT_MEASURES, TRAINED, WARM, agents_in, main_metric

Results = Mapping[str, Any]

_MARKUP = re.compile(r"[\\`*<>\[\]|#$~]|(?<![^\W_])_|_(?![^\W_])")
_MOST_ROWS = 40
_STAGES = {(BASE, WARM): "Warm start", (WARM, TRAINED): "GRPO", (BASE, TRAINED): "Both together"}


def plain(text: object) -> str:
    """One line that can be neither markup nor a terminal escape."""
    line = "".join(char if char.isprintable() else " " for char in str(text))
    return _MARKUP.sub(r"\\\g<0>", " ".join(line.split()))


def label(key: str) -> str:
    return MODELS.get(key, key)


def metric_name(metric: str) -> str:
    return "reward" if metric == "total_reward" else metric.replace("_pct", " (%)").replace("_", " ")


def figure(value: float | None, metric: str) -> str:
    return "-" if value is None else f"{value:.1%}" if metric == "fix_rate" else f"{value:z.2f}"


def change(row: Mapping[str, Any]) -> tuple[str, str]:
    """A comparison's difference and its interval, in words."""
    if row["metric"] == "fix_rate":
        delta, low, high = (f"{100 * row[key]:+z.1f}" for key in ("delta", "low", "high"))
        return f"{delta} points", f"{low} to {high}"
    places = 2 if max(abs(row["low"]), abs(row["high"])) >= 0.2 else 3
    delta, low, high = (f"{row[key]:+z.{places}f}" for key in ("delta", "low", "high"))
    return delta, f"{low} to {high}"


def duration(seconds: float) -> str:
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{seconds:.0f} s" if seconds < 90 else f"{hours} h {minutes} min" if hours else f"{seconds / 60:.1f} min"


def table(head: Sequence[str], rows: Sequence[Sequence[object]], right: Sequence[int] = ()) -> str:
    cells = [[plain(cell) for cell in row] for row in (head, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    rule = ["-" * (width - 1) + (":" if column in right else "-") for column, width in enumerate(widths)]
    padded = [
        [
            cell.rjust(widths[column]) if column in right else cell.ljust(widths[column])
            for column, cell in enumerate(row)
        ]
        for row in cells
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in (padded[0], rule, *padded[1:]))


def _overall(agents: Mapping[str, Any]) -> str:
    totals = {key: scores["all"] for key, scores in agents.items()}
    measures = sorted({name for total in totals.values() for name in total} - NOT_MEASURES)
    metrics = [
        metric
        for metric in ("total_reward", "fix_rate", *measures[:6])
        if any(total.get(metric) is not None for total in totals.values())
    ]
    rows = [
        [label(key), *(figure(total.get(metric), metric) for metric in metrics), total["episodes"]]
        for key, total in totals.items()
    ]
    head = ["Agent", *(metric_name(metric).capitalize() for metric in metrics), "Episodes"]
    return table(head, rows, range(1, len(head)))


def _breakdown(kind: str, parts: Mapping[str, Mapping[str, Any]], metric: str) -> list[str]:
    """`parts` maps each agent to its averages by level, or by task."""
    names = list(dict.fromkeys(name for part in parts.values() for name in part))
    if len(names) < 2:
        return []
    rows = [
        [
            name,
            max(part[name]["episodes"] for part in parts.values() if name in part),
            *(figure(part.get(name, {}).get(metric), metric) for part in parts.values()),
        ]
        for name in names[:_MOST_ROWS]
    ]
    head = [kind.capitalize(), "Problems", *map(label, parts)]
    more = [f"The other {len(names) - _MOST_ROWS} are in results.json."] if len(names) > _MOST_ROWS else []
    return [f"{metric_name(metric).capitalize()} by {kind}:", table(head, rows, range(1, len(head))), *more]


def scores_section(results: Results) -> list[str]:
    return [_overall(agents)] if (agents := agents_in(results)) else []


def breakdown_section(results: Results) -> list[str]:
    agents = agents_in(results)
    # The models, and the best script to measure them by: every baseline would not fit a terminal.
    scripts = [key for key in agents if key not in MODELS and agents[key]["all"]["episodes"]]
    best = max(scripts, key=lambda key: agents[key]["all"]["total_reward"], default=None)
    shown = {key: agents[key] for key in (*MODELS, best) if key in agents}
    metric = main_metric(agents)
    levels = {key: scores["all"]["levels"] for key, scores in shown.items()}
    tasks = {
        key: {task: averages for task, averages in scores.items() if task != "all"} for key, scores in shown.items()
    }
    return _breakdown("level", levels, metric) + _breakdown("task", tasks, metric)


def differences_section(results: Results) -> list[str]:
    rows, last = [], None
    for row in results.get("comparisons", ()):
        pair = row["before"], row["after"]
        if row["before"] in MODELS or row["metric"] in NOT_MEASURES:
            stage = "Training" if pair == (BASE, TRAINED) and WARM not in results else _STAGES.get(pair)
            title = "" if pair == last else stage or f"Trained vs {row['before']}"
            rows.append([title, metric_name(row["metric"]), *change(row), row["verdict"]])
            last = pair
    if not rows:
        return []
    how = "Each difference is paired: both agents played the same problems."
    if WARM in results:
        how += " GRPO's is measured from the warm start."
    return [how, table(["Change", "Metric", "Difference", "95% interval", "Verdict"], rows, (2, 3))]


def notes_section(results: Results) -> list[str]:
    notes = [*results.get("caveats", ()), *results.get("diagnoses", ()), *results.get("notices", ())]
    return ["\n".join(f"- {plain(note)}" for note in notes)] if notes else []


def training_sentence(results: Results) -> str:
    done, stages = results["training"], []
    if done["warm_start_steps"]:
        source, seconds = done["warm_start_source"], duration(done["warm_start_seconds"])
        stages.append(f"{done['warm_start_steps']} warm-start steps ({source}, {seconds})")
    if done["grpo_steps"]:
        stages.append(f"{done['grpo_steps']} GRPO steps ({duration(done['grpo_seconds'])})")
    return plain(f"Training: {', then '.join(stages)}." if stages else "No training step has been taken.")


def section(title: str, blocks: Sequence[str]) -> list[str]:
    return [title, *blocks] if blocks else []


def render(results: Results) -> str:
    """The comparisons come last, since the end is what a terminal leaves on screen."""
    blocks = [
        f"# {plain(results['training_args']['model'])} on {plain(results['environment'])}",
        plain(results["verdict"]),
        f"{training_sentence(results)} {plain(results.get('decoding', ''))}".strip(),
        *section("## Scores", scores_section(results) + breakdown_section(results)),
        *section("## Keep in mind", notes_section(results)),
        *section("## Comparisons", differences_section(results)),
    ]
    return "\n\n".join(blocks) + "\n"

"""results.json as Markdown whose tables also line up in a terminal."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from training.report.model import (
    ALL,
    BASE,
    MODELS,
    TRAINED,
    WARM,
    Averages,
    Comparison,
    FailureGroup,
    Results,
    ScoredAgent,
    agents_in,
    label,
    main_metric,
)

_MARKUP = re.compile(r"[\\`*<>\[\]|#$~]|(?<![^\W_])_|_(?![^\W_])")
_MOST_ROWS = 40
_STAGES = {(BASE, WARM): "Warm start", (WARM, TRAINED): "GRPO", (BASE, TRAINED): "Both together"}


def plain(text: object) -> str:
    """One line that can be neither markup nor a terminal escape."""
    line = "".join(char if char.isprintable() else " " for char in str(text))
    return _MARKUP.sub(r"\\\g<0>", " ".join(line.split()))


def for_terminal(text: str) -> str:
    """Markdown without the backslashes that `plain` added. Table cells keep their width."""

    def unescaped(cell: re.Match[str]) -> str:
        return re.sub(r"\\(.)", r"\1", cell[1]).ljust(len(cell[1]) if cell[2] else 0) + cell[2]

    return re.sub(r"((?:\\.|[^|\n])+)(\|?)", unescaped, text)


def metric_name(metric: str) -> str:
    return "reward" if metric == "total_reward" else metric.replace("_pct", " (%)").replace("_", " ")


def figure(value: float | None, metric: str) -> str:
    return "-" if value is None else f"{value:.1%}" if metric == "fix_rate" else f"{value:z.2f}"


def change(row: Comparison) -> tuple[str, str]:
    """A comparison's difference and its interval, in words."""
    if row.metric == "fix_rate":
        delta, low, high = (f"{100 * value:+z.1f}" for value in (row.delta, row.low, row.high))
        return f"{delta} points", f"{low} to {high}"
    places = 2 if max(abs(row.low), abs(row.high)) >= 0.2 else 3
    delta, low, high = (f"{value:+z.{places}f}" for value in (row.delta, row.low, row.high))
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


def _overall(totals: Mapping[str, Averages]) -> str:
    measures = sorted({name for total in totals.values() for name in total.measures})
    metrics = [
        metric
        for metric in ("total_reward", "fix_rate", *measures[:6])
        if any(total.value(metric) is not None for total in totals.values())
    ]
    rows = [
        [name, *(figure(total.value(metric), metric) for metric in metrics), total.episodes]
        for name, total in totals.items()
    ]
    head = ["Agent", *(metric_name(metric).capitalize() for metric in metrics), "Episodes"]
    return table(head, rows, range(1, len(head)))


def _breakdown(kind: str, parts: Mapping[str, Mapping[str, Averages]], metric: str) -> list[str]:
    """`parts` maps each agent's key to its averages by level, or by task."""
    names = list(dict.fromkeys(name for part in parts.values() for name in part))
    if len(names) < 2:
        return []
    more = []
    if len(names) > _MOST_ROWS:
        last = parts[next((key for key in reversed(MODELS) if key in parts), next(iter(parts)))]
        more = [f"These are the weakest {_MOST_ROWS}. The other {len(names) - _MOST_ROWS} are in results.json."]
        names = sorted(last, key=lambda name: last[name].value(metric) or 0.0)[:_MOST_ROWS]
    rows = [
        [
            name,
            max(part[name].episodes for part in parts.values() if name in part),
            *(figure(part.get(name, Averages()).value(metric), metric) for part in parts.values()),
        ]
        for name in names
    ]
    head = [kind.capitalize(), "Problems", *map(label, parts)]
    return [f"{metric_name(metric).capitalize()} by {kind}:", table(head, rows, range(1, len(head))), *more]


def scores_section(results: Results) -> list[str]:
    blocks = [_overall({agent.label: agent.overall for agent in agents})] if (agents := agents_in(results)) else []
    for name, scores in results.test_sets.items():
        totals = {label(key): tasks[ALL] for key, tasks in scores.items()}
        blocks += [f"On the further held-out set, {plain(name)}:", _overall(totals)]
    return blocks


def breakdown_section(results: Results) -> list[str]:
    agents = agents_in(results)
    # The models, and the best script to measure them by: every baseline would not fit a terminal.
    scripts = [agent for agent in agents if agent.key not in MODELS and agent.overall.episodes]
    shown: list[ScoredAgent] = [agent for agent in agents if agent.key in MODELS]
    shown += sorted(scripts, key=lambda agent: -(agent.overall.total_reward or 0.0))[:1]
    metric = main_metric(agents)
    levels = {agent.key: agent.overall.levels for agent in shown}
    return _breakdown("level", levels, metric) + _breakdown("task", {agent.key: agent.tasks for agent in shown}, metric)


def failures_table(groups: Sequence[FailureGroup]) -> str:
    rows = [[group.label, group.count, group.last_reply] for group in groups[:_MOST_ROWS]]
    return table(["How it ended", "Episodes", "Commonest last reply"], rows, (1,))


def failures_section(results: Results) -> list[str]:
    """The failures of the latest model that has been scored."""
    models = [agent for agent in agents_in(results) if agent.key in (WARM, TRAINED)]
    if not models or not (groups := results.failures.get(models[-1].key)):
        return []
    model = "trained model" if models[-1].key == TRAINED else "warm-started model"
    failed = sum(group.count for group in groups)
    return [f"The {model} failed {failed} of {models[-1].overall.episodes} test episodes.", failures_table(groups)]


def differences_table(titled: Sequence[tuple[str, Comparison]]) -> str:
    """A title is written once, on the first of its rows."""
    rows = [
        [
            title if not index or title != titled[index - 1][0] else "",
            metric_name(row.metric),
            *change(row),
            row.verdict,
        ]
        for index, (title, row) in enumerate(titled)
    ]
    return table(["Change", "Metric", "Difference", "95% interval", "Verdict"], rows, (2, 3))


def differences_section(results: Results) -> list[str]:
    stages = _STAGES if results.warm_start_model else {(BASE, TRAINED): "Training"}
    titled = [
        (stages.get((row.before, row.after), f"Trained vs {label(row.before)}"), row)
        for row in results.comparisons
        if row.before in MODELS or row.metric in ("total_reward", "fix_rate")
    ]
    if not titled:
        return []
    how = "Each difference is paired: both agents played the same problems."
    if results.warm_start_model:
        how += " GRPO's is measured from the warm start."
    return [how, differences_table(titled)]


def notes_section(results: Results) -> list[str]:
    notes = [*results.caveats, *results.diagnoses, *results.notices]
    return ["\n".join(f"- {plain(note)}" for note in notes)] if notes else []


def training_sentence(results: Results) -> str:
    done, stages = results.training, []
    if done.warm_start_steps:
        seconds = duration(done.warm_start_seconds)
        stages.append(f"{done.warm_start_steps} warm-start steps ({done.warm_start_source}, {seconds})")
    if done.grpo_steps:
        stages.append(f"{done.grpo_steps} GRPO steps ({duration(done.grpo_seconds)})")
    return plain(f"Training: {', then '.join(stages)}." if stages else "No training step has been taken.")


def section(title: str, blocks: Sequence[str]) -> list[str]:
    return [title, *blocks] if blocks else []


def render(results: Results) -> str:
    """The comparisons come last, since the end is what a terminal leaves on screen."""
    blocks = [
        f"# {plain(results.training_args['model'])} on {plain(results.environment)}",
        plain(results.verdict),
        f"{training_sentence(results)} {plain(results.decoding)}".strip(),
        *section("## Scores", scores_section(results) + breakdown_section(results)),
        *section("## Why it fails", failures_section(results)),
        *section("## Keep in mind", notes_section(results)),
        *section("## Comparisons", differences_section(results)),
    ]
    return "\n\n".join(blocks) + "\n"

"""Which curves there are, and the rows of them that a page does not have yet. static/curves.js draws them."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

import gradio as gr

from gymdeck.dashboard.render import digest, known, panel, render
from gymdeck.dashboard.tabs.monitor.results import agents_in
from training.report.diagnose import LOSS_NOTE
from training.runs import Run
from training.runs.records import StepRow, WarmStartRow

_Row = StepRow | WarmStartRow


@dataclass(frozen=True)
class _Chart:
    key: str
    title: str
    note: str = ""
    size: Literal["large", "small", "more"] = "more"
    percent: bool = False
    table: Literal["steps", "warm"] = "steps"
    always: bool = False
    """Shown even before it has data."""
    warm: str | None = None
    """The warm start's column that belongs on the same axis."""
    lines: str | tuple[tuple[str, str], ...] | None = None
    """Several columns of the chosen run (by prefix, or listed with labels), in place of one column of each run."""
    whole: bool = False
    """Whole numbers, which are not smoothed."""
    unknown: str | None = None


_CHARTS = (
    _Chart("reward", "Reward", size="large", always=True, warm="validation_reward"),
    _Chart(
        "fix_rate",
        "Fix rate",
        size="large",
        percent=True,
        always=True,
        warm="validation_fix_rate",
        unknown="Unknown: this environment does not report success",
    ),
    _Chart(
        "warm_loss", "Warm-start loss", "Imitation comes before GRPO. This loss should fall.", "small", table="warm"
    ),
    _Chart("loss", "GRPO loss", LOSS_NOTE, "small", always=True),
    _Chart("parts", "Reward parts", "What the reward is made of, an episode.", lines="part:"),
    _Chart("level", "Level", "Where the curriculum is.", whole=True),
    _Chart(
        "flat",
        "Flat groups",
        "A group whose rewards are all equal teaches nothing.",
        percent=True,
        lines=(("flat_groups", "flat"), ("all_failing", "all failing"), ("all_succeeding", "all succeeding")),
    ),
    _Chart("entropy", "Entropy", "It falls as the agent grows sure. At zero it has stopped exploring."),
    _Chart("reply_tokens", "Tokens a reply"),
    _Chart("turns", "Turns an episode"),
    _Chart(
        "bad_replies",
        "Bad replies",
        percent=True,
        lines=(("invalid_replies", "invalid"), ("cut_off_replies", "cut off")),
    ),
    _Chart(
        "variety",
        "Variety",
        "Distinct ones in a step.",
        lines=(("unique_transcripts", "transcripts"), ("unique_problems", "problems"), ("unique_replies", "replies")),
    ),
    _Chart("seconds", "Seconds a step"),
    _Chart(
        "time",
        "Where the seconds go",
        lines=(("sampling_seconds", "sampling"), ("env_seconds", "environment"), ("update_seconds", "update")),
    ),
    _Chart("success_average", "Success average", "The curriculum changes level by this.", percent=True),
    _Chart("kl", "KL", "Distance from the warm-started model."),
    _Chart("grad_norm", "Gradient norm", "Before clipping."),
    _Chart("learning_rate", "Learning rate"),
)


def board() -> gr.HTML:
    script = f"""
    const board = window.gymdeck.mount(element.querySelector(".board"), {json.dumps([asdict(c) for c in _CHARTS])});
    watch("value", () => board.take(JSON.parse(props.value)));
    trigger("expand");  // Asks for a tick at once.
    """
    return panel(name="curves", html_template=render("monitor", "board"), js_on_load=script)


HELD = "JSON.stringify(window.gymdeck.board?.held() ?? {})"
"""A script for what the page has; nothing, until its charts exist.
 The server keeps nothing for a viewer, and a lost reply loses no row."""


def news(runs: Sequence[Run], held: Any) -> str | None:
    """What a page that has `held` lacks, if anything. The first run is the chosen one; the rest are laid over it."""
    view: dict[str, Any] = {"names": [run.name for run in runs], "marks": {}}
    if runs:
        config, status = runs[0].config, runs[0].status
        # A time limit can end the warm start short of its planned steps.
        warm_steps = len(runs[0].warm_start()) if "warm_start" in status.completed else config.warm_start_steps
        agents = [agent for agent in agents_in(runs[0].results or {}) if agent.kind != "trained"]
        view |= {"live": status.live, "steps": config.steps, "warm_steps": warm_steps}
        for chart, metric in (("reward", "total_reward"), ("fix_rate", "fix_rate")):
            view["marks"][chart] = [
                {"label": agent.label, "kind": agent.kind, "value": value}
                for agent in agents
                if known(value := agent.scores["all"].get(metric))
            ]
    outline = digest(json.dumps(view))
    stale = _dig(held, "outline") != outline
    view |= {"outline": outline, "runs": []}
    for run in runs:
        entry: dict[str, Any] = {"name": run.name}
        tables: dict[str, Sequence[_Row]] = {"steps": run.steps(), "warm": run.warm_start()}
        for name, rows in tables.items():
            end = _dig(held, "runs", run.name, name)
            start, mark = _rows_held(rows, end), _mark(rows, len(rows))
            stale = stale or end != [len(rows), mark]
            entry[name] = {"start": start, "mark": mark, "columns": _columns(rows[start:])}
        view["runs"].append(entry)
    return json.dumps(view, separators=(",", ":")) if stale else None


def _dig(data: Any, *keys: str) -> Any:
    for key in keys:
        data = data.get(key) if isinstance(data, dict) else None
    return data


def _mark(rows: Sequence[_Row], count: int) -> str:
    """Tells a row from the one that replaces it when a resumed run repeats a step."""
    return f"{rows[count - 1].step} {rows[count - 1].seconds}" if count else ""


def _rows_held(rows: Sequence[_Row], end: Any) -> int:
    match end:
        case [int(count), mark] if 0 <= count <= len(rows) and mark == _mark(rows, count):
            return count
    return 0


def _columns(rows: Sequence[_Row]) -> dict[str, list[float | None]]:
    columns: dict[str, list[float | None]] = {}
    for index, row in enumerate(rows):
        parts = {f"part:{name}": value for name, value in row.parts.items()} if isinstance(row, StepRow) else {}
        for key, value in (vars(row) | parts).items():
            if known(value) and not isinstance(value, bool):
                if key not in columns:
                    columns[key] = [0 if key in parts else None] * len(rows)
                columns[key][index] = value if isinstance(value, int) else float(f"{value:.5g}")
    return columns

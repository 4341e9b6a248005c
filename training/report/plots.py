"""The report's charts. Figures are made without pyplot, so nothing needs a display or shares state."""

from __future__ import annotations

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from training.report import markdown
from training.report.scores import BASE, BASELINE, MODELS, TRAINED, WARM, Record, agents_in, values_of
from training.report.statistics import paired
from training.runs import Run

_COLOURS = {BASE: "#0072b2", WARM: "#e69f00", TRAINED: "#009e73"}
_GREY, _INK = "#a3a9b3", "#30343b"
_BARS = {
    "reward_comparison": ("total_reward",),
    "fix_rate_comparison": ("fix_rate",),
    "bugs_comparison": ("bugs_found", "bugs_fixed"),
    "coverage_comparison": ("coverage_pct",),
}
_DETAILS = {
    "level": "Level",
    "flat_groups": "Flat groups",
    "invalid_replies": "Invalid replies",
    "entropy": "Entropy",
    "kl": "KL from the warm start",
    "grad_norm": "Gradient norm",
    "reply_tokens": "Tokens a reply",
    "seconds": "Seconds a step",
}
_SHARES = ("fix_rate", "flat_groups", "invalid_replies")


def _name(key: str) -> str:
    """A dollar sign would start a formula."""
    return "".join(filter(str.isprintable, markdown.label(key)[:30])).replace("$", r"\$")


def _tidy(axes: Axes, title: str, grid: Any = "y") -> None:
    axes.set_title(title, loc="left", fontsize=11, color=_INK)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(_GREY)
    axes.tick_params(color=_GREY, labelcolor=_INK, labelsize=9)
    axes.grid(axis=grid, color="#e8eaee")
    axes.set_axisbelow(True)


def _interval(values: Sequence[float], metric: str) -> tuple[float, float]:
    """The 95% interval of one agent's mean."""
    if metric == "fix_rate":
        from scipy.stats import binomtest

        return tuple(binomtest(round(sum(values)), len(values)).proportion_ci(method="wilson"))
    mean = fmean(values)
    around = paired([mean] * len(values), values)
    return max(mean + around.low, min(values)), min(mean + around.high, max(values))


def _bars(agents: Mapping[str, Sequence[Record]], metric: str) -> Figure | None:
    order = [*(phase for phase in agents if phase not in MODELS), *(key for key in MODELS if key in agents)]
    shown = {phase: values for phase in order if (values := values_of(agents[phase], metric))}
    if not shown:
        return None
    figure = Figure((7, 1.2 + 0.42 * len(shown)), layout="constrained")
    axes = figure.subplots()
    for index, (phase, values) in enumerate(shown.items()):
        mean, (low, high) = fmean(values), _interval(values, metric)
        axes.barh(index, mean, 0.62, color=_COLOURS.get(phase, _GREY))
        axes.plot([low, high], [index, index], color=_INK, linewidth=1.2)
        words = markdown.figure(mean, metric)
        axes.annotate(words, (max(high, 0), index), (6, 0), textcoords="offset points", va="center", fontsize=9)
    axes.set_yticks(range(len(shown)), [_name(phase.removeprefix(BASELINE)) for phase in shown])
    axes.invert_yaxis()
    axes.axvline(0, color=_GREY, linewidth=0.8)
    axes.margins(x=0.12)
    if metric == "fix_rate":
        axes.set_xlim(0, 1.12)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    _tidy(axes, f"{markdown.metric_name(metric).capitalize()} on the test problems, with 95% intervals", "x")
    return figure


def _points(rows: Sequence[Any], field: str) -> list[tuple[int, float]]:
    return [(row.step, value) for row in rows if (value := getattr(row, field)) is not None]


def _curve(axes: Axes, points: Sequence[tuple[int, float]], field: str, colour: str) -> None:
    steps, values = zip(*points, strict=True)
    window = max(1, min(len(values) // 6, 100))
    smooth = [fmean(values[max(0, index - window // 2) : index + window // 2 + 1]) for index in range(len(values))]
    marker = "o" if len(values) < 12 else None
    if window > 1:
        axes.plot(steps, values, color=colour, alpha=0.25, linewidth=1, label="each step")
    axes.plot(steps, smooth, color=colour, linewidth=2, marker=marker, label="smoothed" if window > 1 else "each step")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    if field in _SHARES:
        axes.set_ylim(-0.03, 1.03)
        axes.yaxis.set_major_formatter(PercentFormatter(1))


def _learning(points: Sequence[tuple[int, float]], field: str, metric: str, results: Mapping[str, Any]) -> Figure:
    figure = Figure((7, 3.6), layout="constrained")
    axes = figure.subplots()
    _curve(axes, points, field, _COLOURS[TRAINED])
    dashes = iter([":", "-.", (0, (6, 3))])
    for key, scores in agents_in(results).items():
        style: Any = "--" if key in MODELS else next(dashes, None)
        if key != TRAINED and style and (score := scores["all"][metric]) is not None:
            colour = _COLOURS.get(key, "#6b7280")
            axes.axhline(score, color=colour, linestyle=style, linewidth=1.2, label=f"{_name(key)} (test)")
    axes.set_xlabel("GRPO step", fontsize=9)
    _tidy(axes, f"{markdown.metric_name(metric).capitalize()} on training problems")
    figure.legend(loc="outside right center", frameon=False, fontsize=9)
    return figure


def _details(run: Run) -> Figure | None:
    panels = [("Warm start loss", "loss", _points(run.warm_start(), "loss"), WARM)]
    panels += [(title, field, _points(run.steps(), field), TRAINED) for field, title in _DETAILS.items()]
    if not (panels := [panel for panel in panels if panel[2]]):
        return None
    columns = min(3, len(panels))
    rows = -(-len(panels) // columns)
    figure = Figure((max(5, 3.2 * columns), 2.3 * rows), layout="constrained")
    for index, (title, field, points, stage) in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, index)
        if field == "level":
            axes.step(*zip(*points, strict=True), color=_COLOURS[stage], linewidth=2, where="post")
            for axis in (axes.xaxis, axes.yaxis):
                axis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        else:
            _curve(axes, points, field, _COLOURS[stage])
        axes.set_xlabel("Warm-start step" if stage == WARM else "GRPO step", fontsize=8)
        _tidy(axes, title)
    return figure


def _figures(
    run: Run, agents: Mapping[str, Sequence[Record]], results: Mapping[str, Any]
) -> Iterator[tuple[str, Figure | None]]:
    for field, metric in (("reward", "total_reward"), ("fix_rate", "fix_rate")):
        if points := _points(run.steps(), field):
            yield f"{field}_curve", _learning(points, field, metric, results)
    for name, metrics in _BARS.items():
        yield name, next(filter(None, (_bars(agents, metric) for metric in metrics)), None)
    yield "training_curves", _details(run)


def draw(run: Run, agents: Mapping[str, Sequence[Record]], results: Mapping[str, Any]) -> dict[str, bytes]:
    """Each chart that has something to show, as a PNG by its file name."""
    charts = {}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # A baseline may be named in any script.
        for name, figure in _figures(run, agents, results):
            if figure:
                figure.savefig(image := io.BytesIO(), format="png", dpi=130, facecolor="white")
                charts[f"{name}.png"] = image.getvalue()
    return charts

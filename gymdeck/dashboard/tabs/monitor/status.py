"""The top of the Monitor: where a run stands, and what is going wrong in it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

from gymdeck.dashboard.render import duration, known, number, percent, render
from gymdeck.dashboard.tabs.training_tab import WARM_STARTS
from gymdeck.dashboard.visibility import Visibility, short_name
from training.config import RunConfig
from training.report.diagnose import diagnose
from training.runs import Run, Status, remaining_seconds
from training.runs.progress import PHASE_NAMES

_LABELS = {
    "check": "Check",
    "load": "Load",
    "baselines": "Baselines",
    "base_model": "Base model",
    "warm_start": "Warm start",
    "grpo": "GRPO",
    "evaluate": "Evaluate",
    "report": "Report",
}
_RECENT_STEPS = 10
_LOG_BYTES = 12_000


def card(visibility: Visibility) -> str:
    run = visibility.run
    status, config = run.status, run.config
    recent = run.steps(-_RECENT_STEPS)
    rewards = [row.reward for row in recent if row.reward is not None]
    fix_rates = [row.fix_rate for row in recent if row.fix_rate is not None]
    saved = list(run.checkpoints)
    span = f", last {len(recent)} steps" if len(recent) > 1 else ""
    facts = [
        (f"Reward{span}", number(fmean(rewards) if rewards else None)),
        ("Fix rate", percent(fmean(fix_rates) if fix_rates else None) if recent else number(None)),
        ("Elapsed", duration(status.elapsed_seconds)),
        ("Remaining", _roughly(remaining_seconds(run))),
        ("Checkpoints", ", ".join(map(str, saved[-3:])) + (f" of {len(saved)}" * (len(saved) > 3)) or "none"),
        ("Final model", "saved" if run.adapter else "not saved"),
    ]
    view = {
        "state": status.state,
        "phase": status.phase,
        "headline": _headline(status, config),
        "model": short_name(config.model),
        "env": visibility.env,
        "phases": _phases(status, config),
        "facts": facts,
        "verdict": visibility.text(str((run.results or {}).get("verdict") or "")) if status.state == "finished" else "",
    }
    return render("monitor", "status", run=view)


def advice(visibility: Visibility) -> str:
    run = visibility.run
    notices = run.notices if visibility.reads_text else {}
    offered = "no_signal" in notices and visibility.viewer.owner
    return render(
        "monitor",
        "advice",
        error=visibility.error,
        notices=[visibility.text(notice) for notice in notices.values()],
        diagnoses=[visibility.data(asdict(found)) for found in diagnose(run)],
        offers=[item for item in WARM_STARTS.items() if item[0] != run.config.warm_start] if offered else (),
    )


def log(visibility: Visibility) -> str:
    if not visibility.reads_text:
        return render("parts", "remark", text="The owner has not shared this run's log.")
    return render("monitor", "log", text=log_text(visibility))


def log_text(visibility: Visibility) -> str:
    text, end = visibility.run.log(limit=_LOG_BYTES)
    lines = text.replace("\r\n", "\n").split("\n")
    if end > _LOG_BYTES:  # Half a line could be half a URL, which would not be recognised and hidden.
        lines = lines[1:]
    # A progress bar redraws its line after a carriage return.
    return visibility.text("\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines).strip())


def differences(visibilities: Sequence[Visibility]) -> str:
    if len(visibilities) < 2:
        return ""
    settings = [visibility.settings() for visibility in visibilities]
    rows = [(key, values) for key in settings[0] if len(set(values := [str(each[key]) for each in settings])) > 1]
    return render("monitor", "differences", names=[visibility.run.name for visibility in visibilities], rows=rows)


def can_resume(run: Run) -> bool:
    return not run.damage and run.status.state in ("stopped", "failed")


def _roughly(seconds: float | None) -> str:
    if seconds is None or not known(seconds) or seconds >= 3570:
        return duration(seconds)
    return f"about {round(seconds / 60)} min" if seconds >= 60 else "under 1 min"


def _headline(status: Status, config: RunConfig) -> str:
    if status.state == "finished":
        return f"{status.step:,} GRPO steps"
    if status.phase == "grpo" or (status.phase is None and not status.live):
        return f"GRPO, step {status.step:,} of {config.steps:,}"
    return PHASE_NAMES[status.phase] + (f", {status.done:,} of {status.total:,}" if status.total else "")


def _phases(status: Status, config: RunConfig) -> list[dict[str, Any]]:
    left_out = set() if config.eval_episodes else {"baselines", "base_model", "evaluate"}
    left_out |= set() if config.warm_start_steps else {"warm_start"}
    order = list(_LABELS)
    reached = len(order) if status.state == "finished" else order.index(status.phase) if status.phase else -1
    phases = []
    for index, key in enumerate(order):
        if index == reached:
            share = min(1.0, status.done / status.total) if status.total else 0.15
        else:
            share = float(index < reached or key in status.completed)
        if key not in left_out or index == reached:
            phases.append({"key": key, "label": _LABELS[key], "share": share, "now": index == reached})
    return phases

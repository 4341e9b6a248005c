"""An evaluation as JSON, as text, and as files."""

from __future__ import annotations

import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from envs.errors import BadInput
from training.evaluation.scoring import Evaluation
from training.report import markdown, results
from training.report.failures import failure_groups
from training.report.model import ALL, Comparison, FailureGroup, Scores, label
from training.report.scores import Record, compare, summary, values_of
from training.report.statistics import interval
from training.report.verdict import unscored_sentence
from training.runs import files
from training.runs.episodes import line_of
from training.runs.reader import default_root

_SUMMARY = "evaluation.json"
_METRICS = ("total_reward", "fix_rate")
_NAME_CHARS = 32


@dataclass(frozen=True)
class _Scored:
    scores: Scores
    intervals: dict[str, tuple[float, float]]
    failures: list[FailureGroup]

    def as_json(self) -> dict[str, Any]:
        tasks = {task: averages.model_dump(exclude_unset=True) for task, averages in self.scores.items()}
        overall = tasks.pop(ALL)
        return {
            "reward": overall.pop("total_reward"),
            **overall,
            "reward_interval": self.intervals.get("total_reward"),
            "fix_rate_interval": self.intervals.get("fix_rate"),
            "tasks": tasks,
            "failures": [group.model_dump(exclude_none=True) for group in self.failures],
        }

    def cells(self, metric: str) -> list[str]:
        ends = [markdown.figure(end, metric) for end in self.intervals.get(metric, ())]
        return [markdown.figure(self.scores[ALL].value(metric), metric), " to ".join(ends) or "-"]


class EvaluationReport:
    """Scores with intervals. Agents are compared with the first one named, and a lone agent with the baselines."""

    def __init__(self, evaluation: Evaluation, success: str) -> None:
        self._success = success
        self._evaluation, request = evaluation, evaluation.request
        records: dict[str, list[Record]] = {
            name: [episode.record() | {"group": group} for group, episode in enumerate(played)]
            for name, played in evaluation.played.items()
        }
        self._scored = {
            name: _Scored(
                summary(rows),
                {metric: interval(values, metric) for metric in _METRICS if (values := values_of(rows, metric))},
                failure_groups(rows),
            )
            for name, rows in records.items()
        }
        first, *others = request.agents
        pairs = [(first, other) for other in others] or [(name, first) for name in records if name != first]
        self._comparisons: list[Comparison] = [
            row for before, after in pairs for row in compare(records, before, after, request.greedy)
        ]
        self._unscored = unscored_sentence({_short(name): one.scores[ALL] for name, one in self._scored.items()})
        self._notes = [*evaluation.warnings, *results.caveats(records, request.greedy)]

    def as_json(self) -> dict[str, Any]:
        """The first agent's scores stand at the top, and again under `agents` with everyone's."""
        evaluation = self._evaluation
        agents = {name: scored.as_json() for name, scored in self._scored.items()}
        return agents[evaluation.request.agents[0]] | {
            "split": evaluation.split,
            "test_set": evaluation.request.test_set,
            "max_turns": evaluation.max_turns,
            "agents": agents,
            "comparisons": [row.model_dump() for row in self._comparisons],
            "warnings": [*filter(None, [self._unscored]), *self._notes],
        }

    def as_text(self) -> str:
        evaluation, request = self._evaluation, self._evaluation.request
        problems = f"{len(evaluation.played[request.agents[0]])} {request.test_set or evaluation.split} problems"
        levels = f"level{'s' * (len(evaluation.levels) > 1)} {', '.join(map(str, evaluation.levels))}"
        blocks = [
            *filter(None, [markdown.plain(self._unscored)]),
            markdown.plain(f"{evaluation.environment}: {problems}, {levels}, at most {evaluation.max_turns} turns."),
            self._scores_table(),
        ]
        for name in request.agents:
            if groups := self._scored[name].failures:
                blocks += [markdown.plain(f"Why {_short(name)} fails:"), markdown.failures_table(groups)]
        titled = [(f"{_short(row.after)} vs {_short(row.before)}", row) for row in self._comparisons]
        if titled := [(title, row) for title, row in titled if row.metric in _METRICS]:
            blocks += ["Pair by pair, on the same problems:", markdown.differences_table(titled, self._success)]
        if self._notes:
            blocks.append("\n".join(f"- {markdown.plain(note)}" for note in self._notes))
        return "\n\n".join(blocks)

    def _scores_table(self) -> str:
        metrics = [metric for metric in _METRICS if any(metric in one.intervals for one in self._scored.values())]
        names = [markdown.metric_name(metric, self._success).capitalize() for metric in metrics]
        head = [cell for name in names for cell in (name, "95% interval")]
        rows = [
            [_short(name), *(cell for metric in metrics for cell in scored.cells(metric)), scored.scores[ALL].episodes]
            for name, scored in self._scored.items()
        ]
        return markdown.table(["Agent", *head, "Episodes"], rows, range(1, len(head) + 2))

    def save(self, folder: Path) -> None:
        """Transcripts are stored as a run stores them, with the agent's name for the phase."""
        files.write_json(folder / _SUMMARY, self.as_json())
        with files.replacing(folder / "evaluation.md") as file:
            file.write(f"{self.as_text()}\n".encode())
        with files.replacing(folder / files.EPISODES) as file:
            for name, played in self._evaluation.played.items():
                file.writelines(line_of(name, None, group, episode) for group, episode in enumerate(played))


def _short(name: str) -> str:
    """The end of a path is what tells two runs apart."""
    name = label(name)
    return name if len(name) <= _NAME_CHARS else f"...{name[3 - _NAME_CHARS :]}"


def chosen_folder(given: str) -> Path:
    """The folder for `--out`, made now so that a bad one is refused before anything is played."""
    folder = Path(given).expanduser().absolute()
    if any((folder / name).exists() for name in (files.EPISODES, files.CONFIG)) and not (folder / _SUMMARY).exists():
        raise BadInput(f"{folder} holds a run or an export, which would be overwritten. Choose another --out.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"Cannot make the folder {folder}: {error.strerror}. Choose another --out.") from None
    return folder


def new_folder() -> Path:
    """A folder of its own beside the runs, named by the time."""
    parent, stamp = default_root() / "evaluations", time.strftime("%Y%m%d-%H%M%S")
    parent.mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix=f"{stamp}-", dir=parent))

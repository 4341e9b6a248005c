"""A run's metrics/ folder: results.json, results.md and the charts. Never imports torch."""

from __future__ import annotations

from pathlib import Path

from training.report import markdown, results
from training.report.model import Results
from training.runs import Run, RunWriter, files

__all__ = ["write", "write_to"]


def write(writer: RunWriter, final: bool = False) -> None:
    """Reports on whatever the run folder holds so far. `final` adds the charts, which take a second or two."""
    if writer.writes:
        write_to(writer.run, writer.path / "metrics", charts=final)


def write_to(run: Run, folder: Path, charts: bool, notices: bool = True) -> Results:
    """Returns what results.json holds. Notices are addressed to the run's owner, so a published report has none."""
    agents = results.evaluations(run)
    found = results.build(run, agents, notices)
    files.write_json(folder / "results.json", found.as_json())
    with files.replacing(folder / "results.md") as file:
        file.write(markdown.render(found).encode())
    if charts:
        from training.report import plots

        for name, image in plots.draw(run, agents, found).items():
            with files.replacing(folder / "plots" / name) as file:
                file.write(image)
    return found

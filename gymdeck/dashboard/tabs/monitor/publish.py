"""The Publish view: download what a run made, or push it to the Hub."""

from __future__ import annotations

import shutil
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import gradio as gr

from envs.errors import BadInput
from gymdeck.dashboard.render import heading, render
from gymdeck.dashboard.state import DashboardState
from gymdeck.dashboard.web.events import Event, Updates, Who
from gymdeck.dashboard.web.gradio_internals import served_address
from gymdeck.dashboard.web.jobs import Job, JobEvents, job_panel
from training import publish
from training.runs import Run

PACK_SECONDS = 1800
_PUSH_SECONDS = 3 * 3600
"""A whole model on a slow line. The push itself gives up much sooner on a Hub that has gone silent."""
_KEPT_SECONDS = 6 * 3600
_TEXT = (".json", ".jsonl", ".md", ".log", ".csv")


def _zip(state: DashboardState, name: str, folder: Path, paths: Iterable[Path], interrupt: Callable[[], None]) -> Path:
    for old in state.downloads.iterdir():
        with suppress(OSError):
            if time.time() - old.stat().st_mtime > _KEPT_SECONDS:
                shutil.rmtree(old)
    archive = Path(tempfile.mkdtemp(dir=state.downloads)) / f"{name}.zip"
    with zipfile.ZipFile(archive, "w", strict_timestamps=False) as packed:
        for path in sorted(paths):
            interrupt()
            method = zipfile.ZIP_DEFLATED if path.suffix in _TEXT else zipfile.ZIP_STORED
            with suppress(FileNotFoundError):  # A live run replaces files as it goes.
                if path.is_file() and not path.is_symlink():
                    packed.write(path, name / path.relative_to(folder), method, compresslevel=1)
    return archive


def pack_run(state: DashboardState, run: Run, interrupt: Callable[[], None]) -> Path:
    def is_wanted(path: Path) -> bool:
        parts = path.relative_to(run.path).parts
        return parts[0] != "checkpoints" and not any(part.startswith(".") for part in parts)

    return _zip(state, run.name, run.path, filter(is_wanted, run.path.rglob("*")), interrupt)


def pack_export(state: DashboardState, run: Run, what: Sequence[str], interrupt: Callable[[], None]) -> Path:
    if not what:
        raise BadInput("Tick something to download.")
    with tempfile.TemporaryDirectory(dir=state.downloads) as scratch:
        folder = Path(scratch) / "export"
        publish.export(run.path, folder, what, interrupt=interrupt)
        return _zip(state, f"{run.name}-export", folder, folder.rglob("*"), interrupt)


def download_link(archive: Path, about: str) -> str:
    return render(
        "monitor",
        "download",
        address=served_address(archive),
        name=archive.name,
        bytes=archive.stat().st_size,
        about=about,
    )


class PublishView:
    def __init__(self, state: DashboardState, chosen: gr.Dropdown) -> None:
        self._state, self._chosen = state, chosen
        with gr.Row():
            with gr.Column(min_width=320, elem_classes="card"):
                heading("Download", "The same as gymdeck export.")
                parts = [(about, part) for part, about in publish.EXPORTS.items()]
                self._what = gr.CheckboxGroup(
                    parts, value=["adapter", "report"], label="What", show_label=False, elem_classes="listed"
                )
                with gr.Row(elem_classes="actions"):
                    self._export = gr.Button("Prepare the download", variant="primary")
                self._exported = job_panel("export-message")
            with gr.Column(min_width=320, elem_classes="card"):
                heading("Push to the Hub", "With a model card: measured results, charts, settings and a usage snippet.")
                self._repo = gr.Textbox(label="Repository", placeholder="owner/name", max_lines=1)
                self._public = gr.Checkbox(label="Make it public")
                with gr.Row(elem_classes="actions"):
                    self._push = gr.Button("Push", variant="primary")
                self._pushed = job_panel("push-message")
        self.controls = [self._export, self._push]

    def wire(self, events: JobEvents) -> None:
        events.job(
            [self._export.click],
            self.export,
            Who.OWNER,
            panel=self._exported,
            subject=[self._chosen, self._what],
            seconds=PACK_SECONDS,
        )
        events.job(
            [self._push.click],
            self.push,
            Who.OWNER,
            panel=self._pushed,
            subject=[self._chosen],
            inputs=[self._repo, self._public],
            seconds=_PUSH_SECONDS,
        )

    def export(self, event: Event, job: Job) -> Updates:
        run = self._state.run(event.text(self._chosen))
        job.begin(f"Exporting {run.name}")
        archive = pack_export(self._state, run, event[self._what], job.interrupt)
        return {self._exported: download_link(archive, f"From {run.name}: {', '.join(event[self._what])}")}

    def push(self, event: Event, job: Job) -> Updates:
        run, repo = self._state.run(event.text(self._chosen)), event.text(self._repo)
        if not repo:
            raise BadInput("Name the repository, as owner/name. It is made if it does not exist.")
        job.begin(f"Pushing {run.name}")
        address = publish.push(run.path, repo, private=not event[self._public], interrupt=job.interrupt)
        return {self._pushed: render("monitor", "pushed", run=run.name, address=address)}

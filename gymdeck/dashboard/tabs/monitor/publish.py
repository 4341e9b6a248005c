"""The Publish view: download what a run made, or push it to the Hub."""

from __future__ import annotations

import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import gradio as gr

from envs.errors import BadInput
from gymdeck.dashboard.render import heading, note, panel, render
from gymdeck.dashboard.state import DashboardState
from gymdeck.dashboard.web.events import Event, Events, Updates, Who
from gymdeck.dashboard.web.gradio_internals import update_script
from training import publish
from training.runs import Run

_TEXT = (".json", ".jsonl", ".md", ".log", ".csv")


def _zip(state: DashboardState, name: str, folder: Path, paths: Iterable[Path]) -> Path:
    archive = Path(tempfile.mkdtemp(dir=state.downloads)) / f"{name}.zip"
    with zipfile.ZipFile(archive, "w", strict_timestamps=False) as packed:
        for path in sorted(paths):
            method = zipfile.ZIP_DEFLATED if path.suffix in _TEXT else zipfile.ZIP_STORED
            with suppress(FileNotFoundError):  # A live run replaces files as it goes.
                if path.is_file() and not path.is_symlink():
                    packed.write(path, name / path.relative_to(folder), method, compresslevel=1)
    return archive


def pack_run(state: DashboardState, run: Run) -> Path:
    def is_wanted(path: Path) -> bool:
        parts = path.relative_to(run.path).parts
        return parts[0] != "checkpoints" and not any(part.startswith(".") for part in parts)

    return _zip(state, run.name, run.path, filter(is_wanted, run.path.rglob("*")))


def pack_export(state: DashboardState, run: Run, what: Sequence[str]) -> Path:
    if not what:
        raise BadInput("Tick something to download.")
    with tempfile.TemporaryDirectory(dir=state.downloads) as scratch:
        folder = Path(scratch) / "export"
        publish.export(run.path, folder, what)
        return _zip(state, f"{run.name}-export", folder, folder.rglob("*"))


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
                self._exported = panel(name="export-message")
                self._file = gr.File(label="Export", visible=False, interactive=False, elem_id="export-file")
            with gr.Column(min_width=320, elem_classes="card"):
                heading("Push to the Hub", "With a model card: measured results, charts, settings and a usage snippet.")
                self._repo = gr.Textbox(label="Repository", placeholder="owner/name", max_lines=1)
                self._public = gr.Checkbox(label="Make it public")
                with gr.Row(elem_classes="actions"):
                    self._push = gr.Button("Push", variant="primary")
                self._pushed = panel(name="push-message")
        self.controls = [self._export, self._push]

    def wire(self, events: Events) -> None:
        chosen = self._chosen
        events.on(
            [self._export.click],
            self.export,
            Who.OWNER,
            inputs=[chosen, self._what],
            outputs=[self._file],
            errors=self._exported,
        )
        events.on(
            [self._push.click], self.push, Who.OWNER, inputs=[chosen, self._repo, self._public], errors=self._pushed
        )
        cleared = [self._exported, self._pushed, self._file]
        chosen.change(None, outputs=cleared, js=f"() => ['', '', {update_script(visible='false')}]")

    def export(self, event: Event) -> Iterator[Updates]:
        run = self._state.run(event.text(self._chosen))
        yield {self._exported: note(f"Exporting {run.name}", "busy"), self._file: gr.update(visible=False)}
        archive = pack_export(self._state, run, event[self._what])
        yield {self._exported: "", self._file: gr.update(value=str(archive), visible=True)}

    def push(self, event: Event) -> Iterator[Updates]:
        run, repo = self._state.run(event.text(self._chosen)), event.text(self._repo)
        if not repo:
            raise BadInput("Name the repository, as owner/name. It is made if it does not exist.")
        yield {self._pushed: note(f"Pushing {run.name}", "busy")}
        address = publish.push(run.path, repo, private=not event[self._public])
        yield {self._pushed: render("monitor", "pushed", address=address)}

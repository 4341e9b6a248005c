"""The page: its look, its header, its four tabs, and the links between them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import gradio as gr

from gymdeck.dashboard import api
from gymdeck.dashboard.render import STATIC, note, panel, render
from gymdeck.dashboard.state import DashboardState
from gymdeck.dashboard.tabs.demo.contest import Contests
from gymdeck.dashboard.tabs.demo.tab import DemoTab
from gymdeck.dashboard.tabs.monitor.tab import MonitorTab
from gymdeck.dashboard.tabs.setup_tab import SetupTab
from gymdeck.dashboard.tabs.training_tab import TrainingTab
from gymdeck.dashboard.theme import theme
from gymdeck.dashboard.web import gradio_internals
from gymdeck.dashboard.web.events import Event, Updates, Who
from gymdeck.dashboard.web.jobs import JobEvents
from training.workers import space


def appearance() -> dict[str, Any]:
    """The arguments of `gr.mount_gradio_app` that give the page its look and its scripts."""
    return {
        "theme": theme(),
        "css_paths": sorted(STATIC.glob("*.css"), key=lambda path: path.name != "style.css"),
        "head": f"<script>{(STATIC / 'curves.js').read_text()}</script>",
        "favicon_path": str(STATIC / "icon.svg"),
    }


def build(state: DashboardState) -> gr.Blocks:
    with gr.Blocks(title="Gymdeck", analytics_enabled=False, delete_cache=(3600, 6 * 3600)) as blocks:
        _Page(state, blocks)
    gradio_internals.make_idle_cheap(blocks)
    return blocks


class _Page:
    def __init__(self, state: DashboardState, blocks: gr.Blocks) -> None:
        self._state = state
        contests = Contests(state)
        header = render("parts", "header", owner=None, access=state.access, news=())
        self._header = panel(header, "header", js_on_load=(STATIC / "sign_in.js").read_text())
        with gr.Row(elem_classes="actions", visible=state.access.on_space):
            if state.access.hub_sign_in:
                gr.LoginButton(size="sm", icon=None)
            self._use_hub = gr.Button("Keep runs in a private Hub repository", size="sm", visible=False)
        self._message = panel(name="page-message")
        # Every tab is drawn at once, so that a panel keeps what it was sent while its tab was hidden.
        with gr.Tabs(elem_id="tabs") as self._tabs:
            with gr.Tab("Setup", id="setup", render_children=True):
                self._setup = setup = SetupTab(state)
            with gr.Tab("Training", id="training", render_children=True) as training_tab:
                self._training = training = TrainingTab(state, setup)
            with gr.Tab("Monitor", id="monitor", render_children=True) as monitor_tab:
                self._monitor = monitor = MonitorTab(state)
            with gr.Tab("Demo", id="demo", render_children=True) as demo_tab:
                demo = DemoTab(state, setup, contests)

        events = JobEvents(state.access)
        setup.wire(events, blocks.load)
        training.wire(events, training_tab.select)
        monitor.wire(events, [blocks.load, monitor_tab.select])
        demo.wire(events, demo_tab.select, blocks)
        api.attach(state, contests, events)

        self._controls = [*setup.controls, *training.controls, *monitor.controls]
        top = [self._header, self._use_hub]
        events.on([blocks.load], self.greet, Who.ANYONE, outputs=[*top, self._tabs, *self._controls])
        events.on([self._use_hub.click], self.keep_on_hub, Who.OWNER, outputs=top, errors=self._message)
        blocks.load(None, js=gradio_internals.STOP_LOADING_TIMER)
        setup.next.click(None, outputs=self._tabs, js="() => " + gradio_internals.update_script(selected="'training'"))
        events.on(
            [training.start.click],
            self.start,
            Who.OWNER,
            inputs=training.inputs,
            outputs=[self._tabs, monitor.chosen, monitor.views],
            errors=training.message,
        )
        events.on(
            [monitor.history.reuse.click, monitor.advice.click],
            self.reuse,
            Who.OWNER,
            inputs=[monitor.chosen],
            outputs=[self._tabs, training.message, training.warm_start_fold, *training.inputs],
            errors=monitor.message,
        )
        events.wire_cancelling()

    def _top(self, owner: bool) -> Updates:
        unsaved = space.storage_warning(self._state.runs.root) if owner else None
        news = [("info", message) for message in self._state.boot_messages if owner]
        news += [("warning", unsaved)] if unsaved else []
        return {
            self._header: render("parts", "header", owner=owner, access=self._state.access, news=news),
            self._use_hub: gr.update(visible=bool(unsaved)),
        }

    def greet(self, event: Event) -> Updates:
        updates = self._top(event.viewer.owner)
        if not event.viewer.owner:
            updates |= {control: gr.update(interactive=False) for control in self._controls}
        if self._state.runs.live() or (not event.viewer.owner and self._state.runs.all()):
            updates[self._tabs] = gr.update(selected="monitor")
        return updates

    def keep_on_hub(self, event: Event) -> Iterator[Updates]:
        yield {self._message: note("Copying the runs to the Hub", "busy")}
        repo = space.use_hub_storage(self._state.runs.root)
        yield self._top(owner=True) | {self._message: note(f"Runs are now kept in {repo}, which is private.", "good")}

    def start(self, event: Event) -> Iterator[Updates]:
        yield {self._training.message: note("Starting", "busy")}
        run = self._state.start(self._training.settings(event), self._setup.credential(event))
        yield {
            self._training.message: "",
            self._tabs: gr.update(selected="monitor"),
            self._monitor.views: gr.update(selected="curves"),
            self._monitor.chosen: run.name,
        }

    def reuse(self, event: Event) -> Updates:
        """`event.picked` is the warm start that was offered in place of the run's own."""
        run = self._state.run(event.text(self._monitor.chosen))
        return (
            self._setup.fill(run.config)
            | self._training.fill(run.config, event.picked)
            | {
                self._tabs: gr.update(selected="training"),
                self._training.message: note(f"Setup and this form now hold the settings of {run.name}."),
            }
        )

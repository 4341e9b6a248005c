"""The page: its look, its header, its four tabs, and the links between them."""

from __future__ import annotations

from collections.abc import Iterator

import gradio as gr
from gradio.themes import LocalFont, colors, sizes

from gymdeck.dashboard import api
from gymdeck.dashboard.render import STATIC, note, panel, render
from gymdeck.dashboard.state import DashboardState
from gymdeck.dashboard.tabs.demo.contest import Contests
from gymdeck.dashboard.tabs.demo.tab import DemoTab
from gymdeck.dashboard.tabs.monitor.tab import MonitorTab
from gymdeck.dashboard.tabs.setup_tab import SetupTab
from gymdeck.dashboard.tabs.training_tab import TrainingTab
from gymdeck.dashboard.web.events import Event, Events, Updates, Who
from training.workers import space


def theme() -> gr.themes.Base:
    """Its fonts are served by Gradio itself, so the page loads nothing from the internet."""
    return gr.themes.Base(
        primary_hue=colors.indigo,
        secondary_hue=colors.indigo,
        neutral_hue=colors.slate,
        radius_size=sizes.radius_md,
        font=(LocalFont("IBM Plex Sans", (400, 700)), "ui-sans-serif", "system-ui", "sans-serif"),
        font_mono=(LocalFont("IBM Plex Mono", (400,)), "ui-monospace", "monospace"),
    ).set(
        body_background_fill="#f8f9fc",
        body_background_fill_dark="#0c101b",
        body_text_color_subdued="*neutral_500",
        block_background_fill="transparent",
        block_background_fill_dark="transparent",
        block_border_width="0px",
        block_padding="0px",
        block_title_text_color="*body_text_color",
        block_title_text_color_dark="*body_text_color",
        block_title_text_weight="600",
        input_background_fill="white",
        input_background_fill_dark="#101523",
        input_border_width="1px",
        input_border_color="*neutral_300",
        input_border_color_focus="*primary_500",
        input_border_color_focus_dark="*primary_400",
        input_placeholder_color="*neutral_500",
        input_placeholder_color_dark="*neutral_400",
        input_radius="8px",
        checkbox_label_border_width="1px",
        checkbox_label_background_fill="white",
        checkbox_label_background_fill_dark="#101523",
        checkbox_label_border_color_selected="*primary_500",
        checkbox_label_border_color_selected_dark="*primary_400",
        button_border_width="1px",
        button_large_text_size="*text_md",
        button_large_radius="8px",
        button_primary_background_fill="*primary_600",
        button_primary_background_fill_hover="*primary_700",
        button_secondary_background_fill="white",
        button_secondary_background_fill_dark="#1d2435",
        button_secondary_background_fill_hover="*neutral_100",
        button_secondary_border_color="*neutral_300",
        button_secondary_border_color_dark="*neutral_700",
        button_cancel_background_fill="#be123c",
        button_cancel_background_fill_dark="#be123c",
        button_cancel_background_fill_hover="#9f1239",
        button_cancel_background_fill_hover_dark="#9f1239",
        button_cancel_text_color="white",
        color_accent="*primary_500",
    )


def build(deck: DashboardState) -> gr.Blocks:
    with gr.Blocks(title="Gymdeck", analytics_enabled=False, delete_cache=(3600, 6 * 3600)) as blocks:
        _Page(deck, blocks)
    # Gradio keeps a copy of the page for each session, up to 10,000 of them. No handler here depends on one.
    blocks.state_session_capacity = 128
    # Its idle queue wakes a thousand times a second, and each time it may hold up a worker's threads.
    blocks._queue.sleep_when_free, blocks._queue.progress_update_sleep_when_free = 0.025, 1.0
    return blocks


class _Page:
    def __init__(self, deck: DashboardState, blocks: gr.Blocks) -> None:
        self._deck = deck
        contests = Contests(deck)
        header = render("parts", "header", owner=None, access=deck.access, news=())
        self._header = panel(header, "header", js_on_load=(STATIC / "sign_in.js").read_text())
        with gr.Row(elem_classes="actions", visible=deck.access.on_space):
            if deck.access.hub_sign_in:
                gr.LoginButton(size="sm", icon=None)
            self._use_hub = gr.Button("Keep runs in a private Hub repository", size="sm", visible=False)
        self._message = panel(name="page-message")
        # Every tab is drawn at once, so that a panel keeps what it was sent while its tab was hidden.
        with gr.Tabs(elem_id="tabs") as self._tabs:
            with gr.Tab("Setup", id="setup", render_children=True):
                self._setup = setup = SetupTab(deck)
            with gr.Tab("Training", id="training", render_children=True) as training_tab:
                self._training = training = TrainingTab(deck, setup)
            with gr.Tab("Monitor", id="monitor", render_children=True) as monitor_tab:
                self._monitor = monitor = MonitorTab(deck)
            with gr.Tab("Demo", id="demo", render_children=True) as demo_tab:
                demo = DemoTab(deck, setup, contests)

        events = Events(deck.access)
        setup.wire(events, blocks.load)
        training.wire(events, training_tab.select)
        monitor.wire(events, [blocks.load, monitor_tab.select])
        demo.wire(events, demo_tab.select, blocks)
        api.attach(deck, contests, events)

        self._controls = [*setup.controls, *training.controls, *monitor.controls]
        top = [self._header, self._use_hub]
        events.on([blocks.load], self.greet, Who.ANYONE, outputs=[*top, self._tabs, *self._controls])
        events.on([self._use_hub.click], self.keep_on_hub, Who.OWNER, outputs=top, errors=self._message)
        blocks.load(None, js=(STATIC / "rest.js").read_text())
        setup.next.click(None, outputs=self._tabs, js="() => ({ __type__: 'update', selected: 'training' })")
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

    def _top(self, owner: bool) -> Updates:
        unsaved = space.storage_warning(self._deck.runs.root) if owner else None
        news = [("info", message) for message in self._deck.boot_messages if owner]
        news += [("warning", unsaved)] if unsaved else []
        return {
            self._header: render("parts", "header", owner=owner, access=self._deck.access, news=news),
            self._use_hub: gr.update(visible=bool(unsaved)),
        }

    def greet(self, event: Event) -> Updates:
        updates = self._top(event.viewer.owner)
        if not event.viewer.owner:
            updates |= {control: gr.update(interactive=False) for control in self._controls}
        if self._deck.runs.live() or (not event.viewer.owner and self._deck.runs.all()):
            updates[self._tabs] = gr.update(selected="monitor")
        return updates

    def keep_on_hub(self, event: Event) -> Iterator[Updates]:
        yield {self._message: note("Copying the runs to the Hub", "busy")}
        repo = space.use_hub_storage(self._deck.runs.root)
        yield self._top(owner=True) | {self._message: note(f"Runs are now kept in {repo}, which is private.", "good")}

    def start(self, event: Event) -> Iterator[Updates]:
        yield {self._training.message: note("Starting", "busy")}
        run = self._deck.start(self._training.settings(event), self._setup.credential(event))
        yield {
            self._training.message: "",
            self._tabs: gr.update(selected="monitor"),
            self._monitor.views: gr.update(selected="curves"),
            self._monitor.chosen: run.name,
        }

    def reuse(self, event: Event) -> Updates:
        """`event.picked` is the warm start that was offered in place of the run's own."""
        run = self._deck.run(event.text(self._monitor.chosen))
        return (
            self._setup.fill(run.config)
            | self._training.fill(run.config, event.picked)
            | {
                self._tabs: gr.update(selected="training"),
                self._training.message: note(f"Setup and this form now hold the settings of {run.name}."),
            }
        )

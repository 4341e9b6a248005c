"""The Episodes view. It changes only when asked to, so that a transcript stays put while it is read."""

from __future__ import annotations

from itertools import pairwise
from typing import Any, cast

import gradio as gr

from envs.errors import BadInput
from gymdeck.dashboard.render import panel, render
from gymdeck.dashboard.state import DashboardState
from gymdeck.dashboard.visibility import Visibility
from gymdeck.dashboard.web.events import Event, Events, Updates, Who
from training.report.scores import MODELS
from training.runs import EpisodeEntry
from training.runs.episodes import Outcome

_PAGE = 8
_RECENT = 256
_OUTCOMES = [("Any", ""), ("Fixed", "fixed"), ("Not fixed", "failed"), ("Unknown", "unknown"), ("Unscored", "unscored")]


def _label(phase: str) -> str:
    if phase in MODELS:
        return f"Test: {MODELS[phase]}"
    return "Training" if phase == "grpo" else phase.replace("baseline:", "Test: ").replace("_", " ")


class EpisodesView:
    def __init__(self, state: DashboardState, chosen: gr.Dropdown) -> None:
        self._state, self._chosen = state, chosen
        with gr.Row():
            self._phase = gr.Dropdown([("Training", "grpo")], value="grpo", label="From", allow_custom_value=True)
            self._step = gr.Textbox(label="At step", placeholder="any", max_lines=1, min_width=120)
            self._task = gr.Dropdown([("Any", "")], value="", label="Of task", allow_custom_value=True)
            self._outcome = gr.Dropdown(_OUTCOMES, value="", label="Outcome", min_width=120)
        self._list = panel(name="episodes")
        self._transcripts = panel(name="transcripts")
        self._opened = gr.Checkbox(label="opened", visible=False)

    def wire(self, events: Events, opened: Any, refreshed: Any) -> None:
        inputs = [self._chosen, self._phase, self._step, self._task, self._outcome]
        outputs = [self._phase, self._task, self._transcripts, self._opened]
        edits = [opened, self._phase.input, self._step.change, self._task.input, self._outcome.input]
        shared: dict[str, Any] = {"outputs": outputs, "errors": self._list, "trigger_mode": "always_last"}
        events.on(edits, self.browse, Who.ANYONE, inputs=inputs, **shared)
        events.on([self._list.click], self.pick, Who.ANYONE, inputs=inputs, **shared)
        events.on([self._chosen.change, refreshed], self.follow, Who.ANYONE, inputs=[*inputs, self._opened], **shared)

    def follow(self, event: Event) -> Updates:
        """Indexing a long run's episodes takes a moment, so it waits until this view has been opened."""
        return self.browse(event) if event[self._opened] else {}

    def browse(self, event: Event) -> Updates:
        updates: Updates = {self._opened: True, self._transcripts: ""}
        if not event.text(self._chosen):
            return updates | {self._list: ""}
        visibility = Visibility(self._state.run(event.text(self._chosen)), event.viewer)
        if not visibility.reads_text:
            hint = "The owner has not shared this run's transcripts."
            return updates | {self._list: render("parts", "empty", title="Not shared", hint=hint)}
        phases, tasks = visibility.run.episode_phases(), visibility.run.episode_tasks()
        phase, task = event.text(self._phase), event.text(self._task)
        # A filter that this run has nothing for is dropped. One that stands is not sent back over a newer choice.
        updates[self._phase] = gr.update(choices=[(_label(key), key) for key in phases or ["grpo"]])
        updates[self._task] = gr.update(choices=[("Any", ""), *((name, name) for name in tasks)])
        if phases and phase not in phases:
            updates[self._phase]["value"] = phase = "grpo" if "grpo" in phases else phases[-1]
        if task and task not in tasks:
            updates[self._task]["value"] = task = ""
        found = self._matching(visibility, event, phase, task)
        if not found:
            hint = "None matches these filters." if phases else "They appear as they are played. Press Refresh."
            return updates | {self._list: render("parts", "empty", title="No episodes", hint=hint)}
        return updates | {
            self._list: _page(visibility, found, 0),
            self._transcripts: _extremes(visibility, _telling(found)),
        }

    def pick(self, event: Event) -> Updates:
        visibility = Visibility(self._state.run(event.text(self._chosen)), event.viewer)
        visibility.require_text()
        found = self._matching(visibility, event, event.text(self._phase), event.text(self._task))
        kind, _, digits = (event.picked or "").partition(":")
        number = int(digits) if digits.isdecimal() and len(digits) < 20 else 0
        if kind == "page" and found:
            return {self._list: _page(visibility, found, number)}
        index = next((index for index, entry in enumerate(reversed(found)) if entry.offset == number), None)
        if index is None:
            raise BadInput("That episode is gone, perhaps because the run was resumed. Press Refresh.")
        entry = found[-1 - index]
        return {
            self._list: _page(visibility, found, index // _PAGE, entry),
            self._transcripts: _extremes(visibility, entry)
            if kind == "group"
            else _shown(visibility, [("Episode", entry)]),
        }

    def _matching(self, visibility: Visibility, event: Event, phase: str, task: str) -> list[EpisodeEntry]:
        step = event.text(self._step).replace(",", "")
        if step and not (step.isdecimal() and len(step) < 10):
            raise BadInput("A step is a whole number. Leave the box empty for any step.")
        outcome = cast(Outcome | None, event.text(self._outcome) or None)
        at = int(step) if step and phase == "grpo" else None
        return visibility.run.episodes(phase, at, task=task or None, outcome=outcome)


def _page(visibility: Visibility, found: list[EpisodeEntry], page: int, chosen: EpisodeEntry | None = None) -> str:
    pages = -(-len(found) // _PAGE)
    page = min(page, pages - 1)
    end = len(found) - page * _PAGE
    entries = found[max(0, end - _PAGE) : end][::-1]
    rows = [
        (entry.offset, visibility.data(record)) for entry in entries if (record := visibility.run.episode(entry.offset))
    ]
    at = {"first": page * _PAGE, "page": page, "pages": pages, "chosen": chosen and chosen.offset}
    return render("monitor", "episodes", rows=rows, found=len(found), **at)


def _telling(found: list[EpisodeEntry]) -> EpisodeEntry:
    """One of the latest group whose rewards differ, if a recent one's do."""
    for later, earlier in pairwise(reversed(found[-_RECENT:])):
        if (later.step, later.group) == (earlier.step, earlier.group) and later.reward != earlier.reward:
            return later
    return found[-1]


def _extremes(visibility: Visibility, entry: EpisodeEntry) -> str:
    """The best and the worst of the entry's group: the contrast that GRPO learns from."""
    group = [at for at in visibility.run.episodes(entry.phase, entry.step, entry.group) if at.reward is not None]
    if entry.step is None or len(group) < 2:
        return _shown(visibility, [("Episode", entry)])
    group.sort(key=lambda at: at.reward or 0.0)
    remark = f"Step {entry.step}, group {entry.group}: {len(group)} episodes of one problem. "
    if group[0].reward == group[-1].reward:
        return _shown(
            visibility,
            [("First", group[0]), ("Last", group[-1])],
            remark + "All earned the same, so it taught nothing.",
        )
    return _shown(
        visibility, [("Best", group[-1]), ("Worst", group[0])], remark + "GRPO moves the model toward the better ones."
    )


def _shown(visibility: Visibility, entries: list[tuple[str, EpisodeEntry]], remark: str = "") -> str:
    shown = [
        (title, visibility.data(record)) for title, entry in entries if (record := visibility.run.episode(entry.offset))
    ]
    return render("monitor", "transcripts", shown=shown, remark=remark)

"""Keeps the form, the open tabs and the chosen run across a reload, in the browser tab's own session storage."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import gradio as gr

from gymdeck.dashboard.web.gradio_internals import update_script


def remember(loaded: Any, controls: Sequence[Any], tab_bars: Sequence[gr.Tabs]) -> None:
    """Controls are stored under their labels, and tab bars under their element ids. Password boxes are left out."""
    controls = [control for control in dict.fromkeys(controls) if getattr(control, "type", None) != "password"]
    names = json.dumps([control.label for control in controls])
    by_name = f"Object.fromEntries({names}.map((name, index) => [name, values[index]]))"
    save = f"(...values) => {{ window.gymdeck.remember({by_name}); }}"
    gr.on([control.change for control in controls], None, controls, js=save)
    described = json.dumps([(control.label, _choices(control)) for control in controls])
    loaded(None, outputs=controls, js=f"() => window.gymdeck.restore({described})")
    for bar in tab_bars:
        name = json.dumps(bar.elem_id)
        for tab in (child for child in bar.children if isinstance(child, gr.Tab)):
            tab.select(None, js=f"() => {{ window.gymdeck.remember({{ {name}: {json.dumps(tab.id)} }}); }}")
        stored = f"window.gymdeck.atLoad[{name}]"
        loaded(None, outputs=bar, js=f"() => [{stored} && {update_script(selected=stored)}]")


def _choices(control: Any) -> list[Any] | None:
    """The only values that Gradio accepts from this control, if it has a fixed list."""
    fixed = isinstance(control, gr.Radio) or (isinstance(control, gr.Dropdown) and not control.allow_custom_value)
    return [value for _, value in control.choices] if fixed else None

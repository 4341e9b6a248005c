"""The Training tab: a preset, four settings in view and the rest folded away, and what they add up to."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

import gradio as gr
import yaml

from envs.errors import BadInput
from gymdeck.dashboard.render import duration, heading, note, panel, render
from gymdeck.dashboard.state import DashboardState
from gymdeck.dashboard.tabs.setup_tab import SetupTab
from gymdeck.dashboard.visibility import short_name
from gymdeck.dashboard.web.events import Event, Events, Updates, Who
from training.config import Precision, RunConfig, presets
from training.config.files import read_config_file
from training.config.names import name_settings
from training.machine import footprint
from training.machine.estimates import estimate_seconds
from training.workers import space

WARM_STARTS = {
    "expert": "The environment's scripted expert",
    "explore": "Explore, and imitate the best",
    "borrow": "A built-in's expert",
    "adapter": "An earlier run's adapter",
    "sft": "Examples in a file (SFT)",
    "dpo": "Preference pairs in a file (DPO)",
}
_ELSEWHERE = ("model", "env", "env_options", "preset")
_SHORTEST_SLEEP_SECONDS = 300


def _written(value: Any) -> str:
    return "auto" if value is None else ", ".join(map(str, value)) if isinstance(value, tuple) else str(value)


class TrainingTab:
    """Each control holds one setting of RunConfig. An empty one takes the preset's value, which it shows in grey."""

    def __init__(self, state: DashboardState, setup: SetupTab) -> None:
        self._state, self._setup = state, setup
        self._defaults = state.config({})
        self._fields: dict[str, Any] = {}
        with gr.Row():
            with gr.Column(scale=3, min_width=320):
                with gr.Column(elem_classes="card"):
                    self._main_settings()
                self._folded_settings()
            with gr.Column(scale=2, min_width=320, elem_classes="card"):
                heading("This run")
                self._plan = panel(name="plan")
        self._boxes = {name: box for name, box in self._fields.items() if isinstance(box, gr.Textbox)}
        self.inputs = [*setup.inputs, self._preset, self._source, self._other, self._wandb, *self._fields.values()]
        self.controls = [self.start, self._stop, self._upload]

    def _box(self, name: str, label: str, info: str | None = None, empty: str | None = None) -> None:
        placeholder = empty or _written(getattr(self._defaults, name))
        self._fields[name] = gr.Textbox(label=label, info=info, placeholder=placeholder, max_lines=1, min_width=120)

    def _choice(self, name: str, label: str, choices: Sequence[tuple[str, str]]) -> None:
        self._fields[name] = gr.Dropdown([("Automatic", ""), *choices], value="", label=label, min_width=160)

    def _switch(self, name: str, label: str, visible: bool = True) -> None:
        self._fields[name] = gr.Checkbox(label=label, visible=visible)

    def _main_settings(self) -> None:
        heading("3. Train", "An empty box takes the preset's value, shown in grey.")
        choices = [("Quick: a small model on a CPU", "quick"), ("GPU: 1.5B on a 15 GB card", "gpu")]
        self._preset = gr.Radio(choices, value=self._state.default_preset, label="Preset")
        with gr.Row():
            self._box("steps", "Steps")
            self._box("groups", "Groups a step")
            self._box("group_size", "Group size")
            self._box("learning_rate", "Learning rate")
        with gr.Row(elem_classes="actions"):
            self.start = gr.Button("Start", variant="primary", elem_id="start")
            self._stop = gr.Button("Stop", elem_id="stop")
        self.message = panel(name="training-message")

    def _folded_settings(self) -> None:
        with gr.Accordion("Warm start", open=False, elem_classes="fold") as self.warm_start_fold:
            with gr.Row():
                self._choice("warm_start", "Learn first from", [(label, key) for key, label in WARM_STARTS.items()])
                self._source = gr.Dropdown([], label="Source", allow_custom_value=True, visible=False)
            with gr.Row():
                self._box("warm_start_steps", "Warm-start steps", "0 for none")
                self._box("warm_start_learning_rate", "Warm-start rate", "Its peak learning rate")
            with gr.Row(elem_classes="actions"):
                self._upload = gr.UploadButton("Upload examples or pairs (JSONL)", elem_id="upload")
            self._uploaded = panel(name="upload-message")
        with gr.Accordion("Episodes", open=False, elem_classes="fold"):
            with gr.Row():
                self._box("task", "Task")
                self._box("levels", "Levels")
                self._choice("curriculum", "Curriculum", [(kind, kind) for kind in ("adaptive", "fixed", "schedule")])
            with gr.Row():
                self._box("temperature", "Temperature")
                self._box("max_turns", "Turns an episode")
                self._box("max_new_tokens", "Tokens a reply")
            self._switch("thinking", "Thinking mode, for models that have one")
        with gr.Accordion("Adapter, memory and devices", open=False, elem_classes="fold"):
            with gr.Row():
                self._box("lora_rank", "LoRA rank")
                self._box("lora_alpha", "LoRA alpha")
                self._box("lora_targets", "LoRA targets")
            with gr.Row():
                self._choice("precision", "Precision", [(kind, kind) for kind in get_args(Precision) if kind != "auto"])
                self._choice("activation_checkpointing", "Activation checkpointing", [("on", "True"), ("off", "False")])
                self._box("processes", "Processes")
            self._switch("full_finetune", "Train every weight, with no adapter")
            self._switch("load_in_4bit", "Keep the base weights in 4 bits")
        with gr.Accordion("Evaluating, saving and publishing", open=False, elem_classes="fold"):
            with gr.Row():
                self._box("eval_episodes", "Test problems")
                self._box("save_every", "Steps a checkpoint")
                self._box("seed", "Seed")
            self._switch("eval_greedy", "Evaluate with greedy decoding")
            self._box("push_to", "Push to the Hub when finished", empty="owner/name")
            self._switch("push_public", "Make that repository public")
            self._wandb = gr.Checkbox(label="Log to Weights & Biases")
            self._switch(
                "pause_space", "Pause this Space once the run is finished and saved", self._state.access.on_space
            )
        with gr.Accordion("Any other setting", open=False, elem_classes="fold"):
            self._other = gr.Textbox(
                label="Other settings",
                info="As in a config file: YAML, TOML or JSON. These win over the boxes above.",
                placeholder="beta: 0.02\nengine: plain",
                lines=3,
                elem_classes="mono",
            )

    def wire(self, events: Events, opened: Any) -> None:
        # Setup's choices are read when this tab opens, so that a half-typed URL or token is never sent.
        edits = [control.change for control in (self._preset, self._source, self._other, self._wandb)]
        edits += [control.change for control in self._fields.values()]
        events.on(
            [opened, *edits],
            self.preview,
            Who.ANYONE,
            inputs=self.inputs,
            outputs=self._greys(),
            errors=self._plan,
            trigger_mode="always_last",
        )
        events.on([self._stop.click], self.stop, Who.OWNER, errors=self.message)
        kind = self._fields["warm_start"]
        events.on([kind.input], self.list_sources, Who.ANYONE, inputs=[kind, self._source], outputs=[self._source])
        events.on(
            [self._upload.upload],
            self.upload,
            Who.OWNER,
            inputs=[self._upload],
            outputs=[kind, self._source],
            errors=self._uploaded,
        )

    def _greys(self) -> list[gr.Textbox]:
        return [box for name, box in self._boxes.items() if name != "push_to"]

    def settings(self, event: Event) -> dict[str, Any]:
        settings = self._setup.settings(event) | {"preset": event[self._preset]}
        settings |= {name: value for name, control in self._fields.items() if (value := event[control])}
        if settings.get("warm_start") not in (None, "expert", "explore"):
            settings["warm_start_from"] = event.text(self._source)
        if event[self._wandb]:
            settings["report_to"] = "wandb"
        return settings | _read_other(event.text(self._other))

    def fill(self, config: RunConfig, warm_start: str | None = None) -> Updates:
        changed = {
            name: value for name, value in presets.non_default_settings(config).items() if name not in _ELSEWHERE
        }
        source = short_name(changed.pop("warm_start_from", ""))
        if warm_start in WARM_STARTS:
            changed["warm_start"], source = warm_start, ""
            if not config.warm_start_steps:
                del changed["warm_start_steps"]
        updates = self._sources(changed.get("warm_start", ""), source)
        for name, control in self._fields.items():
            if isinstance(control, gr.Checkbox):
                updates[control] = changed.pop(name, False)
            else:
                updates[control] = _written(changed.pop(name)) if name in changed else ""
        rest = {name: list(value) if isinstance(value, tuple) else value for name, value in changed.items()}
        return updates | {
            self._preset: config.preset,
            self._wandb: False,
            self._other: yaml.safe_dump(rest, default_flow_style=False) if rest else "",
            self.warm_start_fold: gr.update(open=bool(warm_start)),
        }

    def preview(self, event: Event) -> Updates:
        if not event.viewer.owner:  # The memory estimate may ask the Hub about the model.
            return {
                self._plan: render("parts", "remark", text="The owner sees the run's time, memory and command here.")
            }
        config = self._state.config(self.settings(event))
        implied = presets.make_config({name: getattr(config, name) for name in ("env", "model", "preset", "task")})
        seconds, fit = estimate_seconds(config), footprint.fit(config)
        warnings = [fit.advice, seconds > _SHORTEST_SLEEP_SECONDS and space.sleep_warning(seconds)]
        plan = render(
            "training",
            "plan",
            config=config,
            model=short_name(config.model),
            env=config.env if config.env not in self._state.envs.values() else short_name(config.env),
            time=f"about {max(1, round(seconds / 60))} min" if seconds < 3570 else duration(seconds),
            fit=fit,
            warnings=list(filter(None, warnings)),
            command=presets.command_for(config),
        )
        greys = {box: _written(getattr(implied, name)) for name, box in self._boxes.items() if box in self._greys()}
        return {self._plan: plan} | {box: gr.update(placeholder=grey) for box, grey in greys.items()}

    def stop(self, event: Event) -> Updates:
        run = self._state.stop()
        return {self.message: note(f"Stopping {run.name}. It saves a checkpoint first, so it can be resumed.")}

    def _sources(self, kind: str, chosen: str = "") -> Updates:
        names = self._state.warm_start_sources(kind)
        value = chosen if chosen in names else names[0] if names and kind != "borrow" else ""
        return {self._source: gr.update(choices=names, value=value, visible=kind not in ("", "expert", "explore"))}

    def list_sources(self, event: Event) -> Updates:
        kind = event.text(self._fields["warm_start"])
        return self._sources(kind, event.text(self._source)) if event.viewer.owner else {}

    def upload(self, event: Event) -> Updates:
        name, rows, kind = self._state.datasets.add(Path(event.text(self._upload)))
        what = "preference pairs" if kind == "dpo" else "examples"
        return self._sources(kind, name) | {
            self._fields["warm_start"]: kind,
            self._uploaded: note(f"Kept {rows:,} rows as {name}. The warm start will learn from these {what}.", "good"),
        }


def _read_other(text: str) -> dict[str, Any]:
    if not text:
        return {}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "settings"
        path.write_bytes(text.encode(errors="replace"))
        try:
            return name_settings(read_config_file(path))
        except BadInput as error:
            raise BadInput(str(error).replace(str(path), "The box of other settings")) from None

"""The Setup tab: a model and an environment. Training and the Demo use what is chosen here."""

from __future__ import annotations

import json
from contextlib import closing
from typing import Any

import gradio as gr

from envs import registry
from envs.check import check
from envs.errors import BadInput
from envs.remote import RemoteOptions
from gymdeck.dashboard.render import heading, panel, render
from gymdeck.dashboard.state import DashboardState
from gymdeck.dashboard.visibility import kind_of
from gymdeck.dashboard.web.events import Event, Updates, Who
from gymdeck.dashboard.web.jobs import Job, JobEvents, job_panel
from training import publish
from training.config import RunConfig
from training.machine import hardware

SERVER = "Server URL"

_OVERRIDES = (
    ("instructions", "Instructions", "Replace the server's own", 3),
    ("example_action", "Example action", '{"move": "left"}, if the server has no schema', 1),
    ("action_schema", "Action schema", "A JSON schema", 1),
    ("reset_args", "Reset arguments", '{"size": 5}', 1),
    ("hidden_fields", "Hidden fields", "answer, info.debug", 1),
    ("success_field", "Success field", "info.solved, or status=won", 1),
)


class SetupTab:
    def __init__(self, state: DashboardState) -> None:
        self._state = state
        with gr.Row():
            with gr.Column(scale=2, min_width=320, elem_classes="card"):
                self._model_card()
            with gr.Column(scale=3, min_width=320, elem_classes="card"):
                self._environment_card()
        with gr.Row(elem_classes="actions"):
            self.next = gr.Button("Next: Training", variant="primary")
        self.inputs = [self.model, self.env, self.url, self._token, self._options, *self._overrides.values()]
        self.controls = [self._load, self._check]

    def _model_card(self) -> None:
        heading("1. Model", "Choose one that suits this machine, or type any Hub id or folder.")
        model = self._state.config({}).model
        self.model = gr.Dropdown(hardware.suggested_models(), value=model, label="Model", allow_custom_value=True)
        with gr.Row(elem_classes="actions"):
            self._load = gr.Button("Load Model")
            self._unload = gr.Button("Free its memory", visible=False)
        self._model_info = job_panel("model-info")
        self._account = panel(name="hub-account")

    def _environment_card(self) -> None:
        heading("2. Environment", "Choose a built-in one, or paste the URL of any environment server.")
        self.env = gr.Radio([*self._state.envs, SERVER], value=registry.DEFAULT, label="Environment", show_label=False)
        self._about = panel(self._describe(registry.DEFAULT), "env-about")
        self.url = gr.Textbox(label=SERVER, placeholder="http://localhost:8000, a Space's address, or owner/name")
        with gr.Accordion("Token, prompt and options", open=False, elem_classes="fold"):
            with gr.Column(visible=False) as self._server_only:
                self._token = gr.Textbox(
                    label="Token or header", type="password", info="For a private server. It is never saved or logged."
                )
                self._overrides: dict[str, Any] = {
                    name: gr.Textbox(label=label, placeholder=example, lines=lines, max_lines=12, elem_classes="mono")
                    for name, label, example, lines in _OVERRIDES
                }
                returns = [("Detect", ""), ("The sum of rewards", "sum"), ("The last reward", "last")]
                self._overrides["returns"] = gr.Radio(returns, value="", label="An episode's return")
            self._options = gr.Textbox(
                label="Options", placeholder='{"name": "value"}', max_lines=8, elem_classes="mono"
            )
            self._option_help = panel(self._list_options(registry.DEFAULT))
        with gr.Row(elem_classes="actions"):
            self._check = gr.Button("Check Connection")
        self._report = job_panel("check-report")

    def wire(self, events: JobEvents, loaded: Any) -> None:
        model = [self._model_info, self._unload]
        events.on([loaded], self.show_model, Who.ANYONE, outputs=model)
        events.on([loaded], self.show_account, Who.ANYONE, outputs=[self._account])
        events.job(
            [self._load.click],
            self.load_model,
            Who.OWNER,
            panel=self._model_info,
            subject=[self.model],
            seconds=1800,
            outputs=[self._unload],
        )
        events.on([self._unload.click], self.unload_model, Who.OWNER, outputs=model)
        # Done in the page itself, so that Start cannot be pressed before a pasted URL has been chosen.
        self.url.change(None, [self.url, self.env], self.env, js=f"(url, env) => url.trim() ? {SERVER!r} : env")
        about = [self._about, self._option_help, self._server_only]
        events.on([self.env.change], self.describe_env, Who.ANYONE, inputs=[self.env], outputs=about)
        events.job(
            [self._check.click, self.url.submit],
            self.check_env,
            Who.OWNER,
            panel=self._report,
            subject=self.inputs,
            seconds=600,
        )

    def settings(self, event: Event) -> dict[str, Any]:
        env, options = event.text(self.env), self._typed_options(event)
        if env == SERVER:
            env = event.text(self.url)
            if not env:
                raise BadInput("Paste the server's URL in Setup, or choose a built-in environment there.")
            if kind_of(self._state.spec(env)) != "url":
                raise BadInput(f"{env!r} is not a URL. Paste one such as http://localhost:8000.")
            options |= {name: text for name, box in self._overrides.items() if (text := event.text(box))}
        return {"model": event.text(self.model), "env": env, "env_options": options}

    def credential(self, event: Event) -> str | None:
        return event.text(self._token) if event.text(self.env) == SERVER else None

    def fill(self, config: RunConfig) -> Updates:
        spec = self._state.spec(config.env)
        name = next((name for name, offered in self._state.envs.items() if offered == spec), SERVER)
        implied = self._state.config({"env": spec, "preset": config.preset}).env_options
        options = {key: value for key, value in config.env_options.items() if (key, value) not in implied.items()}
        updates: Updates = {self.model: config.model, self.env: name, self.url: spec if name == SERVER else ""}
        for key, box in self._overrides.items():
            value = options.pop(key, None) or "" if name == SERVER else ""
            if key == "hidden_fields" and isinstance(value, list):
                value = ", ".join(map(str, value))
            updates[box] = value if isinstance(value, str) else json.dumps(value)
        # The token in the box was for whichever server was there before.
        return updates | {self._options: json.dumps(options) if options else "", self._token: ""}

    def _typed_options(self, event: Event) -> dict[str, Any]:
        try:
            options = json.loads(event.text(self._options) or "{}")
        except (ValueError, RecursionError):
            options = None
        if not isinstance(options, dict):
            raise BadInput('The environment\'s options must be a JSON object, such as {"name": "value"}.')
        return options

    def _describe(self, name: str) -> str:
        if name in registry.BUILT_IN:
            return render("parts", "remark", text=registry.built_in(name).summary)
        if name == SERVER or kind_of(self._state.envs.get(name, "")) == "url":
            return render("parts", "remark", text="Check Connection finds out how it speaks, and whether it can teach.")
        return render("parts", "remark", text="Your own environment. Each check, run and Demo episode loads it afresh.")

    def _list_options(self, name: str) -> str:
        if name == SERVER:
            fields = {key: field for key, field in RemoteOptions.model_fields.items() if key not in self._overrides}
        elif name in registry.BUILT_IN:
            fields = registry.built_in(name).options_model.model_fields
        else:
            return render("parts", "remark", text="They are passed to the environment's class.")
        return render(
            "setup", "options", fields=[(key, json.dumps(f.default), f.description) for key, f in fields.items()]
        )

    def describe_env(self, event: Event) -> Updates:
        name = event.text(self.env)
        return {
            self._about: self._describe(name),
            self._option_help: self._list_options(name),
            self._server_only: gr.update(visible=name == SERVER),
        }

    def show_model(self, event: Event) -> Updates:
        info = self._state.models.loaded if event.viewer.owner else None
        machine = f"{hardware.cores()} CPU cores" if not hardware.gpus() else hardware.gpus()[0].name
        return {
            self._model_info: render("setup", "model", info=info, machine=machine),
            self._unload: gr.update(visible=info is not None),
        }

    def show_account(self, event: Event) -> Updates:
        if not event.viewer.owner:
            return {}
        return {self._account: render("setup", "account", account=publish.hub_account())}

    def load_model(self, event: Event, job: Job) -> Updates:
        config = self._state.config({"model": event.text(self.model)})
        job.begin(f"Loading {config.model}")
        self._state.require_room(config)
        self._state.models.load(config.model, progress=job.say)
        return self.show_model(event)

    def unload_model(self, event: Event) -> Updates:
        self._state.models.close()
        return self.show_model(event)

    def check_env(self, event: Event, job: Job) -> Updates:
        config = self._state.config(self.settings(event))
        self._state.remember(config.env, self.credential(event))
        job.begin(f"Checking {config.env}")
        with closing(self._state.open_env(config.env, config.env_options, job.say)) as env:
            report = check(env)
        return {self._report: render("setup", "report", report=report, schema=json.dumps(report.action_schema))}

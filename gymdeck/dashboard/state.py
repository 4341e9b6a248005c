"""What the tabs and the API share: the runs, the Demo's model, and the rules for what a page may ask for."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from envs import registry
from envs.core import Environment
from envs.errors import BadInput, unknown
from envs.remote import RemoteOptions
from envs.user import classes
from gymdeck.dashboard.datasets import Datasets
from gymdeck.dashboard.tabs.demo.games import Games
from gymdeck.dashboard.visibility import kind_of, short_name
from gymdeck.dashboard.web.access import Access
from gymdeck.dashboard.web.gradio_internals import served_folder
from training.config import RunConfig, presets
from training.config.names import name_settings
from training.machine import footprint, hardware
from training.policy.model_process import ModelProcess
from training.runs import Run, Runs
from training.workers import control
from training.workers.servers import run_using

_LIBRARIES_BYTES = 2**30
_HEADROOM = 1.5


def _offered(extra: Sequence[str]) -> dict[str, str]:
    """The environments that the page may choose, by a name that holds no path."""
    offered: dict[str, str] = {}
    for given in [*registry.choices(), *extra]:
        spec, kind = registry.normalise(given), registry.kind_of(given)
        if kind == "file" and not classes.split_spec(spec)[0].is_file():
            raise BadInput(f"{classes.split_spec(spec)[0]} does not exist. Give an environment as file.py:Class.")
        if spec not in offered.values():
            name = "server" if kind == "url" else short_name(spec)
            offered[name if name not in offered else f"{name} ({len(offered)})"] = spec
    return offered


class DashboardState:
    def __init__(self, access: Access, root: str | Path | None = None, envs: Sequence[str] = ()) -> None:
        self.access = access
        self.envs = _offered(envs)
        self.runs = Runs(root)
        self.datasets = Datasets(self.runs.root)
        self.models = ModelProcess()
        self.games = Games()
        self.boot_messages: list[str] = []
        self.default_preset = "gpu" if hardware.accelerator() == "cuda" else "quick"
        self._credentials: dict[str, str] = {}
        # Gradio serves a file that is already in its cache without copying it, and merged weights are large.
        self.downloads = Path(tempfile.mkdtemp(prefix="gymdeck-", dir=served_folder()))

    def close(self) -> None:
        self.games.close()
        self.models.close()
        shutil.rmtree(self.downloads, ignore_errors=True)

    def run(self, name: str | None) -> Run:
        """With no name, the live run, or else the newest."""
        if name:
            return self.runs.get(name)
        if found := self.runs.live() or next(iter(self.runs.all()), None):
            return found
        raise BadInput("There are no runs yet. Start one in Training.")

    def spec(self, env: str) -> str:
        """What a page's word for an environment stands for. It may not name code that was not named at launch."""
        env = env.strip()
        if env in self.envs or env in self.envs.values():
            return self.envs.get(env, env)
        if registry.kind_of(env) == "file":
            raise BadInput(f"The page runs only code that was named at launch. Start it with: gymdeck ui --env {env}")
        return registry.normalise(env)

    def remember(self, spec: str, credential: str | None) -> None:
        """Held in memory alone, and by server, so that Resume and the Demo send it nowhere else."""
        self._credentials.pop(spec, None)
        if credential and kind_of(spec) == "url":
            self._credentials[spec] = credential

    def require_free(self, spec: str) -> None:
        if busy := run_using(spec, self.runs.root):
            raise BadInput(
                f"The run {busy.name} is using this server, which has no session to spare. Wait for it, or stop it."
            )

    def open_env(self, env: str, options: Mapping[str, Any], say: Callable[[str], None] | None = None) -> Environment:
        """Loaded afresh, since a user's file may have been edited. The caller closes it."""
        spec = self.spec(env)
        self.require_free(spec)
        self.games.leave_server(spec)
        return registry.load(spec, options, self._credentials.get(spec), say)

    def warm_start_sources(self, kind: str) -> list[str]:
        if kind == "borrow":
            return list(registry.BUILT_IN)
        if kind == "adapter":
            return [run.name for run in self.runs.all() if run.adapter or run.checkpoints]
        return list(self.datasets.all()) if kind in ("sft", "dpo") else []

    def config(self, settings: Mapping[str, Any]) -> RunConfig:
        """A run's config from a page or the API, which give names and never paths, but for the model's folder."""
        given = {"preset": self.default_preset} | name_settings(settings)
        given["env"] = self.spec(str(given.get("env", registry.DEFAULT)))
        if source := str(given.get("warm_start_from", "")).strip():
            known = {run.name: run.path for run in self.runs.all()} | self.datasets.all()
            if source not in known and source not in registry.BUILT_IN:
                raise unknown("warm-start source", source, [*registry.BUILT_IN, *known])
            given["warm_start_from"] = str(known.get(source, source))
        config = presets.make_config(given)
        if kind_of(config.env) == "url":
            registry.parse_options(RemoteOptions, config.env_options)
        return config

    def start(self, settings: Mapping[str, Any], credential: str | None = None) -> Run:
        config = self.config(settings)
        self._make_room(config)
        self.remember(config.env, credential)
        return control.start(config, self.runs.root, credential=self._credentials.get(config.env))

    def resume(self, run: Run, changes: Mapping[str, Any] | None = None, env_changed: bool = False) -> None:
        spec = self.spec(run.config.env)
        self._make_room(run.config)
        control.resume(run, self._credentials.get(spec), changes=changes, env_changed=env_changed)

    def stop(self, name: str | None = None) -> Run:
        run = self.runs.get(name) if name else self.runs.live()
        if run is None or not run.status.live:
            raise BadInput(f"The run {name} is not running." if name else "No run is going.")
        control.stop(run)
        return run

    def require_room(self, config: RunConfig) -> None:
        """Refuses to load the Demo's model where that might cost a live run its memory."""
        live, loaded = self.runs.live(), self.models.loaded
        if live is None or (loaded and loaded.model == config.model):
            return
        fit = footprint.fit(config)
        width = 2 if hardware.accelerator() == "cuda" else 4
        needed = _LIBRARIES_BYTES + _HEADROOM * width * (footprint.parameters(config.model) or 0)
        if not live.status.step and fit.needed:  # Training has yet to take what it needs.
            needed += fit.needed
        if needed > fit.available:
            raise BadInput(f"There is no memory for a second model while {live.name} trains. Wait for it, or stop it.")

    def _make_room(self, config: RunConfig) -> None:
        if self.runs.live():  # The start will be refused, and must disturb nothing.
            return
        self.games.leave_server(config.env)
        if self.models.loaded and footprint.fit(config).tight:
            self.models.close()

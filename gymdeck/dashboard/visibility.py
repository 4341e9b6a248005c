"""What one viewer may see of one run. Every view of a run goes through here."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path, PurePath
from typing import Any

from envs import registry
from envs.errors import BadInput
from gymdeck.dashboard.web.access import Refused, Viewer
from training.report.privacy import each_text, hide_address, public_config
from training.runs import Run

_SHARED = "shared"
_PRIVATE_SETTINGS = ("env_options", "warm_start_from", "push_to", "wandb_project", "wandb_run_name")


@lru_cache(maxsize=1024)
def kind_of(spec: str) -> registry.Kind:
    """As the registry's, which is too slow for every row of every tick, and raises for an uninstalled plugin."""
    try:
        return registry.kind_of(spec)
    except BadInput:
        return "plugin"


def is_shared(run: Run) -> bool:
    return (run.path / _SHARED).exists()


def share(run: Run, shared: bool) -> None:
    if shared:
        (run.path / _SHARED).touch()
    else:
        (run.path / _SHARED).unlink(missing_ok=True)


def short_name(model: str) -> str:
    return PurePath(model).name or model


@dataclass(frozen=True)
class Visibility:
    run: Run
    viewer: Viewer

    @property
    def server(self) -> str | None:
        return None if self.run.damage or kind_of(self.run.config.env) != "url" else self.run.config.env

    @property
    def env(self) -> str:
        spec = self.run.config.env
        if kind_of(spec) == "url":
            return spec if self.viewer.owner else "a server"
        return short_name(spec)

    @property
    def reads_text(self) -> bool:
        """Whether the log, transcripts, errors and notices are open to this viewer."""
        return self.viewer.owner or is_shared(self.run)

    @property
    def error(self) -> str | None:
        error = self.run.status.error
        return error and (self.text(error) if self.reads_text else "The run failed. Its owner can see why.")

    def require_text(self) -> None:
        if not self.reads_text:
            raise Refused("The owner has not shared this run's log and transcripts.")

    def text(self, text: str) -> str:
        return text if self.viewer.owner else hide_address(text, self.server)

    def data(self, data: Any) -> Any:
        """`text`, for every string in a JSON value."""
        return data if self.viewer.owner else each_text(data, partial(hide_address, server=self.server))

    def settings(self) -> dict[str, Any]:
        if self.viewer.owner:
            return self.run.config.model_dump(mode="json")
        return {name: value for name, value in public_config(self.run.config).items() if name not in _PRIVATE_SETTINGS}

    def results(self) -> dict[str, Any]:
        results = self.run.results or {}
        if self.viewer.owner or not results:
            return results
        scores = ("baseline_agents", "base_model", "warm_start_model", "trained_model", "comparisons")
        words = ("verdict", "decoding", "caveats", "training_time_seconds")
        public = {key: results[key] for key in (*scores, *words) if key in results}
        return self.data(public) if self.server else public

    def plots(self) -> dict[str, Path]:
        if self.server and not self.viewer.owner:  # A label may be a server's own text, and cannot be checked.
            return {}
        return {path.name: path for path in sorted((self.run.path / "metrics" / "plots").glob("*.png"))}

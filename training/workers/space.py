"""What a Hugging Face Space needs: it is wiped on a restart, sleeps when unvisited, and bills while idle."""

from __future__ import annotations

import os
from pathlib import Path

from envs.errors import BadInput, GymdeckError
from training import hub_client
from training.runs import storage
from training.runs.reader import list_runs

_FREE_SLEEP_SECONDS = 48 * 3600


def space_id() -> str | None:
    return os.environ.get("SPACE_ID") or None


def default_repo() -> str | None:
    """The repository is named after the Space, so that it can be found again after the Space's disk is wiped."""
    return f"{space_id()}-runs" if space_id() else None


def storage_warning(root: Path) -> str | None:
    if not space_id():
        return None
    try:
        found = storage.find_storage(root)
    except BadInput as error:
        return f"GYMDECK_STORAGE is not usable, so a restart would lose every run. {error}"
    if isinstance(found, storage.FolderStorage) and not os.path.isdir(found.location):
        return f"GYMDECK_STORAGE names {found.location}, where nothing is mounted, so a restart would lose every run."
    if found:
        return None
    return (
        "This Space has no lasting storage, so a restart would lose every run. Mount a bucket at /data, set "
        f"GYMDECK_STORAGE, or keep runs in the private Hub repository {default_repo()}."
    )


def use_hub_storage(root: Path) -> str:
    """Keeps runs in `default_repo()` from now on, and copies those that exist. Needs HF_TOKEN. Returns the repo."""
    repo = default_repo()
    if repo is None:
        raise BadInput("This is not a Space. To keep runs on the Hub, set GYMDECK_STORAGE=hf://OWNER/NAME.")
    hub = storage.HubStorage(repo)
    hub.prepare()
    storage.choose(root, hub)
    for run in list_runs(root):
        if not run.damage and not run.status.live:  # A live run's worker takes up the choice at its next checkpoint.
            storage.save(run, hub)
    return repo


def sleep_seconds() -> int | None:
    """How long this Space stays awake with no visitor; None if for ever, or if this is no Space. Asks the Hub."""
    if not (space := space_id()):
        return None
    try:
        with hub_client.connect("read the Space's settings") as api:
            runtime = api.get_space_runtime(space)
    except GymdeckError:  # A warning is not worth failing for. Free hardware's time is the best guess.
        return _FREE_SLEEP_SECONDS
    if runtime.sleep_time is None:
        return _FREE_SLEEP_SECONDS if runtime.hardware in (None, "cpu-basic") else None
    return runtime.sleep_time if runtime.sleep_time > 0 else None


def sleep_warning(run_seconds: float) -> str | None:
    limit = sleep_seconds()
    if limit is None or run_seconds <= limit:
        return None
    return (
        f"This run may take {run_seconds / 3600:.1f} hours, and the Space sleeps after {limit / 3600:.1f} with no "
        "visitor. Raise the sleep time in the Space's settings, visit it meanwhile, or take fewer steps."
    )


def pause() -> None:
    if not (space := space_id()):
        raise GymdeckError("pause_space is set, but this is not a Space.")
    try:
        with hub_client.connect("pause it") as api:
            api.pause_space(space)
    except GymdeckError as error:
        raise GymdeckError(
            f"The Space could not be paused, and paid hardware is still billed. Pause it in its settings. {error}"
        ) from None

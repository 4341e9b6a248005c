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
    unsaved = "This Space has no lasting storage, so a restart would lose every run."
    if storage.is_declined():
        return unsaved
    if os.environ.get("HF_TOKEN"):
        return f"{unsaved} Start will keep runs in the private Hub repository {default_repo()}."
    return f"{unsaved} Add a secret named HF_TOKEN with write access, or mount a bucket at /data."


def settle_storage(root: Path) -> None:
    """Sees that a run on a Space would outlast a restart, or raises. With none chosen, it takes `default_repo()`."""
    if not space_id() or storage.is_declined():
        return
    try:
        found = storage.find_storage(root)
        if found is None and os.environ.get("HF_TOKEN"):
            use_hub_storage(root)
        elif warning := storage_warning(root):
            raise BadInput(warning)
        elif found:
            found.prepare()
    except GymdeckError as error:
        tick = "tick Go without lasting storage, or " if storage_warning(root) else ""
        raise type(error)(f"{error} To start anyway, {tick}set GYMDECK_STORAGE=none.") from None


def use_hub_storage(root: Path) -> str:
    """Keeps runs in `default_repo()` from now on, and copies those that exist. Needs HF_TOKEN. Returns the repo."""
    repo = default_repo()
    if repo is None:
        raise BadInput("This is not a Space. To keep runs on the Hub, set GYMDECK_STORAGE=hf://OWNER/NAME.")
    if named := storage.named_storage():
        raise BadInput(f"GYMDECK_STORAGE is {named}, which comes first. Remove that variable to keep runs in {repo}.")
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

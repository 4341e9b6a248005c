"""A run's own copies of what it was given. They are taken before the run exists, so it outlives every original."""

from __future__ import annotations

import filecmp
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

from envs import registry
from envs.core import Environment
from envs.errors import BadInput
from envs.secret_options import without_secrets
from envs.user import table_spec
from envs.user.rows import MAX_DATA_BYTES
from envs.user.source import FILE_SPEC, hash_of, sources_of, split_spec
from training.config import RunConfig
from training.config.settings import WHOLE_HISTORY
from training.plan.record import TAUGHT, Taught
from training.runs import files
from training.runs.reader import Run
from training.runs.weights import weights_of

FOLDER = "inputs"
VIEW = "gymdeck.json"
"""Beside weights, how their model saw an episode, and how it was taught. An export has one too."""
JSON_ACTIONS = "json_actions"
"""In that file, `Run.has_json_actions`. Where it is missing, the weights are from before tools had their own format."""
MAY_DIFFER = "may_differ"
"""In environment.json: the user has accepted that the environment has changed."""
_MOST_DELICATE_FIRST: tuple[Taught, ...] = ("top_fit", "imitation", "explore")
_TRAINER_STATE = re.compile(r"(optimizer|scheduler|scaler|rng_state\w*)\.pth?|training_args\.bin")


def own_copy(folder: Path, purpose: str, origin: str | Path) -> Path:
    """Where the run in `folder` keeps its copy of `origin`. Code keeps its whole path, so that its imports work."""
    path = Path(origin)
    return folder / FOLDER / purpose / (path.relative_to(path.anchor) if purpose == "code" else path.name)


def keep(config: RunConfig, folder: Path) -> None:
    """Copies in whatever is there to copy. Weights and examples are taken once, and an environment's files afresh."""
    try:
        if config.from_run:
            _keep_once(Path(config.from_run), own_copy(folder, "from_run", config.from_run))
        source = config.warm_start_from
        if source and source not in registry.BUILT_IN and config.warm_start not in ("teacher", "borrow"):
            _keep_once(Path(source), own_copy(folder, "warm_start", source))
        _keep_environment(config, folder)
    except (FileNotFoundError, PermissionError) as error:
        if Path(error.filename or folder).is_relative_to(folder):
            raise
        raise BadInput(
            f"Cannot copy {error.filename} into the run: {error.strerror}. Restore it, or choose another."
        ) from None


def require_parent(config: RunConfig, folder: Path) -> None:
    parent = config.from_run
    if parent and not own_copy(folder, "from_run", parent).exists() and not os.path.isdir(os.path.expanduser(parent)):
        raise BadInput(f"The run {Path(parent).name} is gone, so it cannot be trained further. Choose another.")


def environment(config: RunConfig, folder: Path, edited: bool = False) -> tuple[str, dict[str, Any]]:
    """The spec and options that load the environment of the run in `folder`.

    A table is read from the run's copy, or with `edited` from the original while there is one. Code runs where it is
    while it is there, because it may read files beside itself. On a machine that the run was sent to, a file at that
    path counts only if it is the same code.
    """

    def chosen(purpose: str, path: Path, original_first: bool) -> Path:
        copy = own_copy(folder, purpose, path)
        if copy.is_file() and path.is_file() and original_first and (folder / files.VISIT).exists():
            original_first = hash_of(sources_of(path)) == hash_of(sources_of(copy))
        return copy if copy.is_file() and not (original_first and path.is_file()) else path

    def code(spec: str) -> str:
        if not FILE_SPEC.fullmatch(spec):
            return spec
        path, name = split_spec(spec)
        return f"{chosen('code', path, True)}:{name}".removesuffix(":")

    spec, options = config.env, dict(config.env_options)
    if registry.stored_kind(spec) == "file":
        return code(spec), options
    if table_spec.is_example(spec):  # Its copy does not bring the tools that its name does.
        options.setdefault("tools", table_spec.EXAMPLE)
    if table := registry.local_path(spec):
        spec = str(chosen("table", table, edited))
    if registry.stored_kind(spec) == "table" and isinstance(options.get("reward"), list):
        options["reward"] = [code(reward) for reward in options["reward"]]
    if registry.stored_kind(spec) == "table" and isinstance(options.get("tools"), str):
        options["tools"] = code(options["tools"])
    return spec, options


def held_out_other_rows(run: Run, env: Environment) -> bool:
    """Whether `env` is the run's own table, but split otherwise. A row's split follows from its prompt's text."""
    stored = run.environment or {}
    if run.damage or registry.stored_kind(run.config.env) != "table" or not stored.get("examples"):
        return False
    # Other classes put the same rows in another order.
    is_same = env.source_hash == stored.get("source_hash") and list(env.tasks) == stored.get("tasks")
    with suppress(BadInput):  # It has no test rows.
        return is_same and without_secrets(env.examples()) != stored["examples"]
    return False


def _keep_once(source: Path, copy: Path) -> None:
    """What is neither weights nor a data file is left out, for the worker to refuse with its cause."""
    source = Path(os.path.expanduser(source))
    if copy.exists():
        return
    if os.path.isdir(source):
        _keep_weights(source, copy)
    else:
        _keep_file(source, copy)


def _keep_weights(source: Path, copy: Path) -> None:
    weights = weights_of(source)
    given = [file for file in weights.iterdir() if not file.is_dir() and not _TRAINER_STATE.fullmatch(file.name)]
    if not {"adapter_config.json", "config.json"} & {file.name for file in given}:
        return
    draft = copy.with_name(".copying")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    for file in given:
        if weights != source:  # A run never rewrites saved weights, so a hard link is as good as a copy.
            with suppress(OSError):
                os.link(file, draft / file.name)
                continue
        shutil.copyfile(file, draft / file.name)
    if run := next((Run(path) for path in (source, *source.parents[:2]) if (path / files.STATUS).is_file()), None):
        with suppress(BadInput):  # Another program may have a file of that name.
            history = WHOLE_HISTORY if run.config.history is None else run.config.history
            view = {"env": run.config.env, "history": history, "taught": taught_by(run)}
            files.write_json(draft / VIEW, view | {JSON_ACTIONS: run.has_json_actions})
    draft.rename(copy)


def taught_by(run: Run) -> Taught:
    """The most delicate teaching in a run's weights, its forerunners' included."""
    for decision in run.decisions():
        if decision.name == TAUGHT:
            return "grpo" if decision.value == "nothing" else decision.value
    methods = {row.method if row.source != "explore" else "explore" for row in run.warm_start()}
    methods |= {taught_in(view.parent) for view in run.path.glob(f"{FOLDER}/*/*/adapter_config.json")}
    return next((kind for kind in _MOST_DELICATE_FIRST if kind in methods), "grpo")


def taught_in(weights: Path) -> Taught:
    """How these weights were taught. Those of another program are taken to be imitation's."""
    view = files.read_json(weights / VIEW)
    taught = view.get("taught") if isinstance(view, dict) else None
    return next((kind for kind in get_args(Taught) if kind == taught), "imitation")


def trained_history(weights: Path, env: str) -> int | None:
    """The `history` under which a run's or an export's weights were trained. None if that was elsewhere, or unknown."""
    view = files.read_json(weights / VIEW)
    history = view.get("history") if isinstance(view, dict) and view.get("env", env) == env else None
    return history if isinstance(history, int) else None


def trained_on_json(weights: Path, env: str) -> bool:
    """Whether a run's or an export's weights learned to write each of their actions here as one JSON object."""
    view = files.read_json(weights / VIEW)
    return isinstance(view, dict) and view.get("env", env) == env and view.get(JSON_ACTIONS) is not False


def _keep_environment(config: RunConfig, folder: Path) -> None:
    kind = registry.stored_kind(config.env)
    if kind not in ("file", "table"):
        return

    def source_of(purpose: str, path: Path) -> Path:
        """A run that is trained further hands on its copy of a file that is gone."""
        is_lost = config.from_run and not path.exists() and not own_copy(folder, purpose, path).exists()
        return own_copy(Path(str(config.from_run)), purpose, path) if is_lost else path

    if kind == "table" and (table := registry.local_path(config.env)):
        _keep_file(source_of("table", table), own_copy(folder, "table", table))
    for path in registry.code_files(config.env, config.env_options):
        main, copy = source_of("code", path), own_copy(folder, "code", path)
        for file in sources_of(main):
            _keep_file(file, Path(os.path.normpath(copy.parent / os.path.relpath(file, main.parent))))


def _keep_file(source: Path, copy: Path) -> None:
    if not os.path.isfile(source) or source.stat().st_size > MAX_DATA_BYTES:
        return
    if not (copy.exists() and filecmp.cmp(source, copy, shallow=False)):
        with source.open("rb") as old, files.replacing(copy) as new:
            shutil.copyfileobj(old, new)

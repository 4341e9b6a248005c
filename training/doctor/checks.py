"""The doctor's child process: `python -P -m training.doctor.checks DIR`. It reports through files in DIR."""

from __future__ import annotations

import faulthandler
import gc
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from envs.errors import GymdeckError
from training import rehearsal
from training.config import RunConfig
from training.config.presets import PRESETS, make_config
from training.doctor import dials, random_model
from training.doctor.engine_checks import EngineChecks
from training.doctor.examination import PROGRESS, REQUEST
from training.doctor.run_checks import STEPS, RunChecks
from training.policy import loading
from training.runs import files

_SETTINGS = {
    "env": f"{dials.__file__}:Dials",
    "steps": STEPS,
    "groups": 2,
    "group_size": 4,
    "save_every": 1,
    "keep_checkpoints": STEPS,
    "warm_start": "expert",
    "warm_start_steps": 2,
    "warm_start_batch": 2,
    "warm_start_learning_rate": 1e-4,
    "eval_episodes": 2,
}


def _attempt(folder: Path, name: str, check: Callable[[], str]) -> bool:
    def report(ok: bool | None, detail: str) -> None:
        files.append(folder / PROGRESS, files.to_json({"name": name, "ok": ok, "detail": detail}))

    report(None, "")
    try:
        detail = check()
    except GymdeckError as error:
        report(False, str(error))
    except Exception as error:  # Whatever a library raises is the finding.
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = "/".join(Path(frame.filename).parts[-3:])
        report(False, f"{type(error).__name__}: {str(error)[:600]} (in {place}, line {frame.lineno})")
    else:
        report(True, detail)
        return True
    return False


def _free_memory() -> None:
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()


def _check_engine(folder: Path, config: RunConfig, must_use_tree: bool) -> bool:
    """Returns whether the model loads."""
    engine = EngineChecks(config, must_use_tree)
    if not _attempt(folder, "load", engine.load):
        return False
    for check in (engine.memory, engine.gradients, engine.grammar, engine.speed):
        _attempt(folder, check.__name__, check)
    return True


def run(folder: Path, settings: dict[str, Any], size: str | None) -> None:
    """Runs the checks in order. One that needs the result of a failed one is left out."""
    settings = _SETTINGS | settings

    def device() -> str:
        rehearsal.require_device(make_config(settings))
        chosen = loading.pick_device()
        if size:
            settings["model"] = random_model.build(folder / "model", size, chosen)
        if chosen.type != "cuda":
            return f"torch computes on {chosen}, with {torch.get_num_threads()} thread(s)."
        settings["token_budget"] = PRESETS["gpu"]["token_budget"]
        return f"torch computes on {chosen}, a {torch.cuda.get_device_name(chosen)}."

    if not _attempt(folder, "device", device):
        return
    config = make_config(settings)
    if not _check_engine(folder, config, must_use_tree=size is not None):
        return
    _free_memory()
    training = RunChecks(config, folder)
    if not _attempt(folder, "pipeline", training.pipeline):
        return
    _attempt(folder, "warm_start", training.warm_start)
    _attempt(folder, "grpo", training.grpo)
    _free_memory()
    if _attempt(folder, "checkpoint", training.checkpoint):
        _attempt(folder, "resume", training.resume)
    _free_memory()
    # A failed capture can leave CUDA unusable in this process, so it comes last.
    _attempt(folder, "graphs", EngineChecks(config, must_use_tree=False).graphs)


if __name__ == "__main__":
    faulthandler.enable()
    transformers.logging.disable_progress_bar()
    run(Path(sys.argv[1]), **files.read_json(Path(sys.argv[1], REQUEST)) or {})
    os._exit(0)  # Unloading torch takes seconds, and everything has been reported.

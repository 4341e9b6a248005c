"""What a child process needs in order to run our code."""

from __future__ import annotations

import os
from pathlib import Path

from training.machine import devices, hardware


def source_path() -> dict[str, str]:
    """The variable by which a child, started with `python -P`, finds a checkout that is not installed."""
    source = Path(__file__).parents[2]
    if not (source / "pyproject.toml").exists():
        return {}
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(source), os.environ.get("PYTHONPATH")]))}


def environment(device: str = "auto", processes: int = 1) -> dict[str, str]:
    """All the environment variables of a child that will load a model on `device`."""
    return hardware.thread_settings(processes) | dict(os.environ) | source_path() | devices.variables(device, processes)

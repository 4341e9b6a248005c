"""What a child process needs in order to run our code."""

from __future__ import annotations

import os
from pathlib import Path


def source_path() -> dict[str, str]:
    """The variable by which a child, started with `python -P`, finds a checkout that is not installed."""
    source = Path(__file__).parents[2]
    if not (source / "pyproject.toml").exists():
        return {}
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(source), os.environ.get("PYTHONPATH")]))}

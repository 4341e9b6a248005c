"""Reads a box in which settings are typed as in a config file."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

from envs.errors import BadInput
from training.config.files import read_config_file


def read_typed(text: str, label: str) -> dict[str, Any]:
    """JSON, YAML or TOML. A failure names the box by its `label`."""
    if not text:
        return {}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "settings"
        path.write_bytes(text.encode(errors="replace"))
        try:
            return read_config_file(path)
        except BadInput as error:
            raise BadInput(str(error).replace(str(path), f'The box "{label}"')) from None

"""Turns off what the libraries would report to their makers."""

from __future__ import annotations

import os
import sys

_OFF = {
    "HF_HUB_DISABLE_TELEMETRY": "1",  # TRL reports every trainer through the Hub's client.
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "WANDB_ERROR_REPORTING": "false",
}


def turn_off() -> None:
    """For this process and its children."""
    os.environ.update(_OFF)
    if constants := sys.modules.get("huggingface_hub.constants"):  # It reads the variable once, when it is imported.
        constants.HF_HUB_DISABLE_TELEMETRY = True  # type: ignore[attr-defined]

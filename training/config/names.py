"""The names of settings, as people spell them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from envs.errors import BadInput, unknown
from training.config.settings import RunConfig


def setting_name(key: object) -> str:
    """`Learning-Rate`, `--learning-rate` and `learningRate` are all `learning_rate`."""
    squeezed = re.sub(r"[\s_-]+", "", str(key)).lower()
    for name in RunConfig.model_fields:
        if name.replace("_", "") == squeezed:
            return name
    raise unknown("setting", re.sub(r"[\s-]+", "_", str(key).strip().lower())[:80], RunConfig.model_fields)


def name_settings(settings: Mapping[Any, Any]) -> dict[str, Any]:
    """The settings under their proper names. One that is None or blank counts as not given."""
    named: dict[str, Any] = {}
    for key, value in settings.items():
        name = setting_name(key)
        if value is None or (isinstance(value, str) and not value.strip()):
            continue
        if name in named and named[name] != value:
            raise BadInput(f"The setting {name} is given twice, with different values. Keep one.")
        named[name] = value
    return named

"""Turns what a user typed for ENV into an Environment."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from envs.core import Environment, Options
from envs.errors import BadInput, unknown

BUILT_IN = {
    "sysadmin": "envs.sysadmin:Sysadmin",
    "debugger": "envs.debugger:Debugger",
    "api-testing": "envs.api_testing:ApiTesting",
    "authz": "envs.authz:Authz",
    "payments": "envs.payments:Payments",
}
DEFAULT = next(iter(BUILT_IN))


def built_in(name: str) -> type[Environment]:
    module, _, attribute = BUILT_IN[name].partition(":")
    return getattr(importlib.import_module(module), attribute)


def parse_options(model: type[Options], options: Mapping[str, Any] | None) -> Options:
    given = {str(key).strip().lower().replace("-", "_"): value for key, value in (options or {}).items()}
    for key in given:
        if key not in model.model_fields:
            raise unknown("environment option", key, model.model_fields)
    try:
        return model.model_validate(given)
    except ValidationError as invalid:
        causes = "; ".join(f"{'.'.join(map(str, error['loc']))}: {error['msg']}" for error in invalid.errors())
        raise BadInput(f"Bad environment option. {causes}.") from None


def load(spec: str, options: Mapping[str, Any] | None = None, credential: str | None = None) -> Environment:
    """The environment that `spec` names. `credential` is a private server's token or header."""
    name = spec.strip().lower().replace("_", "-")
    if name in BUILT_IN:
        kind = built_in(name)
        return kind(parse_options(kind.options_model, options))
    raise unknown("environment", spec, BUILT_IN)

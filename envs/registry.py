"""Turns what a user typed for ENV into an Environment."""

from __future__ import annotations

import importlib
import os
import re
from collections.abc import Callable, Mapping
from importlib.metadata import EntryPoint, entry_points
from typing import Any, Literal, cast

from pydantic import ValidationError

from envs.core import Environment, Options
from envs.errors import BadInput, unknown
from envs.random_actions import random_script
from envs.user import classes

Kind = Literal["built-in", "url", "file", "plugin"]

PLUGIN_GROUP = "gymdeck.envs"
BUILT_IN = {
    "sysadmin": "envs.builtin.sysadmin:Sysadmin",
    "debugger": "envs.builtin.debugger:Debugger",
    "api-testing": "envs.builtin.api_testing:ApiTesting",
    "authz": "envs.builtin.authz:Authz",
    "payments": "envs.builtin.payments:Payments",
}
DEFAULT = next(iter(BUILT_IN))
GRPO_SCRIPT_DEFAULT = {"env": "api-testing", "env_options": {"mode": "plan"}}
"""What `python -m training.grpo` trains on when it is given no environment."""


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


def choices() -> list[str]:
    """What Setup offers: the built-ins, installed plugins, and the entries of GYMDECK_ENVS."""
    # People separate such lists with colons, as in PATH, although an entry has a colon of its own.
    listed = re.sub(r"(\.py:\w+):", r"\1,", os.environ.get("GYMDECK_ENVS", ""))
    extra = [entry.strip() for entry in re.split(r"[,;\n]", listed) if entry.strip()]
    return list(dict.fromkeys([*BUILT_IN, *_plugins(), *extra]))


def kind_of(spec: str) -> Kind:
    """What `spec` is, by its form alone, or BadInput. Nothing is contacted or run."""
    spec = spec.strip()
    if _name(spec) in BUILT_IN:
        return "built-in"
    if classes.FILE_SPEC.fullmatch(spec):
        return "file"
    if spec in _plugins():
        return "plugin"
    from envs.remote import looks_like_url

    if looks_like_url(spec):
        return "url"
    raise BadInput(f"{unknown('environment', spec, choices())} Or give a server's URL, or file.py:Class.")


def normalise(spec: str) -> str:
    """`spec` as a run should store it, so that it means the same from any folder."""
    match kind_of(spec):
        case "built-in":
            return _name(spec)
        case "file":
            path, name = classes.split_spec(spec)
            return f"{path}:{name}" if name else str(path)
    return spec.strip()


def load(
    spec: str,
    options: Mapping[str, Any] | None = None,
    credential: str | None = None,
    say: Callable[[str], None] | None = None,
) -> Environment:
    """The environment that `spec` names, which the caller closes. It always has a `random` script.

    `credential` is a private server's token or header. `say` is told of long waits, such as for a waking Space.
    """
    env = _load(spec.strip(), options or {}, credential, say)
    if "random" not in env.scripts:
        env.scripts = {**env.scripts, "random": random_script(env.action_format, env.instructions)}
    return env


def _load(
    spec: str, options: Mapping[str, Any], credential: str | None, say: Callable[[str], None] | None
) -> Environment:
    match kind_of(spec):
        case "file":
            return classes.load_file(spec, options)
        case "url":
            from envs.remote import RemoteOptions, connect

            return connect(spec, cast(RemoteOptions, parse_options(RemoteOptions, options)), credential, say)
        case "built-in":
            kind = built_in(_name(spec))
        case "plugin":
            with classes.loading(f"The plugin {spec!r}"):
                kind = _plugins()[spec].load()
            if not (isinstance(kind, type) and issubclass(kind, Environment)):
                return classes.load_class(kind, options)
    return kind(parse_options(kind.options_model, options))


def _name(spec: str) -> str:
    return spec.strip().lower().replace("_", "-")


def _plugins() -> dict[str, EntryPoint]:
    return {point.name: point for point in sorted(entry_points(group=PLUGIN_GROUP), key=lambda point: point.name)}

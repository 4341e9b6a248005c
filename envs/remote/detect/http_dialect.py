"""Works out which HTTP dialect a server speaks, from its documents where it has them and by experiment where not."""

from __future__ import annotations

import re
from contextlib import closing
from dataclasses import replace
from typing import Any

from envs.errors import InvalidAction, Outage, ServerError
from envs.remote.detect.probe import Prober, outcome
from envs.remote.detect.starts import TASK_KEYS
from envs.remote.dialects.http import HttpDialect, Shape
from envs.remote.dialects.link import Crash, ResetRefused, Start
from envs.remote.dialects.pages import Pages, Route
from envs.remote.dialects.replies import ID_KEYS, Reading
from envs.remote.dialects.schema import Schema, branches, closed, has_fields, without
from envs.remote.net.transport import Transport

SHELL_ACTION = closed({"command": {"type": "string"}}, ["command"])
_CLOCK = re.compile(r'(?i)"\w{0,40}(time|elapsed|seconds|now)\w{0,40}":')
_NO_SUCH_EPISODE = "00000000-0000-4000-8000-000000000000"


def documented_dialect(transport: Transport, pages: Pages) -> HttpDialect:
    reset, step = pages.route("post", "reset") or Route("/reset"), pages.route("post", "step") or Route("/step")
    dialect = HttpDialect(transport, reset, step, shape=_documented_shape(step) or "wrapped")
    if pages.title == "Environment HTTP Server":
        dialect.name = "openenv-http"
    if place := step.place(*ID_KEYS):
        dialect.id_key, dialect.invents_id = place[0], reset.place(*ID_KEYS) is not None
    elif "{" in step.path:
        dialect.id_key = ID_KEYS[0]
    if (task := step.place(*TASK_KEYS)) and (task[1] == "query" or dialect.shape == "wrapped"):
        dialect.carried = dict([task])
    if route := pages.route("delete", "episodes?|sessions?"):
        # Without an id, such a route might delete everyone's.
        dialect.delete = ("DELETE", route) if "{" in route.path or route.place(*ID_KEYS) else None
    elif (route := pages.route("post", "close")) and ("{" in route.path or route.place(*ID_KEYS)):
        dialect.delete = ("POST", route)
    return dialect


def _documented_shape(route: Route) -> Shape | None:
    fields = {name: schema for name, (where, schema) in route.fields.items() if where in ("body", "query")}
    if not fields.keys() - {*ID_KEYS, *TASK_KEYS}:
        return None
    # A field named `action` that holds a string or a number is the action's own.
    wrapper = "action" in fields and any(
        branch.get("type", "object") == "object" and "enum" not in branch for branch in branches(fields["action"])
    )
    return "wrapped" if wrapper else "flat"


def documented_action(dialect: HttpDialect) -> Schema | None:
    step = dialect.step
    if _documented_shape(step) == "wrapped":
        schema = step.fields["action"][1]
    elif step.open_ended:
        asked = {name: schema for name, (where, schema) in step.parameters.items() if where == "query"}
        schema = closed(asked, list(asked))
    else:
        schema = step.body
    schema = without(schema, {"metadata", *ID_KEYS, *dialect.carried})
    return schema if has_fields(schema) else None


def find_shape(prober: Prober, dialect: HttpDialect, start: Start, actions: list[dict[str, Any]]) -> None:
    """Wrapped or flat, where nothing says. A server that ignores the wrong one without a word is sent both."""
    if _documented_shape(dialect.step) or dialect.name in ("openenv-http", "sysadmin-game"):
        return

    def taken(shape: Shape, action: dict[str, Any]) -> bool:
        dialect.shape = shape
        return isinstance(prober.play(start, [action])[0], Reading)

    for action in actions:
        wrapped, flat = taken("wrapped", action), taken("flat", action)
        if wrapped or flat:
            both = wrapped and flat and "action" not in action and taken("both", action)
            dialect.shape = "both" if both else "flat" if flat else "wrapped"
            return
    dialect.shape = "flat" if any("action" in action for action in actions) else "both"


def refuses_unknown_ids(prober: Prober, dialect: HttpDialect, start: Start, action: dict[str, Any]) -> bool:
    """Whether the server would notice an id from before a restart. `action` is one that it takes."""

    def once() -> bool:
        with closing(dialect.link()) as link:
            link.reset(start)
            real = link.episode_id
            link.episode_id = 2**31 - 1 if isinstance(real, int) else _NO_SUCH_EPISODE
            try:
                link.step(action)
            except Outage as outage:
                if outage.retry_after is not None:
                    raise
                return not isinstance(outage, Crash)
            except InvalidAction as refused:
                # Its words for an unknown id, which must never be taken for the agent's mistake.
                dialect.forgotten = str(refused).replace(str(link.episode_id), "")
                return True
            finally:
                link.episode_id = real
        return False

    return dialect.id_key is not None and prober.patiently(once)


def watch_for_restarts(
    prober: Prober, dialect: HttpDialect, pages: Pages, start: Start, action: dict[str, Any]
) -> None:
    """For a server that would answer from a fresh state: compare `/state` between steps, or else keep a pulse."""
    state = pages.route("get", "state") or (None if pages.openapi else Route("/state"))

    def telling() -> bool:
        """Whether the state changes with a step, and only with a step. A clock in it would look like a restart."""
        with closing(replace(dialect, state=state).link()) as link:
            link.reset(start)
            first = link.read_state()
            if first is None or _CLOCK.search(first) or first != link.read_state():
                return False
            outcome(link, action)
            return link.read_state() not in (first, None)

    if state and prober.patiently(telling):
        dialect.state = state
    else:
        dialect.pulse = True


def find_demanded_id(prober: Prober, dialect: HttpDialect) -> None:
    """An undocumented reset may refuse to start until the client invents an id."""
    if dialect.id_key or not dialect.reset.open_ended:
        return
    try:
        prober.reset(Start())
    except (ResetRefused, Crash) as refused:
        dialect.id_key = next((key for key in ID_KEYS if key in str(refused)), None)
        dialect.invents_id = dialect.id_key is not None


def find_simulate(prober: Prober, dialect: HttpDialect, pages: Pages, start: Start, action: dict[str, Any]) -> None:
    route = pages.route("post", "simulate") or (None if pages.openapi else Route("/simulate"))
    if route is None or (dialect.name != "http-global" and not route.open_ended and not route.place(*ID_KEYS)):
        return  # With no id, it would score some other episode.

    def scores(shape: Shape) -> bool:
        with closing(replace(dialect, simulate=route, simulate_shape=shape).link()) as link:
            link.reset(start)
            try:
                return link.simulate(action).scored
            except (InvalidAction, ServerError) as error:
                if isinstance(error, Outage) and error.retry_after is not None:
                    raise
                return False

    documented = _documented_shape(route)
    shapes: list[Shape] = [documented] if documented else ["wrapped", "flat"]
    if not documented and "action" not in action:
        shapes.insert(0, "both")
    for shape in shapes:
        if prober.patiently(lambda: scores(shape)):  # noqa: B023 - called before the loop moves on
            dialect.simulate, dialect.simulate_shape = route, shape
            return

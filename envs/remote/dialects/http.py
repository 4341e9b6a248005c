"""The HTTP dialects. They differ only in where the id and the action go, so one Link speaks them all."""

from __future__ import annotations

import re
import threading
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import quote

from envs.errors import InvalidAction, Outage, ServerError
from envs.remote.dialects.link import Crash, Dialect, Link, ResetRefused, Start, refusal
from envs.remote.dialects.pages import Route
from envs.remote.dialects.replies import ID_KEYS, Reading, complaint
from envs.remote.dialects.schema import as_dict
from envs.remote.net.transport import Answer, Line, Transport

Shape = Literal["wrapped", "flat", "both"]

_PULSE_SECONDS = 1.0
_PROXIED_PULSE_SECONDS = 5.0
"""Behind https there is a proxy, whose connection outlives a restart and whose requests may be rationed."""
_CLOSE_SECONDS = 3.0
_RESTARTED = "The server restarted, or another client reset it, during an episode."


@dataclass
class HttpDialect(Dialect):
    transport: Transport
    reset: Route
    step: Route
    name: str = "http-global"
    shape: Shape = "wrapped"
    id_key: str | None = None
    """The id's name where the routes do not document one."""
    invents_id: bool = False
    met: bool = False
    state: Route | None = None
    """A route whose answer stays the same between steps, unless the server has restarted."""
    pulse: bool = False
    """Whether to keep asking the server if it is still there, for lack of any other sign of a restart."""
    forgotten: str | None = None
    """How the server refuses an id that it does not know, less the id."""
    delete: tuple[str, Route] | None = None
    simulate: Route | None = None
    simulate_shape: Shape = "wrapped"
    carried: Mapping[str, str] = field(default_factory=dict)
    """Reset arguments that every step must repeat, and where they go."""

    def link(self) -> HttpLink:
        return HttpLink(self)

    def meet(self, reply: Reading) -> None:
        """Takes the id's name from the first reset, and knows the sysadmin game by its replies."""
        self.met = True
        key = reply.find(ID_KEYS)[0]
        if self.step.open_ended and not self.id_key and self.name != "openenv-http":
            self.id_key = key
        if self.id_key and key is None:
            self.invents_id = True
        commands = self.step.open_ended or self.step.place("command")
        if commands and isinstance(reply.raw.get("output"), str) and "episode_id" in as_dict(reply.raw.get("metadata")):
            self.name, self.shape = "sysadmin-game", "flat"
            self.delete = self.delete or ("DELETE", Route("/episodes/{episode_id}"))


def _shaped(action: dict[str, Any], shape: Shape) -> dict[str, Any]:
    return {"wrapped": {"action": action}, "flat": dict(action), "both": {**action, "action": action}}[shape]


class HttpLink(Link):
    def __init__(self, dialect: HttpDialect) -> None:
        self._dialect = dialect
        self._line = Line(dialect.transport)
        self._start = Start()
        self._state: Any = None
        self._closed = threading.Event()
        self._pulse: threading.Thread | None = None
        self._missed_pulse = False
        self.episode_id: Any = None

    def _call(
        self, method: str, route: Route, body: Any, query: Mapping[str, Any] | None = None, timeout: float | None = None
    ) -> Answer:
        """One request, with the episode's id wherever this route wants it."""
        path, query, headers = route.path, dict(query or {}), {}
        place = route.place(*ID_KEYS)
        if place is None and route.open_ended and self._dialect.id_key:
            place = (self._dialect.id_key, "query" if body is None else "body")
        if self.episode_id is not None and "{" in path:
            path = re.sub(r"\{\w+\}", quote(str(self.episode_id), safe="", errors="replace"), path)
        elif self.episode_id is not None and place:
            name, where = place
            if where == "header":
                headers[name] = str(self.episode_id)
            elif where == "query":
                query[name] = self.episode_id
            else:
                body = {**(body or {}), name: self.episode_id}
        answer = self._line.request(method, path, body, query, headers, timeout)
        answer.raise_for_gateway()
        return answer

    def reset(self, start: Start) -> Reading:
        self._delete()
        self._start = start
        self.episode_id = str(uuid.uuid4()) if self._dialect.invents_id else None
        answer = self._call("POST", self._dialect.reset, dict(start.body), start.query)
        if not answer.ok or answer.json is None or _only_an_error(answer.json):
            self.episode_id = None
            raise _reset_failure(answer)
        reading = Reading(answer.json)
        if not self._dialect.met:
            self._dialect.meet(reading)
        if self._dialect.id_key:
            given = reading.find((self._dialect.id_key, *ID_KEYS))[1]
            self.episode_id = given if isinstance(given, str | int) else self.episode_id
        self._line.broken = self._missed_pulse = False
        self._state = self.read_state()
        if self._dialect.pulse and self._pulse is None:
            self._pulse = threading.Thread(target=self._keep_pulse, daemon=True)
            self._pulse.start()
        return reading

    def read_state(self) -> Any:
        if self._dialect.state is None:
            return None
        answer = self._call("GET", self._dialect.state, None)
        return answer.text if answer.ok and answer.json else None

    def _keep_pulse(self) -> None:
        proxied = self._dialect.transport.base.startswith("https")
        while not self._closed.wait(_PROXIED_PULSE_SECONDS if proxied else _PULSE_SECONDS):
            try:
                answer = self._line.get("/health")
                if answer.status == 429:
                    return
                answer.raise_for_gateway()
            except ServerError:
                self._missed_pulse = True
        self._line.close()

    def step(self, action: dict[str, Any]) -> Reading:
        if self.read_state() != self._state:
            raise Outage(_RESTARTED)
        try:
            reading = self._act(self._dialect.step, _shaped(action, self._dialect.shape))
        except (InvalidAction, Crash) as error:
            if str(error).replace(str(self.episode_id), "") == self._dialect.forgotten:
                raise Outage(_RESTARTED) from None
            self._state = self.read_state()
            raise
        if not reading.done:
            self._state = self.read_state()
        return reading

    def simulate(self, action: dict[str, Any]) -> Reading:
        assert self._dialect.simulate is not None
        return self._act(self._dialect.simulate, _shaped(action, self._dialect.simulate_shape))

    def _act(self, route: Route, body: dict[str, Any]) -> Reading:
        given = {**self._start.query, **self._start.body}
        query: dict[str, Any] = {}
        for name, where in self._dialect.carried.items():
            if name in given:
                (body if where == "body" else query)[name] = given[name]
        for name, (where, _) in route.parameters.items():
            if where == "query" and name in body:
                query[name] = body.pop(name)
        answer = self._call("POST", route, body, query)
        if self._dialect.pulse and (self._missed_pulse or self._line.broken):
            raise Outage(_RESTARTED)
        said = complaint(answer.json, answer.text if answer.json is None and "<" not in answer.text else "")
        if answer.ok and isinstance(answer.json, dict | list) and not _only_an_error(answer.json):
            return Reading(answer.json)
        if answer.status in (400, 409, 413, 422) or (answer.ok and _only_an_error(answer.json)):
            raise refusal(said)
        if answer.status == 500:
            error = refusal(said)
            raise error if isinstance(error, Outage) else Crash(f"The server failed on a step (500). {said}".strip())
        if answer.status in (403, 404) and said not in ("", "Not Found") and not self._dialect.id_key:
            raise refusal(said)
        if answer.status in (404, 410):
            # Among ids, "not found" may be about the episode. To blame the action, the message must quote from it.
            quoted = any(len(word) > 2 and word in said for word in _words(body) if word != self.episode_id)
            raise (
                refusal(said)
                if quoted
                else Outage(f"The server no longer knows this episode ({answer.status}). {said}")
            )
        if answer.ok:
            raise Outage("The server answered a step with a page and not JSON, as a restarting Space does.")
        raise ServerError(f"The server answered {route.path} with {answer.status}. Check its address and token. {said}")

    def _delete(self) -> None:
        if self._dialect.delete and self.episode_id is not None:
            method, route = self._dialect.delete
            with suppress(ServerError):
                self._call(method, route, {} if method == "POST" else None, timeout=_CLOSE_SECONDS)
        self.episode_id = None

    def close(self) -> None:
        self._closed.set()
        self._delete()
        self._line.close()


def _words(value: Any) -> list[str]:
    if isinstance(value, dict):
        return [word for item in value.values() for word in _words(item)]
    return [value] if isinstance(value, str) else []


def _only_an_error(body: Any) -> bool:
    keys = as_dict(body).keys()
    return bool(keys & {"error", "detail"}) and keys <= {
        "error",
        "detail",
        "message",
        "status",
        "success",
        "ok",
        "code",
    }


def _reset_failure(answer: Answer) -> ServerError:
    said = complaint(answer.json)
    if answer.status == 500:
        return Crash(f"The server failed to reset (500). {said}".strip())
    if answer.status == 403:
        return ServerError("The server refused access (403). Give its token, or a `Name: value` header.")
    if answer.json is None or answer.status == 405 or said == "Not Found":
        return Outage(
            f"No environment answers at this address: POST /reset gave {answer.status} and no observation. "
            "Check the address and its path, and that the server has started."
        )
    return ResetRefused(f"The server refused to reset ({answer.status}). Check `reset_args`. It said: {said}")

"""OpenEnv's WebSocket dialect, with or without MCP tools: one episode a socket."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from typing import Any

from envs.errors import InvalidAction, Outage, ServerError
from envs.remote.dialects.link import Crash, Dialect, FatalRefusal, Link, ResetRefused, Start, refusal
from envs.remote.dialects.replies import Reading, complaint
from envs.remote.dialects.schema import Schema, as_dict, as_list, closed, is_number, simplify
from envs.remote.dialects.served import REFUSED, post
from envs.remote.net.transport import NoSocket, Socket, Transport

MAX_SESSIONS = 16
"""How many sockets are tried at once, and so the most that are used, on a server that states no limit."""
_GREETING_SECONDS = 3.0
_BATCH = 32


class _Full(Outage):
    def __init__(self, limit: Any) -> None:
        self.limit = int(limit) if is_number(limit) and limit >= 1 else None
        super().__init__(
            f"All of the server's sessions ({self.limit or 'some'}) are in use. Close its other clients.", 1
        )


@dataclass
class WebSocketDialect(Dialect):
    transport: Transport
    exact: bool = False
    """Whether this is `gymdeck serve`, which tells refusals from failures."""
    name: str = "openenv-ws"

    def link(self) -> _SocketLink:
        return _SocketLink(self)

    def greet(self, stock: bool) -> None:
        """Raises NoSocket unless `/ws` speaks OpenEnv. A socket of another design may never answer."""
        with closing(self.link()) as link:
            link.ask_state(None if stock else min(_GREETING_SECONDS, self.transport.timeout))

    def count_sessions(self) -> int:
        with ExitStack() as stack:
            for count in range(MAX_SESSIONS):
                try:
                    stack.enter_context(closing(self.link())).ask_state()
                except _Full as full:
                    return full.limit or max(count, 1)
                except ServerError:
                    return max(count, 1)
        return MAX_SESSIONS

    def list_tools(self, start: Start) -> Schema | None:
        """The schema of a tool call. Listing can use up a step, so it has an episode of its own."""
        with closing(self.link()) as link:
            link.reset(start)
            try:
                tools = as_list(link.step({"type": "list_tools"}).observation.get("tools"))
            except InvalidAction:
                return None
        calls = [_call(tool) for tool in map(as_dict, tools) if isinstance(tool.get("name"), str)]
        if not calls:
            return None
        self.name = "openenv-mcp"
        return calls[0] if len(calls) == 1 else {"anyOf": calls}


def _call(tool: dict[str, Any]) -> Schema:
    arguments = simplify(tool.get("input_schema") or tool.get("inputSchema"))
    fields = {
        "tool_name": {"enum": [tool["name"]]},
        "arguments": arguments if "properties" in arguments else closed({}, []),
    }
    return closed(fields, list(fields)) | {"description": str(tool.get("description") or "")}


class _SocketLink(Link):
    def __init__(self, dialect: WebSocketDialect) -> None:
        self._dialect = dialect
        self._socket = Socket(dialect.transport, "/ws")
        self._healthy = True
        self._episode_id: Any = None

    def _ask(self, message: dict[str, Any], timeout: float | None = None, copies: int = 1) -> tuple[str, Any]:
        """The reply's type, or its error code, and its data."""
        if not self._healthy:
            # A late answer to an earlier message would be taken for this one's.
            raise Outage("The connection to the server was lost. Check that it is running.")
        self._healthy = False
        reply = as_dict(self._socket.ask(message, timeout, copies))
        kind, data = reply.get("type"), reply.get("data")
        if kind not in ("observation", "state", "error") or not isinstance(data, dict):
            raise NoSocket("The server's /ws answered with something other than an OpenEnv message.")
        kind = str(data.get("code", "EXECUTION_ERROR")) if kind == "error" else kind
        if kind == "CAPACITY_REACHED":
            raise _Full(data.get("max_sessions"))
        if kind == "FACTORY_ERROR":
            raise Outage(f"The server could not create its environment: {complaint(data)}")
        self._healthy = True
        return kind, data

    def ask_state(self, timeout: float | None = None) -> None:
        self._ask({"type": "state"}, timeout)

    def resets(self, start: Start, count: int) -> Iterator[Reading]:
        """Sent in batches, so that skipping ahead in a sequence costs a few round trips and not one a reset."""
        for done in range(count):
            try:
                yield self.reset(start, copies=0 if done % _BATCH else min(_BATCH, count - done))
            except ServerError:
                self._healthy &= count == 1  # Unread replies would be taken for later ones.
                raise

    def reset(self, start: Start, copies: int = 1) -> Reading:
        kind, data = self._ask({"type": "reset", "data": {**start.query, **start.body}}, copies=copies)
        if kind == "VALIDATION_ERROR":
            raise ResetRefused(f"The server refused to reset. Check `reset_args`. It said: {complaint(data)}")
        if kind != "observation":
            raise Crash(f"The server failed to reset: {complaint(data)}")
        reading = Reading(data)
        self._episode_id = reading.episode_id
        return reading

    def step(self, action: dict[str, Any]) -> Reading:
        calling = self._dialect.name == "openenv-mcp"
        kind, data = self._ask({"type": "step", "data": {"type": "call_tool", **action} if calling else action})
        if kind == "observation":
            return _tool_reading(data) if calling else Reading(data)
        message, said = str(data.get("message")), complaint(data)
        if self._dialect.exact and message.startswith(REFUSED):
            raise InvalidAction(message.removeprefix(REFUSED))
        if kind == "VALIDATION_ERROR":
            raise InvalidAction(f"The server refused that action. {said}")
        if kind == "EXECUTION_ERROR":
            error = refusal(said)
            if self._dialect.exact and not isinstance(error, Outage):
                raise ServerError(f"The served environment failed: {said}")
            raise error
        self._healthy = False
        # OpenEnv cannot serialise the error of a custom validator, and drops the session while trying.
        if kind == "SESSION_ERROR" and any(word in said.lower() for word in ("serializ", "validat", "value error")):
            raise FatalRefusal("The server refused that action and ended the episode.")
        raise Outage(f"The server ended the session: {said}")

    def simulate(self, action: dict[str, Any]) -> Reading:
        return Reading(post(self._dialect.transport, "/simulate", {"action": action, "episode_id": self._episode_id}))

    def close(self) -> None:
        if self._healthy:
            # The server frees the session, then hangs up. Without waiting, the next episode could find it full.
            with suppress(ServerError):
                self._ask({"type": "close"}, _GREETING_SECONDS)
        self._healthy = False
        self._socket.close()


def _tool_reading(data: dict[str, Any]) -> Reading:
    """A tool's result comes three times over: as content, as structured content and as data. One is enough."""
    seen = dict(as_dict(data.get("observation")))
    seen.pop("tool_name", None)
    if seen.get("error"):
        seen["error"] = complaint({"error": seen["error"]})
        if data.get("reward") is None and not data.get("done"):
            raise InvalidAction(f"The tool failed. {seen['error']}")
    result = as_dict(seen.get("result"))
    texts = [part["text"] for part in map(as_dict, as_list(result.get("content"))) if isinstance(part.get("text"), str)]
    if texts or "data" in result:
        seen["result"] = "\n".join(texts) if texts else result["data"]
    return Reading(data | {"observation": seen})

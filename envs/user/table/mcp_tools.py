"""An MCP server's tools, over streamable HTTP, through the official client."""

from __future__ import annotations

import asyncio
import json
import logging
import re
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import httpx
from mcp import ClientSession, McpError, types
from mcp.client.streamable_http import streamable_http_client

from envs.errors import BadInput, CallFailed, GymdeckError, Outage, ServerError
from envs.remote.net.address import is_loopback
from envs.remote.net.network import Credential, Network, origin
from envs.remote.net.tls import authorities
from envs.secret_options import each_text
from envs.tool_calls import Call, tool
from envs.user.calls import Caller, awaited, valid_text
from envs.user.table.toolbox import Toolbox, Toolset, chosen
from envs.user.tools import ToolResult, failed, is_outage, joined, unreadable

T = TypeVar("T")

_MAX_REPLY_BYTES = 32 * 2**20
_MAX_PAGES = 50
_CONNECT_SECONDS, _PING_SECONDS, _CLOSE_SECONDS = 20.0, 2.0, 2.0
_LOST_SESSION = "Session terminated"
_NOT_MCP = "Nothing at that address answers as an MCP server over streamable HTTP. Its address usually ends in /mcp."

# The client logs each request, and a traceback for each failure that it also raises.
logging.getLogger("mcp.client").setLevel(logging.CRITICAL)


class McpTools(Toolbox):
    """Read-only tools share one session. Any other may keep state in it, so then each episode has its own."""

    name = "The MCP server"
    overlaps = True

    def __init__(self, url: str, token: str | None, wanted: Sequence[str] | None, seconds: float) -> None:
        """With `wanted` None, the tools are only listed."""
        self.url, self.seconds = url, seconds
        self.credential, self.metered = Credential.parse(token, url), not is_loopback(origin(url)[1])
        with suppress(OSError):  # A name that does not resolve is reported by the request.
            Network().allowed(*origin(url)[1:])
        self.tls = ssl.create_default_context(cafile=authorities()) if origin(url)[0] == "https" else True
        self.tools: list[dict[str, Any]] = []
        self.writing: list[str] = []
        self._links: set[_Link] = set()
        self._shared: _Link | None = None
        try:
            self.listed = Caller(self.name, None, 3 * _CONNECT_SECONDS).run("", lambda: awaited(self._list()))
            self.read_only = [one.name for one in self.listed if one.annotations and one.annotations.readOnlyHint]
            self.all_tools = each_text([_described(one) for one in self.listed], self.scrub)
            if wanted is not None:
                self._offer(wanted)
        except BaseException:
            self.close()
            raise

    def _offer(self, wanted: Sequence[str]) -> None:
        names = [one.name for one in self.listed]
        if not (wanted or self.read_only):
            raise BadInput(
                f"The MCP server marks none of its tools as read-only, and training would call them thousands of "
                f"times. It has: {', '.join(names)[:1000] or 'no tools'}. Name those that are safe to call that often "
                "in the option tool_names."
            )
        offered = chosen(names, wanted or self.read_only)
        self.withheld = [] if wanted else [name for name in names if name not in offered]
        self.writing = [name for name in offered if name not in self.read_only]
        self.tools = [one for one in self.all_tools if one["function"]["name"] in offered]

    def notes(self) -> list[str]:
        names = ", ".join(self.writing)
        return [f"Training will call {names} thousands of times, and the server may keep what that changes."] * bool(
            names
        )

    def open(self, columns: Mapping[str, Any]) -> Toolset:
        """It connects now, so that while the server is down no episode starts, and none is blamed for it."""

        async def connect() -> _Link | None:
            link = self.link() if self.writing else self.shared_link()
            await link.tools()
            return link if self.writing else None

        return _McpToolset(self, awaited(connect()))

    def close(self) -> None:
        async def close_all() -> None:
            await asyncio.gather(*(link.close() for link in list(self._links)))

        awaited(close_all())

    def scrub(self, text: str) -> str:
        return valid_text(self.credential.scrub(text) if self.credential else text)

    def link(self) -> _Link:
        self._links = {link for link in self._links if link.is_open} | {new := _Link(self)}
        return new

    def shared_link(self) -> _Link:
        if self._shared is None or not self._shared.is_open:
            self._shared = self.link()
        return self._shared

    def require_same(self, listed: Sequence[types.Tool]) -> None:
        """After a restart, the tools must be those that the agent was shown, and no less safe."""
        now = {one.name: one for one in listed}
        for name in (one["function"]["name"] for one in self.tools):
            before = next(one for one in self.listed if one.name == name)
            if name not in now or (now[name].inputSchema, now[name].annotations) != (
                before.inputSchema,
                before.annotations,
            ):
                raise ServerError(f"The MCP server's tool {name} has changed or gone. Restore it, or start a new run.")

    async def _list(self) -> list[types.Tool]:
        try:
            return await self.shared_link().tools()
        except _LostSession:
            raise BadInput(_NOT_MCP) from None


def _described(listed: types.Tool) -> dict[str, Any]:
    """Without what says nothing to a model, since every token of the prompt is trained through."""
    schema = listed.inputSchema
    fields = {
        name: {key: value for key, value in field.items() if key != "title"} if isinstance(field, dict) else field
        for name, field in schema.get("properties", {}).items()
    }
    rest = {key: value for key, value in schema.items() if key not in ("title", "$schema", "properties")}
    if rest.get("additionalProperties") is False:
        del rest["additionalProperties"]
    parameters = {"type": "object", "properties": fields, "required": [], **rest}
    return tool(listed.name, (listed.description or "").strip(), parameters)


class _LostSession(Outage):
    def __init__(self) -> None:
        super().__init__("The MCP server no longer knows this session, as after a restart.")


class _Link:
    """One session. The client's contexts must be left by the task that entered them, so a task of its own holds it."""

    def __init__(self, server: McpTools) -> None:
        self._server = server
        self._ready: asyncio.Future[tuple[ClientSession, list[types.Tool]]] = asyncio.Future()
        self._ended: asyncio.Future[GymdeckError] = asyncio.Future()
        self._holder = asyncio.create_task(self._hold())

    @property
    def is_open(self) -> bool:
        return not self._ended.done()

    async def tools(self) -> list[types.Tool]:
        """Waits until the session has begun."""
        await self._until(self._ready)
        if not self.is_open:
            raise self._ended.result()
        return self._ready.result()[1]

    async def ask(self, request: Callable[[ClientSession], Awaitable[T]]) -> T:
        """The client waits for ever for a reply whose stream broke, so the server is pinged while it is slow."""

        await self.tools()
        session = self._ready.result()[0]

        async def ping() -> None:
            while True:
                await asyncio.sleep(_PING_SECONDS)
                try:
                    await session.send_ping()
                except Exception as error:
                    if not isinstance(error, McpError) or _is_lost(error):
                        self._end(error)

        answering, pinging = asyncio.ensure_future(request(session)), asyncio.create_task(ping())
        try:
            await self._until(answering)
            if answering.done():
                error = answering.exception()
                if error is None or (isinstance(error, McpError) and not _is_lost(error)):
                    return answering.result()
                if not (isinstance(error, McpError) and error.error.message == _LOST_SESSION):
                    await asyncio.wait([self._ended], timeout=_CLOSE_SECONDS)  # The holder knows the cause.
                self._end(error)
            raise self._ended.result()
        finally:
            answering.cancel()
            pinging.cancel()

    async def close(self) -> None:
        self._end(Outage("The MCP session was closed."))
        if (await asyncio.wait([self._holder], timeout=_CLOSE_SECONDS))[1]:
            self._holder.cancel()

    async def _until(self, done: asyncio.Future[Any]) -> None:
        await asyncio.wait([done, self._ended], return_when=asyncio.FIRST_COMPLETED)

    def _end(self, error: BaseException) -> None:
        if self.is_open:
            self._ended.set_result(self._explained(error))

    async def _hold(self) -> None:
        server = self._server
        try:
            async with (
                httpx.AsyncClient(
                    verify=server.tls,
                    trust_env=not is_loopback(origin(server.url)[1]),
                    timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),
                    # Servers close idle connections after a few seconds, and a call sent just then would be lost.
                    limits=httpx.Limits(keepalive_expiry=1.8),
                    event_hooks={"request": [self._send], "response": [self._look_at]},
                ) as http,
                streamable_http_client(server.url, http_client=http) as (read, write, _),
                ClientSession(read, write) as session,
            ):
                async with asyncio.timeout(_CONNECT_SECONDS):
                    await session.initialize()
                    listed = await _all_tools(session)
                server.require_same(listed)
                self._ready.set_result((session, listed))
                await asyncio.wait([self._ended])
        except Exception as error:
            self._end(error)

    async def _send(self, request: httpx.Request) -> None:
        self._server.requests += 1
        request.headers.update({"ngrok-skip-browser-warning": "1", "Accept-Encoding": "identity"})
        if self._server.credential:
            request.headers.update(self._server.credential.headers_for(str(request.url)))

    async def _look_at(self, response: httpx.Response) -> None:
        if response.request.method != "POST":
            return
        if response.status_code == 200 and not any(
            kind in response.headers.get("content-type", "") for kind in ("json", "event-stream")
        ):
            self._end(Outage(_NOT_MCP) if self._server.tools else BadInput(_NOT_MCP))
        response.stream = _Limited(response.stream, self._end)

    def _explained(self, error: BaseException) -> GymdeckError:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, GymdeckError):
            return error
        if isinstance(error, McpError) and error.error.message == _LOST_SESSION:
            return _LostSession()
        if isinstance(error, httpx.HTTPStatusError):
            status = error.response.status_code
            if status in (401, 403):
                cause = "refuses the token" if self._server.credential else "wants a token"
                return BadInput(f"The MCP server {cause} ({status}). Give it in Setup, or in GYMDECK_ENV_TOKEN.")
            if status in (408, 429) or status >= 500:
                return Outage(f"The MCP server is unavailable ({status}). Check that it is running.")
            # Many servers answer 400 for a session that they do not know.
            return _LostSession() if self._server.tools else BadInput(f"{_NOT_MCP} It answered {status}.")
        said = self._server.scrub(" ".join(str(error).split()))[:200] or type(error).__name__
        return Outage(f"The MCP server cannot be reached ({said}). Check its address, and that it is running.")


def _is_lost(error: McpError) -> bool:
    return error.error.message in (_LOST_SESSION, "Connection closed")


async def _all_tools(session: ClientSession) -> list[types.Tool]:
    listed, cursor = [], None
    for _ in range(_MAX_PAGES):
        page = await session.list_tools(params=types.PaginatedRequestParams(cursor=cursor))
        listed += page.tools
        if not (cursor := page.nextCursor):
            return listed
    raise ServerError(f"The MCP server lists its tools on more than {_MAX_PAGES} pages. Serve fewer of them.")


class _Limited(httpx.AsyncByteStream):
    def __init__(self, stream: Any, end: Callable[[GymdeckError], None]) -> None:
        self._stream, self._end = stream, end

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._stream:
            if (size := size + len(chunk)) > _MAX_REPLY_BYTES:
                self._end(
                    CallFailed(f"An MCP tool sent more than {_MAX_REPLY_BYTES // 2**20} MB. Have it return less.")
                )
                return
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()


class _McpToolset(Toolset):
    def __init__(self, server: McpTools, own: _Link | None) -> None:
        self._server, self._own = server, own

    def call(self, call: Call) -> ToolResult:
        return awaited(self._call(call))

    def close(self) -> None:
        if self._own:
            awaited(self._own.close())

    async def _call(self, call: Call) -> ToolResult:
        server = self._server
        request = types.ClientRequest(types.CallToolRequest(params=types.CallToolRequestParams(**call)))

        def send(session: ClientSession) -> Awaitable[types.CallToolResult]:
            # Not `call_tool`, which checks a structured copy of the result that the agent never sees.
            return session.send_request(request, types.CallToolResult)

        try:
            async with asyncio.timeout(server.seconds + _CLOSE_SECONDS):  # By then the caller has given up.
                if self._own:
                    return self._read(await self._own.ask(send), call)
                with suppress(_LostSession):  # A read may safely be sent again.
                    return self._read(await server.shared_link().ask(send), call)
                return self._read(await server.shared_link().ask(send), call)
        except McpError as error:
            said = server.scrub(error.error.message)
            if error.error.code != types.INVALID_PARAMS:
                raise CallFailed(f"The MCP tool {call['name']} failed: {said[:300]}") from None
            return failed(said)

    def _read(self, answer: types.CallToolResult, call: Call) -> ToolResult:
        parts = [_as_result(block) for block in answer.content]
        result = joined(parts)
        with suppress(ValueError, RecursionError):  # So that a function's dict reads alike here and in a file of tools.
            if answer.structuredContent is not None and (
                not parts or json.loads(result.text) == answer.structuredContent
            ):
                result = ToolResult(json.dumps(answer.structuredContent, ensure_ascii=False))
        text = self._server.scrub(result.text)
        if answer.isError and is_outage(text[:2000], call):
            raise CallFailed(f"The MCP tool {call['name']} failed: {' '.join(text[:300].split())}")
        if answer.isError:
            return failed(re.sub(r"^Error (calling|executing) tool '?[\w.-]+'?: ", "", text))
        return result._replace(text=text)


def _as_result(block: types.ContentBlock) -> ToolResult:
    if isinstance(block, types.TextContent):
        return ToolResult(block.text)
    if isinstance(block, types.ResourceLink):
        return ToolResult(f"{block.name}: {block.uri}")
    if isinstance(block, types.EmbeddedResource):
        is_text = isinstance(block.resource, types.TextResourceContents)
        return ToolResult(getattr(block.resource, "text", "")) if is_text else unreadable("binary")
    return unreadable(block.type)

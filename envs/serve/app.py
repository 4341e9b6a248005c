"""The web application: OpenEnv's own routes, and HTTP routes that keep state, which OpenEnv's do not."""

import asyncio
import json
import random
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Annotated, Any
from urllib.parse import urlsplit

from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse
from openenv.core.env_server import http_server, interfaces, types
from pydantic import ConfigDict
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from envs.core import Environment
from envs.errors import BadInput, GymdeckError, InvalidAction
from envs.serve import wire
from envs.serve.episodes import Episodes, NoSuchEpisode

MAX_REQUEST_BYTES = 2**20

_REFUSED = "REFUSED: "
"""Marks the agent's mistake on a socket, where OpenEnv gives it the same code as a crash."""
_STATUS = {InvalidAction: 422, NoSuchEpisode: 404, BadInput: 400, GymdeckError: 500}


def create_app(
    env: Environment, max_sessions: int, idle_seconds: float, token: str | None, on_ready: Callable[[], None]
) -> FastAPI:
    episodes = Episodes(env, max_sessions, idle_seconds)

    class Action(types.Action):
        """Takes anything: the environment's own format judges it, in the words it uses in process."""

        model_config = ConfigDict(extra="allow")
        metadata: Any = None

        @classmethod
        def model_json_schema(cls, *args: Any, **kwargs: Any) -> dict[str, Any]:
            return wire.wire_schema(env.action_format)

    async def expire_idle() -> None:
        while True:
            await asyncio.sleep(idle_seconds / 4)
            episodes.expire()

    app = FastAPI(title=env.name, summary=env.summary or None, version="1.0.0")
    _add_http_routes(app, env, episodes, max_sessions)  # first, so that its /health wins over OpenEnv's
    limits = types.ConcurrencyConfig(max_concurrent_envs=max_sessions, session_timeout=idle_seconds)
    server = http_server.HTTPEnvServer(
        partial(_Socket, env, episodes), Action, _Observation, concurrency_config=limits, env_name=env.name
    )
    server.register_routes(app, mode="production")
    openenv_lifespan = app.router.lifespan_context

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with openenv_lifespan(app):
            expiry = asyncio.create_task(expire_idle())
            on_ready()
            yield
            expiry.cancel()
            episodes.expire(0)

    app.router.lifespan_context = lifespan
    app.add_middleware(_Gate, token=token)
    for kind, status in _STATUS.items():
        app.add_exception_handler(kind, partial(_error_reply, status))
    return app


class _Observation(types.Observation):
    model_config = ConfigDict(extra="allow")
    output: str


class _Socket(interfaces.Environment):
    """What OpenEnv keeps for one connection to /ws."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self, env: Environment, episodes: Episodes) -> None:
        super().__init__()
        self._env, self._episodes = env, episodes
        self._episode_id: str | None = None
        self._closed = False

    def reset(self, seed: int | None = None, episode_id: str | None = None, **arguments: Any) -> _Observation:
        self._require_open()
        self._leave()
        episode = self._episodes.start({**arguments, "seed": seed}, over_http=False)
        self._episode_id = episode.id
        return _Observation.model_validate(episode.start)

    def step(self, action: types.Action, timeout_s: float | None = None, **arguments: Any) -> _Observation:
        self._require_open()
        if self._episode_id is None:
            raise BadInput("There is no episode yet. Send a reset first.")
        data = dict(action.model_extra or {})
        if "metadata" in action.model_fields_set:
            data["metadata"] = action.metadata
        try:
            return _Observation.model_validate(self._episodes.find(self._episode_id).step(data))
        except InvalidAction as invalid:
            raise InvalidAction(f"{_REFUSED}{invalid}") from None

    @property
    def state(self) -> types.State:
        steps = self._episodes.find(self._episode_id).steps if self._episode_id else 0
        return types.State(episode_id=self._episode_id, step_count=steps)

    def get_metadata(self) -> types.EnvironmentMetadata:
        return types.EnvironmentMetadata(name=self._env.name, description=self._env.instructions)

    def close(self) -> None:
        self._closed = True
        self._leave()

    def _leave(self) -> None:
        if self._episode_id is not None:
            self._episodes.drop(self._episode_id)
        self._episode_id = None

    def _require_open(self) -> None:
        # OpenEnv closes an idle session but leaves its socket answering.
        if self._closed:
            raise NoSuchEpisode("The session has expired. Connect again.")


async def _body(request: Request) -> dict[str, Any]:
    """The JSON object in a request, whatever its content type says. No body is an empty one."""
    raw = b""
    async for chunk in request.stream():
        raw += chunk
        if len(raw) > MAX_REQUEST_BYTES:
            raise HTTPException(413, f"The body is larger than {MAX_REQUEST_BYTES} bytes.")
    try:
        body = json.loads(raw.strip() or b"null")
    except (ValueError, RecursionError):
        raise BadInput("The body is not JSON.") from None
    if not isinstance(body, dict | None):
        raise BadInput("The body must be a JSON object.")
    return body or {}


_Body = Annotated[dict[str, Any], Depends(_body)]


def _add_http_routes(app: FastAPI, env: Environment, episodes: Episodes, max_sessions: int) -> None:
    description, scenarios = wire.describe(env, max_sessions), wire.scenarios(env)

    def addressed(request: Request, body: dict[str, Any]) -> tuple[str | None, Any]:
        """The episode's id, if one is given, and the action."""
        action = wire.unwrapped(env.action_format, body)
        if isinstance(action, dict) and "episode_id" in action:  # some scripts put it inside the wrapper
            body, action = {**action, **body}, wire.unwrapped(env.action_format, action)
        given = body.get("episode_id") or body.get("session_id") or request.query_params.get("episode_id")
        return str(given) if given else None, action

    @app.get("/", include_in_schema=False)
    async def index() -> dict[str, Any]:
        return {"name": env.name, "summary": env.summary, "docs": "/docs"}

    @app.get("/health", operation_id="health_and_episodes")
    async def health() -> dict[str, Any]:
        return {"status": "healthy", "active_episodes": episodes.active}

    @app.get("/tasks")
    async def tasks() -> dict[str, Any]:
        """Tasks, levels, splits and limits."""
        return description

    @app.get("/scenarios")
    async def list_scenarios() -> dict[str, list[str]]:
        """Names that /reset takes as `scenario_id`."""
        return scenarios

    @app.post("/reset", openapi_extra=_documented({"type": "object", "example": {"seed": 0}}))
    def reset(request: Request, body: _Body) -> dict[str, Any]:
        """Start an episode. `seed`, `scenario_id`, `difficulty` and `split` are all optional."""
        return _reply(episodes.start({**request.query_params, **body}, over_http=True).start)

    # A schema's own `$ref`s would point nowhere inside another document.
    schema = wire.wire_schema(env.action_format)
    takes_action = _documented({"type": "object"} if '"$ref"' in json.dumps(schema) else schema)

    @app.post("/step", openapi_extra=takes_action)
    def step(request: Request, body: _Body) -> dict[str, Any]:
        """Act in the episode `episode_id`, or else the latest. The action is flat, or under `action`."""
        episode_id, action = addressed(request, body)
        return _reply(episodes.find(episode_id).step(action))

    if env.simulates:

        @app.post("/simulate", openapi_extra=takes_action)
        def simulate(request: Request, body: _Body) -> dict[str, float]:
            """The reward that /step would give, without advancing."""
            episode_id, action = addressed(request, body)
            return {"reward": episodes.find(episode_id).simulate(action)}

    if "random" in env.scripts:

        @app.post("/random")
        def random_reply(body: _Body) -> dict[str, str]:
            """What the environment's own `random` baseline replies to `observations` and `replies`."""
            transcript, seed = wire.transcript_from(body)
            return {"reply": env.scripts["random"](transcript, random.Random(seed))}

    @app.get("/state")
    def state(episode_id: str | None = None) -> dict[str, Any]:
        episode = episodes.find(episode_id)
        return {"episode_id": episode.id, "step_count": episode.steps, "done": episode.over}

    @app.delete("/episodes/{episode_id}")
    def delete(episode_id: str) -> dict[str, str]:
        episodes.drop(episodes.find(episode_id).id)
        return {"deleted": episode_id}


def _documented(schema: dict[str, Any]) -> dict[str, Any]:
    return {"requestBody": {"content": {"application/json": {"schema": schema}}}}


def _reply(observation: dict[str, Any]) -> dict[str, Any]:
    return {"observation": observation, **{key: observation[key] for key in ("output", "reward", "done", "metadata")}}


async def _error_reply(status: int, request: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": str(error).encode(errors="replace").decode()}, status)


class _Gate:
    """Turns away other sites' pages, which a browser lets reach loopback, and requests without the token."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None if scope["type"] == "lifespan" else self._refusal(scope["path"], Headers(scope=scope))
        await (refusal or self._app)(scope, receive, send)

    def _refusal(self, path: str, headers: Headers) -> JSONResponse | None:
        if "origin" in headers and urlsplit(headers["origin"]).netloc != headers.get("host"):
            return JSONResponse({"detail": "Requests from other sites' pages are refused."}, 403)
        given = headers.get("authorization", "").encode()
        if self._token and path != "/health" and not secrets.compare_digest(given, f"Bearer {self._token}".encode()):
            return JSONResponse({"detail": "Send the server's token, as Authorization: Bearer TOKEN."}, 401)
        return None

"""What a server publishes about itself. Only routes with a known meaning are read: others can start jobs."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import urlsplit

from envs.remote.dialects.schema import Schema, as_dict, as_list, branches, simplify
from envs.remote.net.transport import Line, Transport


@dataclass(frozen=True)
class Route:
    """One operation of an OpenAPI document."""

    path: str
    body: Schema = field(default_factory=dict)
    parameters: dict[str, tuple[str, Schema]] = field(default_factory=dict)
    """By name: where it goes (query, header or path), and its schema."""
    open_ended: bool = True
    """Whether the body may have fields that the document does not list."""
    description: str = ""

    @property
    def fields(self) -> dict[str, tuple[str, Schema]]:
        listed = {
            name: ("body", one) for branch in branches(self.body) for name, one in branch.get("properties", {}).items()
        }
        return listed | self.parameters

    def place(self, *names: str) -> tuple[str, str] | None:
        """The first of `names` that the route takes, in the route's own spelling, and where it goes."""
        taken = {_plain(name): (name, where) for name, (where, _) in self.fields.items()}
        return next((taken[_plain(name)] for name in names if _plain(name) in taken), None)


def _described(parameter: dict[str, Any]) -> Schema:
    return {key: parameter[key] for key in ("description",) if key in parameter} | as_dict(parameter.get("schema"))


def _plain(name: str) -> str:
    return re.sub(r"^x-|[-_]", "", name.lower())


@dataclass(frozen=True)
class Pages:
    openapi: dict[str, Any]
    schema: dict[str, Any]
    metadata: dict[str, Any]
    tasks: Any
    scenarios: Any

    @property
    def title(self) -> str:
        return str(as_dict(self.openapi.get("info")).get("title", ""))

    @property
    def stock(self) -> bool:
        """Whether this is OpenEnv's own server, 0.2 or later, whose HTTP `/step` gives wrong rewards."""
        if self.openapi:
            request = as_dict(as_dict(self.openapi.get("components")).get("schemas")).get("StepRequest")
            fields = as_dict(as_dict(request).get("properties")).keys()
            return self.title.startswith("OpenEnv Environment HTTP API") or {"timeout_s", "request_id"} <= fields
        return "state" in self.schema and "metadata" in as_dict(as_dict(self.schema.get("action")).get("properties"))

    @property
    def card(self) -> dict[str, Any]:
        """The exact account of itself that `gymdeck serve` gives. Empty for other servers."""
        return self.tasks if "action_format" in as_dict(self.tasks) else {}

    def enums_named(self, name: str) -> list[list[Any]]:
        """The allowed values of every field called `name`, anywhere in the OpenAPI document."""
        models = as_dict(as_dict(self.openapi.get("components")).get("schemas")).values()
        fields = [as_dict(as_dict(model).get("properties")).get(name) for model in models]
        return [values for field in fields if (values := simplify(field, self.openapi).get("enum"))]

    def route(self, method: str, pattern: str) -> Route | None:
        """The shortest documented route whose path ends in `pattern`, but for an id after it."""
        paths = as_dict(self.openapi.get("paths"))
        for path in sorted(paths, key=len):
            operation = as_dict(paths[path]).get(method)
            if isinstance(operation, dict) and re.fullmatch(
                rf"(/[\w{{}}-]+)*/(?:{pattern})(/\{{\w+\}})?/?", path[:200]
            ):
                return self._route(path, operation)
        return None

    def _route(self, path: str, operation: dict[str, Any]) -> Route:
        content = as_dict(as_dict(operation.get("requestBody")).get("content"))
        body = simplify(as_dict(content.get("application/json")).get("schema"), self.openapi)
        parameters = {
            one["name"]: (one["in"], simplify(_described(one), self.openapi))
            for one in map(as_dict, as_list(operation.get("parameters"))[:50])
            if isinstance(one.get("name"), str) and one.get("in") in ("query", "header", "path")
        }
        listed = any("properties" in branch for branch in branches(body))
        return Route(path, body, parameters, not listed, str(operation.get("description") or "")[:4000])


def read_pages(transport: Transport, patiently: Callable[[Callable[[], Any]], Any]) -> Pages:
    def read(line: Line, path: str) -> Any:
        def once() -> Any:
            answer = line.get(path)
            if answer.status != 401:  # Some servers guard only their documents.
                answer.raise_for_gateway()
            return answer.json if answer.ok else None

        return patiently(once)

    with closing(Line(transport)) as line:
        openapi = as_dict(read(line, "/openapi.json"))
        prefix = urlsplit(transport.base).path
        if prefix and not openapi:
            # Routes under a prefix are often documented at the root.
            with closing(Line(replace(transport, base=transport.base.removesuffix(prefix)))) as root:
                openapi = as_dict(read(root, "/openapi.json"))
            paths = as_dict(openapi.get("paths"))
            inside = {path.removeprefix(prefix): paths[path] for path in paths if path.startswith(f"{prefix}/")}
            openapi = openapi | {"paths": inside} if inside else {}
        reset = Pages(openapi, {}, {}, None, None).route("post", "reset")
        folder = reset.path.rpartition("/reset")[0] if reset else ""
        schema, metadata, tasks, scenarios = (
            read(line, f"{folder}/{name}" if f"{folder}/{name}" in as_dict(openapi.get("paths")) else f"/{name}")
            for name in ("schema", "metadata", "tasks", "scenarios")
        )
    return Pages(openapi, as_dict(schema), as_dict(metadata), tasks, scenarios)

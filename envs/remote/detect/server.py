"""From a pasted address to an Environment, in a bounded number of requests."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from envs.errors import BadInput, Outage, ServerError
from envs.remote.detect import http_dialect
from envs.remote.detect.catalogue import Catalogue, read_catalogue
from envs.remote.detect.probe import Patience, Prober
from envs.remote.detect.starts import Starts, find_arguments, find_seeding
from envs.remote.dialects import prompt, served
from envs.remote.dialects.http import HttpDialect
from envs.remote.dialects.link import Crash, Dialect, Start
from envs.remote.dialects.pages import Pages, Route, read_pages
from envs.remote.dialects.replies import ID_KEYS, Reading
from envs.remote.dialects.schema import (
    Schema,
    as_dict,
    as_list,
    field_names,
    from_description,
    from_examples,
    has_fields,
    is_number,
    sample,
    without,
    word_fields,
)
from envs.remote.dialects.websocket import WebSocketDialect
from envs.remote.environment import Findings, RemoteEnvironment
from envs.remote.net.address import normalise_url
from envs.remote.net.meter import Meter
from envs.remote.net.network import Network
from envs.remote.net.reach import reach
from envs.remote.net.transport import NoSocket, Transport, decode
from envs.remote.options import RemoteOptions
from envs.remote.view import View

_HTTP_SESSIONS = 32
"""Servers that keep episodes by id evict old ones without stating a limit, so this many are open at most."""
_MAX_TURNS = 50
_LONG_TURNS = 16
"""For a server that states no limit, and whose episode outlasted the probe."""
_SAMPLES = 4


def detect(
    url: str,
    options: RemoteOptions | None = None,
    credential: str | None = None,
    say: Callable[[str], None] | None = None,
    network: Network | None = None,
) -> RemoteEnvironment:
    url, options, network = normalise_url(url), options or RemoteOptions(), network or Network()
    say = say or (lambda _: None)
    meter = Meter(network)
    meter.say = say
    transport = reach(url, options.timeout, credential, network, meter, say)
    patiently = Patience(network.sleep, say)
    pages = read_pages(transport, patiently)
    dialect = _choose_dialect(transport, pages, patiently)
    prober = Prober(dialect, View(frozenset(options.hidden_fields), verbatim=bool(pages.card)), patiently)

    say("Finding the server's tasks and actions.")
    catalogue = _catalogue(pages)
    listed = len(catalogue.tasks)
    route = Route("/reset")
    if isinstance(dialect, HttpDialect):
        route = dialect.reset
        http_dialect.find_demanded_id(prober, dialect)
    starts = find_arguments(prober, route, catalogue, options.reset_args, pages.route("post", "simulate") is not None)
    first = prober.reset(starts.probing(0))
    if dialect.name == "sysadmin-game":
        prober.view = View(prober.view.hidden, verbatim=True)
    examples = [options.example_action] if isinstance(options.example_action, dict) else options.example_action or []
    schema, source = _action_schema(prober, pages, starts, first, options, examples)

    say("Finding how the server starts an episode, and how many it plays at once.")
    per_link = isinstance(dialect, WebSocketDialect)
    first = find_seeding(prober, starts, field_names(schema or {}), options.sequence_length, per_link)
    found = Findings(
        url, transport, dialect, starts, prober.view, source, tasks_ignored=listed > 1 and not starts.catalogue.tasks
    )
    actions = examples or [sample(schema or {"type": "object"}, variant) for variant in range(_SAMPLES)]
    if pages.card:
        found.sessions = _whole(pages.card.get("max_sessions"), 1024) or 1
        found.simulates = pages.card.get("simulates") is True
    else:
        _try_actions(prober, pages, found, actions)

    if examples and schema and not options.action_schema:
        # An example shows one value of a field, and a refusal may name the rest.
        for name in word_fields(examples)[:_SAMPLES] if "properties" in schema else ():
            if words := prober.allowed_words(starts.probing(0), examples[0], name):
                schema["properties"][name] = {"enum": words}

    env = RemoteEnvironment(found, options)
    if found.long:
        env.max_turns = _LONG_TURNS
    _describe(env, pages, first, schema, examples, source == "option")
    if pages.card.get("random_agent") is True and source != "option":
        env.scripts = {"random": served.random_agent(transport)}
    for reading in (first, *prober.steps):
        env.reward_range.learn(reading, is_step=reading is not first)
    return env


def _choose_dialect(transport: Transport, pages: Pages, patiently: Patience) -> Dialect:
    socket = WebSocketDialect(transport, exact=bool(pages.card))
    stock = pages.stock or bool(pages.card)
    try:
        patiently(lambda: socket.greet(stock))
    except (NoSocket, Outage) as error:
        if isinstance(error, Outage) and (stock or error.retry_after is not None):
            raise
        if stock:
            raise ServerError(
                f"This is an OpenEnv server, and its WebSocket at /ws cannot be used: {str(error).rstrip('.')}. "
                "Its HTTP /step forgets the episode and gives wrong rewards, so it is no substitute. "
                "Install `websockets` on the server, and let any proxy in front of it pass WebSockets."
            ) from None
        return http_dialect.documented_dialect(transport, pages)
    return socket


def _catalogue(pages: Pages) -> Catalogue:
    tasks, scenarios = read_catalogue(pages.tasks), read_catalogue(pages.scenarios)
    return scenarios if not tasks.table and (scenarios.splits or not tasks.tasks) else tasks


def _action_schema(
    prober: Prober, pages: Pages, starts: Starts, first: Reading, options: RemoteOptions, examples: list[dict[str, Any]]
) -> tuple[Schema | None, str | None]:
    """The schema, and where it was found."""
    dialect = prober.dialect
    published = _published(pages.schema.get("action") or pages.schema.get("action_schema"))
    tools = None
    if isinstance(dialect, WebSocketDialect) and not pages.card:
        fields = as_dict(as_dict(published).get("properties"))
        if published is None or {"tool_name", "arguments"} <= fields.keys() or fields.keys() == {"type"}:
            tools = prober.patiently(lambda: dialect.list_tools(starts.probing(0)))
    if options.action_schema:
        schema = from_description(options.action_schema)
        if schema is None:
            raise BadInput(
                '`action_schema` has no fields, or too many. Try {"properties": {"move": {"type": "string"}}}.'
            )
        return schema, "option"
    if examples:
        return from_examples(examples), "option"
    documented = http_dialect.documented_action(dialect) if isinstance(dialect, HttpDialect) else None
    by_task = [
        schema for task in list(starts.catalogue.tasks.values())[:50] if (schema := _published(task.action_schema))
    ]
    candidates = {
        "tools": tools,
        "/schema": published,
        "dialect": http_dialect.SHELL_ACTION if dialect.name == "sysadmin-game" else None,
        "/openapi.json": documented,
        "/tasks": _published(as_dict(pages.tasks).get("action_schema"))
        or max(by_task, key=lambda schema: len(field_names(schema)), default=None),
        "observation": _published(first.find(("action_schema",))[1]),
    }
    return next(((schema, source) for source, schema in candidates.items() if schema), (None, None))


def _published(description: Any) -> Schema | None:
    schema = from_description(decode(description) if isinstance(description, str) else description)
    schema = schema and without(schema, {"metadata", *ID_KEYS[:2]})
    return schema if schema and has_fields(schema) else None


def _try_actions(prober: Prober, pages: Pages, found: Findings, actions: list[dict[str, Any]]) -> None:
    """Plays a few plain actions, to learn how they are sent, how they are paid and whether episodes interfere."""
    dialect, start, other = prober.dialect, found.starts.probing(0), found.starts.probing(1, task=-1)
    if isinstance(dialect, HttpDialect):
        http_dialect.find_shape(prober, dialect, start, actions[:_SAMPLES])
    actions = (actions * 2 * _SAMPLES)[: 2 * _SAMPLES]
    outcomes = prober.play(start, actions)
    taken = [action for action, seen in zip(actions, outcomes, strict=False) if isinstance(seen, Reading)]
    steps = [seen for seen in outcomes if isinstance(seen, Reading)]
    # Interference shows best with an action that changes something.
    moving = [
        one for one, old, new in zip(taken[1:], steps, steps[1:], strict=False) if prober.look(old) != prober.look(new)
    ]
    good = next((one for one in moving[:1] + taken[:1] if isinstance(prober.play(start, [one])[0], Reading)), None)
    found.control = None if good is None else (start, good)
    found.long = len(steps) == 2 * _SAMPLES and not steps[-1].done
    found.running_score = _is_running_score(steps)
    found.steady_ids = len({seen.episode_id for seen in steps if not seen.done}) <= 1
    action = actions[0] if good is None else good
    comparable = found.control is not None
    if isinstance(dialect, WebSocketDialect):
        found.sessions = dialect.count_sessions()
        if found.sessions > 1 and comparable and found.starts.seeding != "random" and not found.starts.cycle:
            found.shared_state = prober.isolated(start, other, action) is False
    elif isinstance(dialect, HttpDialect):
        found.shared_state = not _keeps_episodes_apart(prober, dialect, pages, start, other, action, comparable)
        found.sessions = _HTTP_SESSIONS
        if dialect.name == "http-global" and not found.shared_state:
            dialect.name = "http-sessions"
        found.crashes_on_bad_actions = dialect.name == "openenv-http" or (
            comparable and isinstance(prober.play(start, [{"?": None}])[0], Crash)
        )
        http_dialect.find_simulate(prober, dialect, pages, start, action)
        found.simulates = dialect.simulate is not None
    if found.shared_state:
        found.sessions = 1


def _keeps_episodes_apart(
    prober: Prober, dialect: HttpDialect, pages: Pages, start: Start, other: Start, action: dict[str, Any], taken: bool
) -> bool:
    """An id in a reply proves nothing: many servers hand one out and then ignore it."""
    strict = http_dialect.refuses_unknown_ids(prober, dialect, start, action)
    if not taken:
        # With no action that the server takes, a refusal may be about the action.
        strict, dialect.forgotten = strict and dialect.forgotten is None, None
    isolated = prober.isolated(start, other, action) if dialect.id_key else False
    apart = (strict or dialect.step.place(*ID_KEYS) is not None) if isolated is None else isolated
    if not strict:
        http_dialect.watch_for_restarts(prober, dialect, pages, start, action)
    return apart


def _is_running_score(steps: list[Reading]) -> bool:
    """Whether the reward is the server's own running total, after an earlier step has already paid."""
    paid = [index for index, step in enumerate(steps[:-1]) if step.reward]
    return bool(paid) and all(
        any(math.isclose(step.reward, total) for total in step.running_totals) for step in steps[paid[0] :]
    )


def _whole(value: Any, most: int) -> int | None:
    return min(int(value), most) if is_number(value) and value >= 1 else None


def _describe(
    env: RemoteEnvironment, pages: Pages, first: Reading, schema: Schema | None, examples: list[Any], overridden: bool
) -> None:
    """Sets the prompt and the limits of an episode."""
    card, options = pages.card, env.options
    declared = (
        None if overridden else served.declared_format(as_dict(card.get("action_format")), pages.schema.get("action"))
    )
    env.action_format = declared or prompt.action_format(schema, examples)
    env.has_schema |= declared is not None
    description = pages.metadata.get("description")
    if not description and not pages.stock and env.dialect != "openenv-http":
        description = as_dict(pages.openapi.get("info")).get("description")
    exact = description if card and isinstance(description, str) else None
    shell = env.dialect == "sysadmin-game"
    env.instructions = options.instructions or (
        prompt.instructions(description, schema, shell) if exact is None else exact
    )
    listing = first.find(("legal_actions", "valid_actions", "legal_moves"))[0]
    if listing and not (options.instructions or card or listing in options.hidden_fields):
        env.instructions += f" Choose from {listing}."
    stated = first.find(("max_steps", "max_turns", "steps_remaining", "remaining_steps"))[1]
    env.max_turns = _whole(card.get("max_turns"), 1000) or _whole(stated, _MAX_TURNS) or env.max_turns
    env.reply_tokens = _whole(card.get("reply_tokens"), 8192) or prompt.reply_tokens(env.action_format)
    env.summary = str(card.get("summary") or f"An environment server ({env.dialect}).")[:300]
    if card:
        env.returns = options.returns or ("last" if card.get("returns") == "last" else "sum")
        env.reward_range.notes += [note[:500] for note in as_list(card.get("caveats"))[:10] if isinstance(note, str)]
        quick = as_dict(card.get("quick"))
        lengths = _whole(quick.get("max_turns"), env.max_turns), _whole(quick.get("max_new_tokens"), env.reply_tokens)
        env.quick_lengths = {level: lengths for level in env.levels if level in as_list(quick.get("levels"))}
        env.repeatable &= card.get("repeatable") is not False
        if options.invalid_reward is None and is_number(card.get("invalid_reward")):
            env.reward_range.pinned_penalty = float(card["invalid_reward"])

"""From a pasted address to an Environment, in stages that share one allowance of time.

A probe that fails, or whose time runs out, leaves a cautious assumption in place, and the user is told.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import cycle, pairwise
from typing import Any

from envs.core import Question
from envs.errors import BadInput, InvalidAction, Outage, ServerError
from envs.penalties import Lows
from envs.remote.detect import actions, arguments, describe, fields, http_dialect, mechanics
from envs.remote.detect.choosers import FIRST_SEED
from envs.remote.detect.probe import Prober, StageOver, TimeAllowance
from envs.remote.detect.random_play import RandomPlay
from envs.remote.detect.returns import judge_returns, probe_carrying
from envs.remote.detect.seeding import PROBE_SEEDS, find_seeding
from envs.remote.detect.turns import find_turns, kind_of, stated_turns
from envs.remote.dialects.http import HttpDialect
from envs.remote.dialects.link import Dialect
from envs.remote.dialects.pages import ApiRoute, Pages, read_pages
from envs.remote.dialects.paths import as_dict, as_list
from envs.remote.dialects.replies import Reading, total_key
from envs.remote.dialects.repository import Repository, read_repository
from envs.remote.dialects.schema import field_names, simplify
from envs.remote.dialects.watch import Watch
from envs.remote.dialects.websocket import WebSocketDialect
from envs.remote.environment import RemoteEnvironment
from envs.remote.findings import Findings, Returns, Turns
from envs.remote.net.address import is_loopback, normalise_url
from envs.remote.net.hub import space_files
from envs.remote.net.meter import Meter
from envs.remote.net.network import Network, origin
from envs.remote.net.reach import reach
from envs.remote.net.sockets import NoSocket
from envs.remote.net.transport import Transport
from envs.remote.options import MAX_TURNS, RemoteOptions
from envs.remote.task_list import TaskList, read_task_list
from envs.remote.view import View

_STEPS = 600
_FRUGAL_STEPS = 270
"""For a server beyond this machine, or one that limits the rate of requests."""


def connect(
    url: str,
    options: RemoteOptions | Mapping[str, Any] | None = None,
    credential: str | None = None,
    say: Callable[[str], None] | None = None,
    network: Network | None = None,
) -> RemoteEnvironment:
    """Finds out what the server at `url` speaks. `credential` is a token or a `Name: value` header.

    This resets and steps the server, so keep it away from a shared-state server that a run is using.
    """
    options, url, network = RemoteOptions.model_validate(options or {}), normalise_url(url), network or Network()
    say = say or (lambda _: None)
    meter = Meter(network, options.requests_per_minute, say)
    transport = reach(url, options.timeout, credential, network, meter, say)
    try:
        return _Detection(url, transport, options, credential, say).environment()
    finally:
        meter.say = logging.getLogger(__name__).warning


class _Detection:
    def __init__(
        self, url: str, transport: Transport, options: RemoteOptions, credential: str | None, say: Callable[[str], None]
    ) -> None:
        self._url, self._transport, self._options = url, transport, options
        self._notes: list[str] = []
        self._cut_short: list[str] = []
        """What the stages that ran out of time were finding."""
        self._budget = TimeAllowance(options.detection_seconds, transport, say)
        self._pages = pages = read_pages(transport, self._budget.patiently)
        try:
            self._repository = read_repository({} if pages.card else space_files(url, transport, credential))
        except ServerError:
            self._repository = Repository()
            self._notes.append("The Space's repository could not be read, so any instructions in it are not used.")
        hidden = frozenset(name.removesuffix("?") for name in options.hidden_fields)
        view = View(hidden, bool(pages.card), shown=frozenset(name.removesuffix("?") for name in options.shown_fields))
        self._prober = Prober(_choose_dialect(transport, pages, self._budget), view, self._budget)

    def environment(self) -> RemoteEnvironment:
        options, prober, pages = self._options, self._prober, self._pages
        found = self._found = self._find_problems()
        self._told = describe.description(pages, self._repository, prober.dialect.conventions)
        if pages.card:
            self._take_card()
        else:
            self._find_play()
        arguments.doubt_unproven_tasks(found, self._task_list())
        arguments.doubt_unfound_values(prober, found, self._first)
        arguments.hold_out(found)
        steps = [step for trace in prober.traces for step in pairwise(trace.readings[:12]) if not step[1].done]
        found.view, readings = prober.view.noting_what_moves(steps), prober.readings
        fields.check_field_options(options, readings, field_names(simplify(pages.schema.get("observation"))))
        found.visibility = fields.visibility(prober.view, readings)
        found.success_path = next(filter(None, (one.verdict()[0] for one in readings[::-1])), None)
        found.knows_success = any(one.success(options.success_field) is not None for one in readings)
        if prober.dialect.conventions.generic:
            found.blame.refusals.add("")
        if options.returns:
            found.returns = Returns(options.returns, "given")
        self._add_doubts()

        env, lows = RemoteEnvironment(found), Lows()
        for _, reading in (step for trace in prober.traces for step in trace.steps):
            lows.add(reading.reward, reading.done)
        env.invalid_reward, env.forfeit_reward = lows.invalid_reward(env.returns), lows.forfeit_reward(env.returns)
        if options.invalid_reward is not None:
            env.invalid_reward, env.forfeit_reward = options.invalid_reward, 0.0
        env.answer_fields = tuple(fields.answer_paths(prober.view, [first for _, first in prober.starts[:40]]))
        env.source_hash = self._fingerprint
        describe.describe(env, found, pages, self._told, self._first)
        if pages.card:
            describe.describe_served(env, found, pages)
        return env

    @contextmanager
    def _probe(self, subject: str, until: float = math.inf) -> Iterator[None]:
        """Probes play made-up actions. If those upset the server, or bring odd replies, a model's may still work."""
        self._budget.begin(subject, until)
        try:
            yield
        except StageOver:
            self._cut_short.append(subject)
        except (ServerError, InvalidAction, LookupError, TypeError, ValueError, ArithmeticError) as failure:
            if not self._prober.starts:
                raise
            logging.getLogger(__name__).debug("A probe failed.", exc_info=True)
            self._notes.append(f"Probes kept failing while finding {subject}, so the rest is assumed. {failure}")

    def _find_problems(self) -> Findings:
        options, prober, pages, dialect = self._options, self._prober, self._pages, self._prober.dialect
        route = dialect.reset if isinstance(dialect, HttpDialect) else ApiRoute("/reset")
        starts = arguments.documented_arguments(route, self._task_list(), options)
        found = Findings(self._url, self._transport, dialect, starts, prober.view, options, pages.card)
        found.notes = self._notes
        with self._probe("the server's tasks and levels", until=0.35):
            if isinstance(dialect, HttpDialect):
                http_dialect.find_demanded_id(prober, dialect, starts.probing(FIRST_SEED))
            arguments.settle_arguments(prober, found, route, pages)
        wanted = starts.probing(FIRST_SEED)
        self._first = next((first for start, first in prober.starts if start == wanted), prober.starts[0][1])
        prober.view = replace(prober.view, verbatim=bool(pages.card) or dialect.conventions.shell)
        unused = ["hidden_fields", "shown_fields"] * prober.view.verbatim
        for name in unused + ["task_argument", "legal_field"] * bool(pages.card):
            if getattr(options, name):
                raise BadInput(f"This server states that itself, so `{name}` cannot change it. Leave it out.")
        with self._probe("what an action looks like"):
            found.actions = actions.find_schema(prober, pages, starts, self._first, options)
        self._fingerprint = None
        with self._probe("how an episode starts", until=0.65):
            per_link = isinstance(dialect, WebSocketDialect)
            find_seeding(prober, starts, field_names(found.actions.schema or {}), options.sequence_length, per_link)
            if not self._cut_short:
                self._fingerprint = describe.fingerprint(prober, found, found.actions.schema)
        return found

    def _task_list(self) -> TaskList:
        tasks, scenarios = read_task_list(self._pages.tasks), read_task_list(self._pages.scenarios)
        listed = scenarios if not tasks.table and (scenarios.splits or not tasks.tasks) else tasks
        pages = (as_dict(self._pages.front), self._pages.metadata)
        lists = (as_list(page.get(key)) for page in pages for key in ("tasks", "task_ids", "available_tasks"))
        manifest = read_task_list({"tasks": self._repository.manifest.get("tasks") or next(filter(None, lists), [])})
        for name in listed.tasks.keys() & manifest.tasks.keys():
            own = listed.tasks[name]
            listed.tasks[name] = replace(own, description=own.description or manifest.tasks[name].description)
        return listed if listed.tasks else replace(manifest, levels=listed.levels)

    def _take_card(self) -> None:
        found, card = self._found, self._found.card
        found.sessions = describe.whole(card.get("max_sessions"), 1024) or 1
        found.simulates = card.get("simulates") is True
        found.returns = Returns("last" if card.get("returns") == "last" else "sum", "stated")
        most = describe.whole(card.get("max_turns"), MAX_TURNS) or 8
        find_turns(self._prober, found, Turns(most, "stated", "", enforced=False))

    def _find_play(self) -> None:
        found, options, prober, told, probe = self._found, self._options, self._prober, self._told, self._probe
        starts, moves, dialect = found.starts, found.actions, prober.dialect
        start = starts.probing(FIRST_SEED)
        # If time runs out, episodes are played one at a time, in a state that is shared unless it has an id.
        found.shared_state = isinstance(dialect, HttpDialect) and dialect.id_key is None
        actions.bind_lists(moves, options.legal_field, self._first)
        documents = {"/metadata": self._pages.metadata, "openenv.yaml": self._repository.manifest}
        finder = actions.ValueFinder(prober, moves, start, self._first, starts.probing(4022, starts.kinds()[-1]))
        with probe("which actions are allowed", until=0.75):
            if isinstance(dialect, HttpDialect):
                http_dialect.find_shape(prober, dialect, start, [moves.plain(self._first, one) for one in range(4)])
            if not options.legal_field:
                finder.confirm_lists()
            if not options.action_schema and not dialect.conventions.action:
                about_step = dialect.step.description if isinstance(dialect, HttpDialect) else ""
                actions.take_listed_moves(moves, [self._pages.front, self._pages.metadata, self._pages.tasks])
                finder.find_values([(moves.schema or {}).get("description", ""), about_step, told])
        player = RandomPlay(prober, starts, moves, told)
        with probe("how episodes end and are paid", until=0.9):
            stated = stated_turns(prober, starts, documents, told)
            frugal = self._transport.meter.limited or not is_loopback(origin(self._transport.base)[1])
            limit = options.max_turns or (stated.most if stated else None)
            steps = _FRUGAL_STEPS if frugal else _STEPS
            player.play(limit, bool(options.max_turns), steps, brief=bool(options.returns))
            if not limit:
                player.play_on(steps)
            found.steps_repeat = fields.find_step_noise(prober, moves)
            if not options.returns:
                probe_carrying(prober, player, moves)
        found.worked = {moves.kind(move) for trace in prober.traces for move, _ in trace.steps}
        live = [[seen for seen in trace.readings if not seen.done] for trace in prober.traces]
        counts = [[seen.counter or 0 for seen in one] for one in live]
        rises = [new - old for one in counts for old, new in pairwise(one)]
        found.alarm.false, found.counts_steps = min(rises, default=0) < 0, len(rises) > 2 and set(rises) == {1}
        found.steady_ids = all(len({seen.episode_id for seen in one[1:]}) <= 1 for one in live)
        with probe("how many episodes can be played at once", until=1):
            mechanics.find_mechanics(prober, self._pages, found)
        with probe("what to hide, and what sets problems apart", until=1):
            seeds = zip(dict.fromkeys(PROBE_SEEDS), cycle(starts.kinds()), strict=False)
            fields.find_answers(prober, found, [starts.probing(seed, kind) for seed, kind in seeds])
            arguments.prove_tasks(prober, found)
            self._find_hidden_variety()
        if isinstance(dialect, HttpDialect) and not found.notices_restarts:
            dialect.watch = Watch(found.state_check)
        later = [seen for trace in prober.traces for _, seen in trace.steps[:8]]
        actions.bind_lists(moves, options.legal_field, self._first, later)
        with probe("what the episodes show"):
            find_turns(prober, found, stated_turns(prober, starts, documents, told))
            found.returns = judge_returns(prober, moves)
            mechanics.doubt_crashes(prober, found)
            finder.widen()
            if not options.action_schema:
                actions.list_steady_values(moves, prober.readings)
            fields.find_feedback(prober)
            if not starts.cycle:  # A cycle's starts are known by their text, which must not change now.
                fields.drop_bookkeeping(prober)

    def _find_hidden_variety(self) -> None:
        """Starts that look alike may hide a secret that the seed sets, such as a number to guess."""
        found, prober, starts = self._found, self._prober, self._found.starts
        if starts.seeding != "fixed" or not found.steps_repeat:
            return
        kind, free = kind_of(starts, prober.best_traces()[0].start), starts.seed and starts.seed[0] not in starts.fixed
        if free and prober.play_apart([starts.probing(seed, kind) for seed in PROBE_SEEDS[1:5]]):
            starts.seeding = "seeded"
        else:
            found.one_a_task = len({seen.reward for trace in prober.traces for _, seen in trace.steps}) > 1

    def _add_doubts(self) -> None:
        found, rule = self._found, self._found.returns
        if self._cut_short:
            unfinished = "; ".join(self._cut_short)
            found.notes.append(
                f"Detection ran out of its {self._budget.seconds:g} s while finding {unfinished}. "
                "What it did not reach is assumed. Raise `detection_seconds`, or give the overrides."
            )
        rewards = (as_dict(reading.raw.get("reward")) for reading in self._prober.readings)
        if any(len(reward) > 1 and not total_key(reward) for reward in rewards):
            found.notes.append("The reward has no `value` or total, so its figures are added up. Check that.")
        shown = f"{self._options.instructions or self._told}\n{found.view.text(self._first)}"
        settled = found.card or found.dialect.conventions.action
        if not settled and (unknown := actions.what_is_unknown(found.actions, shown)):
            evidence = f'The server {unknown}. Give one of each kind, as in [{{"move": "left"}}, {{"move": "up"}}].'
            found.questions.append(Question("What does an action look like?", evidence, "example_action"))
        if rule.doubtful:
            meanwhile = "They are summed" if rule.rule == "sum" else "Only the last counts"
            evidence = f"{meanwhile} for now: {rule.evidence}."
            answers = {"No, add them up": "returns=sum", "Yes, the last counts": "returns=last"}
            found.questions.append(Question("Is a reward the score so far?", evidence, None, answers))
        tried = [seen for trace in self._prober.traces for move, seen in trace.moves if move in found.actions.examples]
        if tried and self._options.example_action and not any(isinstance(seen, Reading) for seen in tried):
            found.notes.append(f"The server did not take `example_action`. {tried[0]}")


def _choose_dialect(transport: Transport, pages: Pages, budget: TimeAllowance) -> Dialect:
    socket, stock = WebSocketDialect(transport, exact=bool(pages.card)), pages.stock or bool(pages.card)
    try:
        budget.patiently(lambda: socket.greet(stock))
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

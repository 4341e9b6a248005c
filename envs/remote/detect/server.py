"""From a pasted address to an Environment, in stages that share one budget of time.

Each stage leaves a cautious assumption in place if its time runs out, and the user is told which did.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise

from envs.errors import Outage, ServerError
from envs.penalties import Lows
from envs.remote import describe
from envs.remote.detect import fields, http_dialect, mechanics
from envs.remote.detect.actions import ValueFinder, bind_given_list, bind_named_lists, find_schema, list_steady_values
from envs.remote.detect.arguments import documented_arguments, hold_out, settle_arguments
from envs.remote.detect.catalogue import Catalogue, read_catalogue
from envs.remote.detect.choosers import FIRST_SEED
from envs.remote.detect.probe import Budget, Patience, Prober
from envs.remote.detect.returns import Returns, judge_returns, probe_carrying
from envs.remote.detect.seeding import PROBE_SEEDS, find_seeding
from envs.remote.detect.survey import Survey
from envs.remote.detect.turns import Turns, find_turns, stated_turns
from envs.remote.dialects import prompt
from envs.remote.dialects.http import HttpDialect
from envs.remote.dialects.link import Dialect, ResetRefused
from envs.remote.dialects.pages import Pages, Route, read_pages
from envs.remote.dialects.replies import Reading
from envs.remote.dialects.repository import Repository, read_repository
from envs.remote.dialects.schema import field_names, simplify
from envs.remote.dialects.watch import Watch
from envs.remote.dialects.websocket import WebSocketDialect
from envs.remote.environment import RemoteEnvironment
from envs.remote.findings import Findings
from envs.remote.net.address import is_loopback, normalise_url
from envs.remote.net.hub import space_files
from envs.remote.net.meter import Meter
from envs.remote.net.network import Network, origin
from envs.remote.net.reach import reach
from envs.remote.net.sockets import NoSocket
from envs.remote.net.transport import Transport
from envs.remote.options import MAX_TURNS, RemoteOptions
from envs.remote.view import View

_SURVEY_STEPS = 600
_FRUGAL_SURVEY_STEPS = 270
"""For a server beyond this machine, or one that limits the rate of requests."""


def detect(
    url: str,
    options: RemoteOptions | None = None,
    credential: str | None = None,
    say: Callable[[str], None] | None = None,
    network: Network | None = None,
) -> RemoteEnvironment:
    url, options, network = normalise_url(url), options or RemoteOptions(), network or Network()
    say = say or (lambda _: None)
    meter = Meter(network, options.requests_per_minute)
    meter.say = say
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
        self._budget = Budget(options.detection_seconds, transport, say)
        patiently = Patience(transport.network.sleep, say)
        self._pages = pages = read_pages(transport, patiently)
        self._repository = Repository() if pages.card else self._read_repository(credential)
        hidden, shown = (
            {name.removesuffix("?") for name in names} for names in (options.hidden_fields, options.shown_fields)
        )
        view = View(frozenset(hidden), verbatim=bool(pages.card), shown=frozenset(shown))
        self._prober = Prober(_choose_dialect(transport, pages, patiently), view, patiently, self._budget)

    def _read_repository(self, credential: str | None) -> Repository:
        try:
            return read_repository(space_files(self._url, self._transport, credential))
        except ServerError:
            self._notes.append("The Space's repository could not be read, so any instructions in it are not used.")
            return Repository()

    def environment(self) -> RemoteEnvironment:
        options, prober, pages = self._options, self._prober, self._pages
        found = self._find_problems()
        told = describe.description(pages, self._repository, prober.dialect.name)
        if pages.card:
            self._take_card(found)
        else:
            self._find_play(found, told)
        found.view = prober.view
        readings = self._readings()
        documented = field_names(simplify(pages.schema.get("observation")))
        fields.check_field_options(options, readings, documented)
        found.hidden, found.shown = fields.visibility(prober.view, readings)
        found.success_path = next(filter(None, map(Reading.success_path, readings[::-1])), None)
        if options.returns:
            found.returns = Returns(options.returns, "given", "")
        self._add_notes(found)

        env = RemoteEnvironment(found, options)
        for reading in readings:
            env.experience.learn(reading)
        lows = Lows()
        for _, reading in (step for trace in prober.traces for step in trace.steps):
            env.experience.learn(reading)
            lows.add(reading.reward, reading.done)
        env.invalid_reward, env.forfeit_reward = lows.invalid_reward(env.returns), lows.forfeit_reward(env.returns)
        if options.invalid_reward is not None:
            env.invalid_reward, env.forfeit_reward = options.invalid_reward, 0.0
        env.answer_fields = tuple(fields.answer_paths(prober.view, [first for _, first in prober.starts[:40]]))
        env.source_hash = self._fingerprint
        describe.describe(env, found, pages, told, self._first)
        if pages.card:
            describe.describe_served(env, found, pages)
        return env

    def _find_problems(self) -> Findings:
        options, prober, pages, dialect = self._options, self._prober, self._pages, self._prober.dialect
        route = dialect.reset if isinstance(dialect, HttpDialect) else Route("/reset")
        starts = documented_arguments(route, self._catalogue(), options)
        with self._budget.stage("the server's tasks and levels", until=0.35):
            if isinstance(dialect, HttpDialect):
                http_dialect.find_demanded_id(prober, dialect, starts.probing(FIRST_SEED))
            settle_arguments(prober, starts, route, pages, options, self._notes)
        wanted = starts.probing(FIRST_SEED)
        self._first = next((first for start, first in prober.starts if start == wanted), prober.starts[0][1])
        if dialect.name == "sysadmin-game":
            prober.view = replace(prober.view, verbatim=True)
        actions = find_schema(prober, pages, starts, self._first, options)
        unknown = Returns("sum", "assumed", ""), Turns(1, "assumed", "")
        found = Findings(
            self._url, self._transport, dialect, starts, prober.view, actions, *unknown, self._notes, pages.card
        )
        self._fingerprint = None
        with self._budget.stage("how an episode starts", until=0.65):
            per_link = isinstance(dialect, WebSocketDialect)
            find_seeding(prober, starts, field_names(actions.schema or {}), options.sequence_length, per_link)
            if not self._budget.cut_short:
                found.view = prober.view
                self._fingerprint = describe.fingerprint(prober, found, actions.schema)
        hold_out(starts, options.held_out)
        return found

    def _catalogue(self) -> Catalogue:
        tasks, scenarios = read_catalogue(self._pages.tasks), read_catalogue(self._pages.scenarios)
        listed = scenarios if not tasks.table and (scenarios.splits or not tasks.tasks) else tasks
        manifest = read_catalogue({"tasks": self._repository.manifest.get("tasks") or []})
        if not listed.tasks:
            return replace(manifest, levels=listed.levels)
        for name in listed.tasks.keys() & manifest.tasks.keys():
            own, other = listed.tasks[name], manifest.tasks[name]
            listed.tasks[name] = replace(own, description=own.description or other.description)
        return listed

    def _take_card(self, found: Findings) -> None:
        card, options = found.card, self._options
        found.sessions = describe.whole(card.get("max_sessions"), 1024) or 1
        found.simulates = card.get("simulates") is True
        found.returns = Returns("last" if card.get("returns") == "last" else "sum", "stated", "")
        limit = Turns(describe.whole(card.get("max_turns"), MAX_TURNS) or 8, "stated", "")
        found.turns = find_turns(self._prober, found.starts, limit, options.max_turns)

    def _find_play(self, found: Findings, told: str) -> None:
        options, prober, starts, actions = self._options, self._prober, found.starts, found.actions
        dialect, start, stage = prober.dialect, starts.probing(FIRST_SEED), self._optional_stage
        mechanics.assume_the_worst(found)
        self._bind_legal_moves(found, final=False)
        documents = {"/metadata": self._pages.metadata, "openenv.yaml": self._repository.manifest}
        finder = None
        with stage("which actions are allowed", until=0.75):
            if isinstance(dialect, HttpDialect):
                http_dialect.find_shape(prober, dialect, start, [actions.plain(self._first, one) for one in range(4)])
            finder = ValueFinder(prober, actions, start)
            if not options.legal_field:
                finder.confirm_lists()
            if not options.action_schema and dialect.name != "sysadmin-game":
                about_step = dialect.step.description if isinstance(dialect, HttpDialect) else ""
                finder.find_values([(actions.schema or {}).get("description", ""), about_step, told])
        survey = Survey(prober, starts, actions, prompt.action_format(actions.schema, actions.examples), told)
        with stage("how episodes end and are paid", until=0.9):
            stated = stated_turns(prober, starts, documents, told)
            frugal = self._transport.meter.limited or not is_loopback(origin(self._transport.base)[1])
            limit = options.max_turns or (stated.most if stated else None)
            steps = _FRUGAL_SURVEY_STEPS if frugal else _SURVEY_STEPS
            survey.play(limit, bool(options.max_turns), steps, brief=bool(options.returns))
            if not limit:
                survey.play_on()
            found.steps_repeat = fields.find_step_noise(prober, actions)
            if not options.returns:
                probe_carrying(prober, survey, actions.legal)
        found.counter = fields.find_counter(prober.traces)
        counts = [[seen.counter or 0 for seen in trace.readings if not seen.done] for trace in prober.traces]
        found.counts_back = any(new < old for one in counts for old, new in pairwise(one))
        found.steady_ids = all(
            len({one.episode_id for one in trace.readings[1:] if not one.done}) <= 1 for trace in prober.traces
        )
        with stage("how many episodes can be played at once, and what to hide", until=1):
            mechanics.find_mechanics(prober, self._pages, found)
            kinds = starts.kinds()
            problems = [
                starts.probing(seed, kinds[index % len(kinds)]) for index, seed in enumerate(dict.fromkeys(PROBE_SEEDS))
            ]
            fields.find_answers(prober, actions, problems, self._notes)
            self._find_hidden_variety(found)
        if isinstance(dialect, HttpDialect) and not found.notices_restarts:
            dialect.watch = dialect.watch or Watch()
        self._bind_legal_moves(found, final=True)
        if finder:
            finder.widen()
        if not options.action_schema:
            list_steady_values(actions, self._readings())
        fields.find_feedback(prober)
        found.returns = judge_returns(prober, actions.legal)
        found.turns = find_turns(prober, starts, stated_turns(prober, starts, documents, told), options.max_turns)
        if not starts.cycle:  # A cycle's starts are known by their text, which must not change now.
            fields.drop_bookkeeping(prober)

    @contextmanager
    def _optional_stage(self, subject: str, until: float) -> Iterator[None]:
        """A stage that plays made-up actions. If they keep upsetting the server, a model's may still be taken."""
        try:
            with self._budget.stage(subject, until):
                yield
        except (Outage, ResetRefused) as failure:
            self._notes.append(f"The server kept failing while finding {subject}, so the rest is assumed. {failure}")

    def _bind_legal_moves(self, found: Findings, final: bool) -> None:
        given = self._options.legal_field
        # Lists in the first reply have been probed by now, and those that were unbound stay so.
        steps = [seen for trace in self._prober.traces for _, seen in trace.steps[:8]]
        if given is None:
            bind_named_lists(found.actions, steps if final else [self._first], self._first if final else None)
        elif given.lower() != "none":
            bind_given_list(found.actions, given, [self._first, *steps], final)

    def _find_hidden_variety(self, found: Findings) -> None:
        """Starts that look alike may hide a secret that the seed sets, such as a number to guess."""
        prober, starts = self._prober, found.starts
        best = fields.best_trace(prober)
        if starts.seeding != "fixed" or not found.steps_repeat or best is None:
            return
        moves = [move for move, _ in best.moves[:8]]
        story = [prober.look(seen) for _, seen in best.moves[:8]]
        for seed in PROBE_SEEDS[2:5] if starts.seed and starts.seed[0] not in starts.fixed else ():
            other = best.start.changing(starts.seed, seed)
            if (told := list(map(prober.look, prober.play(other, moves)))) != story:
                # Only a seed's doing if it repeats.
                if all(list(map(prober.look, prober.play(other, moves))) == told for _ in range(2)):
                    starts.seeding = "seeded"
                return
        found.one_a_task = len({seen.reward for trace in prober.traces for _, seen in trace.steps}) > 1

    def _readings(self) -> list[Reading]:
        steps = [seen for trace in self._prober.traces for _, seen in trace.steps]
        return [*(first for _, first in self._prober.starts[:40]), *steps]

    def _add_notes(self, found: Findings) -> None:
        notes, prober = self._notes, self._prober
        if self._budget.cut_short:
            unfinished = "; ".join(self._budget.cut_short)
            notes.append(
                f"Detection ran out of its {self._budget.seconds:g} s while finding {unfinished}. "
                "What it did not reach is assumed. Raise `detection_seconds`, or give the overrides."
            )
        notes += filter(None, [found.turns.note])
        if found.returns.doubtful:
            notes.append(
                "Rewards are summed, but they may be the score so far. Should only the last count? If so, set "
                "`returns` to last."
            )
        tried = [seen for trace in prober.traces for move, seen in trace.moves if move in found.actions.examples]
        if tried and not any(isinstance(seen, Reading) for seen in tried):
            notes.append(f"The server did not take `example_action`. {tried[0]}")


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

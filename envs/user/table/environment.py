"""The Environment of a table: one turn, in which the agent answers a row's prompt."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Sequence
from contextlib import ExitStack, suppress

import numpy as np

from envs.actions import Action, ActionFormat, TaggedText
from envs.core import (
    AdvisingSession,
    Environment,
    Problem,
    Reply,
    Script,
    Session,
    Split,
    Step,
    Understood,
    session_expert,
)
from envs.errors import BadInput, CallFailed, CallTimedOut
from envs.user import table_spec
from envs.user.table.answers import MATCHERS, ClassChoice, Completion, answer_in, final_answer
from envs.user.table.columns import SAMPLE_ROWS, Columns
from envs.user.table.functions import RewardFunctions, Scores
from envs.user.table.sources import Source
from envs.user.table.store import MAX_CLASSES, Record, Store
from envs.user.table_spec import TableOptions

_log = logging.getLogger(__name__)

_ROWS_FOR_EACH_CLASS = 3
_MAX_NUMERIC_CLASSES = 10
_FEW_TEST_ROWS = 30
_TAGGED = TaggedText("answer", "answer", plain=True)
_WRITINGS = ("{}", "<answer>{}</answer>", "\\boxed{{{}}}", "#### {}")
"""The ways in which reward functions commonly want an answer written."""


class TableEnvironment(Environment):
    options: TableOptions
    options_model = TableOptions
    max_turns = 1
    _batches: bool

    def __init__(self, source: Source, options: TableOptions) -> None:
        super().__init__(options)
        self.name, self._source = source.name, source
        with ExitStack() as resources:
            self._functions = RewardFunctions(
                [spec for spec in options.reward if spec not in MATCHERS], options.call_timeout
            )
            resources.callback(self._functions.close)
            rows = source.rows()
            sample = list(itertools.islice(rows, SAMPLE_ROWS))
            self._columns = Columns(self.name, [row for _, _, row in sample], options, source.class_names)
            self._store = Store(self.name, itertools.chain(sample, rows), self._columns, options, source.is_csv)
            resources.callback(self._store.close)
            self._arrange()
            self._choose_rewards()
            self._introduce()
            self.source_hash = table_spec.source_hash(source.spec, options)
            self._resources = resources.pop_all()

    def close(self) -> None:
        self._resources.close()

    def tasks_in(self, split: Split, level: int) -> tuple[str, ...]:
        return tuple(self._rows[split])

    def problem_count(self, split: Split, level: int, task: str | None = None) -> int:
        return len(self._order[split] if task is None else self._rows[split].get(task, ()))

    def problem(self, seed: int, split: Split = "train", level: int | None = None, task: str | None = None) -> Problem:
        """Consecutive seeds from any start give every row once, and any stretch has the classes' proportions."""
        checked = super().problem(seed, split, level, task)
        if task is not None:
            return checked
        epoch, position = divmod(seed, len(self._order[split]))
        index = int(self._order[split][position])
        for name, rows in self._rows[split].items():
            if index < len(rows):
                return Problem(name, checked.level, split, epoch * len(rows) + index)
            index -= len(rows)
        raise AssertionError("The order holds only rows of the split.")

    def open(self, problem: Problem) -> Session:
        rows = self._rows[problem.split][problem.task]
        return _RowSession(self, problem, self._store[int(rows[problem.seed % len(rows)])])

    def prepare(self, moves: Sequence[tuple[Session, Reply]]) -> None:
        waiting = [(one, reply) for one, reply in moves if isinstance(one, _RowSession) and one.reply != reply]
        for session, reply in waiting:
            session.reply, session.scores = reply, None
        if len(waiting) < 2 or not self._batches:
            return
        try:
            scores = self._functions.score([(session.record, reply) for session, reply in waiting])
        except CallFailed as failure:
            # Each reply is then scored alone, so that only those that fail are lost.
            if isinstance(failure, CallTimedOut):
                self._batches = False
                _log.warning("A batch of rewards passed call_timeout, so replies are now scored one at a time.")
            return
        for (session, _), score in zip(waiting, scores, strict=True):
            session.scores = score

    def understood(self) -> list[Understood]:
        options, columns = self.options, self._columns
        sizes = ", ".join(f"{len(self._order[split]):,} {split}" for split in ("train", "validation", "test"))
        held_out = f"{sizes} rows, by {self._store.split_source}. {self._store.left_out_summary()}"
        answer = "the last message" if columns.answer_ends_chat else columns.answer
        hidden = ", ".join([*filter(None, [answer]), *columns.unused]) or "nothing"
        classes = f"{len(self.tasks)} classes: {', '.join(self.tasks[:12])}" + (", ..." if len(self.tasks) > 12 else "")
        success = f"The reply matches {answer} ({', '.join(self._matchers)})" if self._matchers else "Unknown"
        return [
            Understood(
                "tasks",
                classes if self.tasks_are_answers else "One; answers are free text",
                "probed" if options.classes is None else "given",
                "classes",
            ),
            Understood("held_out", held_out.strip(), "given" if options.split else "probed", "split"),
            Understood("turn_limit", "1 turn", "stated"),
            Understood(
                "return",
                " + ".join(name if weight == 1 else f"{weight:g} x {name}" for name, weight in self._weights.items()),
                "given" if options.reward else "assumed",
                "reward",
            ),
            Understood("success", success, "given" if options.answer else "assumed", "answer"),
            Understood(
                "hidden",
                f"Shown: {', '.join(columns.prompt)}. Hidden: {hidden}"[:400],
                "given" if options.prompt else "assumed",
                "prompt",
            ),
        ]

    def _arrange(self) -> None:
        """Sets the tasks, each split's rows by task, and the order that goes through all of a split's rows."""
        store, names = self._store, self._store.class_names
        if self.options.classes and names is None:
            raise BadInput(
                f"The answers of {self.name} are not at most {MAX_CLASSES} short labels. Leave out the option classes."
            )
        most = min(
            _MAX_NUMERIC_CLASSES if store.all_numbers else MAX_CLASSES, store.distinct_rows // _ROWS_FOR_EACH_CLASS
        )
        few = names is not None and 2 <= len(names) <= most
        self.tasks_are_answers = few if self.options.classes is None else self.options.classes
        ids = {name: index for index, name in enumerate(names or ())} if self.tasks_are_answers else {}
        self.tasks = tuple(sorted(ids, key=str.casefold)) or Environment.tasks
        self._rows: dict[Split, dict[str, np.ndarray]] = {}
        self._order: dict[Split, np.ndarray] = {}
        for split, rows in store.rows_in.items():
            # The store has sorted equal training rows side by side. A multiplicative hash moves them apart.
            rows = rows[np.argsort(np.arange(len(rows), dtype=np.uint32) * np.uint32(2654435761))]
            classes = store.classes[rows]
            by_task = {task: rows[classes == ids[task]] if ids else rows for task in self.tasks}
            self._rows[split] = {task: found for task, found in by_task.items() if len(found)}
            shares = [(np.arange(len(found)) + 0.5) / len(found) for found in self._rows[split].values()]
            self._order[split] = np.argsort(np.concatenate([[], *shares]), kind="stable").astype(np.int32)

    def _choose_rewards(self) -> None:
        options, functions = self.options, self._functions
        guessed = "number" if self._store.all_numbers and not self.tasks_are_answers else "exact"
        specs = options.reward or (guessed,)
        self._matchers = [spec for spec in specs if spec in MATCHERS]
        own_names = iter(functions.names)
        names = [
            name
            for spec in specs
            for name in ([spec] if spec in MATCHERS else [next(own_names) for _ in functions.by_spec[spec]])
        ]
        if options.reward_weights and len(options.reward_weights) != len(names):
            raise BadInput(f"reward_weights needs one weight for each of these {len(names)}: {', '.join(names)}.")
        self._weights = dict(zip(names, options.reward_weights or [1.0] * len(names), strict=True))
        self.forfeit_reward = sum(min(0.0, weight) for weight in self._weights.values())
        self._batches = bool(functions.names)
        self.action_format: ActionFormat = Completion() if functions.names else _TAGGED
        if self.tasks_are_answers and (options.classes or names == ["exact"]):
            self.action_format, self._batches = ClassChoice(self.tasks), False
            self.reply_tokens = 16 + max(len(task.encode()) for task in self.tasks)
        else:
            self.reply_tokens = min(max(256 if functions.names else 64, 16 + self._store.longest_answer // 3), 512)
        self.simulates = not functions.names  # A function may give no reward, which `simulate` cannot say.
        first = [self._store[int(index)] for index in self._store.rows_in["train"][:3]]
        functions.fit(first[0], self._columns.names, self._store.cell_types)
        self._writing = self._best_writing(first) if self._columns.has_answers else None
        scripts: dict[str, Script] = {"expert": session_expert} if self._writing else {}
        if self.tasks_are_answers:
            usual = self._written(max(self._rows["train"], key=lambda task: len(self._rows["train"][task])))
            scripts["majority"] = lambda transcript, rng: usual
            scripts["random"] = lambda transcript, rng: self._written(rng.choice(self.tasks))
        self.scripts = scripts

    def _best_writing(self, records: Sequence[Record]) -> str | None:
        """How the expert writes an answer. None if the reward functions pay no way of writing it more than nonsense."""
        if not isinstance(self.action_format, Completion):
            return _WRITINGS[0]
        totals = dict.fromkeys(("zq xv", *_WRITINGS), -np.inf)
        for writing in totals:
            with suppress(CallFailed):
                moves = [(record, Reply(_filled(writing, record.parsed.answers[0]))) for record in records]
                steps = [
                    self._judged(*move, scores)
                    for move, scores in zip(moves, self._functions.score(moves), strict=True)
                ]
                totals[writing] = sum(step.reward for step in steps)
        best = max(totals, key=totals.__getitem__)
        return best if best in _WRITINGS else None

    def _written(self, answer: str) -> str:
        if isinstance(self.action_format, ClassChoice):
            return self.action_format.render(self.action_format.parse(answer))
        if isinstance(self.action_format, Completion):
            return _filled(self._writing or "{}", answer)
        return _filled(_WRITINGS[1], answer)

    def _introduce(self) -> None:
        systems = self._store.systems
        self._shared_system = len(systems) == 1
        own = next(iter(systems)) if self._shared_system else ""
        self.instructions = self.options.instructions or own or self._usual_instructions()
        count, tested = sum(map(len, self._order.values())), len(self._order["test"])
        self.summary = f"{count:,} rows" + (f" in {len(self.tasks)} classes" if self.tasks_are_answers else "")
        caveats = [*self._source.notes, self._store.left_out_summary()]
        if tested < _FEW_TEST_ROWS:
            caveats.append(f"{self.name} has {tested} test rows, which is too few to measure a change. Add rows.")
        if not self.options.reward and self._store.first_non_number and self._store.numbers * 2 > count:
            caveats.append(
                f"Most answers are numbers, but {self._store.first_non_number} is not one such as 1234.5, so replies "
                "are compared as text. Mend it, or set the option reward."
            )
        if untrained := [task for task in self.tasks if task not in self._rows["train"]]:
            caveats.append(f"These classes have no training rows: {', '.join(untrained[:12])}.")
        self.caveats = tuple(filter(None, caveats))

    def _usual_instructions(self) -> str:
        if isinstance(self.action_format, Completion):
            return ""
        wanted = (self._columns.answer or "answer").replace("_", " ").lower()
        names_a_class = isinstance(self.action_format, ClassChoice) and wanted != "answer"
        return f"Give the {wanted} for the text." if names_a_class else "Answer the question."

    def _names_another_class(self, reply: str, answers: Sequence[str]) -> bool:
        """Listing every class must not win. A name that is part of a right one, as in `very good`, is no rival."""
        contains = MATCHERS["contains"]
        return any(contains(reply, name) and not any(contains(one, name) for one in answers) for name in self.tasks)

    def _judged(self, record: Record, reply: Reply, scores: Scores | None) -> Step:
        """`reply` holds the answer alone, or the whole completion where there are reward functions."""
        answer = answer_in(_TAGGED, reply.text) if isinstance(self.action_format, Completion) else reply.text
        right = {name: any(MATCHERS[name](answer, one) for one in record.parsed.answers) for name in self._matchers}
        if right.get("contains") and self.tasks_are_answers:
            right["contains"] = not self._names_another_class(answer, record.parsed.answers)
        rewards = {**right, **dict(zip(self._functions.names, scores.rewards if scores else (), strict=True))}
        parts = {name: self._weights[name] * reward for name, reward in rewards.items() if reward is not None}
        if not parts:
            return Step("Not scored.", done=True, unscored="Every reward function returned None.")
        fixed = all(right.values()) if right else None
        verdict = {True: "Right.", False: "Wrong.", None: "Scored."}[fixed]
        return Step(verdict, sum(parts.values()), True, fixed, parts, scores.measures if scores else {})


def _filled(writing: str, answer: str) -> str:
    """A worked solution is kept, for the warm start to imitate, and its final answer follows in `writing`."""
    final = final_answer(answer)
    if writing == "{}" or final == answer:
        return writing.format(answer)
    working = answer.rpartition("####")[0] if "####" in answer else answer
    return f"{working.strip()}\n{writing.format(final)}".lstrip()


class _RowSession(AdvisingSession):
    def __init__(self, env: TableEnvironment, problem: Problem, record: Record) -> None:
        self._env, self._problem, self.record = env, problem, record
        self.reply: Reply | None = None
        self.scores: Scores | None = None
        system, prompt, _, _ = record.parsed
        text = f"{system}\n\n{prompt}" if system and not env._shared_system else prompt
        self.start = Step(text, fixed=False if env._matchers else None, session=self)

    def step(self, action: Action) -> Step:
        reply = Reply(str(action["answer"]) if isinstance(action, dict) else action)
        if not self._env._functions.names:
            return self._env._judged(self.record, reply, None)
        prepared = self.reply is not None and self.reply.text == reply.text
        reply = self.reply if prepared and self.reply else reply
        scores = self.scores if prepared else None
        return self._env._judged(
            self.record, reply, scores or self._env._functions.score([(self.record, reply)], self._problem)[0]
        )

    def simulate(self, action: Action) -> float:
        return self.step(action).reward

    def advice(self) -> str:
        return self._env._written(self.record.parsed.answers[0])

"""A Reasoning Gym dataset as an environment: one generated question, scored by the library's own checker."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from reasoning_gym import factory

from envs.actions import Action, TaggedText
from envs.core import AdvisingSession, Environment, Problem, Session, Split, Step, Understood, key_of, session_expert
from envs.errors import BadInput, CallFailed, CallTimedOut, InvalidAction, unknown
from envs.user.arguments import typed_arguments
from envs.user.calls import CALL_TIMEOUT, Caller, loading, reward_number
from envs.user.table.store import split_by_hash

_INDICES = 2**20
_SIZE = 5000
_TRIES = 100
_SAMPLE = 8
_EVALUATORS = {"eval", "exec", "parse_expr", "sympify"}
_MATHEMATICS = re.compile(r"[A-Za-z]\d*|a?(sin|cos|tan|cot|sec|csc)h?|exp|log|ln|sqrt|pi|[Aa]bs|erfi?")


def names() -> list[str]:
    """All but `composite`, which mixes the others and is configured with Python objects."""
    return sorted(factory.DATASETS.keys() - {"composite"})


def load(name: str, options: Mapping[str, Any]) -> ReasoningEnvironment:
    known = name.lower().replace("-", "_")
    if known not in names():
        raise unknown("Reasoning Gym dataset", name, names())
    return ReasoningEnvironment(known, options)


class ReasoningEnvironment(Environment):
    """`options` are the fields of the dataset's own configuration."""

    max_turns = 1
    simulates = True
    action_format = TaggedText("answer", "answer", plain=True)

    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        super().__init__()
        self.name = f"reasoning-gym:{name}"
        kind, config = factory.DATASETS[name]
        arguments = typed_arguments(config, options, also={"instructions": "", "call_timeout": CALL_TIMEOUT})
        self.instructions = str(arguments.pop("instructions", "Solve the problem."))
        self._timeout = arguments.pop("call_timeout", CALL_TIMEOUT)
        self.summary = (kind.__doc__ or "").strip().partition("\n")[0]
        with loading(self.name):
            try:
                self._dataset = factory.create_dataset(name, **{"seed": 0, "size": _SIZE, **arguments})
            except AssertionError as invalid:
                raise BadInput(f"Bad environment option. {invalid}.") from None
            self._indices = len(self._dataset)
            with suppress(IndexError):  # Most datasets generate any index. A few prepare `size` entries beforehand.
                if "size" not in arguments and self._dataset[_INDICES - 1]:
                    self._indices = _INDICES
            sample = [self._dataset[index % self._indices] for index in range(_SAMPLE)]
        self._entry = lru_cache(maxsize=1024)(self._find_entry)
        methods = (method for _, method in inspect.getmembers(kind, inspect.isfunction))
        self._evaluates_answers = any(_EVALUATORS.intersection(method.__code__.co_names) for method in methods)
        self.scripts = {"expert": session_expert} if all(entry["answer"] is not None for entry in sample) else {}
        self.reply_tokens = min(max(128, 32 + max(len(str(entry["answer"])) for entry in sample)), 1024)
        if len({entry["question"] for entry in sample}) <= _SAMPLE // 2:
            self.caveats = (f"{self.name} has few different questions, so a test question may also be trained on.",)

    def open(self, problem: Problem) -> Session:
        return _QuestionSession(self, problem)

    def understood(self) -> list[Understood]:
        return [
            Understood("held_out", "By a hash of the question, so that none is in two splits", "stated"),
            Understood("turn_limit", "1 turn", "stated"),
            Understood("return", "The dataset's score_answer, from 0 to 1", "stated"),
            Understood("success", "A score of 1", "stated"),
        ]

    def _find_entry(self, split: Split, seed: int) -> dict[str, Any]:
        """Other seeds alone would not hold a question out, because a small generator repeats its questions."""
        for attempt in range(_TRIES):
            entry = self._dataset[key_of(split, seed, attempt) % self._indices]
            if split_by_hash(entry["question"]) == split:
                break
        return entry


def _may_call_code(answer: str) -> bool:
    """Some checkers pass the answer to `eval`, and it may come from a visitor. Nothing is called without brackets."""
    if "(" not in answer:
        return False
    words = re.findall(r"[^\W\d]\w*", answer)
    return not answer.isascii() or "'" in answer or '"' in answer or not all(map(_MATHEMATICS.fullmatch, words))


class _QuestionSession(AdvisingSession):
    def __init__(self, env: ReasoningEnvironment, problem: Problem) -> None:
        self._env, self._caller = env, Caller(env.name, problem, env._timeout)
        self._entry = self._caller.run("reset", lambda: env._entry(problem.split, problem.seed))
        self.start = Step(self._entry["question"].strip(), fixed=False, session=self)

    def step(self, action: Action) -> Step:
        score = self.simulate(action)
        return Step("Right." if score >= 1 else "Wrong.", score, True, score >= 1)

    def simulate(self, action: Action) -> float:
        if self._env._evaluates_answers and _may_call_code(str(action)):
            raise InvalidAction("That answer could not be read. Write only numbers, variables and usual functions.")
        try:
            return self._score(action)
        except CallTimedOut:
            raise
        except CallFailed:
            # Some checkers raise on an answer that they cannot parse. The agent is at fault if the right one passes.
            self._score(self._entry["answer"])
            raise InvalidAction("That answer could not be read. Follow the format that the question gives.") from None

    def advice(self) -> str:
        return self._env.action_format.render(str(self._entry["answer"]))

    def close(self) -> None:
        self._caller.close()

    def _score(self, answer: Any) -> float:
        return self._caller.run(
            "score_answer", lambda: reward_number(self._env._dataset.score_answer(answer, self._entry))
        )

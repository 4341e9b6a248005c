"""The supervised loop. It runs on the same engine as GRPO, so shared instructions are computed once a batch."""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from envs.core import key_of
from envs.errors import GymdeckError
from envs.tokens import Tokens
from training.arena.budget import Allowance, OutOfTime
from training.policy.window import shared_length
from training.rollout.groups import mean
from training.runs import Stopped, files
from training.warm_start import checkpoint, whitening
from training.warm_start.lessons import Teacher, most_steps
from training.warm_start.student import Student

_DPO_BETA = 0.1
_MAX_BAD_GRADIENTS = 16
_VALIDATE_AT = (0.5, 1.0)
_WORTH_A_CURVE = 10
_MOST_PASSES = 4
"""With no limit in steps, a finite set of examples is gone through at most this many times."""
_SHARE_FOR_REFERENCE = 0.2


class _Gradient(NamedTuple):
    weights: list[Tensor]
    """For each row, the loss's derivative by each chosen token's log-probability."""
    loss: Callable[[list[Tensor]], float]
    """Reads the loss from the rows' log-probabilities."""


_Objective = Callable[[int, list[Tokens], list[float]], _Gradient]


@dataclass
class _Progress:
    first: int
    """The steps that a top fit took before imitation."""
    step: int = 0
    done: float = 0.0
    """How far the phase is, by its steps or by its allowance."""
    loss: float | None = None
    validates: bool = False
    own: dict[str, Any] = field(default_factory=dict)
    """What this rank's engine and teacher remember after that step."""


def supervise(student: Student, teacher: Teacher, allowance: Allowance, saved: dict[str, Any] | None = None) -> None:
    """Trains the whole adapter on the teacher's lessons, until the steps or the allowance run out, or all is solved.

    An interruption leaves a checkpoint, and with that as `saved` the same weights are reached.
    """
    arena, config, engine, run = student.arena, student.arena.config, student.engine, student.writer.path
    at = _Progress(**saved["progress"]) if saved else _Progress(student.step)
    first, is_open = at.first, config.warm_start_steps is None
    steps = most_steps(config) - first
    if is_open and teacher.steps_a_pass:
        steps = min(steps, max(_MOST_PASSES * teacher.steps_a_pass, 2 * _WORTH_A_CURVE))
    objective: _Objective = _imitation
    if student.plan.source == "dpo":
        objective, steps = _preference(student, teacher, steps, allowance)
        allowance = allowance.part("preferences", 1.0)
    update, peak = _Update(student, teacher, objective), config.warm_start_learning_rate or 0.0
    marks = _VALIDATE_AT[student.fitted :] if steps >= _WORTH_A_CURVE else _VALIDATE_AT[-1:]
    if saved:
        student.learner.take_weights(run / files.WARM_START_CHECKPOINT)
        update.restore(saved["update"])
        engine.restore(saved["own"]["engine"])
        teacher.memory.update(saved["own"]["teacher"])
        at.own = saved["own"]
        allowance.reading(at.step)  # This puts the clock back to that step.
    # Episodes that outlast the allowance end the phase, and a resume must end it at the same step.
    last = steps if (cut := arena.budget.decided("imitation was cut at")) is None else cut

    def take_step() -> None:
        step = at.step + 1
        done = min(1.0, max(step / steps, allowance.reading(step) * step / max(1, step - 1)))
        with arena.within(allowance, 1.1):
            at.loss = update(step, at.done, peak * _trapezoid(at.done, done))
        at.step, at.done, at.validates = step, done, any(at.done < mark <= done for mark in marks)
        at.own = {"engine": engine.state(), "teacher": dict(teacher.memory)}

    def record_step() -> None:
        student.stepped(at.loss, at.validates, total=first + round(at.step / at.done))
        if is_open and student.point and student.point.mastered:
            at.done = 1.0

    try:
        if student.step < first + at.step:
            record_step()
        while at.done < 1 and at.step < last:
            try:
                take_step()
            except OutOfTime:
                arena.budget.decide("imitation was cut at", partial(int, at.step))
                break
            record_step()
        if student.trained and student.point is None:
            student.point = student.validator.measure("warm_start", student.step)
    except (Stopped, GymdeckError):
        state = {"progress": vars(at) | {"own": {}}, "own": at.own, "update": update.state(), **student.state()}
        if student.trained:
            checkpoint.save(student.learner, run, first + at.step, state if at.step else None)
        raise
    update.optimiser.zero_grad()


def _trapezoid(before: float, after: float) -> float:
    """The rate rises over the first twentieth of the phase, and falls to nothing over its second half."""
    return min(20 * after, 1.0, 2 * (1 - before))


class _Update:
    def __init__(self, student: Student, teacher: Teacher, objective: _Objective) -> None:
        self._student, self._teacher, self._objective = student, teacher, objective
        self._has_to_whiten = student.plan.whitens
        policy = student.engine.policy
        self.optimiser = torch.optim.AdamW(policy.trainable, betas=(0.9, 0.95), weight_decay=0.0, fused=True)
        self._scaler = torch.amp.GradScaler(policy.device.type, 1024.0, enabled=policy.precision == "fp16")
        self._bad_steps = 0
        self._whitenings: list[whitening.Whitening] = []

    def state(self) -> dict[str, Any]:
        return {
            "optimiser": self.optimiser.state_dict(),
            "scaler": self._scaler.state_dict(),
            "whitenings": list(map(tuple, self._whitenings)),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.optimiser.load_state_dict(state["optimiser"])
        self._scaler.load_state_dict(state["scaler"])
        if state["whitenings"]:
            self._whiten([whitening.Whitening(*parts) for parts in state["whitenings"]])

    def _whiten(self, whitenings: list[whitening.Whitening]) -> None:
        engine = self._student.engine
        self._whitenings, self._has_to_whiten = whitenings, False
        whitening.step_through(self.optimiser, engine.policy, whitenings)
        engine.weights_changed()

    def __call__(self, step: int, progress: float, rate: float) -> float | None:
        """Takes a step, and gives its loss. None where the teacher had nothing."""
        arena, engine = self._student.arena, self._student.engine
        trainable = engine.policy.trainable
        loss = mean(arena.ranks.each(partial(self._backward, step, progress)))
        if loss is None:
            return None
        arena.ranks.average_gradients(trainable)
        self._scaler.unscale_(self.optimiser)
        finite = torch.nn.utils.clip_grad_norm_(trainable, min(1.0, arena.config.max_grad_norm)).isfinite()
        self._bad_steps = 0 if finite else self._bad_steps + 1
        if self._bad_steps >= _MAX_BAD_GRADIENTS:
            raise GymdeckError("The warm start's gradients are not finite. Lower warm_start_learning_rate.")
        self.optimiser.param_groups[0]["lr"] = rate
        if finite:
            self._scaler.step(self.optimiser)
            self._student.trained = True
        self._scaler.update()
        engine.weights_changed()
        return loss

    def _backward(self, step: int, progress: float) -> float | None:
        student, arena, engine = self._student, self._student.arena, self._student.engine
        arena.raise_if_stopped()
        weighted = [(student.render(lesson), lesson.weight) for lesson in self._teacher.lessons(step, progress)]
        if self._has_to_whiten and (taught := [row for row, _ in weighted if row.choices]):
            if student.plan.source in ("expert", "borrow"):  # Its examples are free, and a step may hold too few.
                later = (lesson for ahead in (1, 2, 3) for lesson in self._teacher.lessons(step + ahead, 0.0))
                taught += [row for row in map(student.render, later) if row.choices]
            self._whiten(whitening.measure(engine.policy, taught, arena.raise_if_stopped))
        if most := student.plan.step_tokens:
            weighted = _within_tokens(weighted, most, random.Random(key_of(arena.config.seed, "rows", step)))
        rows = [row for row, _ in weighted]
        gradient = self._objective(step, rows, [weight for _, weight in weighted])
        scale = self._scaler.scale(torch.ones((), device=engine.policy.device)).item()
        scores = engine.backward(rows, [weights * scale for weights in gradient.weights])
        return gradient.loss([score.logprobs for score in scores]) if any(row.choices for row in rows) else None


def _within_tokens(weighted: list[tuple[Tokens, float]], most: float, rng: random.Random) -> list[tuple[Tokens, float]]:
    shared = shared_length([row.ids for row, _ in weighted])
    kept, tokens = [], 0
    for row, weight in rng.sample(weighted, len(weighted)):
        if tokens < most:
            kept.append((row, weight))
        tokens += len(row.ids) - shared
    return kept


def _imitation(step: int, rows: list[Tokens], shares: list[float]) -> _Gradient:
    total = max(1.0, sum(len(row.choices) * share for row, share in zip(rows, shares, strict=True)))
    weights = [torch.full((len(row.choices),), -share / total) for row, share in zip(rows, shares, strict=True)]
    return _Gradient(weights, lambda logprobs: (torch.cat(logprobs) @ torch.cat(weights)).item())


def _preference(student: Student, teacher: Teacher, steps: int, allowance: Allowance) -> tuple[_Objective, int]:
    """DPO, and the steps that it can take. The reference is the model as it is now, so all its scores come first."""
    arena, engine = student.arena, student.engine

    def margins(rows: list[Tokens]) -> Tensor:
        arena.raise_if_stopped()
        totals = torch.tensor([scores.logprobs.sum() for scores in engine.score(rows)])
        return totals[0::2] - totals[1::2]

    reference: list[Tensor] = []
    while len(reference) < steps and (
        not reference or allowance.reading(f"reference {len(reference)}") < _SHARE_FOR_REFERENCE
    ):
        rows = [student.render(lesson) for lesson in teacher.lessons(len(reference) + 1, 0.0)]
        arena.ranks.each(lambda rows=rows: reference.append(margins(rows)))  # type: ignore[misc]

    def objective(step: int, rows: list[Tokens], shares: list[float]) -> _Gradient:
        gains = _DPO_BETA * (margins(rows) - reference[step - 1])
        slopes = (_DPO_BETA * torch.sigmoid(-gains) / max(1, len(gains))).tolist()
        weights = []
        for chosen, rejected, slope in zip(rows[0::2], rows[1::2], slopes, strict=True):
            weights += [torch.full((len(chosen.choices),), -slope), torch.full((len(rejected.choices),), slope)]
        return _Gradient(weights, lambda logprobs: -torch.nn.functional.logsigmoid(gains).mean().item())

    return objective, len(reference)

"""The supervised loop. It runs on the same engine as GRPO, so shared instructions are computed once a batch."""

from __future__ import annotations

import random
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from envs.core import key_of
from envs.errors import GymdeckError
from envs.tokens import Tokens
from training.config.presets import non_default_settings
from training.job.budget import Allowance, OutOfTime
from training.policy.window import shared_length
from training.rollout.groups import mean
from training.runs import Stopped
from training.warm_start import checkpoint, whitening
from training.warm_start.lessons import Teacher
from training.warm_start.student import Student

_DPO_BETA = 0.1
_MAX_BAD_GRADIENTS = 16
_VALIDATE_AT = (0.5, 1.0)
_WORTH_A_CURVE = 10
_MOST_PASSES = 4
"""Under a time limit, a finite set of examples is gone through at most this many times."""
_TOKENS_A_STEP = 3000
"""Under a time limit, a step takes no more than this of long episodes, so that there are enough steps."""
_FEWEST_TOKENS_A_STEP, _ENOUGH_STEPS = 500, 40
"""An expert's examples are free, so a step takes even fewer where the allowance would not hold this many steps."""
_WITH_BACKWARD = 3
"""A token that is trained on costs this many times one that is only read."""
_RATE_AFTER_FIT = 0.2
"""A fitted top layer is sensitive to changes below it, so imitation then takes this share of its rate."""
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


def supervise(
    student: Student, teacher: Teacher, allowance: Allowance, token_seconds: float, saved: dict[str, Any] | None = None
) -> None:
    """Trains the whole adapter on the teacher's lessons, until the steps or the allowance run out, or all is solved.

    An interruption leaves a checkpoint, and with that as `saved` the same weights are reached.
    """
    job, config = student.job, student.job.config
    at = _Progress(**saved["progress"]) if saved else _Progress(student.step)
    first = at.first
    steps = config.warm_start_steps - first
    if config.minutes and teacher.steps_a_pass:
        steps = min(steps, max(_MOST_PASSES * teacher.steps_a_pass, 2 * _WORTH_A_CURVE))
    objective: _Objective = _imitation
    if student.source == "dpo":
        objective, steps = _preference(student, teacher, steps, allowance)
        allowance = allowance.part("preferences", 1.0)
    tokens: float = _TOKENS_A_STEP
    if student.source in ("expert", "borrow") and token_seconds:
        affordable = allowance.seconds / (_ENOUGH_STEPS * _WITH_BACKWARD * token_seconds)
        tokens = min(tokens, max(_FEWEST_TOKENS_A_STEP, affordable))
    whitens = steps >= _WORTH_A_CURVE and _can_whiten(student, allowance, token_seconds)
    update = _Update(student, teacher, objective, tokens, whitens)
    # A timed run's result depends on the machine anyway, and rounding buys it about half as many steps again.
    rounds = config.minutes and job.writer.run.asked.precision == "auto" and _is_short_on_a_cpu(student)
    peak = config.warm_start_learning_rate * (_RATE_AFTER_FIT if student.fitted else 1.0)
    marks = _VALIDATE_AT[student.fitted :] if steps >= _WORTH_A_CURVE else _VALIDATE_AT[-1:]
    if saved:
        checkpoint.take_weights(job)
        update.restore(saved["update"])
        job.engine.restore(saved["own"]["engine"])
        teacher.memory.update(saved["own"]["teacher"])
        at.own = saved["own"]
        allowance.reading(at.step)  # This puts the clock back to that step.
    # Episodes that outlast the allowance end the phase, and a resume must end it at the same step.
    last = job.budget.decide("imitation was cut at", int) if job.budget.has_decided("imitation was cut at") else steps

    def take_step() -> None:
        step = at.step + 1
        done = min(1.0, max(step / steps, allowance.reading(step) * step / max(1, step - 1)))
        with job.within(allowance, 1.2), job.engine.rounding() if rounds else nullcontext():
            at.loss = update(step, at.done, peak * rate_share(at.done, done))
        at.step, at.done, at.validates = step, done, any(at.done < mark <= done for mark in marks)
        at.own = {"engine": job.engine.state(), "teacher": dict(teacher.memory)}

    def record_step() -> None:
        student.stepped(at.loss, at.validates, total=first + round(at.step / at.done))
        if config.minutes and student.point and student.point.mastered:
            at.done = 1.0

    try:
        if student.step < first + at.step:
            record_step()
        while at.done < 1 and at.step < last:
            try:
                take_step()
            except OutOfTime:
                job.budget.decide("imitation was cut at", partial(int, at.step))
                break
            record_step()
        if student.trained and student.point is None:
            student.point = student.validator.measure("warm_start", student.step)
    except (Stopped, GymdeckError):
        state = {"progress": vars(at) | {"own": {}}, "own": at.own, "update": update.state(), **student.state()}
        if student.trained:
            checkpoint.save(job, first + at.step, state if at.step else None)
        raise
    update.optimiser.zero_grad()


def _is_short_on_a_cpu(student: Student) -> bool:
    """Whitening and rounding were measured on such imitation alone."""
    job, policy = student.job, student.job.engine.policy
    is_measured = job.config.preset == "quick" and job.ranks.count == 1 and policy.device.type == "cpu"
    has_plain_start = student.source != "dpo" and not student.fitted and not job.config.full_finetune
    return is_measured and policy.precision == "float32" and has_plain_start


def _can_whiten(student: Student, allowance: Allowance, token_seconds: float) -> bool:
    is_affordable = allowance.share_of(2 * whitening.TOKENS * token_seconds, 0) < 0.15
    has_own_rate = "warm_start_learning_rate" in non_default_settings(student.job.writer.run.asked)
    return _is_short_on_a_cpu(student) and is_affordable and not has_own_rate


def rate_share(before: float, after: float) -> float:
    """The rate rises over the first twentieth of the phase, and falls to nothing over its second half."""
    return min(20 * after, 1.0, 2 * (1 - before))


class _Update:
    def __init__(self, student: Student, teacher: Teacher, objective: _Objective, tokens: float, whitens: bool) -> None:
        self._student, self._teacher, self._objective, self._tokens = student, teacher, objective, tokens
        self._has_to_whiten = whitens
        policy = student.job.engine.policy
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
        engine = self._student.job.engine
        self._whitenings, self._has_to_whiten = whitenings, False
        whitening.step_through(self.optimiser, engine.policy, whitenings)
        engine.weights_changed()

    def __call__(self, step: int, progress: float, rate: float) -> float | None:
        """Takes a step, and gives its loss. None where the teacher had nothing."""
        job = self._student.job
        trainable = job.engine.policy.trainable
        loss = mean(job.ranks.each(partial(self._backward, step, progress)))
        if loss is None:
            return None
        job.ranks.average_gradients(trainable)
        self._scaler.unscale_(self.optimiser)
        finite = torch.nn.utils.clip_grad_norm_(trainable, job.config.max_grad_norm or 1.0).isfinite()
        self._bad_steps = 0 if finite else self._bad_steps + 1
        if self._bad_steps >= _MAX_BAD_GRADIENTS:
            raise GymdeckError("The warm start's gradients are not finite. Lower warm_start_learning_rate.")
        self.optimiser.param_groups[0]["lr"] = rate
        if finite:
            self._scaler.step(self.optimiser)
            self._student.trained = True
        self._scaler.update()
        job.engine.weights_changed()
        return loss

    def _backward(self, step: int, progress: float) -> float | None:
        student, job = self._student, self._student.job
        job.writer.raise_if_stopped()
        weighted = [(student.render(lesson), lesson.weight) for lesson in self._teacher.lessons(step, progress)]
        if self._has_to_whiten and (taught := [row for row, _ in weighted if row.choices]):
            self._whiten(whitening.measure(job.engine.policy, taught, job.writer.raise_if_stopped))
        if job.config.minutes and student.source != "dpo":
            weighted = _within_tokens(weighted, self._tokens, random.Random(key_of(job.config.seed, "rows", step)))
        rows = [row for row, _ in weighted]
        gradient = self._objective(step, rows, [weight for _, weight in weighted])
        scale = self._scaler.scale(torch.ones((), device=job.engine.policy.device)).item()
        scores = job.engine.backward(rows, [weights * scale for weights in gradient.weights])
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
    job = student.job

    def margins(rows: list[Tokens]) -> Tensor:
        job.writer.raise_if_stopped()
        totals = torch.tensor([scores.logprobs.sum() for scores in job.engine.score(rows)])
        return totals[0::2] - totals[1::2]

    reference: list[Tensor] = []
    while len(reference) < steps and (
        not reference or allowance.reading(f"reference {len(reference)}") < _SHARE_FOR_REFERENCE
    ):
        rows = [student.render(lesson) for lesson in teacher.lessons(len(reference) + 1, 0.0)]
        job.ranks.each(lambda rows=rows: reference.append(margins(rows)))  # type: ignore[misc]

    def objective(step: int, rows: list[Tokens], shares: list[float]) -> _Gradient:
        gains = _DPO_BETA * (margins(rows) - reference[step - 1])
        slopes = (_DPO_BETA * torch.sigmoid(-gains) / max(1, len(gains))).tolist()
        weights = []
        for chosen, rejected, slope in zip(rows[0::2], rows[1::2], slopes, strict=True):
            weights += [torch.full((len(chosen.choices),), -slope), torch.full((len(rejected.choices),), slope)]
        return _Gradient(weights, lambda logprobs: -torch.nn.functional.logsigmoid(gains).mean().item())

    return objective, len(reference)

"""The supervised loop. It runs on the same engine as GRPO, so shared instructions are computed once a batch."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from envs.errors import GymdeckError
from envs.tokens import Tokens
from training.config import warm_start_seconds
from training.job import Job
from training.rollout.groups import mean
from training.rollout.problems import evaluation_problems
from training.runs.records import WarmStartRow
from training.warm_start.sources import Source

_log = logging.getLogger(__name__)

_DPO_BETA = 0.1
_VALIDATION_PROBLEMS = 24
_MAX_BAD_GRADIENTS = 16

_Objective = Callable[[int, list[Tokens]], tuple[list[Tensor], Callable[[list[Tensor]], float]]]
"""For a step's rows: each token's weight, and how to read the loss from their log-probabilities."""


def supervise(job: Job, name: str, source: Source) -> bool:
    """Train on `source`, and say whether it had anything to train on."""
    config, engine, writer = job.config, job.engine, job.writer
    policy, steps = engine.policy, config.warm_start_steps
    optimiser = torch.optim.AdamW(policy.trainable, betas=(0.9, 0.95), weight_decay=0.0, fused=True)
    scaler = torch.amp.GradScaler(policy.device.type, 1024.0, enabled=policy.precision == "fp16")
    objective = _preference(job, source) if name == "dpo" else _imitation
    # An expert's examples only get better with the decaying rate. Explored ones and pairs can lead astray.
    checks = [0.5, 0.75, 1.0] if name in ("explore", "dpo") and steps >= 16 else []
    best: tuple[float, list[Tensor]] | None = None
    trained, bad, done = False, 0, 0.0
    began = time.perf_counter()

    for step in range(1, steps + 1):
        started = time.perf_counter()
        # How far the phase is, by its steps or by the clock, before this step and after it.
        on_clock = job.ranks.first(lambda: (time.perf_counter() - began) / warm_start_seconds(config))
        before, done = done, min(1.0, max(step / steps, on_clock * step / max(1, step - 1)))
        row = WarmStartRow(step=step, source=name, seconds=0.0)
        losses = job.ranks.each(partial(_gradient, job, source, objective, scaler, step))
        if mean(losses) is not None:
            job.ranks.average_gradients(policy.trainable)
            scaler.unscale_(optimiser)
            bad = 0 if torch.nn.utils.clip_grad_norm_(policy.trainable, config.max_grad_norm).isfinite() else bad + 1
            if bad >= _MAX_BAD_GRADIENTS:
                raise GymdeckError("The warm start's gradients are not finite. Lower warm_start_learning_rate.")
            optimiser.param_groups[0]["lr"] = config.warm_start_learning_rate * rate_share(before, done)
            if not bad:
                scaler.step(optimiser)
                trained = True
            scaler.update()
            engine.weights_changed()
            row.loss = mean(losses)
        if trained and any(before < at <= done for at in checks):
            row.validation_reward, row.validation_fix_rate = _validate(job)
            if row.validation_reward is not None and (best is None or row.validation_reward >= best[0]):
                best = row.validation_reward, [at.detach().to("cpu", copy=True) for at in policy.trainable]
        row.seconds = time.perf_counter() - started
        writer.add_warm_start(row)
        writer.progress(step)
        _log.info("Warm start step %d: %s", step, "no examples" if row.loss is None else f"loss {row.loss:.3f}")
        if done == 1:
            break

    optimiser.zero_grad()
    if best:
        with torch.no_grad():
            for parameter, value in zip(policy.trainable, best[1], strict=True):
                parameter.copy_(value)
        engine.weights_changed()
    return trained


def rate_share(before: float, after: float) -> float:
    """Up over the first twentieth of the phase, level, then down to nothing over the second half."""
    return min(20 * after, 1.0, 2 * (1 - before))


def _gradient(job: Job, source: Source, objective: _Objective, scaler: torch.amp.GradScaler, step: int) -> float | None:
    job.writer.raise_if_stopped()
    rows = source(step)
    weights, loss = objective(step, rows)
    scale = scaler.scale(torch.ones((), device=job.engine.policy.device)).item()
    scores = job.engine.backward(rows, [weight * scale for weight in weights])
    return loss([at.logprobs for at in scores]) if any(row.choices for row in rows) else None


def _imitation(step: int, rows: list[Tokens]) -> tuple[list[Tensor], Callable[[list[Tensor]], float]]:
    count = max(1, sum(len(row.choices) for row in rows))
    weights = [torch.full((len(row.choices),), -1 / count) for row in rows]
    return weights, lambda logprobs: -torch.cat(logprobs).mean().item()


def _preference(job: Job, source: Source) -> _Objective:
    """DPO. The reference is the model as it is now, so its scores are all taken before the first step."""

    def margins(rows: list[Tokens]) -> Tensor:
        job.writer.raise_if_stopped()
        totals = torch.tensor([scores.logprobs.sum() for scores in job.engine.score(rows)])
        return totals[0::2] - totals[1::2]

    steps = range(1, job.config.warm_start_steps + 1)
    reference: dict[int, Tensor] = {}
    job.ranks.each(lambda: reference.update((step, margins(source(step))) for step in steps))

    def objective(step: int, rows: list[Tokens]) -> tuple[list[Tensor], Callable[[list[Tensor]], float]]:
        gains = _DPO_BETA * (margins(rows) - reference[step])
        pulls = (_DPO_BETA * torch.sigmoid(-gains) / max(1, len(gains))).tolist()
        weights = [torch.full((len(row.choices),), pulls[at // 2] * (-1, 1)[at % 2]) for at, row in enumerate(rows)]
        return weights, lambda logprobs: -torch.nn.functional.logsigmoid(gains).mean().item()

    return objective


def _validate(job: Job) -> tuple[float | None, float | None]:
    config = job.config
    entries = evaluation_problems(job.env, "validation", config.levels, config.task, _VALIDATION_PROBLEMS, config.seed)
    episodes = job.play_shared(job.agent(), entries)
    return mean(episode.reward for episode in episodes), mean(episode.fixed for episode in episodes)

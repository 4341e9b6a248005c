"""The warm-start phase: find a teacher, fit the top of the model where that helps, and then imitate."""

from __future__ import annotations

from pathlib import Path

from envs.errors import BadInput, GymdeckError
from training.config.presets import non_default_settings
from training.job import Job
from training.job.budget import Allowance
from training.job.survey import Survey
from training.job.trial import SIZE, trial
from training.job.validation import Point, Validator
from training.runs import Stopped
from training.runs.weights import weights_of
from training.warm_start import checkpoint, sources
from training.warm_start.choosing import choose
from training.warm_start.endpoint_teacher import endpoint_teacher
from training.warm_start.lessons import Teacher
from training.warm_start.search.teacher import can_search, search_teacher
from training.warm_start.student import Student
from training.warm_start.supervise import supervise
from training.warm_start.top_fit import can_fit_top, fit_top

WORTH_A_TRIAL = 10
"""Steps. A shorter phase is over before a trial of the model, or a fit of its top, would be."""
_LEAST_EXPLORED = 60
"""Episodes. Exploring tries a dozen things on each problem, so with fewer it finds nothing worth imitating."""
_CHEAP_EXPLORING = 20_000
_SHARE_TO_EXPLORE = 0.4
"""Of the warm start's allowance. Exploring is a weak teacher, and is there only to give GRPO something to compare."""
_LONG_GROUP = 600
"""Tokens. Where a group holds more, minutes on a CPU give GRPO too few updates, and a search teaches more."""
_REASONS = {
    "expert": "imitates the environment's own expert",
    "borrow": "borrows the expert of a built-in that takes the same kind of action",
    "search": "imitates a search with no model, because GRPO alone would get too little to compare",
    "explore": "imitates the best of many tries at each problem, because GRPO alone would get too little to compare. A "
    "teacher (warm_start_from MODEL@BASE_URL) usually does better",
    "teacher": "imitates the best episodes of the endpoint that warm_start_from names",
    "adapter": "takes the weights that warm_start_from names",
    "sft": "imitates the replies in the file that warm_start_from names",
    "dpo": "learns from the preferences in the file that warm_start_from names",
}


def warm_start(job: Job, found: Survey, validator: Validator, allowance: Allowance, start: Point | None) -> int | None:
    """The steps that are in the weights it ends on, or None if it left them alone. `start` is their point now."""
    config, writer = job.config, job.writer
    source, origin = choose(job.env, config, writer.path)
    has_no_teacher = source == "auto"
    if has_no_teacher:
        source = "search" if can_search(job, found) else "explore"
    elif source == "search" and not can_search(job, found):
        raise BadInput(
            "The search needs actions that can be listed, and one turn or a history of 0. Set history to 0 if each "
            "observation shows the whole state, or set warm_start to explore."
        )
    saved = checkpoint.load(job)
    writer.rewind("warm_start", saved["step"] if saved else 0)
    total = None if source == "adapter" or allowance.limited else config.warm_start_steps
    writer.begin("warm_start", total, saved["step"] if saved else 0)
    if not saved:
        validator.start_from(start)
    if has_no_teacher and _grpo_can_teach(job, found, validator, source):
        writer.notice("warm_start", "There is no warm start: GRPO has episodes to compare, and gets all the time.")
        return None
    if reason := _why_skipped(job, found, source, allowance, start):
        writer.notice("warm_start_skipped", reason)
        return None
    job.engine.restore(None)
    if config.warm_start == "auto":
        writer.notice("warm_start", f"The warm start {_REASONS[source]}.")
    if source == "adapter":
        job.take_weights(weights_of(Path(str(origin))))
        writer.rewind_validation("warm_start", -1)
        validator.start_from(validator.measure("warm_start", 0))
        return 0
    if has_no_teacher and source == "explore" and config.steps:
        allowance = allowance.part("exploring", _SHARE_TO_EXPLORE)
    # Explored examples and pairs can lead astray, so they are watched even in a run with no evaluation.
    validator = validator.insisting() if source in ("explore", "dpo") and config.warm_start_steps >= 16 else validator
    if config.thinking and source not in ("sft", "dpo"):
        advice = "To keep its thinking, set warm_start_steps to 0, or give a file of replies that think."
        writer.notice(
            "no_thoughts", f"The warm start's examples hold no thoughts, so the model learns to skip them. {advice}"
        )
    student = Student(job, source, validator)
    if saved:
        student.restore(saved)
    teacher = _teacher(job, found, source, str(origin), allowance)
    if not saved and source != "dpo" and config.warm_start_steps >= WORTH_A_TRIAL and can_fit_top(job):
        try:
            fit_top(student, teacher, allowance)
        except (Stopped, GymdeckError):
            if student.trained:
                checkpoint.save(job, max(1, student.step), None)
            raise
    if not student.finished:
        supervise(student, teacher, allowance.part("imitation", 1.0), found.token_seconds, saved)
    kept = validator.settle(student.point)
    steps = kept.step if kept else student.step
    return steps if student.trained and steps else None


def _grpo_can_teach(job: Job, found: Survey, validator: Validator, source: str) -> bool:
    config = job.config
    if not config.steps or "warm_start_steps" in non_default_settings(job.writer.run.asked):
        return False
    tried = trial(job, found, "the start", validator.seconds_an_episode())
    is_slow = source == "search" and config.preset == "quick" and tried.tokens(SIZE) > _LONG_GROUP
    return tried.has_signal and not is_slow


def _why_skipped(job: Job, found: Survey, source: str, allowance: Allowance, start: Point | None) -> str | None:
    config = job.config
    if source == "explore" and allowance.share_of(found.seconds, found.requests) * _LEAST_EXPLORED > 1:
        return (
            "There is no warm start: episodes are too costly to explore within the budget. Raise minutes, or name a "
            "teacher or a data file in warm_start_from."
        )
    is_ours = config.warm_start == "auto" and not config.warm_start_from and config.warm_start_steps >= WORTH_A_TRIAL
    if is_ours and start and start.mastered:
        return "The model already solves the validation problems, so it needs no warm start."
    return None


def _teacher(job: Job, found: Survey, source: str, origin: str, allowance: Allowance) -> Teacher:
    match source:
        case "expert":
            return sources.expert_teacher(job, found.one_turn)
        case "borrow":
            return sources.borrowed_teacher(job, origin)
        case "search":
            return search_teacher(job, found, allowance)
        case "teacher":
            return endpoint_teacher(job, found, origin, allowance)
        case "explore":
            cheap = 0 < allowance.share_of(found.seconds, found.requests) < 1 / _CHEAP_EXPLORING
            return sources.exploring_teacher(job, cheap)
    return sources.file_teacher(job, source, Path(origin))

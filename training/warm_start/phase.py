"""The warm-start phase: find a teacher, fit the top of the model where the plan says so, and then imitate."""

from __future__ import annotations

from contextlib import nullcontext
from pathlib import Path
from typing import Any

from envs.errors import GymdeckError
from training.arena import Learner
from training.arena.budget import Allowance
from training.config.resolve import changed
from training.evaluation.testing import Examiner
from training.evaluation.validation import Validator
from training.plan import shares
from training.plan.making import taught_after
from training.plan.record import TAUGHT, Plan, WarmStart
from training.report.model import WARM
from training.runs import RunWriter, Stopped
from training.runs.shared import BEFORE_GRPO, SharedWork
from training.runs.weights import weights_of
from training.warm_start import checkpoint, sources
from training.warm_start.choosing import choose
from training.warm_start.endpoint_teacher import endpoint_teacher
from training.warm_start.lessons import Teacher, most_steps
from training.warm_start.search.teacher import search_teacher
from training.warm_start.student import Student
from training.warm_start.supervise import supervise
from training.warm_start.top_fit import fit_top

FOLDER = "warm_start"
_WORTH_WATCHING = 16
"""Steps. Explored examples and pairs can lead astray, so from here they are validated even with no evaluation."""


def teach(learner: Learner, validator: Validator, examiner: Examiner, plan: Plan, writer: RunWriter) -> None:
    """Warm-starts the model, saves it if its weights changed, and tests it. A resume goes on from where it was."""
    assert plan.warm_start
    ranks, config, folder = learner.arena.ranks, learner.arena.config, writer.path / FOLDER
    if ranks.first(folder.is_dir):
        writer.begin("warm_start")
    else:
        steps, done = _train_once(learner, validator, examiner, plan, writer)
        taught = learner.arena.budget.decide(TAUGHT, lambda: taught_after(plan.measured.taught, done))
        if config.reinforces:
            writer.update_config(changed(config, plan.grpo_after[taught]))
        writer.ended_on(steps, 0)
        if done:
            # An earlier attempt's episodes are dropped, since a server may have led it to other weights.
            writer.rewind(WARM)
            learner.save(folder)
    checkpoint.remove(ranks, writer.path)
    if config.evaluates and ranks.first(folder.is_dir):
        examiner.warm_started_model(folder)
        examiner.write_report()


def _train_once(
    learner: Learner, validator: Validator, examiner: Examiner, plan: Plan, writer: RunWriter
) -> tuple[int, WarmStart | None]:
    """`_train`, which a sweep's runs share if they have one seed and differ only in GRPO."""

    def train() -> list[Any]:
        steps, done = _train(learner, validator, examiner, plan, writer)
        return [steps, done and done.model_dump(), validator.pace]

    work = SharedWork(
        "the warm start",
        BEFORE_GRPO,
        [plan.model_dump(mode="json", include={"warm_start"}), plan.ends["warm_start"]],
        leaves=["best", "search.json", "teacher.json"],
        keep=lambda folder: learner.save(folder / FOLDER),
        take=lambda folder: learner.take_weights(folder / FOLDER),
    )
    writer.begin("warm_start")
    steps, done, validator.pace = work.once(writer, learner.arena.budget, train)
    return steps, WarmStart.model_validate(done) if done else None


def _train(
    learner: Learner, validator: Validator, examiner: Examiner, plan: Plan, writer: RunWriter
) -> tuple[int, WarmStart | None]:
    """The steps that are in the weights it ends on, and how those were taught. None if it left the weights alone."""
    assert plan.warm_start
    arena, config, how = learner.arena, learner.arena.config, plan.warm_start
    # Its last validation point and its test come after its steps.
    its_tests = shares.VALIDATION_POINT * config.evaluates + plan.test_shares["earlier"]
    allowance = arena.budget.until("warm start", plan.ends["warm_start"] - its_tests)
    origin, saved = str(choose(arena.env, config, writer.path)[1]), checkpoint.load(arena.ranks, writer.path)
    step, start = saved["step"] if saved else 0, validator.first_point
    writer.rewind("warm_start", step)
    writer.begin("warm_start", None if how.source == "adapter" or allowance.limited else config.warm_start_steps, step)
    if not saved:
        validator.start_from(start)
    learner.engine.restore(None)
    if how.source == "adapter":
        learner.take_weights(weights_of(Path(origin)))
        writer.rewind_validation("warm_start", -1)
        validator.start_from(validator.measure("warm_start", 0))
        return 0, how
    if (
        start
        and start.mastered
        and not any(map(config.was_given, ("warm_start", "warm_start_from", "warm_start_steps")))
    ):
        writer.withdraw_notice("warm_start")
        writer.notice(
            "warm_start_skipped", "The model already solves the validation problems, so it needs no warm start."
        )
        return 0, None
    is_watched = how.source in ("explore", "dpo") and most_steps(config) >= _WORTH_WATCHING
    student = Student(learner, how, validator.insisting() if is_watched else validator, writer)
    if saved:
        student.restore(saved)
    teacher = _teacher(student, examiner, plan, origin, allowance)
    if how.top_fit and not saved:
        try:
            fit_top(student, teacher, allowance)
        except (Stopped, GymdeckError):
            if student.trained:
                checkpoint.save(learner, writer.path, max(1, student.step), None)
            raise
    if not student.finished:
        with learner.engine.rounding() if how.rounds else nullcontext():
            supervise(student, teacher, allowance.part("imitation", 1.0), saved)
    kept = student.validator.settle(student.point)
    steps = (kept.step if kept else student.step) * student.trained
    return steps, how.model_copy(update={"top_fit": student.fitted}) if steps else None


def _teacher(student: Student, examiner: Examiner, plan: Plan, origin: str, allowance: Allowance) -> Teacher:
    learner, how, run = student.learner, student.plan, student.writer.path
    match how.source:
        case "expert":
            return sources.expert_teacher(learner, plan.measured.one_turn, how.branches)
        case "borrow":
            return sources.borrowed_teacher(learner.arena, origin)
        case "search":
            return search_teacher(learner.arena, examiner, run, plan.measured, allowance)
        case "teacher":
            return endpoint_teacher(learner.arena, examiner, run, origin, allowance)
        case "explore":
            return sources.exploring_teacher(learner, how.cheap_episodes)
    return sources.file_teacher(learner, how.source, Path(origin))

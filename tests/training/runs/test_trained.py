import shutil

import pytest

from tests.training.report.made_up import save_adapter, whole_run
from training.runs.records import StepRow


def ended_on(writer):
    found = writer.run.ended_on
    return found and (found.warm_start_steps, found.grpo_steps)


def test_the_record_names_the_final_weights_once_they_are_saved(tmp_path):
    writer = whole_run(tmp_path, problems=1)
    assert ended_on(writer) is None
    save_adapter(writer.path / "adapter")
    assert ended_on(writer) == (20, 40)
    writer.ended_on(12, 4)
    assert ended_on(writer) == (12, 4)


@pytest.mark.parametrize(
    ("kept", "latest", "steps"),
    [
        ("GRPO step 4", "GRPO step 40", (20, 4)),
        ("warm-start step 20", "GRPO step 40", (20, 0)),
        ("the start", "GRPO step 40", (0, 0)),
        ("warm-start step 8", "warm-start step 20", (8, 40)),
        ("the start", "warm-start step 20", (0, 40)),
    ],
)
def test_a_run_with_no_record_is_read_from_its_notice(tmp_path, kept, latest, steps):
    writer = whole_run(tmp_path, problems=1)
    save_adapter(writer.path / "adapter")
    notice = f"The weights of {kept} were kept: their validation reward was 0.67, against 0.1 at {latest}."
    writer.notice("kept_best", notice)
    assert ended_on(writer) == steps


def test_weights_that_did_not_change_hold_no_steps_whatever_is_recorded(tmp_path):
    writer = whole_run(tmp_path, problems=1)
    writer.ended_on(20, 40)
    save_adapter(writer.path / "adapter", 0.0)
    assert ended_on(writer) == (0, 0)
    save_adapter(writer.path / "adapter", 0.5)
    assert ended_on(writer) == (20, 40)
    shutil.copytree(save_adapter(writer.path / "adapter", 0.25), writer.path / "inputs/from_run/first")
    assert ended_on(writer) == (0, 0)


def test_grpo_steps_with_no_gradient_are_not_in_the_weights(tmp_path):
    writer = whole_run(tmp_path, problems=1, steps=0)
    writer.add_step(StepRow(step=1, seconds=1, grad_norm=0))
    writer.add_step(StepRow(step=2, seconds=1, skipped=True))
    save_adapter(writer.path / "adapter")
    assert ended_on(writer) == (20, 0)

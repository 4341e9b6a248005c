"""The doctor's failures. tests/test_notebook.py runs it whole, offline and without the dashboard's libraries."""

import json

import pytest
import torch

from envs.errors import GymdeckError
from gymdeck.cli import main
from training import doctor
from training.doctor import checks, examination, random_model
from training.machine import devices
from training.policy.tree.head import Head
from training.runs import files


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return random_model.build(tmp_path_factory.mktemp("random"), "small", torch.device("cpu"))


def wrong_states(states):
    return states.roll(1, 0)


def wrong_gradients(states):
    return states.detach() + 0.5 * (states - states.detach())


@pytest.mark.parametrize(
    ("damage", "cause"), [(wrong_states, "log-probabilities differ"), (wrong_gradients, "differ from the plain ones")]
)
def test_a_broken_tree_fails_with_the_cause(model, tmp_path, monkeypatch, damage, cause):
    logits = Head.logits
    monkeypatch.setattr(Head, "logits", lambda head, states, tokens: logits(head, damage(states), tokens))
    engine = checks.EngineChecks(checks.make_config({"model": model}), must_use_tree=True)
    engine.load()
    assert not checks._attempt(tmp_path, "gradients", engine.gradients)
    found = json.loads((tmp_path / examination.PROGRESS).read_text().splitlines()[-1])
    assert found["ok"] is False and cause in found["detail"] and "--engine plain" in found["detail"]


@pytest.fixture
def child(tmp_path, monkeypatch):
    """Runs a script in place of the checks, which is given the progress file's path."""

    def replace(script):
        python = tmp_path / "python"
        python.write_text(f'#!/bin/sh\nprogress="$4/{examination.PROGRESS}"\n{script}\n')
        python.chmod(0o755)
        monkeypatch.setattr(examination.sys, "executable", str(python))

    return replace


def test_a_crash_is_laid_to_the_check_that_was_under_way(child, capsys):
    begun = files.to_json({"name": "memory", "ok": None, "detail": ""}).decode().strip()
    child(f"echo '{begun}' >\"$progress\"; echo 'Illegal instruction' >&2; exit 132")
    assert main(["doctor", "--json"]) == 1
    found = json.loads(capsys.readouterr().out)
    assert found["ok"] is False and [check["ok"] for check in found["checks"]] == [True, True, True, False]
    assert found["checks"][-1]["name"] == "memory" and "Illegal instruction" in found["checks"][-1]["detail"]


def test_a_check_that_hangs_can_be_cancelled_and_has_a_time_limit(child, monkeypatch):
    child("exec sleep 60")
    with pytest.raises(GymdeckError, match="cancelled"):
        doctor.examine(cancelled=lambda: True)
    monkeypatch.setattr(examination, "_SMALL_SECONDS", 0)
    assert "had not finished" in doctor.examine().checks[-1].detail


def test_an_unusable_gpu_fails_and_bad_flags_are_bad_input(monkeypatch, capsys):
    monkeypatch.setattr(devices, "gpus", lambda: (devices.Gpu("T4", 1, 1),))
    monkeypatch.setattr(devices, "torch_build", lambda: devices.TorchBuild("2.13.0+cpu"))
    assert main(["doctor"]) == 1
    assert "FAILED driver      This machine has a GPU (T4) that torch cannot use" in capsys.readouterr().out
    assert [main(["doctor", *flags]) for flags in (["--device", "tpu"], ["--model", "a/b", "--full-size"])] == [2, 2]

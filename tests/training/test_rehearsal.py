import shutil
from types import SimpleNamespace

import pytest
import torch
from trl import GRPOConfig

from envs.errors import BadInput, GymdeckError
from tests.training.workers.helpers import writer_at
from training import rehearsal
from training.config import RunConfig
from training.machine import devices
from training.policy import loading
from training.policy.engine import Engine
from training.workers.ranks import Ranks


@pytest.fixture
def job(tiny_model, tmp_path):
    def make(**settings):
        writer = writer_at(tmp_path / "run", model=tiny_model, **settings)
        engine = Engine(loading.for_training(loading.load(tiny_model), writer.config), budget=64)
        return SimpleNamespace(writer=writer, config=writer.config, engine=engine, ranks=Ranks())

    return make


def test_a_gpu_that_only_torch_finds_unusable_is_refused(monkeypatch):
    def no_kernel(*size, device):
        raise RuntimeError("CUDA error: no kernel image is available")

    monkeypatch.setattr(devices, "resolve", lambda device: "cuda")
    monkeypatch.setattr(torch, "ones", no_kernel)
    with pytest.raises(BadInput, match=r"no kernel image.*--device cpu"):
        rehearsal.require_device(RunConfig())


def test_what_would_fail_after_the_warm_start_fails_before_it(job, monkeypatch):
    job = job(pause_space=True)
    monkeypatch.delenv("SPACE_ID", raising=False)
    rehearsal.rehearse(job)
    assert "not a Space" in job.writer.run.notices["pause"]
    monkeypatch.setattr(GRPOConfig, "n_gpu", 2)
    with pytest.raises(BadInput, match="sees 2 GPUs"):
        rehearsal.rehearse(job)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100_000))
    with pytest.raises(GymdeckError, match="keep_checkpoints"):
        rehearsal.rehearse(job)


def test_a_trial_update_leaves_no_trace_and_finds_an_overflow(job):
    engine = job().engine
    before = [parameter.clone() for parameter in engine.policy.trainable]
    rehearsal.full_update(engine)
    assert all(now.grad is None and now.equal(old) for now, old in zip(engine.policy.trainable, before, strict=True))
    engine.policy.trainable[1].data.fill_(torch.inf)
    engine.weights_changed()
    with pytest.raises(BadInput, match="not finite"):
        rehearsal.full_update(engine)

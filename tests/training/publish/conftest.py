import shutil

import pytest

from tests.training.publish.hub import TOKEN, ModelHub
from tests.training.report.made_up import whole_run
from training.config import RunConfig
from training.runs import RunWriter


@pytest.fixture
def hub(monkeypatch):
    with ModelHub() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setenv("HF_HUB_DISABLE_XET", "1")
        yield server
        server.released.set()


@pytest.fixture(scope="session")
def _finished(tmp_path_factory, tiny_model):
    import torch

    from training.policy import loading

    path = tmp_path_factory.mktemp("finished") / "run"
    writer = whole_run(path, problems=16, steps=6, env="https://tunnel.example.test", model=tiny_model)
    policy = loading.for_training(loading.load(tiny_model), RunConfig())
    for parameter in policy.trainable:
        torch.nn.init.normal_(parameter, std=0.1)
    policy.save(path / "adapter")
    writer.notice("slow", "https://tunnel.example.test is slow.")
    writer.end("finished")
    return path


@pytest.fixture
def finished(_finished, tmp_path):
    """The writer of a finished run on a server, with invented scores and a real adapter for the tiny model."""
    return RunWriter(shutil.copytree(_finished, tmp_path / "run"))


@pytest.fixture
def no_charts(monkeypatch):
    """Drawing takes most of a push's time."""
    monkeypatch.setattr("training.report.plots.draw", lambda *what: {})


@pytest.fixture
def offline_wandb(monkeypatch, tmp_path):
    import wandb

    for name in ("WANDB_API_KEY", "WANDB_DIR", "WANDB_PROJECT"):
        monkeypatch.delenv(name, raising=False)
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR", "NETRC"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("WANDB_MODE", "offline")
    yield
    wandb.teardown()

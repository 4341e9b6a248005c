import shutil

import gradio.oauth
import pytest

from tests.dashboard import driving, samples
from tests.dashboard.openid import SignInHub
from tests.training.publish.hub import TOKEN, ModelHub
from tests.training.workers import stand_in
from training.runs import list_runs
from training.workers import launch
from training.workers.control import stop


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    """A runs folder whose workers do not outlive the test."""
    for name in ("GYMDECK_STORAGE", "GYMDECK_AUTOSTART", "GYMDECK_ENVS", "GYMDECK_PASSWORD", "SPACE_ID", "HF_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    yield tmp_path / "runs"
    for run in list_runs(tmp_path / "runs"):
        if not run.damage and run.stored_status.worker:
            stop(run, force=True)


@pytest.fixture
def quick_worker(monkeypatch):
    """Real workers, with a pipeline that needs no torch."""
    monkeypatch.setattr(launch, "WORKER", stand_in.MODULE)


@pytest.fixture
def hub(monkeypatch):
    with ModelHub() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
        yield server


@pytest.fixture
def space(monkeypatch):
    """The variables of ada's Space, and its Hub."""
    with SignInHub() as server:
        for name, value in (server.space_variables("ada") | {"SYSTEM": "spaces", "HF_ENDPOINT": server.url}).items():
            monkeypatch.setenv(name, value)
            if name.startswith("O"):  # Gradio reads these when it is imported.
                monkeypatch.setattr(gradio.oauth, name, value)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
        yield server


@pytest.fixture(scope="module")
def browser():
    with driving.chromium() as found:
        yield found


@pytest.fixture(scope="session")
def _trained(tmp_path_factory, tiny_model):
    import torch

    from training.policy import loading

    writer = samples.played(
        tmp_path_factory.mktemp("trained"), "trained", steps=12, model=tiny_model, max_new_tokens=12
    )
    writer.update_config(writer.config.model_copy(update={"max_turns": 2}))
    policy = loading.for_training(loading.load(tiny_model), writer.config)
    for parameter in policy.trainable:
        torch.nn.init.normal_(parameter, std=0.3)
    policy.save(writer.path / "adapter")
    return writer.path


@pytest.fixture
def trained(_trained, root):
    """A finished run named `trained`, with a real adapter for the tiny model."""
    return shutil.copytree(_trained, root / "trained")

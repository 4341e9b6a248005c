import pytest

from tests.training.workers import stand_in
from tests.training.workers.hub import Hub
from training.runs import list_runs
from training.workers import launch
from training.workers.control import stop


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    """A runs folder of the test's own, whose workers are stand-ins and do not outlive it."""
    folder = tmp_path / "runs"
    for name in ("GYMDECK_STORAGE", "GYMDECK_AUTOSTART", "GYMDECK_ENV_TOKEN", "SPACE_ID", "HF_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("GYMDECK_RUNS", str(folder))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(launch, "WORKER", stand_in.MODULE)
    yield folder
    for run in list_runs(folder) + list_runs(tmp_path):
        if not run.damage and run.stored_status.worker:
            stop(run, force=True)


@pytest.fixture
def hub(monkeypatch):
    with Hub() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_TOKEN", "hf_plantedtokenplantedtoken")
        monkeypatch.setenv("HF_HUB_DISABLE_XET", "1")
        yield server

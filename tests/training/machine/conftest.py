import os

import pytest

from training.machine import devices


@pytest.fixture
def cards(tmp_path, monkeypatch):
    """Puts an nvidia-smi on the path that lists the given cards, beside a given build of torch."""

    def install(*rows, cuda="13.0", failure=None):
        tool = tmp_path / "bin" / "nvidia-smi"
        tool.parent.mkdir(exist_ok=True)
        tool.write_text("#!/bin/sh\n" + "".join(f"echo '{row}'\n" for row in rows))
        tool.chmod(0o755)
        monkeypatch.setenv("PATH", f"{tool.parent}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.setattr(
            devices, "torch_build", lambda: devices.TorchBuild("2.13.0" if cuda else "2.13.0+cpu", cuda)
        )
        monkeypatch.setattr(devices, "_torch_failure", lambda: failure)
        devices.gpus.cache_clear()

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    yield install
    devices.gpus.cache_clear()

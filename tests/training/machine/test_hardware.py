import json
import os
from types import SimpleNamespace

import pytest

from training.config import RunConfig
from training.machine import footprint, hardware
from training.machine.footprint import GB

SEVEN_B = {
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 152064,
    "tie_word_embeddings": False,
}


@pytest.fixture
def seven_b(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text(json.dumps(SEVEN_B))
    return str(tmp_path / "model")


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "CGROUP", tmp_path)
    monkeypatch.setattr(hardware.psutil, "cpu_count", lambda logical: 32)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)), raising=False)
    monkeypatch.delenv("CPU_CORES", raising=False)
    return tmp_path


@pytest.mark.parametrize(
    ("quota", "told", "cores"),
    [("max 100000", "", 32), ("200000 100000", "", 2), ("50000 100000", "", 1), ("", "8", 8), ("", "many", 32)],
)
def test_a_containers_quota_beats_its_hosts_cores(cgroup, monkeypatch, quota, told, cores):
    (cgroup / "cpu.max").write_text(quota + "\n")
    monkeypatch.setenv("CPU_CORES", told)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert hardware.cores() == cores
    assert hardware.thread_settings(processes=2)["OMP_NUM_THREADS"] == str(max(1, cores // 2))


@pytest.mark.parametrize(("stolen", "spins"), [({}, "2000"), ({"steal": 1.0}, "2000"), ({"steal": 20.0}, "10000")])
def test_threads_spin_for_longer_on_a_virtual_machine_with_a_busy_host(monkeypatch, stolen, spins):
    monkeypatch.setattr(hardware.psutil, "cpu_times", lambda: SimpleNamespace(user=90.0, system=10.0, **stolen))
    assert hardware.thread_settings()["GOMP_SPINCOUNT"] == spins


def test_a_containers_memory_limit_counts_and_its_file_cache_does_not(cgroup):
    (cgroup / "memory.max").write_text("1000\n")
    (cgroup / "memory.current").write_text("900\n")
    (cgroup / "memory.stat").write_text("anon 600\ninactive_file 200\nactive_file 100\n")
    assert hardware.memory() == (400, 1000)


def test_size_comes_from_the_models_config_or_else_its_name(seven_b):
    assert footprint.parameters(seven_b) == pytest.approx(7.6e9, rel=0.01)
    assert [footprint.parameters(f"nobody/{name}") for name in ("Coder2.5-1.5B-it", "lm-360M", "lm")] == [
        1.5e9,
        360e6,
        None,
    ]


def test_advice_names_settings_that_really_fit(seven_b, monkeypatch):
    monkeypatch.setattr(hardware, "accelerator", lambda device: "cuda")
    config = RunConfig(model=seven_b, token_budget=4096)
    roomy, small = footprint.fit(config, 140 * GB), footprint.fit(config, 15 * GB)
    assert (roomy.fits, roomy.tight, roomy.advice) == (True, False, "")
    assert not small.fits and "15.0 GB is free" in small.advice and "load_in_4bit on" in small.advice
    mended = footprint.fit(RunConfig(model=seven_b, token_budget=512, load_in_4bit=True), 15 * GB)
    assert mended.fits
    assert footprint.fit(config, 30 * GB).tight and footprint.fit(config, 30 * GB).fits
    assert "smaller model" in footprint.fit(config, 2 * GB).advice


def test_a_model_of_unknown_size_is_taken_to_fit(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    found = footprint.fit(RunConfig(model=str(tmp_path)))
    assert (found.needed, found.fits) == (None, True)

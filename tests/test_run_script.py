"""run.sh, on machines made of stand-ins for uname, nvidia-smi, Python and pip."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PYTHON = """
case "$*" in
"-m venv"*) mkdir -p .venv/bin && cp "$0" .venv/bin/python ;;
--version) echo "Python 3.99.0" ;;
*"index versions"*) [ -n "$OFFERED" ] && echo "Available versions: $OFFERED" ;;
*--dry-run*) exit 1 ;;
*install*) echo "$*" >>installs; case "$*" in *unreachable*) exit 1 ;; esac ;;
esac
"""


@pytest.fixture
def set_up(tmp_path):
    def run(system="Linux x86_64", offered="9.1.0, 9.0.0", macos="15.1", card=False, **variables):
        name, machine = system.split()
        tools = {
            "uname": f'[ "$1" = -s ] && echo {name} || echo {machine}',
            "sw_vers": f"echo {macos}",
            "sysctl": "echo 0",
            "nvidia-smi": "echo 'GPU 0: T4'" if card else "exit 9",
            "python3.11": PYTHON,
        }
        for tool, script in tools.items():
            (tmp_path / tool).write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / tool).chmod(0o755)
        shutil.copy(ROOT / "run.sh", tmp_path)
        (tmp_path / "requirements.txt").write_text("torch==9.0.0\n")
        (tmp_path / "pyproject.toml").touch()
        (tmp_path / "installs").write_text("")
        variables |= {"PATH": f"{tmp_path}:/usr/bin:/bin", "OFFERED": offered}
        done = subprocess.run([tmp_path / "run.sh", "--setup"], env=variables, capture_output=True, text=True)
        return done.returncode, done.stderr, (tmp_path / "installs").read_text().splitlines()

    return run


@pytest.mark.parametrize(
    ("machine", "words"),
    [
        ({"system": "Darwin x86_64"}, "Intel Macs"),
        ({"system": "Darwin arm64", "macos": "13.6.1"}, "macOS 14"),
        ({"system": "MINGW64_NT-10.0 x86_64"}, "WSL"),
        ({"system": "Linux armv7l"}, "Linux on armv7l"),
        ({"offered": ""}, "no torch 9.0.0 for Python 3.99.0"),
        ({"offered": "9.1.0, 9.0.0.1"}, "no torch wheel"),
        ({"PYTHON": "/bin/false"}, "which /bin/false is not"),
    ],
)
def test_an_unsupported_machine_is_named_before_anything_is_installed(set_up, tmp_path, machine, words):
    status, said, installs = set_up(**machine)
    assert (status, installs) == (1, []) and words in said
    assert not (tmp_path / ".venv").exists()


@pytest.mark.parametrize(
    ("machine", "torch", "index"),
    [
        ({}, "torch==9.0.0+cpu", True),
        ({"offered": "9.0.0+cpu, 9.0.0"}, "torch==9.0.0+cpu", False),
        ({"offered": "9.0.0+cpu, 9.0.0", "card": True}, "torch===9.0.0", False),
        ({"system": "Darwin arm64"}, "torch==9.0.0", False),
    ],
)
def test_cuda_is_downloaded_only_for_a_card_and_only_once(set_up, machine, torch, index):
    status, said, installs = set_up(**machine)
    assert status == 0 and "[2/3]" in said
    assert installs[0].endswith(f" {torch}") and any("--index-url" in line for line in installs) == index
    assert installs[1].endswith("install -r requirements.txt")
    assert set_up(**machine)[2] == []


def test_a_cpu_index_that_cannot_be_reached_is_said_and_does_not_stop_the_install(set_up):
    status, said, installs = set_up(TORCH_CPU_INDEX="unreachable")
    assert (status, len(installs)) == (0, 3) and "3 GB of CUDA" in said

import json

import pytest

from gymdeck.cli import main
from tests.envs.toys import HERE

LOUD = """
print("loading")
class Loud:
    def reset(self, seed):
        print("resetting")
        return "\\x1b[2J" + str(seed)
    def step(self, action):
        return {"observation": "", "reward": REWARD, "done": True}
"""


@pytest.fixture
def loud(tmp_path):
    def write(reward="0"):
        (tmp_path / "loud.py").write_text(LOUD.replace("REWARD", reward))
        return f"{tmp_path}/loud.py:Loud"

    return write


def test_json_is_all_that_is_printed_and_warnings_do_not_fail(loud, capsys):
    assert main(["check", loud(), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report.keys() >= {"ok", "dialect", "sessions", "seeding", "action_schema"}
    assert (report["ok"], [warning["code"] for warning in report["warnings"]]) == (True, ["flat_reward"])


def test_the_text_report_cannot_drive_the_terminal(loud, capsys):
    assert main(["check", loud()]) == 0
    out = capsys.readouterr().out
    assert "Warning (flat_reward): In " in out and "\\x1b[2J" in out and "\x1b" not in out


def test_a_sound_environment_is_said_to_be(capsys):
    assert main(["check", "payments"]) == 0
    assert capsys.readouterr().out.endswith("No warnings.\n")


def test_options_reach_the_environment(capsys):
    assert main(["check", f"{HERE}:Constant", "--env-option", "reward=-2", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["agents"]["random"]["reward"] == -8


def test_a_failure_is_not_ok(loud, capsys):
    for spec, status, cause in (("paymnts", 2, "Did you mean 'payments'"), (loud("1 / 0"), 1, "ZeroDivisionError")):
        assert main(["check", spec, "--json"]) == status
        out, err = capsys.readouterr()
        assert json.loads(out)["ok"] is False and cause in json.loads(out)["error"] and cause in err

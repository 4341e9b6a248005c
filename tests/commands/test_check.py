import json
from argparse import Namespace

import pytest

from gymdeck.cli import main
from gymdeck.commands._shared import env_options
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
    out = capsys.readouterr().out
    assert out.startswith("payments\n") and "\nTurn limit  12 " in out and out.endswith("No warnings.\n")


def test_options_reach_the_environment(capsys):
    assert main(["check", f"{HERE}:Constant", "--env-option", "reward=-2", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["agents"]["random"]["reward"] == -8


@pytest.mark.parametrize(
    ("text", "value"),
    [("False", False), ("false", False), ("{'move': 'left',}", {"move": "left"}), ("[a] b", "[a] b"), ("a=b", "a=b")],
)
def test_an_option_is_read_as_people_type_it(text, value):
    assert env_options(Namespace(env_option=[f" name ={text}"])) == {"name": value}


def test_an_option_given_twice_and_a_bad_time_are_refused(capsys):
    assert main(["check", "payments", "--env-option", "a=1", "--env-option", "a=2"]) == 2
    assert main(["check", "payments", "--seconds", "0"]) == 2
    err = capsys.readouterr().err
    assert "given twice" in err and "above 0" in err


def test_a_failure_is_not_ok(loud, capsys):
    for spec, status, cause in (("paymnts", 2, "Did you mean 'payments'"), (loud("1 / 0"), 1, "ZeroDivisionError")):
        assert main(["check", spec, "--json"]) == status
        out, err = capsys.readouterr()
        assert json.loads(out)["ok"] is False and cause in json.loads(out)["error"] and cause in err

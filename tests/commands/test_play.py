import io
import json

import pytest

from envs import registry
from envs.attempt import play_script
from gymdeck.cli import main
from tests.envs.toys import HERE


@pytest.fixture
def play(monkeypatch, capsys):
    def play(typed, *words, status=0):
        raw = typed if isinstance(typed, bytes) else typed.encode()
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(raw), encoding="utf-8"))
        assert main(["play", *words]) == status
        out, err = capsys.readouterr()
        return err if status else [json.loads(line) for line in out.splitlines()] if "--json" in words else out

    return play


def test_replies_with_newlines_play_the_problem_that_was_asked_for(play):
    env = registry.load("debugger")
    episode = play_script(env, env.problem(3, "test", 1), env.scripts["expert"])
    env.close()
    typed = "".join(json.dumps(reply) + "\n" for reply in episode.transcript.replies)
    rows = play(
        typed + "ignored after the end\n", "debugger", "--seed", "3", "--split", "test", "--level", "1", "--json"
    )
    assert tuple(row["observation"] for row in rows) == episode.transcript.observations
    assert (rows[0]["reward"], rows[0]["done"], rows[0]["fixed"]) == (0, False, False)
    assert (rows[-1]["done"], rows[-1]["fixed"], rows[-1]["total_reward"]) == (True, True, episode.reward)


def test_an_invalid_reply_costs_a_penalty_and_a_blank_line_does_not(play):
    rows = play(b'\n"unclosed \xff\nrefuse\n""\n', f"{HERE}:Parity", "--json")
    assert [(row["valid"], row["reward"], row["done"]) for row in rows[1:]] == [
        (True, 0, False),
        (False, -0.1, False),
        (False, -0.1, False),
    ]


def test_no_input_prints_the_start_alone(play):
    assert len(play("", "payments", "--json")) == 1


def test_text_shows_the_prompt_the_rewards_and_the_verdict(play):
    out = play("odd\n" * 3, f"{HERE}:Parity", "--task", "large")
    assert out.startswith("Answer odd or even.") and "Is 10" in out
    assert out.count("[reward ") == 3 and "Episode over (done)" in out


def test_what_the_environment_says_cannot_drive_the_terminal(play):
    out = play("<bash>printf '\\033[2J'</bash>\n", "sysadmin")
    assert "\x1b" not in out and "[2J" in out


def test_mistakes_and_crashes_have_their_exit_statuses(play):
    assert "Did you mean 'test'" in play("", "payments", "--split", "tests", status=2)
    assert "Action: 'crash'" in play("crash\n", f"{HERE}:Parity", status=1)

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from envs.attempt import Attempt, play_script
from envs.builtin.debugger import Debugger
from envs.builtin.debugger.programs import all_bugs
from envs.builtin.sandbox import SandboxError
from envs.core import End, Transcript
from envs.errors import InvalidAction
from envs.registry import load
from tests.envs.builtin.debugger.helpers import fix, problem_of, shown_tests

RIGHT = "def boxes(n, size):\n    return -(-n // size)"
WRONG = "def boxes(n, size):\n    return n // size - 1"


def bug_in(name, wrong):
    return next(bug for bug in all_bugs() if bug.program.name == name and wrong in bug.source)


BOXES = bug_in("boxes", "size + 1")


def play(env, *replies, bug=BOXES):
    with Attempt(env, problem_of(env, bug)) as attempt:
        for reply in replies:
            attempt.act(reply)
        return attempt.episode


def test_any_correct_fix_earns_every_part(env):
    episode = play(env, fix(RIGHT))
    assert episode.parts == {"outcome": 1.0, "attempts": 0.1, "located": 0.1, "format": 0.05}
    assert (episode.fixed, episode.last.reason) == (True, "fixed")
    assert episode.last.measures == {"attempts": 1, "tests_passed_pct": 100}


def test_a_bare_code_block_is_a_fix_without_the_format_part(env):
    episode = play(env, f"```python\n{RIGHT}\n```")
    assert episode.fixed and episode.reward == 1.2


def test_a_later_fix_earns_less(env):
    rewards = [play(env, *[fix(WRONG)] * failures, fix(RIGHT)).reward for failures in range(3)]
    assert rewards[0] > rewards[1] > rewards[2] > 1


def test_breaking_tests_that_passed_is_penalised_and_undone(env):
    episode = play(env, fix(WRONG))
    assert episode.parts["regression"] == -0.05 and "newly. Your change was undone." in episode.last.observation


def test_a_wrong_helper_does_not_linger_into_the_next_fix(env):
    helper = "def overtime(hours):\n    return max(hours - 40, 0)"
    bug = bug_in("wage", "return hours - 40")
    assert play(env, fix("def regular(hours):\n    return 0"), fix(helper), bug=bug).fixed


def test_locating_pays_for_a_first_fix_that_touches_only_the_faulty_line(env):
    bug = bug_in("distance", "a + b")
    near = "def distance(a, b):\n    if a>b:  # note\n        return a * b\n    return b - a"
    elsewhere = bug.source.replace("b - a", "0")
    assert play(env, fix(near), bug=bug).parts["located"] == 0.1
    assert "located" not in play(env, fix(elsewhere), fix(near), bug=bug).parts
    assert "located" not in play(env, fix(near.replace("b - a", "0")), bug=bug).parts


def test_changing_nothing_and_repeating_cost_but_less_than_an_invalid_reply(env):
    episode = play(env, fix(BOXES.source), fix(WRONG), fix(WRONG + " + 0"))
    assert episode.turns[0].step.parts == episode.turns[2].step.parts == {"idle": -0.05}
    assert env.invalid_reward < -0.05
    assert (episode.end, episode.last.reason, episode.fixed) == (End.DONE, "out_of_turns", False)


def test_context_shows_the_calls_and_another_failing_test_once(env):
    episode = play(env, "Action: context", "Action: context", bug=bug_in("wage", "return hours - 40"))
    first, second = (turn.step for turn in episode.turns)
    ((_, arguments, _),) = shown_tests(episode.start.observation)
    hours = int(arguments.split(",")[0])
    assert f"overtime({hours}) -> {hours - 40}" in first.observation
    assert shown_tests(first.observation)[0][1] != arguments
    assert (first.reward, second.reward) == (0, -0.05)


@pytest.mark.parametrize("outcome_only", [False, True])
def test_giving_up_never_beats_playing_on(outcome_only):
    env = load("debugger", {"outcome_only": outcome_only})
    worst = play(env, "?", "?", "?").reward
    assert play(env, "Action: give up").reward <= worst < play(env, *[fix(WRONG)] * 3).reward
    assert play(env, fix(WRONG), "Action: give up").reward <= play(env, *[fix(WRONG)] * 3).reward
    env.close()


def test_outcome_only_pays_one_or_nothing():
    env = load("debugger", {"outcome_only": True})
    episode = play(env, fix(WRONG), fix(WRONG), fix(RIGHT))
    assert [turn.step.reward for turn in episode.turns] == [0, 0, 1] and episode.parts == {"outcome": 1}
    env.close()


@pytest.mark.parametrize(
    ("code", "advice"),
    [
        ("def other():\n    return 1", "must define boxes"),
        ("def boxes(n, size:\n    return", "SyntaxError"),
        ("import heapq\n" + RIGHT, "heapq"),
        ("def boxes(n, size):\n    yield 1", "cannot use yield"),
    ],
)
def test_code_that_cannot_run_is_refused_with_the_reason(env, code, advice):
    episode = play(env, fix(code), fix(RIGHT))
    assert not episode.turns[0].valid and advice in episode.turns[0].step.observation
    assert episode.fixed


def test_an_endless_fix_fails_and_the_episode_goes_on(env):
    episode = play(env, fix("def boxes(n, size):\n    while True: pass"), fix(RIGHT))
    assert "ran too long" in episode.turns[0].step.observation and episode.fixed


def test_hidden_inputs_cannot_be_read_back(env):
    leak = "seen = []\ndef boxes(n, size):\n    seen.append(n)\n    raise ValueError(f'{len(seen)} calls')"
    assert play(env, fix(leak)).last.observation.startswith("Got ValueError: 1 calls\n48 of 48")


def test_nothing_is_paid_after_the_end(env):
    session = env.open(problem_of(env, BOXES))
    assert session.step(fix(RIGHT)).done
    with pytest.raises(InvalidAction):
        session.step(fix(RIGHT))


def test_a_broken_sandbox_is_an_error_and_not_a_reward(monkeypatch, tmp_path):
    env = Debugger()
    session = env.open(problem_of(env, BOXES))
    env.close()
    monkeypatch.setenv("MONTY_BIN", str(tmp_path / "missing"))
    with pytest.raises(SandboxError):
        session.step(fix(RIGHT))


def test_the_seed_varies_the_test_and_the_names(env):
    starts = [env.open(problem_of(env, bug_in("sum_squares", "-="), lap)).start.fields for lap in range(20)]
    assert len({start["code"] for start in starts}) > 10 and len({start["test"] for start in starts}) > 8


def test_threads_play_the_same_episodes_as_one_thread(env):
    problems, fresh = [env.problem(seed // 6, level=seed % 3) for seed in range(24)], Debugger()
    with ThreadPoolExecutor(6) as threads:
        threaded = list(threads.map(lambda problem: play_script(fresh, problem, env.scripts["random"]), problems))
    fresh.close()
    assert threaded == [play_script(env, problem, env.scripts["random"]) for problem in problems]


def test_the_expert_takes_over_from_a_model_and_scripts_survive_a_strange_start(env):
    episode = play(env, "hello", fix(WRONG))
    assert play(env, "hello", fix(WRONG), env.scripts["expert"](episode.transcript, random.Random(0))).fixed
    for script in env.scripts.values():
        assert env.action_format.parse(script(Transcript(("???",)), random.Random(0))).endswith("Action: context")

import hashlib
import json
from collections import Counter

import pytest

from envs import registry
from envs.core import End, Episode, Problem, Reply, Step, Turn
from tests.training.parts import Chatter
from training.config import RunConfig
from training.rollout.curriculum import Curriculum
from training.rollout.groups import comparable_rewards, figures
from training.rollout.problems import balanced_problems, evaluation_problems


class Ladder(Chatter):
    tasks, levels = ("a", "b", "c"), (0, 1, 2, 3)


def curriculum(**settings):
    return Curriculum(Ladder(), RunConfig(preset="gpu", **settings))


def levels_drawn(plan, step=1, count=2000):
    return {level: seen / count for level, seen in Counter(plan.draw(step, at).level for at in range(count)).items()}


def feed(plan, success, groups):
    for _ in range(groups):
        plan.record(plan.standing()[0], success)
    return plan.standing()[0]


def test_adaptive_waits_then_promotes_or_demotes():
    plan = curriculum()
    assert levels_drawn(plan) == pytest.approx({0: 0.85, 1: 0.15}, abs=0.03)
    assert [feed(plan, 0.75, 49), feed(plan, 0.75, 1)] == [0, 1]
    assert levels_drawn(plan) == pytest.approx({0: 0.20, 1: 0.65, 2: 0.15}, abs=0.03)
    assert [feed(plan, 0.5, 200), feed(plan, 0.25, 8), feed(plan, 0.25, 1)] == [1, 1, 0]
    assert [feed(plan, 0, 200), feed(plan, 1, 500)] == [0, 3]


def test_redraws_follow_the_tasks_that_lately_taught_and_first_draws_stay_fair():
    def tasks_drawn(plan, redraw):
        return {task: seen / 600 for task, seen in Counter(plan.draw(1, at, redraw).task for at in range(600)).items()}

    plan, resumed, fair = curriculum(), curriculum(), dict.fromkeys("abc", 1 / 3)
    assert tasks_drawn(plan, 1) == pytest.approx(fair, abs=0.06)
    for useful in "bc":
        for task in "abc" * 25:
            plan.record_lesson(task, task == useful)
        shares = tasks_drawn(plan, 1)
        assert shares[useful] > 0.9 and len(shares) == 3 and tasks_drawn(plan, 0) == pytest.approx(fair)
    resumed.restore(json.loads(json.dumps(plan.state())))
    assert tasks_drawn(resumed, 1) == shares


def test_the_success_average_moves_by_alpha():
    plan = curriculum()
    feed(plan, 0.5, 20)
    feed(plan, 1, 1)
    assert plan.standing() == (0, pytest.approx(0.55))


def test_without_word_of_success_every_level_is_drawn():
    plan = curriculum()
    plan.record(0, None)
    assert levels_drawn(plan) == pytest.approx(dict.fromkeys(range(4), 0.25), abs=0.04)


def test_fixed_and_schedule():
    assert levels_drawn(curriculum(curriculum="fixed", levels=(1, 3))) == pytest.approx({1: 0.5, 3: 0.5}, abs=0.04)
    plan = curriculum(curriculum="schedule")
    for plan.progress, highest in [(0, 0), (0.24, 0), (0.25, 1), (0.5, 2), (0.74, 2), (0.75, 3), (1, 3)]:
        assert set(levels_drawn(plan, count=100)) == set(range(highest + 1))


def test_problems_are_fresh_training_ones_that_cover_the_tasks():
    plan = curriculum(groups=2)
    problems = [plan.draw(step, slot) for step in range(1, 31) for slot in range(2)]
    assert Counter(problem.task for problem in problems) == {"a": 20, "b": 20, "c": 20}
    assert {problem.split for problem in problems} == {"train"}
    assert len({*problems, plan.draw(1, 0, redraw=1), curriculum(seed=1).draw(1, 0)}) == 62


def test_a_limit_on_distinct_problems_is_kept():
    plan = curriculum(curriculum="fixed", train_problems=8)
    assert len({plan.draw(step, slot, redraw) for step in range(1, 80) for slot in (0, 1) for redraw in (0, 1)}) == 8


def test_a_restored_curriculum_goes_on_alike():
    plan, restored = curriculum(), curriculum()
    feed(plan, 0.9, 70)
    restored.restore(plan.state())
    assert [feed(restored, 0.9, 29), feed(restored, 0.9, 1)] == [1, 2]


def episode(reward, start="s", fixed=False):
    turns = [Turn(Reply(f"said {reward}"), Step("", reward or 0, True, fixed, {"outcome": reward or 0}))]
    return Episode(
        Problem("a", 0, "train", 0), 0, Step(start), turns, End.UNSCORED if reward is None else End.DONE, reward
    )


def test_where_starts_differ_only_equal_starts_are_compared():
    group = [episode(10, "easy"), episode(12, "easy"), episode(1, "hard"), episode(0, "hard"), episode(99, "lucky")]
    assert comparable_rewards(group, repeatable=False) == [-1, 1, 0.5, -0.5, None]


def test_a_steps_figures_leave_out_unscored_episodes():
    won, lost = episode(1, fixed=True), episode(0)
    found = figures([[won, won], [lost, episode(None)], [won, lost], [episode(None)] * 2], [True, True, False, True])
    expected = {"reward": 0.6, "fix_rate": 0.6, "flat_groups": 2 / 3, "all_failing": 1 / 3, "all_succeeding": 1 / 3}
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    assert (found["episodes"], found["unscored"], found["unique_replies"]) == (8, 3, 2)


PINNED = {
    "sysadmin": "888e57d3cd19d1b0",
    "debugger": "32218a3cfb06bdf9",
    "api-testing": "8733a126142bf4bf",
    "authz": "ca9484207fcc0a1b",
    "payments": "a972b9c865a59d8e",
}


def digest(name):
    env, found = registry.load(name), hashlib.sha256()
    for problem, _ in evaluation_problems(env, "test", env.levels[:2], None, 200, seed=0) + evaluation_problems(
        env, "test", [0], None, 200, seed=1
    ):
        session = env.open(problem)
        found.update(f"{problem}{env.prompt}{session.start.observation}".encode())
        session.close()
    env.close()
    return found.hexdigest()[:16]


@pytest.mark.slow
@pytest.mark.parametrize("name", registry.BUILT_IN)
def test_the_test_problems_are_those_that_the_published_figures_were_measured_on(name):
    assert digest(name) == PINNED[name]


def test_the_mixed_order_has_the_same_problems_and_a_few_of_them_meet_most_tasks():
    env = registry.load("sysadmin")
    plain, mixed = (
        balanced_problems(env, "test", None, None, 4 * len(env.tasks), mixed=flag) for flag in (False, True)
    )
    assert set(plain) == set(mixed) and len(set(mixed)) == len(mixed)
    assert [len({problem.task for problem in order[:12]}) for order in (plain, mixed)] == [3, 12]

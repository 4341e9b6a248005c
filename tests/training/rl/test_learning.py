"""GRPO alone teaches a tiny model a task of several turns, and does not when its advantages are wrong."""

from statistics import fmean

import pytest

from tests.training.running import rows, train, weights
from tests.training.toys import Toy, choice, using
from training.report.diagnose import diagnose
from training.rl import credit
from training.rl.advantages import by_turn

pytestmark = pytest.mark.slow


class Signs(Toy):
    """Each of four turns pays for following its own sign. A constant earns 2."""

    action_format, max_turns, left_share = choice("left", "right"), 4, 0.5

    def begin(self, rng):
        return {"sign": "left" if rng.random() < self.left_share else "right"}

    def show(self, state):
        return " ".join([state["sign"]] * 6)

    def act(self, state, action, rng):
        reward = float(action["move"] == state["sign"])
        state |= self.begin(rng)
        return reward, False


def trained(path, model, monkeypatch, env=None, **settings):
    settings = {"steps": 30, "groups": 2, "group_size": 8, "save_every": 100, **settings}
    run = train(path, model, **using(monkeypatch, env or Signs()), **settings)
    return run, fmean(row.reward for row in run.steps()[-6:])


def test_the_defaults_learn_and_each_update_is_described(tiny_model, tmp_path, monkeypatch):
    run, reward = trained(tmp_path, tiny_model, monkeypatch, warm_start_steps=None)
    assert reward > 3.7 and not run.warm_start() and "There is no warm start" in run.notices["warm_start"]
    assert (run.asked.learning_rate, run.config.learning_rate) == (None, 0.0071) and diagnose(run) == []
    measured = [row for row in run.steps() if row.update_kl is not None]
    assert [row.step for row in measured] == [1, 6, 11, 16, 21, 26] and max(row.clipped for row in measured) > 0
    assert run.steps()[0].advantage_spread > 0 and run.ended_on.grpo_steps == 30


@pytest.mark.parametrize(
    "spoil",
    [lambda turns: [-value for value in turns], lambda turns: turns[1:] + turns[:1]],
    ids=["flipped", "shifted"],
)
def test_spoiled_advantages_do_not_learn(tiny_model, tmp_path, monkeypatch, spoil):
    monkeypatch.setattr(credit, "by_turn", lambda group: list(map(spoil, by_turn(group))))
    assert trained(tmp_path, tiny_model, monkeypatch)[1] < 3


class Chores(Toy):
    """One task in six can be failed. In the others, `left` is only a little better."""

    action_format, max_turns, tasks = choice("left", "right"), 1, tuple("abcdef")

    def begin(self, rng):
        return {"task": self.opened[-1].task, "salt": rng.random()}

    def show(self, state):
        return state["task"]

    def act(self, state, action, rng):
        is_right = (action["move"] == "left") == (state["salt"] < 0.5)
        return float(is_right) if state["task"] == "a" else 1 - 0.01 * (action["move"] == "right"), True

    def succeeded(self, reward):
        return reward > 0.5


def test_groups_that_all_succeed_give_way_to_the_task_that_still_fails(tiny_model, tmp_path, monkeypatch):
    run, _ = trained(tmp_path, tiny_model, monkeypatch, Chores(), steps=20, learning_rate=1e-6)
    late = [one for one in rows(tmp_path) if one["step"] and one["step"] > 10]
    assert fmean(one["problem"]["task"] == "a" for one in late if one["group"] >= 2) > 0.7
    assert fmean(row.flat_groups for row in run.steps()) < 0.5


class Quiet(Signs):
    """Only the problems of the third step pay."""

    def begin(self, rng):
        return super().begin(rng) | {"pays": self.step == 2}

    def at_step(self, step, total):
        self.step = step

    def act(self, state, action, rng):
        return float(state["pays"] and action["move"] == "left"), True


def test_flat_steps_move_no_weight_and_do_not_use_up_the_warm_up(tiny_model, tmp_path, monkeypatch):
    settings = {"steps": 8, "exploration": 0, "lr_schedule": "constant", "learning_rate": 0.01, "keep_best": False}
    run, _ = trained(tmp_path, tiny_model, monkeypatch, Quiet(step=0), **settings)
    assert [row.step for row in run.steps() if row.grad_norm] == [3]
    assert [row.learning_rate for row in run.steps()] == [0.005] * 3 + [0.01] * 5
    moved = max(weight.abs().max() for name, weight in weights(tmp_path).items() if "lora_B" in name)
    assert moved == pytest.approx(0.005, rel=0.01)


def test_a_rate_that_is_far_too_low_is_named(tiny_model, tmp_path, monkeypatch):
    run, _ = trained(tmp_path, tiny_model, monkeypatch, steps=12, learning_rate=1e-6)
    (found,) = diagnose(run)
    assert found.code == "barely_moving" and "Raise learning_rate from 1e-06" in found.setting


def test_a_policy_that_has_collapsed_onto_a_constant_recovers(tiny_model, tmp_path, monkeypatch):
    settings = {"exploration": 0, "learning_rate": 0.01, "lr_schedule": "constant"}
    stuck, _ = trained(tmp_path / "stuck", tiny_model, monkeypatch, Signs(left_share=1), steps=12, **settings)
    assert stuck.steps()[-1].entropy < 0.06
    monkeypatch.undo()
    settings |= {"steps": 50, "learning_rate": 0.003, "exploration": 1}
    assert trained(tmp_path / "freed", str(stuck.adapter), monkeypatch, **settings)[1] > 3.5

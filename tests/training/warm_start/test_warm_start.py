import json
from unittest import mock

import pytest
import torch

from tests.training.running import rows, sides, train, weights
from tests.training.toys import Corridor, using

pytestmark = pytest.mark.slow

LEARN = {"steps": 0, "warm_start_steps": 30, "warm_start_learning_rate": 2.5e-3, "eval_episodes": 32}


@pytest.fixture(scope="module", autouse=True)
def _imitation_alone():
    """These tasks are a few choices, which a top fit would learn first."""
    with mock.patch("training.probe.measuring.top_adapter", return_value=None):
        yield


def fix_rates(run):
    return [run.results[agent]["all"]["fix_rate"] for agent in ("base_model", "warm_start_model")]


def written(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


@pytest.fixture(scope="module")
def explored(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("explored")
    return train(folder / "run", tiny_model, env=sides(folder), warm_start="explore", lora_rank=8, **LEARN)


def test_with_no_expert_exploring_and_imitating_the_best_learns(explored):
    before, after = fix_rates(explored)
    assert before < 0.75 and after > 0.9
    assert {row.source for row in explored.warm_start()} == {"explore"}
    assert [row.step for row in explored.warm_start() if row.validation_reward is not None] == [15, 30]


def test_an_earlier_runs_adapter_is_taken_whatever_its_rank(explored, tiny_model, tmp_path):
    settings = {"steps": 0, "warm_start": "adapter", "warm_start_from": str(explored.path)}
    run, expected = train(tmp_path, tiny_model, env=explored.config.env, **settings), weights(explored.path)
    assert run.config.lora_rank == 8
    assert all(torch.equal(value, expected[name]) for name, value in weights(run.path).items())


def test_auto_skips_the_warm_start_for_a_model_that_already_solves_the_task(explored, tmp_path):
    run = train(
        tmp_path, str(explored.adapter), env=explored.config.env, eval_greedy=True, **LEARN | {"warm_start_steps": None}
    )
    assert "warm_start_skipped" in run.notices
    assert not run.warm_start() and not run.results.get("warm_start_model")


def test_with_no_signal_auto_warm_starts(tiny_model, tmp_path, monkeypatch):
    env = using(monkeypatch, Corridor(max_turns=4))  # The goal is almost out of reach.
    run = train(tmp_path, tiny_model, **env, steps=1, warm_start_steps=None)
    assert "too few episodes" in run.notices["warm_start"] and run.warm_start()[0].source == "search"


@pytest.mark.parametrize("source", ["sft", "dpo"])
def test_a_file_of_examples_is_learned(tiny_model, tmp_path, source):
    pairs = [
        {"prompt": " ".join([good] * 8), "chosen": json.dumps({"pick": good}), "rejected": json.dumps({"pick": bad})}
        for good, bad in (("left", "right"), ("right", "left"))
    ]
    file = written(tmp_path / "data.jsonl", pairs)
    run = train(
        tmp_path / "run", tiny_model, env=sides(tmp_path), warm_start=source, warm_start_from=str(file), **LEARN
    )
    before, after = fix_rates(run)
    assert before < 0.75 and after > 0.85
    assert run.warm_start()[-1].loss < run.warm_start()[0].loss / 2


WALK = """

class Walk:
    instructions = "Reach 4."
    action_schema = Sides.action_schema
    max_turns = 12

    def reset(self, seed):
        self.at = 0
        return "at 0"

    def step(self, action):
        self.at = max(0, self.at + (1 if action["pick"] == "right" else -1))
        done = self.at == 4
        return {"observation": f"at {self.at}", "reward": 1.0 if done else -0.1, "done": done, "fixed": done}
"""


def test_exploring_finds_the_shortest_way_over_several_turns(tiny_model, tmp_path):
    env = sides(tmp_path, WALK).replace(":Sides", ":Walk")
    settings = LEARN | {"warm_start": "explore", "warm_start_steps": 12, "warm_start_batch": 2, "eval_episodes": 4}
    run = train(tmp_path / "run", tiny_model, env=env, eval_greedy=True, **settings)
    assert {len(row["turns"]) for row in rows(run.path) if row["phase"] == "warm_start_model"} == {4}


def test_a_mastered_task_whose_success_is_unknown_is_not_called_hopeless(tiny_model, tmp_path):
    env = sides(tmp_path, WALK.replace(', "fixed": done', "")).replace(":Sides", ":Walk")
    settings = {"warm_start": "explore", "warm_start_steps": 12, "warm_start_batch": 2, "eval_episodes": 0}
    run = train(tmp_path / "run", tiny_model, env=env, **LEARN | settings | {"steps": 10, "temperature": 0.01})
    assert {row.flat_groups for row in run.steps()} == {1} and "no_signal" not in run.notices

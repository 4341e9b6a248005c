"""Programs written against release a414708 keep working, and what users stored with it still opens.

`format-1` holds a run that the release stopped after 3 of 8 GRPO steps, with its model. Only the paths and the host
name in it were changed. Never edit it, or `surface.json`, to make a test pass.
"""

import json
from contextlib import closing
from pathlib import Path

import pytest
import torch
from gradio_client import Client
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file

from envs import registry
from envs.errors import InvalidAction
from gymdeck.cli import main
from tests.dashboard.driving import serving
from tests.release import surface
from training.runs import list_runs

RELEASED = json.loads(Path(__file__).with_name("surface.json").read_text())
WEIGHTS = "adapter_model.safetensors"

EVERY_FEATURE = '''
class InvalidAction(Exception):
    pass


class Counter:
    """Count up."""

    instructions = "Count to the goal."
    action_schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    tasks, levels = ["up", "down"], [0, 2]
    max_turns, reply_tokens, invalid_reward, returns = 3, 20, -0.5, "last"

    def __init__(self, goal=1, closed=None):
        self.goal, self.closed = goal, closed

    def reset(self, seed, task, level, split):
        return {"seed": seed, "task": task, "level": level, "split": split}

    def step(self, action):
        if action["n"] < 0:
            raise InvalidAction("Too low.")
        won = action["n"] == self.goal
        more = {"fixed": won, "parts": {"hit": float(won)}, "measures": {"n": action["n"]}, "reason": "reached"}
        return {"observation": "Seen.", "reward": float(won), "done": won, **more}

    def expert(self):
        return {"n": self.goal}

    def simulate(self, action):
        return float(action["n"] == self.goal)

    def close(self):
        open(self.closed, "w").close()
'''


def assert_kept(part, found):
    assert RELEASED[part]
    gone = sorted(set(RELEASED[part]) - set(found))
    assert not gone, f"The release promised these, and they no longer hold: {gone}"


@pytest.fixture
def stopped(tmp_path, monkeypatch):
    monkeypatch.setenv("GYMDECK_RUNS", str(tmp_path / "runs"))
    monkeypatch.setenv("GRADIO_ANALYTICS_ENABLED", "False")
    return surface.stored_run(tmp_path)


@pytest.mark.parametrize("part", ["commands", "settings", "variables", "routes", "python"])
def test_nothing_that_was_released_is_gone(part):
    assert_kept(part, getattr(surface, part)())


def test_a_class_with_every_released_feature_means_what_it_did(tmp_path):
    (tmp_path / "counter.py").write_text(EVERY_FEATURE)
    spec, closed = f"{tmp_path / 'counter.py'}:Counter", tmp_path / "closed"
    with closing(registry.load(spec, {"goal": 4, "closed": str(closed)})) as env:
        assert (env.summary, env.instructions) == ("Count up.", "Count to the goal.")
        assert (env.tasks, env.levels) == (("up", "down"), (0, 2))
        assert (env.max_turns, env.reply_tokens, env.invalid_reward, env.returns) == (3, 20, -0.5, "last")
        session = env.open(env.problem(7, "test", 2, "down"))
        assert json.loads(session.start.observation) == {"seed": 7, "task": "down", "level": 2, "split": "test"}
        assert (session.simulate({"n": 4}), session.simulate({"n": 3})) == (1, 0)
        with pytest.raises(InvalidAction, match="Too low"):
            session.step({"n": -1})
        step = session.step(env.action_format.parse('{"n": 4}'))
        assert (step.observation, step.reward, step.done, step.fixed) == ("Seen.", 1, True, True)
        assert (step.parts, step.measures, step.reason) == ({"hit": 1}, {"n": 4}, "reached")
        closed.unlink(missing_ok=True)
        session.close()
        assert closed.exists()
        assert "expert" in env.scripts


def test_a_stopped_run_is_listed_whole(stopped):
    (run,) = list_runs(stopped.parent)
    assert (run.status.state, run.status.phase, run.status.step, list(run.checkpoints)) == ("stopped", "grpo", 3, [3])
    stored = json.loads((stopped / "config.json").read_text())
    settings = run.config.model_dump(mode="json")
    names = [fact.removeprefix("run: ") for fact in RELEASED["settings"] if fact.startswith("run: ")]
    assert all(settings[name] == stored[name] for name in names if " " not in name)
    assert [row.step for row in run.steps()] == [1, 2, 3]
    assert len(run.episodes("grpo")) == 24
    assert_kept("stored_records", surface.stored_records(stopped.parent))


def test_a_stopped_run_resumes_from_its_checkpoint(stopped):
    steps = (stopped / "steps.jsonl").read_text()
    saved = load_file(stopped / "checkpoints" / "checkpoint-3" / WEIGHTS)
    warm = load_file(stopped / "warm_start" / WEIGHTS)
    assert main(["resume", "stopped"]) == 0
    (run,) = list_runs(stopped.parent)
    assert (run.status.state, [row.step for row in run.steps()]) == ("finished", list(range(1, 9)))
    assert (stopped / "steps.jsonl").read_text().startswith(steps)
    assert len(run.episodes("trained_model")) == 2
    final = load_file(run.adapter / WEIGHTS)
    start, middle, end = (torch.cat([weights[name].flatten() for name in saved]) for weights in (warm, saved, final))
    assert 0 < (end - middle).norm() < (end - start).norm()


def test_a_stopped_run_exports_its_checkpoint(stopped, tmp_path):
    assert main(["export", "stopped", "--to", str(tmp_path / "out")]) == 0
    (file,) = (tmp_path / "out").rglob(WEIGHTS)
    saved, exported = load_file(stopped / "checkpoints" / "checkpoint-3" / WEIGHTS), load_file(file)
    assert all(torch.equal(exported[name], weight) for name, weight in saved.items())
    assert AutoPeftModelForCausalLM.from_pretrained(file.parent).peft_config["default"].r == 2
    assert list((tmp_path / "out").rglob("results.md"))


def test_the_named_api_is_kept_and_a_stopped_run_answers_in_the_demo(stopped):
    with serving(stopped.parent) as site, closing(Client(site.url, verbose=False)) as client:
        assert_kept("api", surface.api(client))
        replies = client.predict("A payment of 20 by card.", "stopped", api_name="/ask")
    assert replies["weights"] == "checkpoint at step 3"
    assert json.loads(replies["trained"]).keys() == json.loads(replies["base"]).keys()

"""Whole runs, in the test's own process."""

import json

from safetensors.torch import load_file

from training import pipeline
from training.config.presets import make_config
from training.runs import Run, RunWriter, create

SMALL = {"steps": 2, "groups": 2, "group_size": 2, "warm_start_steps": 0, "eval_episodes": 0}

SIDES = """
import random


class Sides:
    instructions = "Pick the side that is named."
    action_schema = {"type": "object", "properties": {"pick": {"enum": ["left", "right"]}}, "required": ["pick"]}
    action_schema["additionalProperties"] = False
    max_turns, levels = 1, [0, 1]

    def reset(self, seed):
        self.side = random.Random(seed).choice(["left", "right"])
        return " ".join([self.side] * 8)

    def step(self, action):
        right = action["pick"] == self.side
        return {"observation": "", "reward": float(right), "done": True, "fixed": right}
"""


def sides(folder, more=""):
    (folder / "sides.py").write_text(SIDES + more)
    return f"{folder / 'sides.py'}:Sides"


def prepared(path, model, **settings):
    return RunWriter(create(make_config({"model": model, **SMALL, **settings}), path).path)


def train(path, model, **settings):
    pipeline.run(prepared(path, model, **settings))
    return Run(path)


def rows(path, name="episodes"):
    return [json.loads(line) for line in (path / f"{name}.jsonl").read_text().splitlines()]


def weights(path):
    (file,) = (path / "adapter").glob("*.safetensors")
    return load_file(file)

"""Small real pieces that the training tests are built from."""

import random
from typing import ClassVar

import torch

from envs.actions import ActionFormat, JsonAction
from envs.core import Environment, Session, Step, key_of
from training import rollout
from training.config import RunConfig
from training.policy import loading
from training.policy.agent import ModelAgent


def trainable(model, noise=0.05, **settings):
    """A policy whose adapter is not zero, so that every factor has a gradient."""
    config = RunConfig(model=model, **settings)
    policy = loading.load(model, config.precision, full_finetune=config.full_finetune)
    policy = loading.for_training(policy, config)
    shake(policy, noise)
    return policy


def shake(policy, noise, seed=0):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in policy.model.named_parameters():
            if "lora_B.default" in name:
                parameter += noise * torch.randn(parameter.shape, generator=generator)


def gradient(policy):
    return torch.cat([parameter.grad.flatten() for parameter in policy.trainable])


def relative_error(found, expected):
    assert expected.norm() > 0
    return ((found - expected).norm() / expected.norm()).item()


def play(engine, env, groups=2, size=4, greedy=False, **settings):
    config = RunConfig(**{"max_new_tokens": 6, **settings})
    agent = ModelAgent(engine, config, env.prompt, env.action_format, greedy=greedy)
    entries = [(env.problem(seed), key_of(seed, member)) for seed in range(groups) for member in range(size)]
    return rollout.play(env, agent, entries)


def tokens_of(episode):
    return episode.turns[-1].reply.tokens


class AnyText(ActionFormat):
    """Takes whatever is written, up to a full stop."""

    def describe(self):
        return "Say anything."

    def parse(self, reply):
        return reply

    def render(self, action):
        return action

    def complete(self, reply):
        return "." in reply


class Chatter(Environment):
    """Up to three turns, with observations and rewards that depend on what was said."""

    name, instructions, action_format, max_turns = "chatter", "Keep talking.", AnyText(), 3

    def open(self, problem):
        return _Chat(problem.seed)


class _Chat(Session):
    def __init__(self, seed):
        self.start = Step(f"Topic {seed}: " + "the disk " * (seed % 3))

    def step(self, action):
        rng = random.Random(key_of(self.start.observation, action))
        return Step(f"Heard {len(str(action))}." + " fix" * rng.randrange(3), rng.random(), rng.random() < 0.3)


SIDES = {
    "type": "object",
    "properties": {"pick": {"enum": ["left", "right"]}},
    "required": ["pick"],
    "additionalProperties": False,
}


class Sides(Environment):
    """The observation names a side, and picking it pays."""

    name, instructions, action_format, max_turns, reply_tokens = "sides", "Pick.", JsonAction(SIDES, "a pick"), 1, 24
    scripts: ClassVar = {"random": lambda transcript, rng: f'{{"pick": "{rng.choice(["left", "right"])}"}}'}

    def open(self, problem):
        return _Side(problem.rng().choice(["left", "right"]))


class _Side(Session):
    def __init__(self, side):
        self.start = Step(side, fixed=False)

    def step(self, action):
        right = action["pick"] == self.start.observation
        return Step("", float(right), True, right)

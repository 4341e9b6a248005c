"""Small environments, written as a user would write them."""

import random
from pathlib import Path

from envs import registry

HERE = Path(__file__)


def toy(name, **options):
    return registry.load(f"{HERE}:{name}", options)


def result(observation="ok", reward=0.0, done=False, **more):
    return {"observation": observation, "reward": reward, "done": done, **more}


class InvalidAction(Exception):
    pass


class Parity:
    """Sound: three numbers, each to be called odd or even."""

    instructions = "Answer odd or even."
    tasks = ("small", "large")
    levels = (0, 1, 2)
    max_turns = 3

    def reset(self, seed, task, level):
        rng = random.Random(f"{seed} {level}")
        self.numbers = [rng.randrange(100) + 1000 * (task == "large") for _ in range(3)]
        self.right = 0
        return f"Is {self.numbers[0]} odd or even?"

    def expert(self):
        return "odd" if self.numbers[0] % 2 else "even"

    def step(self, action):
        if action == "refuse":
            raise InvalidAction("Not that.")
        if action == "crash":
            raise KeyError("lost")
        right = action == self.expert()
        self.right += right
        self.numbers.pop(0)
        text = f"Is {self.numbers[0]} odd or even?" if self.numbers else "Over."
        return result(text, float(right), not self.numbers, fixed=self.right == 3, parts={"right": float(right)})


class SimulatedParity(Parity):
    def simulate(self, action):
        return float(action == self.expert())


class Secret:
    """Sound, though every problem starts with the same words."""

    def reset(self, seed):
        self.secret, self.turns = random.Random(seed).randint(1, 9), 0
        return "Guess my number, from 1 to 9."

    def step(self, action):
        self.turns += 1
        won = action == str(self.secret)
        return result("No.", float(won), won or self.turns == 4, fixed=won)

    def expert(self):
        return self.secret


class Constant:
    """Pays `reward` for anything, and ends after `turns`."""

    def __init__(self, reward=0.0, turns=4):
        self.reward, self.turns = reward, turns

    def reset(self, seed):
        return f"Problem {seed}."

    def step(self, action):
        self.turns -= 1
        return result("ok", self.reward, self.turns == 0)

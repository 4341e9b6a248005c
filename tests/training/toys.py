"""Small environments for whole runs. Each stands for a kind that a user may bring."""

import random
from typing import ClassVar

from envs import registry
from envs.actions import JsonAction
from envs.core import Environment, Session, Step
from envs.random_actions import random_script


def choice(*values, **more):
    fields = {"move": {"enum": list(values)}, **more}
    return JsonAction({"type": "object", "properties": fields, "required": list(fields)}, "a move")


class Toy(Environment):
    """A subclass gives `begin`, which makes a state, `show`, and `act`, which gives a reward and whether it is over."""

    name, instructions, reply_tokens = "toy", "Play.", 24

    def __init__(self, **attributes):
        super().__init__()
        vars(self).update(attributes)
        self.scripts = {**self.scripts, "random": random_script(self.action_format)}
        self.opened = []

    def open(self, problem):
        self.requests += 1
        self.opened.append(problem)
        return _Game(self, problem.rng())

    def legal(self, state):
        return {}

    def succeeded(self, reward):
        return None


class _Game(Session):
    def __init__(self, env, rng):
        self.env, self.rng, self.state = env, rng, env.begin(rng)
        self.start = Step(env.show(self.state), legal=env.legal(self.state), fixed=env.succeeded(0))

    def step(self, action):
        env, state = self.env, self.state
        env.requests += 1
        assert action["move"] in env.legal(state).get("move", [action["move"]])
        reward, done = env.act(state, action, self.rng)
        return Step(env.show(state), reward, done, env.succeeded(reward), legal=env.legal(state))


class Corridor(Toy):
    """The goal is six steps from the wall, where only `right` is legal, and is the only reward."""

    action_format, max_turns = choice("left", "right"), 12

    def begin(self, rng):
        return {"place": rng.randrange(3)}

    def show(self, state):
        return f"place: {state['place']}, goal: 6"

    def legal(self, state):
        return {"move": ("right",)} if state["place"] == 0 else {}

    def act(self, state, action, rng):
        state["place"] += 1 if action["move"] == "right" else -1
        return float(state["place"] == 6), state["place"] == 6


class Wager(Toy):
    """A bet wins 1 or loses 1, with the odds that are shown. The luckiest episode of any problem is one that bets."""

    action_format, max_turns = choice("bet", "pass"), 3

    def begin(self, rng):
        return {"odds": rng.choice(["good", "poor"])}

    def show(self, state):
        return "odds: " + " ".join([state["odds"]] * 4)

    def act(self, state, action, rng):
        won = rng.random() < (0.75 if state["odds"] == "good" else 0.25)
        state["odds"] = rng.choice(["good", "poor"])
        return (0.0 if action["move"] == "pass" else 1.0 if won else -1.0), False


class NumberedWager(Wager):
    """No observation ever comes twice."""

    def act(self, state, action, rng):
        state["ticket"] = rng.randrange(10**9)
        return super().act(state, action, rng)

    def begin(self, rng):
        return super().begin(rng) | {"ticket": rng.randrange(10**9)}

    def show(self, state):
        return f"ticket: {state['ticket']}, {super().show(state)}"


class Ticket(Toy):
    """One turn. Its action has a remark, a remark that is paid for, and an answer that random play never finds."""

    text: ClassVar = {"type": "string", "maxLength": 12}
    action_format, max_turns, reply_tokens = choice("a", "b", reasoning=text, note=text, answer=text), 1, 96

    def begin(self, rng):
        return {"right": rng.choice("ab")}

    def show(self, state):
        return f"Choose {state['right']} and please explain yourself fully"

    def act(self, state, action, rng):
        return (action["move"] == state["right"]) + 0.01 * len(action["note"]) + (
            action["answer"] == "unguessable"
        ), True


class Form(Toy):
    """One turn. Its action is a choice, and words that may be left out and that random play never gets right."""

    fields: ClassVar = {"move": {"enum": ["a", "b", "c"]}, "words": {"type": "string", "maxLength": 12}}
    action_format, max_turns = JsonAction({"type": "object", "properties": fields, "required": ["move"]}, "a move"), 1
    needs_words = words_are_the_answer = False

    def begin(self, rng):
        return {"right": rng.choice("abc")}

    def show(self, state):
        return " ".join([state["right"]] * 4)

    def act(self, state, action, rng):
        if self.needs_words and "words" not in action:
            return -1.0, True
        choice = 0.1 * (action["move"] == "a") if self.words_are_the_answer else action["move"] == state["right"]
        return choice + (action.get("words") == "unguessable"), True


def using(monkeypatch, env):
    """Makes `env` the environment of every run that is started, and gives the settings that name it."""
    load = registry.load
    monkeypatch.setattr(registry, "load", lambda spec, *rest: env if "toy.test" in spec else load(spec, *rest))
    return {"env": "http://toy.test"}


def always(move):
    return lambda transcript, rng=random: f'{{"move": "{move}"}}'

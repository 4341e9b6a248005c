"""Ways to find and play a problem of a wanted shape."""

import json

from envs.builtin.authz.problems import generate


def call(tool, **arguments):
    return json.dumps({"tool": tool, **arguments})


def find(env, task, wanted=lambda app: True, level=0, split="train"):
    """The first problem whose app is `wanted`, and the app."""
    for seed in range(3000):
        problem = env.problem(seed, split, level, task)
        if wanted(app := generate(problem)):
            return problem, app
    raise AssertionError("no such problem")


def note_app(env, task, verb, **route):
    """A level 0 problem on the notes app, whose one route has this verb and these attributes."""

    def wanted(app):
        [only] = app.routes
        return app.kind.noun == "note" and only.verb == verb and all(getattr(only, k) == v for k, v in route.items())

    return find(env, task, wanted)[0]

"""Lists what a program can rely on, one fact a line, for whichever Gymdeck is first on the path.

`surface.json` holds these lists for release a414708. To capture a release, unpack it and run:

    PYTHONPATH=RELEASE python -P tests/release/surface.py > tests/release/surface.json
"""

import argparse
import dataclasses
import inspect
import io
import json
import re
import shutil
import sys
import tempfile
from contextlib import closing, redirect_stdout, suppress
from pathlib import Path
from unittest import mock

STORED = Path(__file__).with_name("format-1")
_STORED_HOME = "/home/user1"
_COMMANDS = ["check", "eval", "export", "pairs", "play", "push", "resume", "runs", "serve", "stop", "train", "ui"]


def stored_run(folder):
    """Copies the release's stopped run to `folder/runs/stopped` and its model beside that, as if made there."""
    shutil.copytree(STORED / "model", folder / "model")
    run = shutil.copytree(STORED / "stopped", folder / "runs" / "stopped")
    for file in [run / "config.json", *run.rglob("adapter_config.json")]:
        file.write_text(file.read_text().replace(_STORED_HOME, str(folder)))
    for marker in run.rglob("complete.json"):
        record = json.loads(marker.read_text())
        record["sizes"]["adapter_config.json"] = marker.with_name("adapter_config.json").stat().st_size
        marker.write_text(json.dumps(record))
    return run


def parser_of(*words):
    """The parser whose help `gymdeck WORDS --help` would print."""
    from gymdeck.cli import main

    with mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as shown, suppress(SystemExit):
        main([*words, "--help"])
    return shown.call_args.args[0] if shown.called else argparse.ArgumentParser(add_help=False)


def commands():
    for words in [[], *([name] for name in _COMMANDS)]:
        command, actions = " ".join(["gymdeck", *words]), parser_of(*words)._actions
        needed = [action for action in actions if action.required and action.nargs not in ("?", "*")]
        yield from (f"{command} needs at most {most} arguments" for most in range(len(needed), 3))
        for position, _ in enumerate(action for action in actions if not action.option_strings):
            yield f"{command} takes argument {position + 1}"
        for action in actions:
            for flag in action.option_strings:
                if action.nargs in (0, "?", "*"):
                    yield f"{command} {flag}"
                if action.nargs != 0:
                    yield f"{command} {flag} VALUE"
                if action.nargs in ("+", "*"):
                    yield f"{command} {flag} VALUE VALUE"


def _fields(owner, model):
    for name, field in model.model_json_schema()["properties"].items():
        yield f"{owner}: {name}"
        for option in field.get("anyOf", [field]):
            if "enum" in option:
                yield from (f"{owner}: {name} may be {value!r}" for value in option["enum"])
            elif "type" in option:
                yield f"{owner}: {name} may be of type {option['type']}"


def settings():
    from envs import registry
    from envs.remote import RemoteOptions
    from training.config import RunConfig

    yield from _fields("run", RunConfig)
    yield from _fields("server", RemoteOptions)
    for name in registry.BUILT_IN:
        with closing(registry.load(name)) as env:
            yield from _fields(name, env.options_model)
            yield from (f"{name} has the task {task}" for task in env.tasks)
            yield from (f"{name} has level {level}" for level in env.levels)
            yield from (f"{name} has the script {script}" for script in env.scripts)


def variables():
    import envs

    root = Path(envs.__file__).parents[1]
    for package in ("envs", "training", "gymdeck"):
        for file in (root / package).rglob("*.py"):
            yield from re.findall(r'"(GYMDECK_[A-Z_]+)"', file.read_text())


def routes():
    from envs import registry, serve

    with closing(registry.load("payments")) as env:
        for route in serve.make_server(env).config.app.routes:
            yield from (f"{method} {route.path}" for method in getattr(route, "methods", None) or ["WEBSOCKET"])


def _parameters(name, function):
    yield name
    parameters = inspect.signature(function).parameters.values()
    needed = sum(parameter.default is parameter.empty for parameter in parameters)
    yield from (f"{name} needs at most {most} arguments" for most in range(needed, 6))
    for position, parameter in enumerate(parameters):
        yield f"{name} takes {parameter.name}"
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"{name} takes {parameter.name} as argument {position + 1}"


def _members(kind):
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    for name in {*dir(kind), *inspect.get_annotations(kind), *fields}:
        if not name.startswith("_"):
            member, title = getattr(kind, name, None), f"{kind.__name__}.{name}"
            yield from _parameters(title, member) if inspect.isfunction(member) else [title]


def python():
    """The two entry points, and what they return."""
    from envs.core import Environment, Problem, Session, Step
    from envs.remote import connect
    from training.runs import EpisodeEntry, Run, list_runs

    yield from _parameters("training.runs.list_runs", list_runs)
    yield from _parameters("envs.remote.connect", connect)
    for kind in (Environment, Problem, Session, Step, EpisodeEntry):
        yield from _members(kind)
    yield from (fact for fact in _members(Run) if re.match(r"Run\.(status|steps|episodes?)\b", fact))


def _keys(name, value):
    if isinstance(value, list):
        for item in value:
            yield from _keys(name, item)
    elif isinstance(value, dict):
        yield from (f"{name} gives {key}" for key in value)


def stored_records(runs):
    """The keys that scripts read from a run, from Python and from `gymdeck runs --json`."""
    from gymdeck.cli import main
    from training.runs import list_runs

    (run,) = list_runs(runs)
    yield from _keys("status", run.status.model_dump())
    yield from _keys("steps", [row.model_dump() for row in run.steps()])
    yield from _keys("episode", [run.episode(entry.offset) for entry in run.episodes("grpo", step=1)])
    with redirect_stdout(io.StringIO()) as printed:
        main(["runs", "--runs", str(runs), "--json"])
    yield from _keys("gymdeck runs --json", json.loads(printed.getvalue()))


def api(client):
    """The named endpoints of a dashboard that holds the stored run."""
    for name, endpoint in client.view_api(return_format="dict")["named_endpoints"].items():
        yield name
        for position, parameter in enumerate(endpoint["parameters"]):
            yield f"{name} takes {parameter['parameter_name']} as argument {position + 1}"
        needed = sum(not parameter["parameter_has_default"] for parameter in endpoint["parameters"])
        yield from (f"{name} needs at most {most} arguments" for most in range(needed, 3))
    for name in ("/runs", "/status", "/steps", "/results"):
        yield from _keys(name, client.predict(api_name=name))


def capture(folder):
    from gradio_client import Client

    from tests.dashboard.driving import serving

    runs = stored_run(folder).parent
    found = {part.__name__: part() for part in (commands, settings, variables, routes, python)}
    found["stored_records"] = stored_records(runs)
    with serving(runs) as site, closing(Client(site.url, verbose=False)) as client:
        found["api"] = list(api(client))
    return {name: sorted(set(facts)) for name, facts in found.items()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        captured = capture(Path(scratch))
    print(json.dumps(captured, indent=1))

"""Find out, without a model, whether an environment is worth training on."""

from __future__ import annotations

import argparse
import json
import sys
import textwrap
from collections.abc import Iterator
from contextlib import closing, redirect_stdout
from typing import TYPE_CHECKING

from envs.errors import GymdeckError
from gymdeck.commands._shared import add_env_flags, open_env, safe

if TYPE_CHECKING:
    from envs.check import CheckReport


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("env", metavar="ENV", help="A built-in's name, a server's URL, or file.py:Class")
    parser.add_argument("--json", action="store_true", help="Print only the report, as JSON")
    add_env_flags(parser)


def run(args: argparse.Namespace) -> int:
    from envs.check import check

    try:
        # What a user's environment prints must not end up in the report.
        with redirect_stdout(sys.stderr), closing(open_env(args)) as env:
            report = check(env)
    except GymdeckError as error:
        if args.json:
            print(json.dumps({"ok": False, "error": str(error), "warnings": []}))
        raise
    print(json.dumps(report.model_dump()) if args.json else safe("\n".join(_lines(report))))
    return 0


def _lines(report: CheckReport) -> Iterator[str]:
    from envs.attempt import clip

    facts = {
        "Environment": report.name,
        "Dialect": report.dialect,
        "Sessions": report.sessions or "no limit",
        "Seeding": report.seeding,
        "Latency": "unknown" if report.latency_ms is None else f"{report.latency_ms:g} ms a step",
        "Tasks": clip(", ".join(report.tasks), 400),
        "Levels": ", ".join(map(str, report.levels)),
        "Turns": f"at most {report.max_turns}",
        "Action": clip(json.dumps(report.action_schema), 400) if report.action_schema else "unknown",
    }
    yield from (f"{name:<12} {value}" for name, value in facts.items())
    for title, text in (("Prompt", report.prompt), ("First observation", report.first_observation)):
        yield f"\n{title}\n{textwrap.indent(clip(text, 1200), '  ')}"
    yield f"\n{'Agent':<12} {'Episodes':>8} {'Reward':>8} {'Fixed':>8}"
    for agent, result in report.agents.items():
        fixed = "unknown" if result.fix_rate is None else f"{result.fix_rate:.0%}"
        yield f"{agent:<12} {result.episodes:>8} {result.reward:>8.3f} {fixed:>8}"
    yield from (f"\nNote: {note}" for note in report.notes)
    yield from (f"\nWarning ({warning.code}): {warning.message}" for warning in report.warnings)
    yield "\nWarnings never block a run." if report.warnings else "\nNo warnings."

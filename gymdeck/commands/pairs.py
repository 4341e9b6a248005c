"""Collect preference pairs for DPO, from an environment or from a run's own groups."""

from __future__ import annotations

import argparse
import os
from contextlib import closing
from pathlib import Path

from envs.errors import BadInput
from gymdeck.commands._shared import add_env_flags, find_run, open_env, safe, say

_DIFFICULTY = 2


def configure(parser: argparse.ArgumentParser) -> None:
    from envs.registry import ENV_HELP

    parser.epilog = "The variables ENV_URL, MAX_STEPS, GROUP_SIZE, DIFFICULTY and SEED stand in for flags not given."
    source = parser.add_mutually_exclusive_group()
    source.add_argument("env", metavar="ENV", nargs="?", help=f"{ENV_HELP}. Or a run's folder")
    source.add_argument("--env-url", metavar="URL", help="The same as ENV")
    source.add_argument("--run", metavar="DIR", help="Take pairs from this run's GRPO groups. A folder or a name")
    parser.add_argument("--output", type=Path, default=Path("pairs.jsonl"), help="Default: %(default)s")
    parser.add_argument("--max-steps", type=int, help="States to visit, each giving at most one pair (default: 200)")
    parser.add_argument("--group-size", type=int, help="Actions to sample in each state (default: 8)")
    parser.add_argument("--difficulty", "--level", type=int, help="The level (default: 2, or the nearest there is)")
    parser.add_argument("--seed", type=int, help="Default: 42")
    parser.add_argument("--task", help="One task only (default: all)")
    parser.add_argument("--agent", help="The scripted agent to sample (default: the expert once, then random)")
    add_env_flags(parser)


def run(args: argparse.Namespace) -> int:
    from training.data.pairs import pairs_from_run, write_pairs

    args.output = args.output.expanduser()
    if folder := args.run or (args.env if args.env and os.path.isfile(f"{args.env}/config.json") else None):
        for flag in ("max_steps", "group_size", "difficulty", "seed", "task", "agent", "env_option"):
            if getattr(args, flag) not in (None, []):
                raise BadInput(f"--{flag.replace('_', '-')} is for sampling an environment. Leave it out for a run.")
        count = write_pairs(pairs_from_run(find_run(folder)), args.output)
    else:
        count = _from_env(args)
    print(safe(f"Wrote {count} pair{'s' * (count != 1)} to {args.output}"))
    return 0


def _from_env(args: argparse.Namespace) -> int:
    from training.data.pairs import pairs_from_env, write_pairs

    args.env = args.env or args.env_url or os.environ.get("ENV_URL")
    if not args.env:
        raise BadInput("Name an environment, as in `gymdeck pairs payments`, or give --env-url or --run.")
    given = {name: _number(args, name) for name in ("max_steps", "group_size", "seed")}
    level = _number(args, "difficulty")
    with closing(open_env(args)) as env:
        if level is None:
            levels = [one for one in env.levels if args.task in (None, *env.tasks_in("train", one))] or env.levels
            level = min(levels, key=lambda one: abs(one - _DIFFICULTY))
            if level != _DIFFICULTY and len(env.levels) > 1:
                say(f"Using level {level}, the nearest to {_DIFFICULTY}.")
        settings = {name: value for name, value in given.items() if value is not None}
        return write_pairs(pairs_from_env(env, level=level, task=args.task, agent=args.agent, **settings), args.output)


def _number(args: argparse.Namespace, name: str) -> int | None:
    """The flag, or else the variable of the same name."""
    flag, variable = getattr(args, name), os.environ.get(name.upper(), "").strip()
    if flag is not None or not variable:
        return flag
    try:
        return int(variable)
    except ValueError:
        raise BadInput(f"The variable {name.upper()} is {variable!r}, but must be a whole number.") from None

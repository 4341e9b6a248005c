"""Score a scripted agent, a run's trained agent or a model on an environment."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import closing, redirect_stdout
from typing import Any

from envs.errors import BadInput
from gymdeck.commands._shared import add_env_flags, open_env, safe


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("env", metavar="ENV", help="A built-in environment's name, a server's URL, or file.py:Class")
    parser.add_argument(
        "--agent", required=True, metavar="NAME|RUN_DIR|MODEL", help="Such as expert or random, a run, or a model"
    )
    parser.add_argument("--episodes", type=int, default=64, metavar="N", help="Problems to play. Default: 64")
    parser.add_argument("--task", help="One task only. Default: all")
    parser.add_argument("--level", type=int, metavar="N", help="One level only")
    parser.add_argument("--split", type=str.lower, default="test", help="train, validation or test. Default: test")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="Keys the sampling. The problems stay")
    parser.add_argument("--greedy", action="store_true", help="Always take a model's likeliest token")
    parser.add_argument("--json", action="store_true", help="Print JSON")
    add_env_flags(parser)


def _lines(scores: Mapping[str, Any], indent: str = "") -> Iterator[str]:
    for name, value in scores.items():
        if isinstance(value, Mapping):
            yield f"{indent}{name}:"
            yield from _lines(value, indent + "  ")
        else:
            shown = "unknown" if value is None else round(value, 3) if isinstance(value, float) else value
            yield f"{indent}{name}: {shown}"


def run(args: argparse.Namespace) -> int:
    from training.evaluation.scoring import score_agent

    if args.episodes < 1:
        raise BadInput(f"--episodes must be at least 1, not {args.episodes}.")
    # A user's environment may print, and standard output is for the result alone.
    with redirect_stdout(sys.stderr), closing(open_env(args)) as env:
        scores = score_agent(env, args.agent, args.episodes, args.task, args.level, args.split, args.greedy, args.seed)
    print(json.dumps(scores) if args.json else safe("\n".join(_lines(scores))))
    return 0

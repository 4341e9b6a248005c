"""Push a run's model, with a model card, to the Hugging Face Hub.

The token comes from HF_TOKEN or `hf auth login`.
"""

from __future__ import annotations

import argparse

from gymdeck.commands._shared import add_run_argument, find_run, safe


def configure(parser: argparse.ArgumentParser) -> None:
    add_run_argument(parser)
    parser.add_argument("repo", metavar="REPO", help="OWNER/NAME, or NAME for your own account")
    parser.add_argument("--public", action="store_true", help="Let everyone see it. Default: private")


def run(args: argparse.Namespace) -> int:
    from training.publish import push

    print(safe(push(find_run(args.run).path, args.repo, private=not args.public)))
    return 0

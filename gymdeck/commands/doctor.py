"""Check that this machine can train.

It runs the real pipeline on a small random model, with no network and no download, and reports the driver, the
gradients, the memory and the speed. The exit status is 1 if any check fails.
"""

from __future__ import annotations

import argparse
import signal
import sys
from typing import TYPE_CHECKING

from gymdeck.commands._shared import safe, say

if TYPE_CHECKING:
    from training.doctor import Check


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="A real model to check with, which may be downloaded. Default: a random one")
    parser.add_argument("--full-size", action="store_true", help="Give the random model 1.5B parameters")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or mps. Default: auto")
    parser.add_argument("--precision", default="auto", help="auto, float32, bf16 or fp16. Default: auto")
    parser.add_argument("--json", action="store_true", help="Print the checks as JSON")


def run(args: argparse.Namespace) -> int:
    from training.doctor import examine

    def show(check: Check) -> None:
        line = f"{'ok' if check.ok else 'FAILED':<7}{check.name:<12}{check.detail}"
        print(safe(line), file=sys.stderr if args.json else sys.stdout, flush=True)

    # Leaving by an exception ends the child process and deletes its model, which a plain SIGTERM would not.
    before = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        found = examine(args.model, args.device, precision=args.precision, full_size=args.full_size, on_check=show)
    finally:
        signal.signal(signal.SIGTERM, before)
    if args.json:
        print(found.as_json())
    failed = [check.name for check in found.checks if not check.ok]
    say("This machine can train." if found.ok else f"Failed: {', '.join(failed)}.")
    return 0 if found.ok else 1

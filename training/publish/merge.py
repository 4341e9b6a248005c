"""`python -m training.publish.merge ADAPTER OUT PRECISION`: a process of its own, so that no front end loads torch."""

from __future__ import annotations

import sys
from pathlib import Path

from envs.errors import GymdeckError
from training.policy import loading


def main(adapter: str, out: str, precision: str) -> None:
    try:
        policy = loading.load(adapter, precision, merge=True)
    except GymdeckError as error:
        sys.exit(str(error))
    policy.save(Path(out))


if __name__ == "__main__":
    main(*sys.argv[1:])

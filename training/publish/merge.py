"""`python merge.py ADAPTER OUT PRECISION`: a process of its own, so that no front end loads torch."""

from __future__ import annotations

import sys
from pathlib import Path

from envs.errors import GymdeckError
from training.policy.adapter_files import check_usable


def main(adapter: str, out: str, precision: str) -> None:
    try:
        check_usable(Path(adapter))  # Importing torch takes seconds, so the files are looked at first.
        from training.policy import loading

        policy = loading.load(adapter, precision, merge=True)
    except GymdeckError as error:
        sys.exit(str(error))
    policy.save(Path(out))


if __name__ == "__main__":
    main(*sys.argv[1:])

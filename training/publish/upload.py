"""`python upload.py PLAN`: sends the files that `training.publish.hub.push` has listed, in one commit."""

from __future__ import annotations

import json
import sys
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, get_session
from huggingface_hub.utils import disable_progress_bars

from envs.errors import BadInput, GymdeckError
from training import hub_client

_SILENCE_SECONDS = 60


def main(repo: str, private: bool, add: dict[str, str], delete: list[str]) -> None:
    disable_progress_bars()
    get_session().timeout = _SILENCE_SECONDS
    with hub_client.connect(f"push to {repo}") as api:
        api.create_repo(repo, private=private, exist_ok=True)
        adds, deletes = [CommitOperationAdd(*file) for file in add.items()], map(CommitOperationDelete, delete)
        api.create_commit(repo, [*adds, *deletes], commit_message="Add a model trained with Gymdeck")


if __name__ == "__main__":
    try:
        main(**json.loads(Path(sys.argv[1]).read_bytes()))
    except GymdeckError as error:
        print(error, file=sys.stderr)
        sys.exit(2 if isinstance(error, BadInput) else 3)

"""Warm-start data kept beside the runs: uploads, and episodes played in the Demo."""

from __future__ import annotations

import hashlib
import json
import re
import shutil
from pathlib import Path

from envs.errors import BadInput
from training.config.files import read_jsonl
from training.runs import files


def slug(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")[:60] or "data"


class Datasets:
    def __init__(self, root: Path) -> None:
        self._folder = root / ".data"

    def all(self) -> dict[str, Path]:
        return {path.name: path for path in sorted(self._folder.glob("*.jsonl"))}

    def add(self, upload: Path) -> tuple[str, int, str]:
        """The name it is kept under, its rows, and the warm start that they suit."""
        try:
            rows = read_jsonl(upload)
        except BadInput as error:
            raise BadInput(str(error).replace(str(upload), upload.name)) from None
        with upload.open("rb") as source:
            # Named by content, so that a later upload cannot change the data under a run that will be resumed.
            name = f"{slug(upload.stem)}-{hashlib.file_digest(source, 'sha256').hexdigest()[:6]}.jsonl"
            source.seek(0)
            with files.replacing(self._folder / name) as kept:
                shutil.copyfileobj(source, kept)
        return name, len(rows), "dpo" if "rejected" in rows[0][1] else "sft"

    def keep(self, env: str, messages: list[dict[str, str]]) -> tuple[str, int]:
        """Adds a chat to that environment's file of played episodes. Returns its name and how many it now holds."""
        path = self._folder / f"played-{slug(env)}.jsonl"
        path.parent.mkdir(parents=True, exist_ok=True)
        files.append(path, json.dumps({"messages": messages}).encode() + b"\n")
        return path.name, path.read_bytes().count(b"\n")

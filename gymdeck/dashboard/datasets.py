"""Files kept beside the runs: uploaded tables, uploaded warm-start data, and episodes played in the Demo."""

from __future__ import annotations

import hashlib
import json
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from envs.errors import unknown
from training.runs import files


def slug(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")[:60] or "data"


class KeptFiles:
    """A folder of files, which the page knows by their names alone."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def all(self) -> dict[str, Path]:
        return {path.name: path for path in sorted(self._folder.glob("[!.]*")) if path.is_file()}

    def path(self, name: str) -> Path:
        """Only names in the listing are accepted, so none can lead out of the folder."""
        if name not in (kept := self.all()):
            raise unknown("file", name, kept)
        return kept[name]

    def add(self, upload: Path) -> str:
        """Keeps a copy, and returns its name."""
        with upload.open("rb") as source:
            # It is named by its content, so a later upload cannot change the data under a run that will be resumed.
            name = f"{slug(upload.stem)}-{hashlib.file_digest(source, 'sha256').hexdigest()[:6]}"
            name += f".{slug(upload.suffix)}" if upload.suffix else ".jsonl"
            source.seek(0)
            with files.replacing(self._folder / name) as kept:
                shutil.copyfileobj(source, kept)
        return name

    def remove(self, name: str) -> None:
        self.path(name).unlink(missing_ok=True)


class Datasets(KeptFiles):
    """Warm-start data. Each environment's played episodes go into one file, with a chat on each line."""

    def __init__(self, root: Path) -> None:
        super().__init__(root / ".data")

    def played_name(self, env: str) -> str:
        return f"played-{slug(env)}.jsonl"

    def keep(self, env: str, rows: Sequence[Mapping[str, Any]]) -> tuple[str, int]:
        """Adds rows to that environment's played file. Returns its name and how many rows it now holds."""
        path = self._folder / self.played_name(env)
        path.parent.mkdir(parents=True, exist_ok=True)
        if rows and "role" in rows[0]:
            rows = [{"messages": rows}]
        files.append(path, b"".join(json.dumps(row).encode() + b"\n" for row in rows))
        return path.name, path.read_bytes().count(b"\n")

    def rows(self, name: str) -> list[dict[str, Any]]:
        """The rows of a played file, which are none if it does not exist."""
        return [json.loads(line) for line in self._lines(name)]

    def remove_row(self, name: str, index: int) -> None:
        lines = [line for number, line in enumerate(self._lines(name)) if number != index]
        if not lines:
            self.remove(name)
            return
        with files.replacing(self.path(name)) as kept:
            kept.writelines(lines)

    def _lines(self, name: str) -> list[bytes]:
        path = self.all().get(name)
        return path.read_bytes().splitlines(keepends=True) if path else []

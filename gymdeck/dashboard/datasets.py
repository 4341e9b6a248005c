"""Files kept beside the runs: uploaded tables, uploaded warm-start data, and episodes played in the Demo."""

from __future__ import annotations

import hashlib
import re
import shutil
from pathlib import Path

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

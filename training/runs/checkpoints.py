"""checkpoint-N folders. One counts only once it has a manifest, and while its files match that."""

from __future__ import annotations

import os
import re
import shutil
from pathlib import Path

from training.runs import files

FOLDER = "checkpoints"
MANIFEST = "complete.json"


def numbered(run: Path) -> dict[int, Path]:
    """Every checkpoint folder, whole or not, by rising step."""
    matches = ((re.fullmatch(r"checkpoint-([0-9]+)", path.name), path) for path in (run / FOLDER).glob("checkpoint-*"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def _is_complete(checkpoint: Path) -> bool:
    try:
        sizes = files.read_json(checkpoint / MANIFEST)["sizes"]  # type: ignore[index]
        return all((checkpoint / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError, TypeError, KeyError, AttributeError):
        return False


def complete(run: Path) -> dict[int, Path]:
    return {step: path for step, path in numbered(run).items() if _is_complete(path)}


def mark_complete(run: Path, step: int) -> None:
    checkpoint = run / FOLDER / f"checkpoint-{step}"
    sizes = {}
    for path in sorted(checkpoint.rglob("*")):
        if path.is_file() and path.name != MANIFEST:
            with path.open("r+b") as file:
                os.fsync(file.fileno())  # Or a power cut could leave a manifest over unwritten weights.
            sizes[path.relative_to(checkpoint).as_posix()] = path.stat().st_size
    if not sizes:
        raise FileNotFoundError(f"{checkpoint} holds no files")
    files.write_json(checkpoint / MANIFEST, {"step": step, "sizes": sizes})


def prune(run: Path, keep: int) -> None:
    """Deletes all but the newest `keep` complete checkpoints, and whatever a kill left half-written."""
    kept = list(complete(run))[-keep:]
    for step, path in numbered(run).items():
        if step not in kept:
            shutil.rmtree(path, ignore_errors=True)

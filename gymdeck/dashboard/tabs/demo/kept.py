"""The episodes that the owner played and kept. Each environment has a file of them, which a warm start can imitate."""

from __future__ import annotations

import hashlib
import json
import threading
from pathlib import Path
from typing import Any

from envs.core import Episode
from envs.errors import BadInput
from gymdeck.dashboard.datasets import slug
from training.data.chats import chat_rows
from training.runs import files


class KeptEpisodes:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = threading.Lock()

    def add(self, env_name: str, prompt: str, episode: Episode) -> tuple[str, int]:
        """Returns the file's name, and how many episodes it now holds."""
        rows = chat_rows(prompt, episode.record())
        if not rows:
            raise BadInput("This episode has no valid action to learn from.")
        path = self._folder / f"played-{slug(env_name)}.jsonl"
        with self._lock:
            lines = [*_lines(path), *(json.dumps(row).encode() for row in rows)]
            _write(path, lines)
        return path.name, len(lines)

    def all(self) -> dict[str, list[dict[str, Any]]]:
        """By file, each episode's `key` and its `messages` after the prompt."""
        return {
            path.name: [{"key": key, "messages": _messages(line)} for key, line in _keyed(path).items()]
            for path in self._paths()
        }

    def remove(self, key: str) -> None:
        with self._lock:
            for path in self._paths():
                if (lines := _keyed(path)).pop(key, None):
                    _write(path, list(lines.values()))

    def _paths(self) -> list[Path]:
        return sorted(self._folder.glob("played-*.jsonl"))


def _lines(path: Path) -> list[bytes]:
    return [line for line in path.read_bytes().splitlines() if line.strip()] if path.exists() else []


def _keyed(path: Path) -> dict[str, bytes]:
    """A key names a line's place and the file's content, so a second click cannot remove the line that moved up."""
    lines = _lines(path)
    version = hashlib.sha256(b"\n".join([path.name.encode(), *lines])).hexdigest()[:12]
    return {f"{version}-{index}": line for index, line in enumerate(lines)}


def _messages(line: bytes) -> list[dict[str, str]]:
    try:
        return [message for message in json.loads(line)["messages"] if message["role"] != "system"]
    except (ValueError, KeyError, TypeError):  # The file was edited by hand. The line can still be seen and removed.
        return [{"role": "user", "content": line.decode(errors="replace")}]


def _write(path: Path, lines: list[bytes]) -> None:
    if not lines:
        path.unlink()
        return
    with files.replacing(path) as file:
        file.writelines(line + b"\n" for line in lines)

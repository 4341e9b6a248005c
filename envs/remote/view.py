"""What the agent sees of an observation."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from envs.remote.dialects.replies import ID_KEYS, Reading

Path = tuple[str, ...]

_BOOKKEEPING = frozenset(
    {*ID_KEYS, "reward", "step_reward", "cumulative_reward", "total_reward", "done", "terminated", "truncated", "info"}
    | {"request_id", "seed", "action_schema"}
)
_METADATA_BOOKKEEPING = frozenset(
    {"fixed", "fixed_known", "termination_reason", "scenario_id", "parts", "measures", "answer", "solution", "label"}
)
_ANSWERS = re.compile(r"ground_truth.*|(correct|expected|gold|reference)_(answer|solution|label|action)s?")
_RANDOM_KEY = re.compile(r"(?i)(^|_)(id|uuid|uid|nonce|token|time|timestamp|ts|at|elapsed|latency|ms)$")
_RANDOM_TEXT = re.compile(
    r"(?i)[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
    r"|(?:\d{4}-\d\d-\d\d[T ])?\d\d:\d\d:\d\d(?:\.\d+)?(?:Z|[+-]\d\d:?\d\d)?"
    r"|(?<![0-9a-z])[0-9a-f]{8,64}(?![0-9a-z])"
)
_PLAIN_NAMES = ("observation", "output", "message", "result", "text", "question", "prompt")
"""Names that add nothing to a field shown alone."""
_SHORT = 40
"""Values up to this many characters are repeated on every turn. Longer ones are shown only when they change."""


@dataclass(frozen=True)
class View:
    hidden: frozenset[str] = frozenset()
    verbatim: bool = False
    """Whether the server's `output` is the whole observation."""
    dropped: frozenset[Path] = frozenset()
    """Fields that hold only a random id or a time."""
    masked: frozenset[Path] = frozenset()
    """Text fields with random ids or times inside."""

    def fields(self, reading: Reading) -> dict[str, Any]:
        output = reading.output if self.verbatim else None
        seen = reading.observation if output is None else {"output": output}
        episode = str(reading.episode_id)
        return self._clean(seen, (), episode if _RANDOM_TEXT.search(episode) else "")

    def text(self, reading: Reading, before: Reading | None = None) -> str:
        fields = self.fields(reading)
        if self.verbatim and reading.output is not None:
            return _printable(fields.get("output", ""))
        lines = _lines(fields)
        if len(lines) == 1:
            ((name, only),) = lines.items()
            if name in _PLAIN_NAMES or (len(fields) == 1 and isinstance(fields.get(name), str)):
                return _printable(only)
        old = _lines(self.fields(before)) if before else {}
        news = {name: text for name, text in lines.items() if len(text) <= _SHORT or old.get(name) != text}
        text = "\n".join(f"{name}:{chr(10) if chr(10) in text else ' '}{text}" for name, text in news.items())
        return _printable(text or ("(no change)" if lines else "(nothing to see)"))

    def _clean(self, value: Any, path: Path, episode: str) -> Any:
        if isinstance(value, dict):
            shown = ((name, item) for name, item in value.items() if self._shows((*path, name)))
            return {name: self._clean(item, (*path, name), episode) for name, item in shown}
        if isinstance(value, list):
            return [self._clean(item, path, episode) for item in value]
        if isinstance(value, str) and episode:
            value = value.replace(episode, "...")
        return _RANDOM_TEXT.sub("...", value) if isinstance(value, str) and path in self.masked else value

    def _shows(self, path: Path) -> bool:
        name, dotted = path[-1], ".".join(path)
        if path in self.dropped or {name, dotted, f"observation.{dotted}", f"state.{dotted}"} & self.hidden:
            return False
        if path[:-1] == ("metadata",) and name in _METADATA_BOOKKEEPING:
            return False
        return not (_ANSWERS.fullmatch(name) or (path[:-1] in ((), ("metadata",)) and name in _BOOKKEEPING))

    def ignoring_noise(self, first: Reading, second: Reading, needed: set[str]) -> View:
        """A view in which two starts look the same, if only random ids and times set them apart.

        Fields named in `needed` stay, because an action has to quote them.
        """
        ones, others = list(_leaves(self.fields(first), ())), list(_leaves(self.fields(second), ()))
        if [path for path, _ in ones] != [path for path, _ in others]:
            return self
        dropped, masked = set(self.dropped), set(self.masked)
        for (path, one), (_, other) in zip(ones, others, strict=True):
            if repr(one) == repr(other):
                continue
            if path[-1] in needed or (path[-1] == "id" and any(name.endswith("_id") for name in needed)):
                return self
            if _RANDOM_KEY.search(path[-1]):
                dropped.add(path)
            elif isinstance(one, str) and _RANDOM_TEXT.sub("", one) == _RANDOM_TEXT.sub("", str(other)):
                masked.add(path)
            else:
                return self
        return View(self.hidden, self.verbatim, frozenset(dropped), frozenset(masked))


def _leaves(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _leaves(item, (*path, name))
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(item, path)
    else:
        yield path, value


def _lines(fields: dict[str, Any]) -> dict[str, str]:
    metadata = fields.get("metadata")
    if isinstance(metadata, dict):
        fields = {name: value for name, value in fields.items() if name != "metadata"}
        fields |= {name: value for name, value in metadata.items() if name not in fields}
    return {
        name: value.strip("\n")
        if isinstance(value, str)
        else json.dumps(value, ensure_ascii=False, separators=(",", ":"))
        for name, value in fields.items()
        if value not in (None, "", [], {})
    }


def _printable(text: str) -> str:
    """JSON can carry half a surrogate pair, which no tokenizer or file takes."""
    return text.encode(errors="replace").decode()

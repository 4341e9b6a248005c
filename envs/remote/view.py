"""What the agent sees of an observation."""

from __future__ import annotations

import json
import re
import time
from collections import Counter
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import lru_cache, partial
from typing import Any

from envs.remote.dialects.paths import Path, dotted, is_empty, is_number, leaves, printable, snake
from envs.remote.dialects.replies import ID_KEYS, Reading

_BOOKKEEPING = frozenset(
    {*ID_KEYS, "reward", "step_reward", "cumulative_reward", "total_reward", "done", "terminated", "truncated", "info"}
    | {"request_id", "seed", "action_schema"}
)
_METADATA_BOOKKEEPING = frozenset(
    {"fixed", "fixed_known", "termination_reason", "scenario_id", "parts", "measures", "answer", "solution", "label"}
)
_TRUE = "true|correct|gold|golden|reference|expected|right|oracle|hidden|secret|actual|real|gt|optimal|ideal"
_ANSWERS = re.compile(
    rf"_*(?:\w+_)?ground_?truth.*|_*(?:gt|gold|truth|answer_key|solution_key|y_true|oracle)"
    rf"|_*(?:{_TRUE})_(?:answer|solution|label|action|class|category|choice|option|diagnosi|decision|verdict|intent"
    r"|priority|urgency|severity|department|team)s?"
)
_MAY_BE_AN_ANSWER = re.compile(
    rf"(^|_)({_TRUE}|answer|solution|label|target|best|preferred|recommended|key|truth)s?(_|$)"
)
_FEEDBACK = re.compile(
    r"(^|_)(results?|output|stdout|stderr|errors?|exception|traceback|message|msg|feedback|rows|columns|response"
    r"|warnings?|instructions?|task_description|(legal|valid|available|allowed)_\w+)$"
)
_HISTORY = re.compile(r"history|(^|_)(logs?|messages|conversation|transcript|previous|past|taken)(_|$)")
_RANDOM_KEY = re.compile(
    r"(^|_)(id|uuid|uid|nonce|token|time|timestamp|ts|at|elapsed|latency|ms|duration)$|^(elapsed|wall|uptime)_"
)
_NUMBER = re.compile(r"-?\d+(?:\.\d+)?(?:e[+-]?\d+)?")
_DECIMAL = re.compile(r"-?\d+\.\d+(?:e[+-]?\d+)?")
_DATE = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d")
_RANDOM_TEXT = re.compile(
    r"(?i)[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
    r"|(?:\d{4}-\d\d-\d\d[T ])?\d\d:\d\d:\d\d(?:\.\d+)?(?:Z|[+-]\d\d:?\d\d)?"
    r"|(?<![0-9a-z])[0-9a-f]{8,64}(?![0-9a-z])"
)
_PLAIN_NAMES = ("observation", "output", "message", "result", "text", "question", "prompt")
"""Names that add nothing to a field shown alone."""
_SHORT = 40
"""Values up to this many characters are repeated on every turn. So are longer ones that often change."""
_LONGEST_NUMBER = 14
"""A longer float is an artefact of arithmetic or a raw random draw, whose last digits only cost tokens."""


@lru_cache(maxsize=4096)
def names_an_answer(name: str) -> bool:
    return bool(_ANSWERS.fullmatch(snake(name)))


@lru_cache(maxsize=4096)
def may_name_an_answer(name: str) -> bool:
    return names_an_answer(name) or bool(_MAY_BE_AN_ANSWER.search(snake(name)))


def names_feedback(name: str) -> bool:
    """Whether a field beside the observation is, by its name, something that the server says back to the agent."""
    return bool(_FEEDBACK.search(snake(name))) and not may_name_an_answer(name)


def spellings(path: Path) -> set[str]:
    """The ways in which an option may name a field."""
    return {path[-1], dotted(path), f"observation.{dotted(path)}", f"state.{dotted(path)}"}


@dataclass(frozen=True)
class View:
    hidden: frozenset[str] = frozenset()
    verbatim: bool = False
    """Whether the server's `output` is the whole observation."""
    dropped: frozenset[Path] = frozenset()
    """Fields that hold only a random id, a time or bookkeeping."""
    masked: frozenset[Path] = frozenset()
    """Text fields with random ids or times inside."""
    answers: frozenset[Path] = frozenset()
    """Fields that probing found to hold the answer, whatever their names."""
    feedback: frozenset[Path] = frozenset()
    """Fields beside the observation that probing found to answer the action, whatever their names."""
    shown: frozenset[str] = frozenset()
    """What the user wants shown in any case."""
    moving: frozenset[str] = frozenset()
    """Fields that often change. They are the state, which an agent with no history must see even when it repeats."""
    noisy: bool = False
    """Whether some numbers differ a little each time that a problem is started."""

    def fields(self, reading: Reading) -> dict[str, Any]:
        output = reading.output if self.verbatim else None
        seen = reading.observation if output is None else {"output": output}
        episode = str(reading.episode_id)
        episode = episode if _RANDOM_TEXT.search(episode) else ""
        fields = self._clean(seen, (), episode)
        for path, value in reading.outside.items() if output is None else ():
            if not is_empty(value) and self.shows_outside(path, value):
                value = self._clean(value, path, episode)
                if value not in fields.values():
                    fields[path[-1] if is_empty(fields.get(path[-1])) else dotted(path)] = value
        return fields

    def text(self, reading: Reading) -> str:
        return self.render(reading, self.fields(reading), {})

    def noting_what_moves(self, steps: list[tuple[Reading, Reading]]) -> View:
        pairs = [(_lines(self.fields(old)), _lines(self.fields(new))) for old, new in steps]
        changes = Counter(name for old, new in pairs for name in old.keys() & new.keys() if old[name] != new[name])
        return replace(self, moving=frozenset(name for name, count in changes.items() if 4 * count >= len(steps)))

    def render(self, reading: Reading, fields: dict[str, Any], earlier: dict[str, Any]) -> str:
        """`fields` as text, less what is long and was already in the `earlier` observation."""
        if self.verbatim and reading.output is not None:
            return printable(fields.get("output", ""))
        lines = _lines(fields)
        if len(lines) == 1:
            ((name, only),) = lines.items()
            if name in _PLAIN_NAMES or (len(fields) == 1 and isinstance(fields.get(name), str)):
                return printable(only)
        old = {name: text for name, text in _lines(earlier).items() if name not in self.moving}
        news = {name: text for name, text in lines.items() if len(text) <= _SHORT or old.get(name) != text}
        for name, items in fields.items():
            known = earlier.get(name)
            if not (known and isinstance(known, list) and isinstance(items, list) and name in news):
                continue
            if items[: len(known)] == known and _HISTORY.search(snake(name)):
                del news[name]
                news |= _lines({f"{name} (new)": items[len(known) :]})
        text = "\n".join(f"{name}:{chr(10) if chr(10) in text else ' '}{text}" for name, text in news.items())
        return printable(text or ("(no change)" if lines else "(nothing to see)"))

    def steady(self, text: str) -> str:
        """An observation's text without the numbers that noise can reach, for comparing two starts."""
        return (_NUMBER if self.noisy else _DECIMAL).sub("#", text)

    def _clean(self, value: Any, path: Path, episode: str) -> Any:
        if isinstance(value, dict):
            shown = ((name, item) for name, item in value.items() if self.shows((*path, name)))
            return {name: self._clean(item, (*path, name), episode) for name, item in shown}
        if isinstance(value, list):
            return [self._clean(item, path, episode) for item in value]
        if isinstance(value, float) and len(repr(value)) > _LONGEST_NUMBER:
            return round(value, 4) if abs(value) >= 0.1 else float(f"{value:.4g}")
        if isinstance(value, str) and episode:
            value = value.replace(episode, "...")
        return _RANDOM_TEXT.sub("...", value) if isinstance(value, str) and path in self.masked else value

    def shows(self, path: Path) -> bool:
        name = path[-1]
        if (self.hidden or self.shown) and (named := spellings(path) & (self.hidden | self.shown)):
            return not named & self.hidden
        if path in self.dropped or self.is_answer(path):
            return False
        if path[:-1] == ("metadata",) and name in _METADATA_BOOKKEEPING:
            return False
        return not (path[:-1] in ((), ("metadata",)) and name in _BOOKKEEPING)

    def is_answer(self, path: Path) -> bool:
        return path in self.answers or names_an_answer(path[-1])

    def shows_outside(self, path: Path, value: Any) -> bool:
        if (spellings(path) | {path[0]}) & self.hidden:
            return False
        if path in self.feedback or (spellings(path) | {path[0]}) & self.shown:
            return True
        # A figure in the reward is the reward's business, and a number elsewhere can be a query's result.
        wordy = isinstance(value, str) if path[0] == "reward" else not isinstance(value, bool)
        return wordy and path not in self.answers and path not in self.dropped and names_feedback(path[-1])

    def ignoring_noise(self, first: Reading, second: Reading, needed: set[str]) -> View:
        """A view without the random ids and times that set two replies apart, if little else does.

        Fields named in `needed` stay, because an action has to quote them.
        """
        ones, others = list(leaves(self.fields(first))), list(leaves(self.fields(second)))
        if [path for path, _ in ones] != [path for path, _ in others]:
            return self
        dropped, masked = set(self.dropped), set(self.masked)
        timings: set[Path] = set()
        chancy = False
        for (path, one), (_, other) in zip(ones, others, strict=True):
            if repr(one) == repr(other) and not _is_the_time(one):
                continue
            if path[-1] in needed or (path[-1] == "id" and any(name.endswith("_id") for name in needed)):
                return self
            if isinstance(one, float) and _RANDOM_KEY.search(snake(path[-1])) and not _is_the_time(one):
                timings.add(path)
            elif _RANDOM_KEY.search(snake(path[-1])) or (is_number(one) and _is_the_time(one)):
                dropped.add(path)
            elif isinstance(one, str) and _RANDOM_TEXT.sub("", one) == _RANDOM_TEXT.sub("", str(other)):
                masked.add(path)
            elif _DECIMAL.sub("", str(one)) != _DECIMAL.sub("", str(other)):
                return self
            else:
                chancy = True
        if not chancy:  # Where the game itself has chance in it, a latency or a duration may be part of its state.
            dropped |= timings
        # A field beside the observation is shown under its last name, and is judged by its whole path.
        beside = {path[-1]: path for path in first.outside if path[-1] not in first.observation}
        dropped |= {(*beside[path[0]], *path[1:]) for path in dropped if path[0] in beside}
        masked |= {(*beside[path[0]], *path[1:]) for path in masked if path[0] in beside}
        return replace(self, dropped=frozenset(dropped), masked=frozenset(masked))


def _is_the_time(value: Any) -> bool:
    """Whether a value tells the present time. Two quick replies can agree on it, and later ones will not."""
    if is_number(value):
        return any(abs(value / scale - time.time()) < 600 for scale in (1, 1000))
    found = _DATE.search(value) if isinstance(value, str) else None
    try:
        moment = datetime.fromisoformat(found[0]).replace(tzinfo=UTC).timestamp() if found else None
    except ValueError:
        return False
    # The server's time zone is unknown, and differs from ours by a multiple of a quarter of an hour.
    return moment is not None and abs(moment - time.time()) < 15 * 3600 and abs((moment - time.time() + 60) % 900) < 120


def _lines(fields: dict[str, Any]) -> dict[str, str]:
    metadata = fields.get("metadata")
    if isinstance(metadata, dict):
        fields = {name: value for name, value in fields.items() if name != "metadata"}
        fields |= {name: value for name, value in metadata.items() if name not in fields}
    compact = partial(json.dumps, ensure_ascii=False, separators=(",", ":"))
    shown = ((name, value) for name, value in fields.items() if not is_empty(value))
    return {name: value.strip("\n") if isinstance(value, str) else compact(value) for name, value in shown}

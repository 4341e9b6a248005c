r"""Complaints in people's own words. A model wrote and labelled them, and each file holds one style.

`train/` is for training, and `held_out/` has other styles, for testing. A file has one complaint a line, with `\n` for
a line break and `{slot}` for a name from the machine. A heading `## LOOK [FAULT ...] [@SERVICE]` labels the lines
below it with the first look that they call for, and may narrow the faults that can lie behind them. `@SERVICE`, there
or at the start of a line, says which service the complaint is about when it has no slot for one.
"""

from __future__ import annotations

import random
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Literal

Collection = Literal["train", "held_out"]

_FOLDER = Path(__file__).parent
_SLOT = re.compile(r"\{(\w+)\}")
_CULPRIT_SLOTS = frozenset({"pid", "name", "path", "line", "package", "dependency"})
_FAULTS_BY_LOOK: Mapping[str, tuple[str, ...]] = {
    "disk": ("disk_full",),
    "cpu": ("runaway_process",),
    "memory": ("memory_hog",),
    "config": ("nginx_syntax",),
    "port": ("port_bound",),
    "listeners": ("port_bound",),
    "firewall": ("blocked_port",),
    "rules": ("blocked_port",),
    "certificate": ("expired_cert",),
    "account": ("locked_account",),
    "package": ("missing_package",),
}
_WEIGHTS = {"disk": 30, "cpu": 30, "memory": 30, "status": 2.5, "journal": 0.7, "listeners": 0.6, "rules": 0.8}
_USUAL_WEIGHT = 6
"""How often each look's complaints are drawn, among those that suit a fault. Most faults fit `status` and `journal`,
so without weights those two would crowd out the others."""


@dataclass(frozen=True)
class Complaint:
    text: str
    look: str
    faults: tuple[str, ...]
    """The faults that can cause it. Empty when any can."""
    service: str | None

    @cached_property
    def slots(self) -> frozenset[str]:
        return frozenset(slot.lower() for slot in _SLOT.findall(self.text))

    @cached_property
    def _literals(self) -> list[str]:
        return _SLOT.split(self.text)[::2]

    def suits(self, fault: str, level: int) -> bool:
        """Level 0 names the culprit, and the other levels give a symptom. A port, user or domain may be either."""
        if self.faults and fault not in self.faults:
            return False
        if fault == "nginx_syntax" and self.service not in (None, "nginx"):
            return False
        if level > 0:
            return not self.slots & _CULPRIT_SLOTS
        return bool(self.faults and self.slots & (_CULPRIT_SLOTS | {"port", "user", "domain"}))

    def fill(self, slots: Mapping[str, object]) -> str:
        return _SLOT.sub(lambda slot: str(slots[slot[1]]), self.text)

    def match(self, text: str) -> dict[str, str] | None:
        """The slots' values, if `text` is this complaint."""
        if not all(literal in text for literal in self._literals):
            return None
        found = re.fullmatch(r"([\w/.-]*\w)".join(map(re.escape, self._literals)), text)
        return found and dict(zip(map(str.lower, _SLOT.findall(self.text)), found.groups(), strict=True))


def _labelled_lines(path: Path) -> Iterator[tuple[list[str], str]]:
    heading: list[str] = []
    for line in path.read_text(encoding="utf-8").splitlines():
        if line.startswith("## "):
            heading = line.split()[1:]
        elif line and not line.startswith("# "):
            yield heading, line


def _parse(heading: list[str], line: str) -> Complaint:
    look, *labels = heading
    if line.startswith("@"):
        label, _, line = line.partition(" ")
        labels.append(label)
    service = next((label[1:] for label in labels if label.startswith("@")), None)
    faults = tuple(label for label in labels if not label.startswith("@")) or _FAULTS_BY_LOOK.get(look, ())
    return Complaint(line.replace(r"\n", "\n"), look, faults, service)


@cache
def load(collection: Collection) -> tuple[Complaint, ...]:
    paths = sorted((_FOLDER / collection).glob("*.txt"))
    return tuple(_parse(heading, line) for path in paths for heading, line in _labelled_lines(path))


@cache
def asides(kind: Literal["keep", "hunch"]) -> tuple[str, ...]:
    return tuple(line for heading, line in _labelled_lines(_FOLDER / "asides.txt") if heading == [kind])


@cache
def _by_look(collection: Collection, fault: str, level: int) -> dict[str, list[Complaint]]:
    groups: dict[str, list[Complaint]] = {}
    for complaint in load(collection):
        if complaint.suits(fault, level):
            groups.setdefault(complaint.look, []).append(complaint)
    return groups


def draw(collection: Collection, fault: str, level: int, rng: random.Random) -> Complaint:
    groups = _by_look(collection, fault, level)
    (look,) = rng.choices(list(groups), [_WEIGHTS.get(look, _USUAL_WEIGHT) for look in groups])
    return rng.choice(groups[look])


def recognise(text: str) -> tuple[Complaint, dict[str, str]] | None:
    """The complaint that `text` was made from, and its slots. "site down" is itself before it is "{service} down"."""
    every = (*load("train"), *load("held_out"))
    matches = [(complaint, slots) for complaint in every if (slots := complaint.match(text)) is not None]
    return min(matches, key=lambda found: len(found[1]), default=None)

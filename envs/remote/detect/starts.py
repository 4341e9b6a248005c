"""How to make a server start a given Problem, found by experiment."""

from __future__ import annotations

import re
from collections import deque
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from envs.core import Problem, Split, key_of
from envs.errors import Outage
from envs.remote.detect.catalogue import Catalogue, number_levels, read_catalogue
from envs.remote.detect.probe import Prober
from envs.remote.dialects.link import Link, Start
from envs.remote.dialects.pages import Route
from envs.remote.dialects.replies import Reading
from envs.remote.view import View

Seeding = Literal["seeded", "fixed", "sequence", "random"]
Place = tuple[str, str]

TASK_KEYS = ("task_id", "task", "task_name", "scenario_id", "scenario")
_LEVEL_KEYS = ("difficulty", "level", "difficulty_level")
_SEED_RANGES: dict[Split, tuple[int, int]] = {
    "train": (0, 2_000_000_000),
    "validation": (2_000_000_000, 70_000_000),
    "test": (2_070_000_000, 70_000_000),
}
"""Disjoint, and all below 2**31, which some servers' generators insist on."""
_PROBE_SEEDS = (11, 11, 4022, 733, 58, 90_005, 733, 90_005, 4022, 58)
"""Each twice, at uneven distances, so that a server that merely cycles does not pass for a seeded one."""
_LONGEST_CYCLE = 16
_FEWEST_TO_HOLD_OUT = 8


@dataclass
class Starts:
    catalogue: Catalogue
    fixed: Start
    """The user's own reset arguments, which win over ours."""
    seed: Place | None = None
    task: Place | None = None
    level: Place | None = None
    seeding: Seeding = "fixed"
    positions: list[int] = field(default_factory=list)
    """For a sequence that each connection has to itself: how many resets come before each distinct start."""
    cycle: list[int] = field(default_factory=list)
    """For a sequence that all clients share: the key of each start's text."""
    few: bool = False
    """Whether different seeds were seen to give one start."""

    def arguments(self, problem: Problem) -> Start:
        start = self.fixed
        if self.catalogue.table:
            start = start.plus(("split", "body"), problem.split).plus(self.seed, problem.seed)
        else:
            first, count = _SEED_RANGES[problem.split]
            start = start.plus(self.seed, first + problem.seed % count)
        if task := self.catalogue.tasks.get(problem.task):
            start = start.plus(self.task, task.value)
        return start.plus(self.level, self.catalogue.levels.get(problem.level))

    def probing(self, seed: int, task: int = 0) -> Start:
        level = self.catalogue.level_numbers()[0]
        tasks = self.catalogue.tasks_in("train", level) or ("default",)
        return self.arguments(Problem(tasks[task % len(tasks)], level, "train", seed))

    @property
    def holds_out_by_count(self) -> bool:
        return len(self.positions or self.cycle) >= _FEWEST_TO_HOLD_OUT

    def _pick(self, items: list[int], problem: Problem) -> int:
        if self.holds_out_by_count:
            splits = ["train"] * 6 + ["validation", "test"]
            items = [item for index, item in enumerate(items) if splits[index % 8] == problem.split]
        # Consecutive seeds walk through the tasks first.
        return items[problem.seed // max(len(self.catalogue.tasks_in(problem.split, problem.level)), 1) % len(items)]

    def begin(self, link: Link, problem: Problem, view: View) -> Reading:
        start = self.arguments(problem)
        if self.cycle:
            wanted = self._pick(self.cycle, problem)
            for _ in range(2 * _LONGEST_CYCLE):
                if key_of(view.text(reading := link.reset(start))) == wanted:
                    return reading
            raise Outage("The server no longer cycles through the problems that it had. Connect to it again.")
        count = 1 + (self._pick(self.positions, problem) if self.positions else 0)
        return deque(link.resets(start, count), maxlen=1)[0]


def find_arguments(prober: Prober, route: Route, catalogue: Catalogue, given: dict[str, Any], by_level: bool) -> Starts:
    """Which of seed, task and difficulty the server's reset takes, and under what names."""
    fixed = Start()
    for name, value in given.items():
        fixed = fixed.plus(route.place(name) or (name, "body"), value)
    if catalogue.table:
        return Starts(catalogue, fixed, ("seed", "body"), ("task_id", "body"), ("difficulty", "body"))
    starts = Starts(catalogue, fixed, route.place("seed", "random_seed") or ("seed", "body"))
    if given.keys() & set(TASK_KEYS):
        starts.catalogue = Catalogue()
    elif place := route.place(*TASK_KEYS):
        starts.task = place
        listed = route.fields[place[0]][1].get("enum", [])
        if not catalogue.tasks and listed:
            starts.catalogue = read_catalogue(listed)
    if not given.keys() & set(_LEVEL_KEYS) and (place := route.place(*_LEVEL_KEYS)):
        levels = starts.catalogue.levels or _documented_levels(route.fields[place[0]][1])
        if levels and not any(task.difficulty is not None for task in starts.catalogue.tasks.values() if starts.task):
            starts.level, starts.catalogue.levels = place, levels
    elif catalogue.levels and route.open_ended and not given.keys() & set(_LEVEL_KEYS):
        starts.level = ("difficulty", "body")
    if starts.level is None:
        starts.catalogue.levels = {}
    _settle(prober, starts, route)
    place = route.place(*_LEVEL_KEYS) or (("difficulty", "body") if by_level and route.open_ended else None)
    if place and starts.catalogue.level_numbers() == (0,) and not starts.level and place[0] not in given:
        _try_levels(prober, starts, place)
    return starts


def _documented_levels(schema: dict[str, Any]) -> dict[int, Any]:
    written = re.search(r"\b(\d{1,2})\s*(?:-|to|\.\.)\s*(\d{1,2})\b", schema.get("description", ""))
    low, high = schema.get("minimum", written and written[1]), schema.get("maximum", written and written[2])
    if "enum" in schema or low is None or high is None or schema.get("type") != "integer":
        return number_levels(schema.get("enum", []))
    return number_levels(list(range(int(low), int(high) + 1)[:100]))


def _settle(prober: Prober, starts: Starts, route: Route) -> None:
    """Drops the seed if it is refused, and finds the task's key if it is undocumented."""
    guessing = starts.task is None and bool(starts.catalogue.tasks)
    bare = _works(prober, starts)
    for where in ("body", "query") if guessing else ():
        for key in TASK_KEYS if route.open_ended else ():
            trial = replace(starts, task=(key, where))
            if (not bare and _works(prober, trial)) or (bare and _chooses_task(prober, trial)):
                starts.task, starts.seed = trial.task, trial.seed
                return
    if guessing:
        starts.catalogue = Catalogue(levels=starts.catalogue.levels)
    if not bare:
        prober.reset(replace(starts, seed=None).probing(0))  # Raises, with the server's own words.


def _works(prober: Prober, starts: Starts) -> bool:
    if prober.accepts(starts.probing(0)):
        return True
    if prober.accepts(replace(starts, seed=None).probing(0)):
        starts.seed = None
        return True
    return False


def _chooses_task(prober: Prober, starts: Starts) -> bool:
    """Unknown arguments are dropped silently, so a key counts only if the reply follows it."""
    tasks = list(starts.catalogue.tasks.values())
    chosen, seen = [tasks[0], tasks[-1], tasks[-1], tasks[0]], []
    for task in chosen:
        reading = prober.accepts(replace(starts, task=None).probing(0).plus(starts.task, task.value))
        if reading is None:
            return False
        seen.append(reading)
        if len(seen) == 2 and len(tasks) > 1 and _named(seen[0]) == _named(reading) and _alike(prober, *seen):
            return False
    if [_named(reading) for reading in seen] == [task.name for task in chosen]:
        return True
    return _alike(prober, seen[0], seen[3]) and _alike(prober, seen[1], seen[2])


def _named(reading: Reading) -> str:
    return str(reading.find(TASK_KEYS)[1])


def _alike(prober: Prober, one: Reading, other: Reading) -> bool:
    view = prober.view.ignoring_noise(one, other, set())
    return view.text(one) == view.text(other)


def _try_levels(prober: Prober, starts: Starts, place: Place) -> None:
    """An undocumented range of difficulty: the values that are echoed, or accepted where others are not, or differ."""
    start = starts.probing(0)
    for values in (range(6), ("easy", "medium", "hard")):
        seen = {value: reading for value in values if (reading := prober.accepts(start.plus(place, value)))}
        levels = list(seen)
        if seen and prober.accepts(start.plus(place, 99)):
            levels = [value for value, reading in seen.items() if reading.find(_LEVEL_KEYS)[1] == value]
            first = next(iter(seen))
            if len(levels) < 2 and _alike(prober, seen[first], prober.reset(start.plus(place, first))):
                levels = list({prober.view.text(seen[value]): value for value in reversed(seen)}.values())
        if len(levels) > 1:
            starts.level, starts.catalogue.levels = place, number_levels(levels)
            return


def find_seeding(prober: Prober, starts: Starts, needed: set[str], length: int, per_link: bool) -> Reading:
    """Sets `starts.seeding`, teaches the prober's view which ids are noise, and returns a typical start."""
    readings = [prober.reset(starts.probing(seed)) for seed in _PROBE_SEEDS]
    for index, seed in enumerate(_PROBE_SEEDS):
        if (earlier := _PROBE_SEEDS.index(seed)) < index and not starts.catalogue.table:
            prober.view = prober.view.ignoring_noise(readings[earlier], readings[index], needed)
    texts = [prober.view.text(reading) for reading in readings]
    seeds = len(set(_PROBE_SEEDS))
    if len(set(zip(_PROBE_SEEDS, texts, strict=True))) > seeds:
        starts.cycle = [] if len(starts.catalogue.tasks) > 1 or starts.level else _cycle(prober, starts, texts)
        starts.seeding = "sequence" if starts.cycle else "random"
    elif len(set(texts)) > 1:
        starts.seeding, starts.few = "seeded", len(set(texts)) < seeds
    elif per_link and not starts.catalogue.table:
        starts.positions = _positions(prober, starts.probing(0), length)
        starts.seeding = "sequence" if starts.positions else "fixed"
    return readings[0]


def _positions(prober: Prober, start: Start, length: int) -> list[int]:
    def run(count: int) -> list[str]:
        return [prober.view.text(reading) for reading in prober.patiently(lambda: prober.resets(start, count))]

    first = run(min(4, length))
    if len(set(first)) == 1:
        return []
    texts = run(length)
    return [texts.index(text) for text in dict.fromkeys(texts)] if texts[: len(first)] == first else []


def _cycle(prober: Prober, starts: Starts, texts: list[str]) -> list[int]:
    """The starts of a server that deals the same few in turn to whoever resets it, in an order of our own."""
    texts = list(texts)
    for period in range(2, _LONGEST_CYCLE + 1):
        while texts[period:] == texts[:-period]:
            if len(texts) >= period + max(period // 2, 8):
                return sorted({key_of(text) for text in texts})
            texts.append(prober.view.text(prober.reset(starts.probing(0))))
    return []

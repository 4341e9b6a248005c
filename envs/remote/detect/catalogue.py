"""A server's tasks, splits and levels, from `/tasks` or `/scenarios`."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

from envs.core import SPLITS, Split
from envs.remote.dialects.schema import as_dict, as_list, is_number

MAX_TASKS = 10_000
_MAX_LEVELS = 32
_LIST_KEYS = ("tasks", "task_ids", "task_names", "available_tasks", "scenarios", "all")
_SPLIT_KEYS: dict[Split, tuple[str, ...]] = {
    "train": ("train",),
    "validation": ("val", "validation", "dev", "eval"),
    "test": ("test",),
}
_DIFFICULTIES = ("trivial", "beginner", "easy", "normal", "medium", "intermediate", "hard", "advanced", "expert")


@dataclass(frozen=True)
class Task:
    name: str
    value: str | int
    """What reset takes for it."""
    description: str = ""
    difficulty: Any = None
    action_schema: Any = None


@dataclass
class Catalogue:
    tasks: dict[str, Task] = field(default_factory=dict)
    splits: dict[Split, tuple[str, ...]] = field(default_factory=dict)
    """The tasks of each split, where the server holds some out."""
    levels: dict[int, Any] = field(default_factory=dict)
    """What reset takes as its difficulty for each level, where it takes one."""
    table: dict[Split, dict[int, tuple[str, ...]]] = field(default_factory=dict)
    """The tasks by split and level, where reset takes the split itself."""

    def level_numbers(self) -> tuple[int, ...]:
        return tuple(self.levels or self._graded() or (0,))

    def tasks_in(self, split: Split, level: int) -> tuple[str, ...]:
        if self.table:
            return self.table.get(split, {}).get(level, ())
        names = self.splits.get(split) or tuple(self.tasks) or ("default",)
        graded = self._graded()
        return tuple(name for name in names if not graded or self.tasks[name].difficulty == graded.get(level))

    def _graded(self) -> dict[int, Any]:
        """Levels from the tasks' own difficulty, if every level then has a task in every split."""
        labels = [task.difficulty for task in self.tasks.values()]
        if self.levels or None in labels or not 1 < len(set(labels)) <= _MAX_LEVELS:
            return {}
        if any({self.tasks[name].difficulty for name in names} != set(labels) for names in self.splits.values()):
            return {}
        return number_levels(labels)


def number_levels(values: list[Any]) -> dict[int, Any]:
    """Whole numbers keep their value. Words are ranked from 0, easiest first."""
    values = list(dict.fromkeys(value for value in values if isinstance(value, str) or is_number(value)))[:_MAX_LEVELS]
    if all(is_number(value) and value == int(value) for value in values):
        return {int(value): value for value in sorted(values)}
    if all(str(value).lower() in _DIFFICULTIES for value in values):
        values.sort(key=lambda value: _DIFFICULTIES.index(value.lower()))
    return dict(enumerate(sorted(values) if all(map(is_number, values)) else values))


def read_catalogue(listing: Any) -> Catalogue:
    card = as_dict(listing)
    splits = {
        split: group
        for split, keys in _SPLIT_KEYS.items()
        if (group := next((_tasks(card[key]) for key in keys if as_list(card.get(key))), []))
    }
    listed = next((card[key] for key in _LIST_KEYS if isinstance(card.get(key), list | dict)), None)
    found = _tasks(listing if listed is None and not splits else listed)
    tasks = {task.name: task for group in (found, *splits.values()) for task in group}
    catalogue = Catalogue(tasks, levels=number_levels(as_list(card.get("levels"))))
    for split in SPLITS:
        for level, names in as_dict(as_dict(card.get("splits")).get(split)).items():
            if re.fullmatch(r"-?[0-9]{1,9}", level):
                known = tuple(name for name in as_list(names) if isinstance(name, str) and name in tasks)
                catalogue.table.setdefault(split, {})[int(level)] = known
    names = {split: tuple(task.name for task in tasks) for split, tasks in splits.items()}
    held = names.get("validation", ()) + names.get("test", ())
    kept_out = set(held)
    train = tuple(name for name in names.get("train", tasks) if name not in kept_out)
    if held and train:
        catalogue.splits = {
            "train": train,
            "validation": names.get("validation", held),
            "test": names.get("test", held),
        }
    return catalogue


def _tasks(listed: Any) -> list[Task]:
    if isinstance(listed, dict):
        entries = [
            {"description": about, "id": name} if isinstance(about, str) else {"id": name} | about
            for name, about in listed.items()
            if isinstance(about, str | dict) and name not in ("detail", "error", "action_schema")
        ]
    else:
        entries = [entry if isinstance(entry, dict) else {"id": entry} for entry in as_list(listed)]
    tasks = []
    for entry in entries[:MAX_TASKS]:
        value = next((entry[key] for key in ("task_id", "id", "task", "task_name", "name") if key in entry), None)
        if isinstance(value, str | int) and not isinstance(value, bool) and str(value).isprintable() and value != "":
            description, difficulty = entry.get("description"), entry.get("difficulty", entry.get("level"))
            description = description.strip()[:2000] if isinstance(description, str) else ""
            difficulty = difficulty if isinstance(difficulty, str) or is_number(difficulty) else None
            tasks.append(Task(str(value)[:200], value, description, difficulty, entry.get("action_schema")))
    return tasks

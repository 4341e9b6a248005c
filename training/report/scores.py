"""From evaluation episodes, as `Episode.record()` gives them, to each agent's table and the comparisons."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

from training.report.model import ALL, BASE, BASELINE, EARLIER, TRAINED, WARM, Averages, Comparison, Scores
from training.report.statistics import paired

Record = Mapping[str, Any]

NOT_MEASURES = frozenset(Averages.model_fields)

# A measure is only a name, and "better" needs a direction. The others are averaged, but not judged.
_MORE_IS_BETTER = re.compile(r"(?<![a-z])(found|fixed|diagnosed|passed|solved|coverage)(?![a-z])")


def value_of(record: Record, metric: str) -> float | None:
    if record["reward"] is None:
        return None
    own = {"total_reward": record["reward"], "fix_rate": record["fixed"]}
    value = own[metric] if metric in own else record["measures"].get(metric)
    return None if value is None else float(value)


def values_of(records: Sequence[Record], metric: str) -> list[float]:
    return [value for record in records if (value := value_of(record, metric)) is not None]


def _measures(records: Sequence[Record]) -> list[str]:
    return sorted({name for record in records for name in record["measures"]} - NOT_MEASURES)


def _averages(records: Sequence[Record], by_level: bool = False) -> Averages:
    means: dict[str, Any] = {}
    for metric in ("total_reward", "fix_rate", *_measures(records)):
        values = values_of(records, metric)
        means[metric] = fmean(values) if values else None
    unscored = sum(record["reward"] is None for record in records)
    means |= {"episodes": len(records) - unscored} | ({"unscored": unscored} if unscored else {})
    if by_level:
        means["levels"] = {level: _averages(part) for level, part in _by(records, "level").items()}
    return Averages.model_validate(means)


def _by(records: Sequence[Record], field: str) -> dict[str, list[Record]]:
    found: dict[str, list[Record]] = {}
    for record in sorted(records, key=lambda record: record["problem"][field]):
        found.setdefault(str(record["problem"][field]), []).append(record)
    return found


def summary(records: Sequence[Record]) -> Scores:
    """One agent's averages for `all` and for each task, each also by level. Unscored episodes count in none."""
    tasks = {f"{ALL} (task)" if task == ALL else task: rows for task, rows in _by(records, "task").items()}
    return {task: _averages(rows, by_level=True) for task, rows in ({ALL: records} | tasks).items()}


def _trajectory(record: Record) -> tuple[Any, ...]:
    turns = ((turn["reply"], turn["observation"]) for turn in record["turns"])
    return record["problem"]["task"], record["start"], record["reward"], *turns


def compare(agents: Mapping[str, Sequence[Record]], before: str, after: str, greedy: bool) -> Iterator[Comparison]:
    """One row for each metric, over the problems that both agents have a value for. A baseline loses its prefix."""
    by_group = {record["group"]: record for record in agents[before]}
    both = [(by_group[record["group"]], record) for record in agents[after] if record["group"] in by_group]
    for metric in ("total_reward", "fix_rate", *filter(_MORE_IS_BETTER.search, _measures(agents[after]))):
        pairs = [pair for pair in both if all(value_of(record, metric) is not None for record in pair)]
        if pairs:
            # A greedy model plays one problem the same way each time, so playing it again is no more evidence.
            independent = len({tuple(map(_trajectory, pair)) for pair in pairs}) if greedy else None
            first, second = (values_of(side, metric) for side in zip(*pairs, strict=True))
            yield Comparison(
                before=before.removeprefix(BASELINE),
                after=after,
                metric=metric,
                **asdict(paired(first, second, independent)),
                before_mean=fmean(first),
                after_mean=fmean(second),
            )


def comparisons(agents: Mapping[str, Sequence[Record]], greedy: bool) -> list[Comparison]:
    """`agents` holds each evaluation phase's rows."""
    start = BASELINE + EARLIER if BASELINE + EARLIER in agents else BASE
    wanted = [(start, WARM), (WARM, TRAINED), (BASE, TRAINED)]
    wanted += [(phase, TRAINED) for phase in agents if phase.startswith(BASELINE)]
    return [
        row
        for before, after in wanted
        if before in agents and after in agents
        for row in compare(agents, before, after, greedy)
    ]

"""How many episodes a GRPO step can afford, from what episodes have cost so far."""

from __future__ import annotations

from training.config.resolve import changed
from training.job import Job
from training.job.budget import Allowance
from training.job.survey import Survey

_STEPS = 12
"""A step is sized so that the allowance holds about this many."""
_MOST_GROUPS = 32
_WITH_UPDATE = 2
"""An episode that is played and trained on costs this many times one that is only played, where little is shared."""


def fit_groups(job: Job, found: Survey, allowance: Allowance, seconds_an_episode: float) -> bool:
    """Sets `groups` and `group_size` under `fit_to_minutes`. False, with a notice, if not even one step would fit."""
    config, processes = job.config, job.ranks.count
    episodes = 1 / max(allowance.share_of(seconds_an_episode, found.requests), 1e-9)
    if config.fit_to_minutes:
        each_step = int(episodes / _STEPS)
        size = 8 if each_step >= 16 * processes else 4 if each_step >= 2 * processes else 2
        groups = max(1, min(_MOST_GROUPS, each_step // size) // processes) * processes
        job.writer.update_config(config := changed(config, {"groups": groups, "group_size": size}))
    if not config.minutes or episodes >= config.groups * config.group_size * _WITH_UPDATE:
        return True
    job.writer.notice(
        "no_grpo",
        f"GRPO took no step: the budget had no room left for {config.groups * config.group_size} episodes. Raise "
        "minutes or max_requests, or lower max_turns.",
    )
    return False

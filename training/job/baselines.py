"""The agents with no model that a run is compared with: the environment's scripts, and the best constant action."""

from __future__ import annotations

from contextlib import suppress

from envs.core import Agent, key_of
from training.job.budget import OutOfTime
from training.job.job import Job
from training.job.survey import Survey
from training.job.testing import allowance_for_test, score
from training.rollout import ScriptedAgent
from training.rollout.constant import ConstantAgent, best_constant, candidates
from training.rollout.problems import balanced_problems, first_problem

_SEARCH_SHARE = 0.012
_MOST_EPISODES = 2000
_EXPERT_EPISODES = 16


def score_baselines(job: Job, found: Survey, name: str, share: float, most: int) -> None:
    """Scores each on up to `most` test problems. A second call, under another `name`, adds to the first."""
    agents: dict[str, Agent] = {name: ScriptedAgent(script) for name, script in job.env.scripts.items()}
    if "constant" not in agents and (text := job.budget.decide("constant", lambda: _find_constant(job, found))):
        agents["constant"] = ConstantAgent(text)
    # The verdict rests on the comparison with the constant, so it gets twice the time of any other.
    parts = {key: 2 if key == "constant" else 1 for key in agents}
    for key, agent in agents.items():
        allowance = allowance_for_test(job, f"{key} {name}", share * parts[key] / sum(parts.values()))
        score(job, found, f"baseline:{key}", allowance, agent, most)


def constant_found(job: Job) -> str | None:
    """The best constant reply, if the baselines have been scored and there is one."""
    return job.budget.decide("constant", str) if job.budget.has_decided("constant") else None


def _find_constant(job: Job, found: Survey) -> str | None:
    """This runs on rank 0 alone."""
    config, env, budget = job.config, job.env, job.budget
    allowance = budget.share_here(_SEARCH_SHARE)
    episodes = min(_MOST_EPISODES, 4 * config.eval_episodes)
    if allowance.limited:
        episodes = int(min(episodes, 1 / max(allowance.share_of(found.seconds, found.requests), 1e-9)))
    first = first_problem(config, "constant")
    problems = balanced_problems(env, "train", config.levels, config.task, max(episodes, _EXPERT_EPISODES), first)
    replies = candidates(env, found.replies, fixed=config.fixed_fields)
    with suppress(OutOfTime), job.within(allowance):
        if expert := env.scripts.get("expert"):
            entries = [
                (problem, key_of("constant", problem)) for problem in problems[: min(episodes, _EXPERT_EPISODES)]
            ]
            replies = candidates(env, found.replies, job.play(ScriptedAgent(expert), entries), config.fixed_fields)
        if replies:
            return best_constant(replies, problems, job.play, episodes, lambda: allowance.used < 1.5)
    return next(iter(replies), None)

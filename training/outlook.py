"""A plan as people read it: before the run, from the request alone, and afterwards beside what really happened."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from envs import registry
from envs.core import Environment
from envs.endpoint import is_endpoint
from training.config import RunConfig
from training.config.presets import COUNTS, PRESETS
from training.config.resolve import changed, resolve, shaped_like
from training.config.settings import WHOLE_HISTORY
from training.plan.record import CallLimit
from training.plan.shares import Allotment
from training.plan.teaching import REASONS, fits_its_batch, is_left_to_a_trial
from training.policy.adapter_files import adapter_settings
from training.report.model import TRAINED
from training.rollout.problems import distinct_problems
from training.runs import Run
from training.runs.weights import weights_of
from training.warm_start.choosing import choose

AUTO = "auto"
_MEASURED = (*COUNTS, "learning_rate", "warm_start_learning_rate", "exploration", "beta", "history", "fixed_fields")
_FROM_THE_ENVIRONMENT = ("levels", "max_turns", "max_new_tokens")
_BEFORE_TRAINING, _TESTS = 100, 6
"""About how many episodes the check and the probe play, and how many times a run plays the test's number."""
_FOR_GRPO, _FEWEST_EPISODES = 0.7, 4
"""About this share of the requests goes to GRPO, whose step is made no smaller than this to fit them."""


@dataclass(frozen=True)
class Outlook:
    settings: dict[str, dict[str, Any]]
    """For each setting, its `value` and where that is `from`. A run's own also has what was `used` of each count."""
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    phases: dict[str, dict[str, float | None]] = field(default_factory=dict)
    """For each phase of a run, the seconds that were `planned` and those that it `took`."""


def before(asked: RunConfig, env: Environment | None) -> Outlook:
    """What can be known with no model, or BadInput. With no `env`, what it would say is left blank too."""
    source = asked.from_run or asked.warm_start_from
    config = (
        shaped_like(asked, adapter_settings(weights_of(Path(source)))) if source and Path(source).is_dir() else asked
    )
    teacher: str = config.warm_start
    if env:
        config = resolve(config, env)
        teacher, _ = choose(env, config, Path("/nowhere"))
        if config.warm_start_steps != 0 or teacher == "adapter":
            config = changed(config, {"warm_start": teacher}, "given" if config.warm_start_from else "environment")
        distinct = None if env.remote else distinct_problems(env, "test", config.levels, config.task)
        if distinct and distinct < (config.eval_episodes or 0) and not config.was_given("eval_episodes"):
            config = changed(config, {"eval_episodes": distinct}, "environment")
    pending = {"warm_start_steps"} if is_left_to_a_trial(config, teacher) and not config.warm_start_from else set()
    if config.warm_start_steps != 0 and fits_its_batch(config, teacher if env else "expert"):
        pending.add("warm_start_batch")
    meter = CallLimit.of(config, env) if env else None
    if not env and config.max_requests and registry.stored_kind(config.env) == "url":
        meter = CallLimit(setting="max_requests", most=config.max_requests)
    if meter:
        pending |= {name for name in ("groups", "group_size", "eval_episodes") if not config.was_given(name)}
    warnings = _short_of_requests(config, meter) if meter and env else []
    return Outlook(_settings(config, pending), _notes(config, teacher, meter), warnings)


def of_run(run: Run) -> Outlook:
    config, plan, status = run.config, run.plan, run.status
    settings = _settings(config, set())
    used = {"steps": "grpo", "warm_start_steps": "warm_start", "eval_episodes": "evaluate"}
    counts = run.steps_taken.grpo_steps, run.steps_taken.warm_start_steps, len(run.episodes(TRAINED))
    for (name, phase), count in zip(used.items(), counts, strict=True):
        if phase in status.completed:
            settings[name]["used"] = count
    if plan is None:
        return Outlook(settings)
    notes = []
    if how := plan.warm_start:
        ways = {
            "fits the top layer first": how.top_fit,
            "takes whitened steps": how.whitens,
            "multiplies in bfloat16 where the processor can": how.rounds,
            "sees further first turns, and the way back from a wrong one": how.branches,
        }
        notes += [f"The warm start {REASONS[how.source].partition('. ')[0]}."]
        notes += [f"It {way}." for way, applies in ways.items() if applies]
    if config.minutes and plan.expected_steps:
        notes.append(f"About {plan.expected_steps:,} GRPO steps were expected to fit.")
    if (meter := plan.measured.meter) and (latest := run.decisions(-1)):
        calls = latest[0].requests
        of_either = f"{calls / meter.most:.0%} of {meter.names} has been used, whichever is nearer to its end."
        notes.append(
            of_either if meter.most_requests else f"Of {meter.most:,} {meter.setting}, {calls:,} have been used."
        )
    names = [name for name in plan.ends if name in plan.seconds or status.completed.get(name)]
    phases = {name: {"planned": plan.seconds.get(name), "took": status.completed.get(name)} for name in names}
    return Outlook(settings, notes, phases=phases)


def _settings(config: RunConfig, pending: set[str]) -> dict[str, dict[str, Any]]:
    settings = {}
    for name, value in config.model_dump(mode="json").items():
        if name in pending or (value is None and name in _MEASURED):
            settings[name] = {"value": AUTO, "from": "measured"}
        elif value is None and name in _FROM_THE_ENVIRONMENT:
            settings[name] = {"value": AUTO, "from": "environment"}
        else:
            is_whole = name == "history" and value == WHOLE_HISTORY
            settings[name] = {"value": "all" if is_whole else value, "from": config.source(name)}
    return settings


def _notes(config: RunConfig, teacher: str, meter: CallLimit | None) -> list[str]:
    notes = []
    if config.was_given("steps") and not config.minutes and "minutes" in PRESETS[config.preset]:
        notes.append("Giving steps lifts the preset's limit in minutes. Give minutes too for both limits.")
    if config.from_run:
        notes.append(f"It goes on from the weights of {Path(config.from_run).name}, with fresh problems.")
    notes += [_warm_start_note(config, teacher), _grpo_note(config)]
    if config.eval_episodes is None or (meter and not config.was_given("eval_episodes")):
        notes.append("The model is scored before and after on the same test problems, as many as the budget allows.")
    elif config.eval_episodes:
        notes.append(f"The model is scored before and after on the same {config.eval_episodes:,} test problems.")
    else:
        notes.append("There is no evaluation.")
    if meter and (meter.setting == "max_requests" or meter.most_requests):
        notes.append(f"It sends at most {config.max_requests:,} requests to a server beyond this machine.")
    if meter and meter.setting == "judge_calls":
        notes.append(_judge_note(config, meter))
    if is_endpoint(config.warm_start_from or ""):
        calls = f"{config.teacher_calls:,} calls"
        notes.append(f"Observations go to the teacher, {config.warm_start_from}, in at most {calls}.")
    return notes


def _warm_start_note(config: RunConfig, teacher: str) -> str:
    if teacher == "adapter" or Path(config.warm_start_from or "/nowhere").is_dir():
        name = Path(str(config.warm_start_from)).name
        return f"It starts from the adapter of {name}, and keeps that adapter's rank. There are no warm-start steps."
    if config.warm_start_steps == 0:
        return "There is no warm start."
    if is_left_to_a_trial(config, teacher) and not config.warm_start_from:
        return "There is a warm start only if the environment has an expert, or if GRPO needs one."
    length = f" of {config.warm_start_steps:,} steps" if config.warm_start_steps else ""
    if teacher not in REASONS:
        return f"A warm start{length} comes first."
    return f"A warm start{length} {REASONS[teacher].partition(', because')[0]}."


def _judge_note(config: RunConfig, meter: CallLimit) -> str:
    note = f"The judge is called once for each distinct episode, and at most {meter.most:,} times."
    if config.minutes:
        return note
    trained = (config.steps or 0) * (config.groups or 0) * (config.group_size or 0)
    expected = _BEFORE_TRAINING + trained + _TESTS * (config.eval_episodes or 0)
    return f"{note} About {min(meter.most, expected):,} calls are expected."


def _grpo_note(config: RunConfig) -> str:
    if not config.reinforces:
        return "GRPO takes no step."
    if config.steps is None:
        return "GRPO goes on until the time is up, or until there is nothing left to gain."
    clock = ", or fewer if the time is up first" if config.minutes else ""
    return f"GRPO takes {config.steps:,} steps{clock}."


def _short_of_requests(config: RunConfig, meter: CallLimit) -> list[str]:
    """On a server, an episode is taken to use all its turns, and one request to start."""
    groups = config.groups if config.was_given("groups") else config.processes
    size = config.group_size if config.was_given("group_size") else _FEWEST_EPISODES
    is_server = meter.setting == "max_requests"
    episodes = _FOR_GRPO * Allotment.of(config, meter).requests / (1 + is_server * (config.max_turns or 1))
    steps = int(episodes / ((groups or 1) * (size or 1)))
    if not config.steps or steps >= config.steps:
        return []
    covers = f"{meter.setting} covers about {steps:,} of the {config.steps:,} steps. Raise it"
    if not is_server:
        return [f"{covers}, or take fewer steps."]
    return [f"With {config.max_turns} turns an episode, {covers}, or run the server on the machine that trains."]

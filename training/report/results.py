"""What results.json holds, worked out from the run folder alone."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from training.report import markdown, privacy
from training.report.diagnose import diagnose
from training.report.scores import (
    BASE,
    BASELINE,
    MODELS,
    TRAINED,
    WARM,
    Record,
    agents_in,
    comparisons,
    main_metric,
    summary,
)
from training.runs import Run

Agents = Mapping[str, Sequence[Record]]


def evaluations(run: Run) -> Agents:
    """The rows of each evaluation phase. Of two rows for one problem, the later counts."""
    phases = [phase for phase in run.episode_phases() if phase in MODELS or phase.startswith(BASELINE)]
    rows = {phase: {entry.group: run.episode(entry.offset) for entry in run.episodes(phase)} for phase in phases}
    return {phase: found for phase in phases if (found := [row for row in rows[phase].values() if row])}


def _training(run: Run) -> dict[str, Any]:
    warm, steps = run.warm_start(), run.steps()
    warm_seconds, grpo_seconds = run.training_seconds()
    return {
        "warm_start_source": warm[-1].source if warm else None,
        "warm_start_steps": warm[-1].step if warm else 0,
        "warm_start_seconds": round(warm_seconds, 3),
        "grpo_steps": steps[-1].step if steps else 0,
        "grpo_seconds": round(grpo_seconds, 3),
    }


def _caveats(agents: Agents, greedy: bool) -> Iterator[str]:
    rows = max(agents.values(), key=len, default=())
    starts = len({(row["problem"]["task"], row["start"]) for row in rows if row["reward"] is not None})
    scored = sum(row["reward"] is not None for row in rows)
    if scored > 1 and starts == 1:
        yield (
            f"All {scored} test problems start with the same observation. Unless they differ unseen, the scores "
            "and intervals are about that one problem, and say nothing of others."
        )
    elif scored > 1 and starts <= scored / 2:
        yield (
            f"The {scored} test problems have only {starts} different first observations. Unless they differ unseen, "
            "the scores and intervals are about those few problems."
        )
    if greedy and starts < scored:
        yield "Greedy decoding repeats itself, so episodes that are exact repeats count once in an interval."
    for phase, records in agents.items():
        name = markdown.label(phase.removeprefix(BASELINE))
        if lost := sum(row["reward"] is None for row in records):
            yield f"Outages took {lost} of {len(records)} episodes ({name}). They count in no average and no pair."
        unknown = sum(row["reward"] is not None and row["fixed"] is None for row in records)
        if 0 < unknown < len(records) - lost:
            yield f"{unknown} episodes ({name}) did not say whether they succeeded, and are not in the fix rate."


def _judge(row: Mapping[str, Any], agents: Mapping[str, Any]) -> str:
    metric, verdict = row["metric"], row["verdict"]
    if row["before"] == WARM:
        claims = {"better": "GRPO improved on the warm start", "worse": "GRPO made the warm-started model worse"}
        claim = claims.get(verdict, "There are too few episodes to tell whether GRPO improved on the warm start")
    else:
        model = "trained model" if row["after"] == TRAINED else "warm-started model"
        claim = f"The {model} is {verdict} than the base model"
        if verdict not in ("better", "worse"):
            claim = f"There are too few episodes to tell whether the {model} is better than the base model"
    before, after = (markdown.figure(agents[row[end]]["all"][metric], metric) for end in ("before", "after"))
    delta, interval = markdown.change(row)
    return f"{claim}: {markdown.metric_name(metric)} went from {before} to {after} ({delta}, 95% interval {interval})."


def _verdict(results: Mapping[str, Any]) -> str:
    agents = agents_in(results)
    rows = {(row["before"], row["after"], row["metric"]): row for row in results["comparisons"]}
    metric = main_metric(agents)
    sentences = []
    for before, after in [(BASE, TRAINED), (WARM, TRAINED)] if TRAINED in agents else [(BASE, WARM)]:
        by_reward = rows.get((before, after, "total_reward"))
        if by_reward and (before == BASE or results["training"]["grpo_steps"]):
            row = rows.get((before, after, metric), by_reward)
            sentences.append(_judge(row, agents))
            if by_reward["verdict"] in {"better", "worse"} - {row["verdict"]}:
                sentences.append(f"By reward it is {by_reward['verdict']} ({markdown.change(by_reward)[0]}).")
    if agents.get(TRAINED, {}).get("all", {}).get("fix_rate") == 0:
        sentences.append("The trained model fixed no test problem.")
    if TRAINED not in agents:
        off = not agents and not results["training_args"]["eval_episodes"]
        sentences.append("Evaluation is off, so nothing was scored." if off else "No trained model has been scored.")
    return " ".join(sentences) or "No problem has a score from both the base model and the trained one."


def build(run: Run, agents: Agents) -> dict[str, Any]:
    config, environment, training = run.config, run.environment or {}, _training(run)
    server, settings = privacy.server_of(config), privacy.public_config(config)
    results: dict[str, Any] = {
        "environment": str(environment.get("name") or settings["env"]),
        "training_time_seconds": round(training["warm_start_seconds"] + training["grpo_seconds"], 3),
        "training": training,
        "baseline_agents": {
            phase.removeprefix(BASELINE): summary(rows) for phase, rows in agents.items() if phase not in MODELS
        },
        **{key: summary(agents[key]) for key in MODELS if key in agents},
        "comparisons": comparisons(agents, config.eval_greedy),
    }
    if agents:
        how = "decoded greedily" if config.eval_greedy else f"sampled at temperature {config.temperature:g}"
        results["decoding"] = f"Models were {how}, on the same {max(map(len, agents.values()))} test problems."
    remarks = {
        "caveats": [*map(str, environment.get("caveats") or ()), *_caveats(agents, config.eval_greedy)],
        "diagnoses": list(map(str, diagnose(run))),
        "notices": list(run.notices.values()),
    }
    results |= privacy.each_text(remarks, lambda text: privacy.hide_address(text, server))
    results["environment"] = privacy.hide_address(results["environment"], server).replace("[hidden]", "a server")
    results["training_args"] = settings
    return {"verdict": _verdict(results)} | results

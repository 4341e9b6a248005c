"""The few sentences that a report opens with."""

from __future__ import annotations

from collections.abc import Iterator

from training.report import markdown
from training.report.failures import DESTROYED
from training.report.model import ALL, BASE, CONSTANT, TRAINED, WARM, Comparison, Results, agents_in, main_metric

_DECIDED = ("better", "worse")
_FEW_PROBLEMS = 20


def verdict(results: Results) -> str:
    return " ".join(_sentences(results)) or "No problem has a score from both the base model and the trained one."


def _sentences(results: Results) -> Iterator[str]:
    agents = agents_in(results)
    rows = {(row.before, row.after, row.metric): row for row in results.comparisons}
    metric, trained, judged = main_metric(agents), results.trained_model, []
    pairs = [(BASE, TRAINED), (CONSTANT, TRAINED), (WARM, TRAINED)] if trained else [(BASE, WARM)]
    for before, after in pairs:
        by_reward = rows.get((before, after, "total_reward"))
        if by_reward and (before != WARM or results.training.grpo_steps):
            judged.append(row := rows.get((before, after, metric), by_reward))
            is_partial = bool(trained and 0 < row.problems < trained[ALL].episodes)
            yield from _comparison(row, by_reward, is_partial)
    if judged and (fewest := min(row.problems for row in judged)) < _FEW_PROBLEMS:
        yield f"Little was measured: as few as {fewest} problem{'s' * (fewest != 1)} in a comparison."
    if not trained:
        off = not agents and not results.training_args.get("eval_episodes")
        yield "Evaluation is off, so nothing was scored." if off else "No trained model has been scored."
        return
    if not results.training.warm_start_steps and not results.training.grpo_steps:
        yield "No training step was taken."
    if trained[ALL].fix_rate == 0:
        yield "The trained model fixed no test problem."
    if results.collapse:
        yield "It has collapsed to one reply."
    for group in results.failures.get(TRAINED, ()):
        if group.code == DESTROYED:
            yield f"It destroyed something in {group.count} of {trained[ALL].episodes} test episodes."


def _comparison(row: Comparison, by_reward: Comparison, is_partial: bool) -> Iterator[str]:
    """The main metric leads, unless only the reward can tell the two agents apart.

    Means over a part of the test differ from the scores shown beside them, so that part is named.
    """
    scope = f"on the {row.problems} problem{'s' * (row.problems != 1)} that both played, " if is_partial else ""
    if by_reward.verdict in _DECIDED and row.verdict not in _DECIDED:
        yield f"{_claim(by_reward)}: {scope}{_evidence(by_reward)}."
        yield f"Its {markdown.metric_name(row.metric)} shows no clear difference ({markdown.change(row)[0]})."
        return
    yield f"{_claim(row)}: {scope}{_evidence(row)}."
    if by_reward.verdict in _DECIDED and by_reward.verdict != row.verdict:
        yield f"By reward it is {by_reward.verdict} ({markdown.change(by_reward)[0]})."
    elif row.verdict not in _DECIDED and by_reward.delta < 0 <= row.delta:
        yield f"Its {_evidence(by_reward)}."


def _claim(row: Comparison) -> str:
    if row.before == WARM:
        claims = {"better": "GRPO improved on the warm start", "worse": "GRPO made the warm-started model worse"}
        return claims.get(row.verdict, "There are too few episodes to tell whether GRPO improved on the warm start")
    if row.before == CONSTANT:
        claims = {
            "better": "It is better than the best constant action",
            "worse": "It is no better than the best constant action, but worse",
        }
        return claims.get(row.verdict, "As far as these episodes show, it is no better than the best constant action")
    model = "trained model" if row.after == TRAINED else "warm-started model"
    if row.verdict in _DECIDED:
        return f"The {model} is {row.verdict} than the base model"
    return f"There are too few episodes to tell whether the {model} is better than the base model"


def _evidence(row: Comparison) -> str:
    """The two means are over the shared problems, so that they differ by exactly the paired difference."""
    before, after = (markdown.figure(mean, row.metric) for mean in (row.before_mean, row.after_mean))
    means = f"is {after} against {before}" if row.before == CONSTANT else f"went from {before} to {after}"
    delta, interval = markdown.change(row)
    return f"{markdown.metric_name(row.metric)} {means} ({delta}, 95% interval {interval})"

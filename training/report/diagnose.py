"""What is going wrong in a run, in plain words. The dashboard, the terminal and the report all say the same.

A step is often just two groups, so each rule looks at a window of steps, and needs a margin that noise does not reach.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean, median, variance

from training.config import RunConfig
from training.report.model import Collapse, read_results, success_name
from training.runs import Run
from training.runs.records import StepRow

LOSS_NOTE = (
    "GRPO's loss need not fall: advantages cancel within a group, apart from differences in length and exploration. "
    "Judge a run by its reward and its successes."
)

_WINDOW = 10
_SHORT_WINDOW = 5
_TREND_STEPS = 20
_NO_HEARTBEAT_SECONDS = 30
_LEAST_MOVE, _MOST_MOVE = 3e-4, 1.0
"""KL divergences, for each reply, between the policies before and after an update."""


@dataclass(frozen=True)
class Diagnosis:
    code: str
    message: str
    evidence: str
    setting: str
    """What to change, as a sentence."""

    def __str__(self) -> str:
        return f"{self.message} {self.evidence} {self.setting}"


def _recent(rows: Sequence[StepRow], field: str, steps: int) -> list[float]:
    """The field over the last `steps` steps, or nothing unless each of them measured it."""
    values = [value for row in rows[-steps:] if (value := getattr(row, field)) is not None]
    return values if len(values) == steps else []


def _window(config: RunConfig) -> int:
    """At least 20 groups, since one problem decides a whole group."""
    return max(_SHORT_WINDOW, math.ceil(2 * _WINDOW / (config.groups or 1)))


def _all_failing(rows: Sequence[StepRow], config: RunConfig) -> Diagnosis | None:
    steps = _window(config)
    fix_rates = _recent(rows, "fix_rate", steps)
    if not fix_rates or max(fix_rates) > 0:
        return None
    flat = _recent(rows, "flat_groups", steps)
    # Where partial rewards are climbing, the model is learning, though it has yet to succeed.
    if not (flat and fmean(flat) >= 0.9) and _rise(rows, "reward")[1] > 3:
        return None
    return Diagnosis(
        "all_failing",
        "Every episode fails, so GRPO has no success to learn from.",
        f"No episode succeeded in the last {steps} steps.",
        "Raise warm_start_steps, choose easier levels, or use a larger model.",
    )


def _all_succeeding(rows: Sequence[StepRow], config: RunConfig) -> Diagnosis | None:
    steps = 2 * _window(config)  # Late in a good run, 20 groups in a row do now and then all succeed.
    fix_rates, flat = _recent(rows, "fix_rate", steps), _recent(rows, "flat_groups", steps)
    # Successes that differ in reward still teach, for example to be quicker.
    if not fix_rates or fmean(fix_rates) < 0.99 or (flat and fmean(flat) < 0.9):
        return None
    return Diagnosis(
        "all_succeeding",
        "Every episode succeeds, so there is little left to learn here.",
        f"{fmean(fix_rates):.0%} of episodes succeeded in the last {steps} steps.",
        "Choose harder levels, or take fewer steps.",
    )


def _flat_rewards(rows: Sequence[StepRow], config: RunConfig) -> Diagnosis | None:
    """For what the two rules above cannot see, as where the environment does not say what is fixed."""
    steps = 2 * _window(config)
    flat = _recent(rows, "flat_groups", steps)
    if not flat or min(flat) < 1 or any(rule(rows, config) for rule in (_all_failing, _all_succeeding, _collapsed)):
        return None
    return Diagnosis(
        "flat_rewards",
        "The episodes of each group all earn the same reward, so GRPO has nothing to compare.",
        f"Every group was flat in the last {steps} steps.",
        "If that is the best reward there is, take fewer steps. If not, raise temperature or group_size, and run "
        "`gymdeck check` to see that the reward depends on the action.",
    )


def _cut_off(rows: Sequence[StepRow], config: RunConfig) -> Diagnosis | None:
    shares = _recent(rows, "cut_off_replies", _SHORT_WINDOW)
    # A cut-off reply ranks below whole ones, so a model that is learning to stop needs no more room.
    if not shares or fmean(shares) < 0.25 or _rise(rows, "cut_off_replies")[1] < -2:
        return None
    now = f" above {config.max_new_tokens}" if config.max_new_tokens else ""
    return Diagnosis(
        "cut_off",
        "Replies are cut off before they end.",
        f"{fmean(shares):.0%} of replies hit the token limit in the last {_SHORT_WINDOW} steps.",
        f"If the task needs longer replies, raise max_new_tokens{now}{', or turn thinking off' * config.thinking}. "
        "If not, leave it: GRPO teaches the model to stop sooner.",
    )


def _invalid(rows: Sequence[StepRow], config: RunConfig) -> Diagnosis | None:
    shares = _recent(rows, "invalid_replies", _SHORT_WINDOW)
    cut_off = fmean(_recent(rows, "cut_off_replies", _SHORT_WINDOW) or [0])
    if not shares or fmean(shares) - cut_off < 0.35:  # A cut-off reply rarely parses, and has its own remedy.
        return None
    return Diagnosis(
        "invalid_actions",
        "Many actions do not parse, or are refused.",
        f"{fmean(shares):.0%} of replies were invalid in the last {_SHORT_WINDOW} steps.",
        "Raise warm_start_steps or lower temperature" + ("." if config.grammar else ", or turn grammar on."),
    )


def _collapsed(rows: Sequence[StepRow], config: RunConfig) -> Diagnosis | None:
    steps = _window(config)
    replies, fix_rates = _recent(rows, "unique_replies", steps), _recent(rows, "fix_rate", steps)
    if not replies or max(replies) > 1 or (fix_rates and fmean(fix_rates) >= 0.9):
        return None
    return Diagnosis(
        "collapsed",
        "The policy has collapsed to one reply.",
        f"In each of the last {steps} steps, every reply was the same.",
        "Raise exploration, or lower learning_rate.",
    )


def _rise(rows: Sequence[StepRow], field: str) -> tuple[float, float]:
    """The change from the first steps at the current level to the last ones, and that in standard errors."""
    level = rows[-1].level
    since = next((index + 1 for index in range(len(rows) - 1, -1, -1) if rows[index].level != level), 0)
    steps = min((len(rows) - since) // 2, 2 * _TREND_STEPS)
    first, last = _recent(rows[since : since + steps], field, steps), _recent(rows, field, steps)
    if steps < _SHORT_WINDOW or not first or not last:
        return 0.0, 0.0
    change = fmean(last) - fmean(first)
    return change, change / max(1e-9, math.sqrt((variance(first) + variance(last)) / steps))


def _reward_without_fixes(rows: Sequence[StepRow], config: RunConfig) -> Diagnosis | None:
    fix_rates = _recent(rows, "fix_rate", _TREND_STEPS)
    # Near the ceiling the fix rate has no room to rise, and reward rightly does as episodes get shorter.
    if len(rows) < 2 * _TREND_STEPS or not fix_rates or fmean(fix_rates) > 0.7:
        return None
    (reward, standard_errors), (fixes, _) = _rise(rows, "reward"), _rise(rows, "fix_rate")
    if standard_errors < 4 or fixes > 0.02:
        return None
    return Diagnosis(
        "reward_without_fixes",
        f"Reward rises while the {success_name(config.env)} does not, so the agent may be earning it some other way.",
        f"Reward rose by {reward:.2f}, and the {success_name(config.env)} moved by {fixes * 100:+.0f} points.",
        "See which reward part grew and read the best episodes; then lower that part in env_options or in the "
        "environment, or raise beta.",
    )


def _is_stalled(rows: Sequence[StepRow]) -> bool:
    """Reward is not rising, though groups have something to compare and there is room to do better."""
    recent = rows[-_TREND_STEPS:]
    flat, fix_rate = (fmean(_recent(recent, name, len(recent)) or [0]) for name in ("flat_groups", "fix_rate"))
    return flat < 0.75 and fix_rate < 0.9 and _rise(rows, "reward")[1] < 2


def _moves(rows: Sequence[StepRow]) -> list[float]:
    """The KL divergence of each measured update that had a gradient."""
    return [row.update_kl for row in rows if row.update_kl is not None and row.grad_norm]


def _barely_moving(rows: Sequence[StepRow], config: RunConfig) -> Diagnosis | None:
    moves = _moves(rows)
    if len(moves) < 2 or max(moves) > _LEAST_MOVE or not _is_stalled(rows):
        return None
    if _rise(rows, "entropy")[1] < -4:  # A policy that sheds its rare slips hardly moves on the replies that it gave.
        return None
    rate = f" from {config.learning_rate:g}" if config.learning_rate else ""
    remedy = f"Raise learning_rate{rate}, or set it to auto."
    if config.source("learning_rate") == "measured":
        remedy = f"Raise learning_rate{rate}."
        if config.warm_start_steps != 0 or config.from_run:
            remedy = (
                "A model that has been taught is sure of itself, and takes short steps so as to keep what it knows. "
                f"Raise learning_rate{rate}, or have GRPO teach the base model by setting warm_start_steps to 0."
            )
    return Diagnosis(
        "barely_moving",
        "The updates are too small to change the policy.",
        f"The largest moved it by a KL of {max(moves):.1e} a reply, where a run that learns has about 0.01 or more.",
        remedy,
    )


def _overshooting(rows: Sequence[StepRow], config: RunConfig) -> Diagnosis | None:
    moves = _moves(rows)[-5:]
    if len(moves) < 2 or median(moves) < _MOST_MOVE or not _is_stalled(rows):
        return None
    return Diagnosis(
        "overshooting",
        "Each update replaces the policy, so that nothing builds up.",
        f"Recent updates moved it by a KL of about {median(moves):.2g} a reply, and reward is not rising.",
        "Lower learning_rate to a tenth.",
    )


def _wandering(rows: Sequence[StepRow], config: RunConfig) -> Diagnosis | None:
    """For a flat curve that no other rule explains."""
    moves, others = _moves(rows), (rule for rule in _EPISODE_RULES if rule is not _wandering)
    if len(rows) < 3 * _TREND_STEPS or not moves or not _is_stalled(rows) or _rise(rows, "reward")[1] > 1:
        return None
    if len({row.level for row in rows}) > 1 or any(rule(rows, config) for rule in others):
        return None
    unseen = " If it must remember earlier turns, set history to all." if config.history == 0 else ""
    return Diagnosis(
        "wandering",
        "The policy moves, but reward does not rise: the advantages are mostly noise, or it can do no better.",
        f"Over {len(rows)} steps reward changed by {_rise(rows, 'reward')[0]:+.2g}.",
        f"Raise group_size and minutes, or use a larger model.{unseen}",
    )


def _never_solved(rows: Sequence[StepRow], config: RunConfig) -> Diagnosis | None:
    rates: dict[str, list[float]] = {}
    for row in rows[-5 * _TREND_STEPS :]:
        for kind, rate in row.solved.items():
            rates.setdefault(kind, []).append(rate)
    never = sorted(kind for kind, own in rates.items() if len(own) >= _WINDOW and not any(own))
    if not never or not any(map(any, rates.values())):
        return None
    return Diagnosis(
        "never_solved",
        "Some kinds of problem are never solved, so GRPO has no success there to learn from.",
        f"No episode succeeded on: {'; '.join(never)}.",
        "Raise warm_start_steps, or leave them out with task or levels.",
    )


def _not_finite(rows: Sequence[StepRow], config: RunConfig) -> Diagnosis | None:
    recent = rows[-_WINDOW:]
    skipped = sum(row.skipped for row in recent)
    # fp16's loss scaling finds its scale by overflowing now and then.
    if skipped < (3 if config.precision == "fp16" else 1):
        return None
    return Diagnosis(
        "not_finite",
        "Gradients are not finite.",
        f"{skipped} of the last {len(recent)} updates were skipped.",
        "Lower learning_rate" + ("." if config.precision == "float32" else ", or set precision to float32."),
    )


def _slow_server(rows: Sequence[StepRow], config: RunConfig) -> Diagnosis | None:
    waits, seconds = _recent(rows, "env_seconds", 3), _recent(rows, "seconds", 3)
    if not waits or min(waits) < 5 or sum(waits) < 0.6 * sum(seconds):
        return None
    return Diagnosis(
        "slow_server",
        "The environment is slow, and training mostly waits for it.",
        f"It took {fmean(waits):.0f} of the {fmean(seconds):.0f} seconds of each of the last 3 steps.",
        "Let the server keep more sessions at once, run it nearer, or lower max_turns.",
    )


def _dropped_episodes(rows: Sequence[StepRow], config: RunConfig) -> Diagnosis | None:
    recent = rows[-_SHORT_WINDOW:]
    lost = sum(row.unscored or 0 for row in recent)
    played = sum(row.episodes or (config.groups or 1) * (config.group_size or 2) for row in recent)
    if lost < max(3, 0.05 * played):
        return None
    return Diagnosis(
        "dropped_episodes",
        "Episodes are ending unscored. They are left out, not scored as zero.",
        f"{lost} episodes were lost in the last {len(recent)} steps.",
        "Read their causes under Episodes. If a server drops them, lower groups so that fewer sessions are open.",
    )


_EPISODE_RULES: tuple[Callable[[Sequence[StepRow], RunConfig], Diagnosis | None], ...] = (
    _cut_off,
    _invalid,
    _collapsed,
    _all_failing,
    _all_succeeding,
    _flat_rewards,
    _reward_without_fixes,
    _dropped_episodes,
    _slow_server,
    _barely_moving,
    _overshooting,
    _never_solved,
    _wandering,
)


def diagnose(run: Run) -> list[Diagnosis]:
    """What is wrong now, or was when the run ended; causes before their effects. Empty for a healthy run."""
    # The report has read the trained model's transcripts, which is too slow to do again on every look.
    results = read_results({"collapse": (run.results or {}).get("collapse")})
    return with_collapse(diagnose_training(run), results.collapse if results else None)


def with_collapse(found: list[Diagnosis], collapse: Collapse | None) -> list[Diagnosis]:
    """A collapse seen in the test is better evidence than one seen in training, and takes its place."""
    if collapse is None:
        return found
    diagnosis = Diagnosis(
        "collapsed",
        "The policy has collapsed to one reply, and ignores what it observes.",
        f"In its test, the model gave `{collapse.reply}` on {collapse.share:.0%} of {collapse.turns} turns.",
        "Raise minutes or exploration, or give it a warm start (search, a teacher or examples). "
        "`gymdeck check` tells whether one action really is the best.",
    )
    return [diagnosis, *(other for other in found if other.code != diagnosis.code)]


def diagnose_training(run: Run) -> list[Diagnosis]:
    """What the status and the GRPO steps show."""
    if run.damage:
        return []
    found, status, rows = [], run.status, run.steps()
    if status.live and status.silence > _NO_HEARTBEAT_SECONDS:
        found.append(
            Diagnosis(
                "no_heartbeat",
                "The worker gives no sign of life: it is frozen, or the machine is short of memory.",
                f"Its last heartbeat was {status.silence:.0f} seconds ago.",
                "Stop the run, and resume it with a lower token_budget.",
            )
        )
    config = run.config
    # With several updates from each batch, only the first step of each has figures about episodes.
    played = rows if config.iterations == 1 else [row for row in rows if row.episodes or row.reward is not None]
    more = [_not_finite(rows, config), *(rule(played, config) for rule in _EPISODE_RULES if played)]
    return found + [diagnosis for diagnosis in more if diagnosis]

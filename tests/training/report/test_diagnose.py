import random
import time
from statistics import fmean

import pytest

from tests.training.workers.helpers import writer_at
from training.config import RunConfig
from training.report import diagnose as rules
from training.report.diagnose import diagnose
from training.runs import files
from training.runs.records import StepRow


@pytest.fixture
def root(tmp_path):
    return tmp_path


def healthy(seed, steps=100, start=0.35, end=0.92):
    """Steps of 2 groups of 8. Problems differ widely, so that by the end about half of the groups all succeed."""
    rng, rows = random.Random(seed), []
    for step in range(1, steps + 1):
        skill = start + (end - start) * min(1, step / (0.7 * steps))
        chances = [rng.betavariate(4 * skill, 4 * (1 - skill)) for _ in range(2)]
        groups = [[rng.random() < chance for _ in range(8)] for chance in chances]
        fix_rate = fmean(map(fmean, groups))
        row = StepRow(
            step=step,
            reward=fix_rate - 0.1 + rng.gauss(0, 0.03),
            fix_rate=fix_rate,
            loss=0.0,
            seconds=4,
            env_seconds=0.2,
            level=0,
            flat_groups=fmean(len(set(group)) == 1 for group in groups),
            all_succeeding=fmean(map(all, groups)),
            episodes=16,
            unscored=int(rng.random() < 0.02),
            unique_replies=rng.randint(2, 20),
            invalid_replies=rng.betavariate(1, 12),
            cut_off_replies=rng.betavariate(0.5, 15),
        )
        rows.append(row)
    return rows


def codes(root, rows, **settings):
    writer = writer_at(root / str(len(list(root.glob("*")))), **settings)
    files.append(writer.path / "steps.jsonl", b"".join(files.to_json(row.model_dump()) for row in rows))
    found = diagnose(writer.run)
    assert all(one.message and one.evidence and one.setting for one in found)
    return [one.code for one in found]


def ending(steps, **fields):
    """A healthy run whose last steps have these fields."""
    rows = healthy(0, 60)
    return rows[:-steps] + [row.model_copy(update=fields) for row in rows[-steps:]]


def test_healthy_runs_show_nothing_at_any_step():
    config, late = RunConfig(), []
    for seed in range(20):
        rows = healthy(seed)
        late += [row.all_succeeding for row in rows[-30:]]
        for step in range(1, len(rows) + 1):
            assert not any(rule(rows[:step], config) for rule in rules._EPISODE_RULES), (seed, step)
    assert 0.45 < fmean(late) < 0.7


FAILING = {"fix_rate": 0.0, "reward": 0.0, "flat_groups": 1.0}
PERFECT = {"fix_rate": 1.0, "reward": 1.0, "flat_groups": 1.0}
BLIND = {"fix_rate": None, "flat_groups": 1.0}


@pytest.mark.parametrize(
    ("code", "fires", "must_not"),
    [
        ("all_failing", ending(10, **FAILING), ending(6, **FAILING)),
        ("all_succeeding", ending(20, **PERFECT), ending(30, **PERFECT | {"flat_groups": 0.5})),
        ("flat_rewards", ending(20, **BLIND), ending(30, **BLIND | {"flat_groups": 0.5})),
        ("cut_off", ending(5, cut_off_replies=0.6, invalid_replies=0.6), ending(1, cut_off_replies=0.6)),
        ("invalid_actions", ending(5, invalid_replies=0.6), ending(1, invalid_replies=0.9)),
        (
            "collapsed",
            ending(10, unique_replies=1, fix_rate=0.5, flat_groups=1.0),
            ending(10, unique_replies=1, fix_rate=0.95, flat_groups=0.5),
        ),
        ("not_finite", ending(1, skipped=True), ending(10, loss=0.0, grad_norm=0.0)),
        ("slow_server", ending(3, env_seconds=20, seconds=24), ending(30, env_seconds=0.9, seconds=1)),
        ("slow_server", ending(3, env_seconds=20, seconds=24), ending(1, env_seconds=200, seconds=204)),
        ("dropped_episodes", ending(3, unscored=4), ending(1, unscored=2)),
    ],
)
def test_a_diagnosis_fires_alone_and_spares_a_near_miss(root, code, fires, must_not):
    assert codes(root, fires) == [code]
    assert codes(root, must_not) == []


@pytest.mark.parametrize(
    ("source", "warm_start_steps", "advice"),
    [("given", 40, "or set it to auto."), ("measured", 0, "from 1e-06."), ("measured", 40, "warm_start_steps to 0")],
)
def test_a_low_rate_that_the_plan_chose_is_not_blamed_on_the_user(source, warm_start_steps, advice):
    rows = [row.model_copy(update={"update_kl": 1e-6, "grad_norm": 1.0}) for row in healthy(0, 30, end=0.35)]
    config = RunConfig(learning_rate=1e-6, warm_start_steps=warm_start_steps).with_sources({"learning_rate": source})
    assert advice in rules._barely_moving(rows, config).setting
    surer = [row.model_copy(update={"entropy": 0.1 / row.step**0.5}) for row in rows]
    assert rules._barely_moving(surer, config) is None


def climbing(rows, **fields):
    return [row.model_copy(update={"reward": row.step / 50, **fields}) for row in rows]


def test_reward_that_rises_without_fixes(root):
    stuck = climbing(healthy(1, 60), fix_rate=0.25)
    assert codes(root, stuck) == ["reward_without_fixes"]
    assert codes(root, climbing(healthy(1, 60, end=0.65))) == []
    assert codes(root, climbing(healthy(1, 60), fix_rate=0.9)) == []
    assert codes(root, climbing(healthy(1, 60), fix_rate=None)) == []
    # A curriculum holds the fix rate steady by design.
    assert codes(root, [row.model_copy(update={"level": row.step // 55}) for row in stuck]) == []


def test_no_success_yet_is_not_flagged_while_partial_reward_climbs(root):
    assert codes(root, climbing(healthy(1, 16), fix_rate=0.0, flat_groups=0.0)) == []


def test_a_model_that_is_learning_to_stop_is_not_told_to_write_more(root):
    def cut_off(share):
        return [
            row.model_copy(update=dict.fromkeys(("cut_off_replies", "invalid_replies"), share(row.step)))
            for row in healthy(1, 12)
        ]

    assert codes(root, cut_off(lambda step: 0.9)) == ["cut_off"]
    assert codes(root, cut_off(lambda step: 0.95 - 0.04 * step)) == []


def test_fp16_may_overflow_while_it_finds_its_scale(root):
    assert codes(root, ending(2, skipped=True), precision="fp16") == []
    assert codes(root, ending(3, skipped=True), precision="fp16") == ["not_finite"]


def test_steps_that_reuse_a_batch_do_not_hide_a_fault(root):
    rows = [one for row in ending(10, **FAILING) for one in (row, StepRow(step=row.step, seconds=1))]
    assert codes(root, rows, iterations=2) == ["all_failing"]


def test_no_heartbeat_is_only_for_a_live_run(root):
    writer = writer_at(root / "run")
    assert diagnose(writer.run) == []
    for state, expected in [("running", ["no_heartbeat"]), ("finished", [])]:
        writer.write_json("status.json", writer.status.but(state=state, heartbeat=time.time() - 35).model_dump())
        assert [found.code for found in diagnose(writer.run)] == expected

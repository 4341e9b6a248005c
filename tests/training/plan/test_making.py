"""The plan is a pure function, so these tests need no model."""

import json
import random
from contextlib import closing

import pytest

from envs import registry
from envs.errors import BadInput
from gymdeck.cli import main
from training import outlook
from training.config import RunConfig
from training.config.presets import make_config
from training.config.resolve import changed, resolve
from training.plan.making import make_plan
from training.plan.record import CallLimit, Cost, GroupShape, Measurements

METER = CallLimit(setting="max_requests", most=15_000)


def measurements(first=160, further=0, calls=8, few_actions=False, episode_seconds=0.001, **more):
    group = GroupShape(first_tokens=first, further_tokens=further, calls=calls, few_actions=few_actions)
    usual = {"spent": 0.05, "token_seconds": 0.002, "width": 576, "turns": 8, "tokens": first, "history": 0}
    usual |= {"random": Cost(seconds=episode_seconds, requests=9), "group": group, "has_signal": True}
    return Measurements(**usual | more)


def planned(measured, **given):
    config = make_config({"env": "http://127.0.0.1:1", "minutes": 5, **given})
    return changed(config, make_plan(config, measured).settings)


def size(*shape, given=None, **more):
    config = planned(measurements(*shape, **more), **given or {})
    return config.groups, config.group_size


def test_groups_are_large_where_their_episodes_share_tokens_and_small_where_they_do_not():
    assert size(160, 0)[1] == 16 and size(80, 60)[1] == 4 and size(80, 60, few_actions=True)[1] == 16


def test_short_problems_and_more_time_each_give_more_groups():
    assert size(20, 0)[0] > size(160, 0)[0] < size(160, 0, given={"minutes": 50})[0]
    assert size(20, 0, given={"minutes": 1e5, "processes": 2}) == (64, 16)


def test_a_slow_or_metered_server_gets_small_steps():
    for groups, group_size in (size(episode_seconds=0.5), size(meter=CallLimit(setting="max_requests", most=5000))):
        assert groups * group_size <= 8


def test_long_replies_share_their_forward_passes_so_their_step_is_larger():
    assert size(80, 60, calls=64)[0] > size(80, 60, calls=4)[0]


def test_a_step_shrinks_to_one_pair_where_little_else_fits_and_a_given_size_is_fitted_around():
    assert size(2000, 2000) == (1, 2)
    assert size(20, 0, given={"group_size": 4})[0] > 1 and size(20, 0, given={"groups": 1}) == (1, 16)


def test_the_gpu_presets_steps_are_made_to_fit_its_requests_or_it_says_that_they_do_not():
    config = make_config({"env": "http://127.0.0.1:1", "preset": "gpu"})
    plan = make_plan(config, measurements(meter=METER, token_seconds=0))
    assert plan.expected_steps == 200 and plan.settings["groups"] * plan.settings["group_size"] * 9 * 200 < 15_000
    fixed = make_config({"env": "http://127.0.0.1:1", "preset": "gpu", "groups": 8, "group_size": 8})
    assert "of GRPO's 200 steps" in make_plan(fixed, measurements(meter=METER, token_seconds=0)).notices["cut_short"]
    with closing(registry.load("sysadmin")) as env:
        env.metered = True
        (warning,) = outlook.before(fixed, env).warnings
    assert "covers about 11 of the 200 steps" in warning


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"eval_episodes": 5000}, "Lower eval_episodes"),
        ({"groups": 4000}, "no room for one GRPO step"),
        ({"warm_start": "search"}, "actions that can be listed"),
    ],
)
def test_what_cannot_be_met_is_refused(given, message):
    with pytest.raises(BadInput, match=message):
        planned(measurements(teacher=given.get("warm_start", "auto")), **given)


def test_a_taught_model_gets_a_lower_rate_unless_one_is_given():
    fitted = measurements(teacher="expert", can_fit_top=True)
    assert planned(measurements(teacher="expert")).learning_rate < planned(fitted).learning_rate < 3e-4
    assert planned(fitted, learning_rate=1e-4).learning_rate == 1e-4


def test_only_untaught_free_text_is_anchored_unless_beta_is_given():
    prose = measurements(free_text=True)
    assert planned(prose).beta == 0.05 and planned(prose, beta=0).beta == 0
    assert planned(measurements()).beta == planned(measurements(free_text=True, teacher="expert")).beta == 0


def test_long_episodes_of_listed_actions_get_a_search_with_or_without_a_history():
    for history in (0, 6):
        config = make_config({"env": "http://127.0.0.1:1"})
        measured = measurements(500, 90, history=history).model_copy(update={"few_actions": True})
        assert make_plan(config, measured).warm_start.source == "search"


def test_an_experts_long_episodes_are_spread_over_many_steps_unless_a_batch_is_given():
    long, short = (measurements(tokens, teacher="expert") for tokens in (500, 50))
    assert [planned(one).warm_start_batch for one in (long, short)] == [2, 8]
    assert planned(long, minutes=300).warm_start_batch == planned(long, warm_start_batch=8).warm_start_batch == 8


@pytest.mark.parametrize(
    ("given", "rounds"),
    [({"minutes": 5}, True), ({"steps": 5}, False), ({"minutes": 5, "precision": "float32"}, False)],
)
def test_only_timed_imitation_with_no_given_precision_is_rounded(given, rounds):
    config = changed(make_config({"env": "http://127.0.0.1:1", **given}), {"precision": "float32"})
    assert make_plan(config, measurements(teacher="expert", on_cpu=True)).warm_start.rounds == rounds


def test_few_steps_of_free_text_take_a_higher_rate():
    slow = measurements(80, 60, calls=64)
    assert planned(slow).learning_rate > 5e-4 and planned(slow, minutes=600).learning_rate == 3e-4
    assert planned(slow.model_copy(update={"few_actions": True})).learning_rate > 5e-4


VALUES = {
    "minutes": [2.0, 10.0, 600.0],
    "max_requests": [500, 15_000],
    "steps": [0, 1, 60, 1000],
    "groups": [1, 2, 4, 64],
    "group_size": [2, 4, 8],
    "learning_rate": [1e-4, 3e-4, 3e-2],
    "exploration": [0.0, 1.0],
    "levels": [(0,), (1, 2), (0, 1, 2)],
    "curriculum": ["adaptive", "fixed", "schedule"],
    "max_turns": [1, 6],
    "max_new_tokens": [16, 64],
    "history": [0, 2],
    "fixed_fields": [{}],
    "warm_start": ["expert", "search", "explore"],
    "warm_start_steps": [0, 5, 40],
    "warm_start_learning_rate": [1e-3, 1.2e-3],
    "eval_episodes": [0, 64, 4000],
    "precision": ["float32", "bf16"],
    "processes": [1, 2],
    "preset": ["quick", "gpu"],
    "thinking": [True],
}
OTHERS = {name: [value] for name, value in RunConfig() if value not in (None, "auto", {}) and name != "env"}


@pytest.mark.slow
def test_for_any_subset_of_settings_every_given_value_is_in_the_plan_or_is_refused():
    rng, outcomes, values = random.Random(0), [], OTHERS | VALUES
    with closing(registry.load("sysadmin")) as sysadmin, closing(registry.load("payments")) as payments:
        for _ in range(600):
            names = rng.sample(sorted(VALUES), rng.randrange(7)) + rng.sample(sorted(OTHERS), rng.randrange(4))
            given, env = {name: rng.choice(values[name]) for name in names}, rng.choice([sysadmin, payments])
            seen = {name: rng.random() < 0.5 for name in ("few_actions", "can_fit_top", "has_signal")}
            measured = measurements(teacher=given.get("warm_start", rng.choice(["auto", "expert"])))
            measured = measured.model_copy(
                update=seen | {"meter": rng.choice([None, METER]), "history": given.get("history", 0)}
            )
            try:
                asked = make_config(given | {"env": env.name})
                config = resolve(asked, env)
                plan = make_plan(config, measured)
            except BadInput:
                outcomes.append("refused")
                continue
            outcomes.append("planned")
            assert not plan.settings.keys() & given.keys(), given
            used = changed(config, plan.settings)
            assert {name: getattr(used, name) for name in given} == given
            assert {used.source(name) for name in given} <= {"given"}
            assert plan.ends == dict(sorted(plan.ends.items(), key=lambda pair: pair[1]))
            usual = 15 if env is sysadmin else 10
            assert used.minutes == given.get("minutes", None if "steps" in given or used.preset == "gpu" else usual)
    assert outcomes.count("planned") > 350 and outcomes.count("refused") > 30


def test_the_command_shows_each_source_and_no_number_that_the_run_will_measure(capsys):
    assert main(["plan", "--group-size", "4", "--learning-rate", "1e-4", "--json"]) == 0
    settings = json.loads(capsys.readouterr().out)["settings"]
    assert settings.keys() == RunConfig.model_fields.keys()
    assert settings["learning_rate"] == {"value": 1e-4, "from": "given"}
    assert settings["max_turns"] == {"value": 12, "from": "environment"}
    assert settings["minutes"] == {"value": 15, "from": "environment"}
    assert settings["credit"] == {"value": "turn", "from": "preset"}
    assert [settings[name] for name in ("groups", "steps", "eval_episodes")] == [
        {"value": "auto", "from": "measured"}
    ] * 3
    assert main(["plan", "--steps", "50"]) == 0
    assert "Giving steps lifts the preset's limit in minutes" in capsys.readouterr().out

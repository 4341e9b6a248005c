import pytest

from envs import registry
from envs.core import Episode, Problem, Reply, Step, Turn
from envs.errors import BadInput
from tests.training.running import train
from tests.training.toys import Form, Ticket, always, using
from training.config.settings import WHOLE_HISTORY
from training.probe.history import choose_history
from training.rollout import ScriptedAgent, play
from training.rollout.constant import best_constant, candidates
from training.runs import Run

pytestmark = pytest.mark.slow


def made_up(start, later):
    """`start` and `later` take the problem's number."""
    turns = lambda number: [Turn(Reply("go"), Step(later(number, turn))) for turn in range(3)]  # noqa: E731
    return [Episode(Problem("a", 0, "train", number), 0, Step(start(number)), turns(number)) for number in range(4)]


COLOURS = ["red", "green", "blue", "black"]
STATES = made_up(
    lambda n: f"x: {n}, y: 0, message: Welcome to the maze", lambda n, turn: f"x: {n}, y: {turn}, message: Go on"
)
TASK_TOLD_ONCE = made_up(
    lambda n: f"task: find {COLOURS[n]}, output: none", lambda n, turn: f"task: none, output: {turn}"
)
HINTS = made_up(lambda n: "Guess my number.", lambda n, turn: "Higher.")


def queues(names_its_task):
    """Two tasks, whose instructions stand only in the first observation."""
    briefs = {"sort": "Put every parcel into the bay where it belongs.", "price": "Say what sending these would cost."}
    episodes = []
    for task, brief in briefs.items():
        seen = [f"colour: {colour}, size: small{f', task: {task}' * names_its_task}" for colour in COLOURS]
        turns = [Turn(Reply("go"), Step(text)) for text in [*seen, seen[0]]]
        episodes += [Episode(Problem(task, 0, "train", n), 0, Step(f"{brief}\n{seen[n]}"), turns) for n in range(4)]
    return episodes


@pytest.mark.parametrize(
    ("episodes", "max_turns", "turn_tokens", "quick", "few_actions", "expected"),
    [
        (STATES, 50, 20, True, True, 0),
        (STATES, 50, 20, False, True, WHOLE_HISTORY),
        (STATES, 8, 20, True, False, WHOLE_HISTORY),
        (STATES, 50, 1000, True, False, 0),
        (TASK_TOLD_ONCE, 50, 20, True, True, WHOLE_HISTORY),
        (TASK_TOLD_ONCE, 50, 1000, True, True, 1),
        (queues(names_its_task=True), 8, 20, True, True, 0),
        (queues(names_its_task=False), 8, 20, True, True, WHOLE_HISTORY),
        (HINTS, 8, 20, True, True, WHOLE_HISTORY),
        (HINTS, 200, 92, False, True, 35),
    ],
)
def test_memory_is_given_up_only_where_the_state_is_restated_or_episodes_are_long(
    episodes, max_turns, turn_tokens, quick, few_actions, expected
):
    assert choose_history(episodes, max_turns, turn_tokens, 3500, quick, few_actions) == expected


def test_only_a_remark_that_earns_nothing_is_fixed(tiny_model, tmp_path, monkeypatch):
    env = using(monkeypatch, Ticket())
    run = train(tmp_path / "auto", tiny_model, **env, steps=0)
    assert run.config.fixed_fields == {"reasoning": "ok"} and "reasoning" in run.notices["fixed_fields"]
    assert train(tmp_path / "none", tiny_model, **env, steps=0, fixed_fields={}).config.fixed_fields == {}
    with pytest.raises(BadInput, match="Did you mean 'reasoning'"):
        train(tmp_path / "wrong", tiny_model, **env, steps=0, fixed_fields={"reasonin": "x"})


@pytest.mark.parametrize(
    ("attributes", "settings", "expected"),
    [
        ({}, {}, {"words": None}),
        ({"needs_words": True}, {}, {"words": "ok"}),
        ({"words_are_the_answer": True}, {}, {}),
        ({"scripts": {"expert": always("a")}}, {}, {}),
        ({}, {"minutes": "none"}, {}),
    ],
)
def test_free_text_is_held_only_beside_choices_that_pay_in_a_short_run_with_no_teacher(
    tiny_model, tmp_path, monkeypatch, attributes, settings, expected
):
    run = train(tmp_path, tiny_model, **using(monkeypatch, Form(**attributes)), steps=0, **{"minutes": 10} | settings)
    assert run.config.fixed_fields == expected
    assert ("Any reward for that text is given up" in run.notices.get("fixed_fields", "")) == bool(expected)


def test_the_best_constant_is_the_one_that_trying_them_all_finds():
    env = registry.load("payments")
    problems, replies = [env.problem(seed, level=0) for seed in range(300)], candidates(env, [])

    def reward(reply):
        episodes = play(env, ScriptedAgent(lambda seen, rng: reply), [(problem, 0) for problem in problems[:100]])
        return sum(episode.reward for episode in episodes) / 100

    found = best_constant(replies, problems, lambda agent, entries: play(env, agent, entries), 1000, lambda: True)
    rewards = sorted(map(reward, replies))
    assert len(replies) == 24 and reward(found) >= rewards[-1] - 0.05 > rewards[12]


def test_a_run_whose_reward_never_pays_ends_in_the_probe_with_the_cause(tiny_model, tmp_path):
    (tmp_path / "sums.jsonl").write_text(
        "".join(f'{{"prompt": "{n} + 1?", "answer": "{n + 1}"}}\n' for n in range(300))
    )
    (tmp_path / "broken.py").write_text("def pay(completions, **columns):\n    return [0.0] * len(completions)\n")
    env = {"env": str(tmp_path / "sums.jsonl"), "env_options": {"reward": f"{tmp_path / 'broken.py'}:pay"}}
    with pytest.raises(BadInput, match=r"This run cannot learn.*pay gave 0"):
        train(tmp_path / "run", tiny_model, **env, warm_start_steps=None, max_new_tokens=4)
    assert Run(tmp_path / "run").stored_status.phase == "plan"

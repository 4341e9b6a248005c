import pickle
import re
import sys
import textwrap
from pathlib import Path

import pytest

from envs import registry
from envs.attempt import Attempt, play_script, scripted_reply
from envs.check import check
from envs.core import SPLITS
from envs.errors import BadInput, EnvironmentCrash
from envs.user.classes import load_class
from tests.envs.toys import toy

GAME = """
{head}
class Game:
    {body}
    def reset(self, {arguments}):
        return {start}
    def step(self, action):
        return {step}
"""


@pytest.fixture
def write(tmp_path):
    def write(head="", body="", arguments="seed", start='"go"', step=None, **siblings):
        step = step or '{"observation": "ok", "reward": 1, "done": True}'
        for name, source in siblings.items():
            path = tmp_path / f"{name.replace('__', '/', name.count('__') % 2)}.py"
            path.parent.mkdir(exist_ok=True)
            path.write_text(textwrap.dedent(source))
        source = GAME.format(head=head, body=body, arguments=arguments, start=start, step=step)
        (tmp_path / "game.py").write_text(source)
        return f"{tmp_path / 'game.py'}:Game"

    return write


def source_hash(spec):
    return registry.source_hash(spec, {})


def start_of(spec, seed=0, **problem):
    env = registry.load(spec)
    return env.open(env.problem(seed, **problem)).start.observation


def one_move(spec, reply="x"):
    env = registry.load(spec)
    return play_script(env, env.problem(7), lambda transcript, rng: reply, max_turns=1)


def test_the_example_in_the_docs_is_sound_and_its_expert_wins(tmp_path):
    page = (Path(__file__).parents[3] / "docs" / "own-environment.md").read_text()
    (tmp_path / "guess.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    env = registry.load(f"{tmp_path}/guess.py:Guess")
    report = check(env)
    assert (report.warnings, report.seeding, report.agents["expert"].fix_rate) == ([], "seeded", 1)


def test_two_methods_are_enough(write):
    episode = one_move(write())
    assert (episode.start.observation, episode.reward, episode.fixed) == ("go", 1.0, None)


def test_an_edit_of_the_same_length_takes_effect_at_once_even_in_a_sibling(write):
    for word in ("one", "two"):
        spec = write("import words", start=f'words.WORD + "{word}"', words=f'WORD = "{word}"')
        assert start_of(spec) == word * 2


def test_a_loaded_environment_keeps_its_own_version(write):
    old = registry.load(write("from words import WORD", start="WORD", words='WORD = "old"'))
    assert start_of(write("from words import WORD", start="WORD", words='WORD = "new"')) == "new"
    assert old.open(old.problem(0)).start.observation == "old"


@pytest.mark.parametrize(
    "head",
    [
        "from lib.deep import WORD",
        "from lib import deep; WORD = deep.WORD",
        "import lib.deep; WORD = lib.deep.WORD",
        "import lib.deep as d; WORD = d.WORD",
        "from .lib.deep import *",
    ],
)
def test_every_form_of_sibling_import_works_and_is_hashed(write, head):
    spec = write(head, start="WORD", lib__deep="from .inner import WORD", lib__inner="from top import WORD", top="")
    before = source_hash(spec)
    write(head, start="WORD", top="import json\nWORD = json.dumps(1)")
    assert start_of(spec) == "1"
    assert registry.load(spec).source_hash == source_hash(spec) != before


def test_the_hash_ignores_files_that_are_not_imported(write):
    assert source_hash(write(notes="A = 1")) == source_hash(write(notes="A = 2"))


def test_siblings_stay_out_of_everyone_elses_imports_and_are_unloaded(write):
    head = "from __future__ import annotations\nimport dataclasses, words\n@dataclasses.dataclass\nclass A:\n    a: int"
    before, path = set(sys.modules), list(sys.path)
    env = registry.load(write(head, words=""))
    assert "words" not in sys.modules and sys.path == path
    env.close()
    assert not [name for name in set(sys.modules) - before if "gymdeck" in name]


def test_a_sibling_may_have_one_of_our_names(write):
    assert start_of(write("from training import WORD", start="WORD", training='WORD = "mine"')) == "mine"


@pytest.mark.parametrize(
    ("head", "siblings"), [("from envs.helpers import X", {}), ("from envs.errors import X", {"envs": ""})]
)
def test_a_clash_with_our_package_names_is_explained(write, head, siblings):
    with pytest.raises(BadInput, match="The name 'envs' clashes"):
        registry.load(write(head, **siblings))


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"head": "def ("}, r'(?s)game.py", line 2.*SyntaxError'),
        ({"head": "import sys; sys.exit(3)"}, "SystemExit"),
        ({"head": "import not_installed_at_all"}, "No module named 'not_installed_at_all'"),
        ({"body": "def __init__(self, size): pass"}, "missing a required argument: 'size'.*--env-option"),
        ({"body": "def __init__(self): 1 / 0"}, "ZeroDivisionError"),
        ({"body": "tasks = 'one'"}, "Game.tasks"),
        ({"body": "levels = ['easy']"}, "Game.levels"),
        ({"body": "max_turns = 0"}, "Game.max_turns"),
        ({"body": "action_schema = {'type': 'thing'}"}, "not a JSON schema"),
        ({"body": "action_schema = {'type': 'integer'}"}, "must describe a JSON object"),
        ({"body": "action_schema = {'properties': {'a': {'$ref': '#/nowhere'}}}"}, "nowhere"),
        ({"head": "class Other: pass", "step": "1\nGame = Other"}, "has no reset or step method"),
    ],
)
def test_a_file_that_cannot_be_used_says_why(write, parts, message):
    with pytest.raises(BadInput, match=message):
        registry.load(write(**parts))


def test_the_class_is_found_or_suggested(write, tmp_path):
    spec = write()
    assert registry.load(spec.removesuffix(":Game")).name == "Game"
    with pytest.raises(BadInput, match="Did you mean 'Game'"):
        registry.load(spec + "s")
    with pytest.raises(BadInput, match="There is no file"):
        registry.load(f"{tmp_path}/absent.py:Game")


def test_an_exception_shows_its_traceback_problem_and_action(write):
    with pytest.raises(EnvironmentCrash) as crash:
        one_move(write(step="int(action)"), "<action>seven</action>")
    for expected in ("seed=7", "Action: 'seven'", 'game.py", line 8, in step', "return int(action)", "ValueError"):
        assert expected in str(crash.value)
    assert "user.py" not in str(crash.value)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"start": "None"}, "must return the first observation"),
        ({"step": '("ok", 1, True)'}, "must return a dict"),
        ({"step": 'dict(observation="", rewards=1, done=True)'}, "must return a dict"),
        ({"step": 'dict(observation="", reward=float("nan"), done=True)'}, "must be a finite number"),
        ({"step": 'dict(observation="", reward=None, done=True)'}, "must be a finite number"),
        ({"step": 'dict(observation="", reward=1, done=True, parts={"a": "1"})'}, "must be a finite number"),
    ],
)
def test_a_wrong_result_is_an_error_and_never_a_reward(write, parts, message):
    with pytest.raises(EnvironmentCrash, match=message):
        one_move(write(**parts))


def test_an_exception_named_invalid_action_refuses_the_action():
    env = toy("Parity")
    turn = Attempt(env, env.problem(0)).act("refuse")
    assert (turn.valid, turn.step.observation, turn.step.reward) == (False, "Not that.", env.invalid_reward)


def test_a_class_that_says_fixed_only_on_success_has_failures_too(write):
    spec = write(step='{"observation": "", "reward": 0, "done": True, **({"fixed": True} if action == "win" else {})}')
    env = registry.load(spec)
    episodes = [
        play_script(env, env.problem(7), lambda *_, said=said: said, max_turns=1) for said in ("lose", "win", "")
    ]
    assert [episode.record()["fixed"] for episode in episodes] == [False, True, False]


def test_success_is_declared_or_seen_and_never_guessed_from_the_source(write):
    assert one_move(write('RATE = "fixed"')).fixed is None
    assert one_move(write(body="reports_fixed = True")).fixed is False


def test_reset_gets_what_it_names(write):
    body, start = "tasks = ['a', 'b']; levels = range(3)", "f'{seed} {task} {level} {split}'"
    spec = write(body=body, arguments="split, level, task, seed", start=start)
    assert start_of(spec, 5, split="test", level=2) == "5 b 2 test"
    assert start_of(write(arguments="number", start="str(number)"), 5) == "5"
    assert start_of(write(arguments="**given", start="str(given)"), 5) == "{'seed': 5}"


def test_splits_never_share_a_seed_and_seeds_suit_numpy(write):
    spec = write(start="str(seed)")
    seeds = [int(start_of(spec, seed, split=split)) for split in SPLITS for seed in (5, 2**62 + 6, -1)]
    assert seeds[0] == 5 and len(set(seeds)) == 9 and all(0 <= seed < 2**32 for seed in seeds)


def test_dicts_go_both_ways(write):
    schema = "action_schema = {'type': 'object', 'properties': {'n': {'type': 'integer'}}, 'required': ['n']}"
    step = '{"observation": {"twice": action["n"] * 2}, "reward": True, "done": True}'
    episode = one_move(write(body=schema, start='{"keys": {"b", "a"}}', step=step), 'So: {"n": 4}')
    assert episode.transcript.observations == ('{"keys": ["a", "b"]}', '{"twice": 8}')
    assert episode.last.fields == {"twice": 8}


def test_options_are_the_constructors_arguments():
    env = toy("Constant", reward=2.5, turns=2)
    assert play_script(env, env.problem(0), env.scripts["random"]).reward == 5
    with pytest.raises(BadInput, match="Did you mean 'reward'"):
        toy("Constant", rewards=1)


def test_every_instance_is_closed(write, capsys):
    one_move(write(body="def close(self): print('closed'); raise OSError"))
    assert capsys.readouterr().out == "closed\n" * 2  # the one that attributes were read from, and the episode's


def test_the_expert_reads_its_own_instance_among_episodes_that_look_alike():
    env = toy("Secret")
    attempts = [Attempt(env, env.problem(seed)) for seed in range(12)]
    replies = [scripted_reply(env.scripts["expert"], attempt.episode) for attempt in attempts]
    assert len({reply.text for reply in replies}) > 3
    assert all(attempt.act(reply).step.fixed for attempt, reply in zip(attempts, replies, strict=True))


def test_the_expert_may_take_the_observation_even_when_the_agent_sees_it_clipped(write):
    body = "def expert(self, observation): return len(observation['text'])"
    env = registry.load(write(body=body, start="{'text': str(seed) * (100 + seed)}"))
    attempts = [Attempt(env, env.problem(seed), max_observation_chars=40) for seed in (1, 2)]
    replies = [scripted_reply(env.scripts["expert"], attempt.episode).text for attempt in attempts]
    assert replies == ["<action>101</action>", "<action>102</action>"]


def test_episodes_can_be_sent_to_the_model_process(write):
    episode = one_move(write())
    assert pickle.loads(pickle.dumps(episode)) == episode


def test_a_start_that_ignores_the_seed_is_not_repeatable(write):
    assert toy("Parity").repeatable
    assert not registry.load(write("import uuid", start="str(uuid.uuid4())")).repeatable


@pytest.mark.parametrize(
    ("field", "observation", "legal"),
    [
        ({"enum": ["a", "b", "c"]}, {"turn": 1, "legal_moves": ["a", "c"]}, {"move": ["a", "c"]}),
        ({"type": "integer"}, {"valid_actions": [0, 4]}, {"move": [0, 4]}),
        ({"enum": ["a", "b", "c"]}, {"action_mask": [0, 1, 0]}, {"move": ["b"]}),
        ({"enum": ["a", "b", "c"]}, "A fork.\nLegal moves: a, b", {"move": ["a", "b"]}),
        (None, {"legal_actions": ["go north", "look"]}, {"action": ["go north", "look"]}),
        ({"enum": ["a", "b", "c"]}, {"past_moves": ["a"]}, {}),
        ({"type": "string"}, "Possible moves: go, look", {}),
    ],
)
def test_moves_that_an_observation_lists_are_the_legal_ones(field, observation, legal):
    class Board:
        action_schema = field and {"type": "object", "properties": {"move": field}, "required": ["move"]}

        def reset(self, seed):
            return observation

        def step(self, action):
            return {"observation": observation, "reward": 0, "done": False}

    env = load_class(Board, {})
    session = env.open(env.problem(0))
    assert session.start.legal == session.step({"move": "a"}).legal == legal

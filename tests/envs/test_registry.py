import socket
import textwrap

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from envs import registry
from envs.attempt import play_script
from envs.errors import BadInput, GymdeckError
from tests.envs.toys import HERE


@pytest.fixture
def plugins(tmp_path, monkeypatch):
    """An installed package with three entry points."""
    source = """
        from envs.builtin.payments import Payments

        class Coin:
            def reset(self, seed): return "Call it."
            def step(self, action): return {"observation": "", "reward": 1, "done": True, "fixed": True}
    """
    (tmp_path / "coin_plugin.py").write_text(textwrap.dedent(source))
    (info := tmp_path / "coin_plugin-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: coin-plugin\nVersion: 1\n")
    points = ["coin = coin_plugin:Coin", "native = coin_plugin:Payments", "broken = coin_plugin:Gone"]
    (info / "entry_points.txt").write_text("\n".join(["[gymdeck.envs]", *points]))
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.parametrize(
    ("spec", "kind"),
    [
        (" API_Testing ", "built-in"),
        ("my/game.py:Game", "file"),
        ("game.py", "file"),
        (r"C:\games\game.py:Game", "file"),
        ("localhost:8000", "url"),
        ("https://example.com/env.py", "url"),
        ("owner/space", "url"),
        ("localhost:8000/openapi.json", "url"),
        ("example.com/openapi.json", "url"),
        ("gym:8000", "url"),
        ("tickets.csv", "table"),
        ("my data/rows.JSONL", "table"),
        ("dataset:owner/name", "table"),
        ("https://huggingface.co/datasets/owner/name", "table"),
        ("gym:ALE/Pong-v5", "library"),
        ("Reasoning_Gym:chain_sum", "library"),
    ],
)
def test_a_spec_is_known_by_its_form(spec, kind):
    assert registry.kind_of(spec) == kind


def test_a_mistyped_name_points_to_the_nearest():
    with pytest.raises(BadInput, match="Did you mean 'sysadmin'"):
        registry.load("sysadmn")


def test_a_mistyped_option_points_to_the_nearest():
    with pytest.raises(BadInput, match="Did you mean 'example_action'"):
        registry.load("localhost:8000", {"example-actoin": {}})


def test_a_failing_url_is_an_error_even_when_it_ends_in_a_built_in_name():
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))  # bound, and so nobody else's, but not listening
        with pytest.raises(GymdeckError, match="Nothing is listening"):
            registry.load(f"http://127.0.0.1:{ours.getsockname()[1]}/sysadmin")


def test_a_stored_spec_means_the_same_from_any_folder(monkeypatch):
    monkeypatch.chdir(HERE.parent)
    assert registry.normalise("toys.py:Parity") == f"{HERE}:Parity"
    assert registry.normalise("API_testing") == "api-testing"


def test_a_random_script_is_added_only_where_there_is_none():
    assert set(registry.load(f"{HERE}:Parity").scripts) == {"expert", "random"}
    assert registry.load("payments").scripts["random"].__module__.startswith("envs.builtin.payments")


def test_plugins_load_by_name(plugins):
    coin = registry.load("coin")
    assert registry.kind_of("coin") == "plugin"
    assert play_script(coin, coin.problem(0), coin.scripts["random"]).fixed is True
    assert registry.load("native").simulates
    with pytest.raises(BadInput, match="Did you mean 'coin'"):
        registry.load("coinn")


def test_a_broken_plugin_fails_alone(plugins):
    assert {"broken", "coin"} <= set(registry.choices())
    with pytest.raises(BadInput, match=r"(?s)'broken' could not be loaded.*Gone"):
        registry.load("broken")


@pytest.mark.parametrize("separator", [",", ", ", ";", ":", "\n"])
def test_gymdeck_envs_adds_choices(monkeypatch, separator):
    monkeypatch.setenv("GYMDECK_ENVS", separator.join(["a.py:A", "/my games/b.py:B"]))
    assert registry.choices() == [*registry.BUILT_IN, "a.py:A", "/my games/b.py:B"]


@settings(derandomize=True, deadline=None, max_examples=40)
@example("\0.py")
@example("~nobody-here.py")
@given(st.lists(st.sampled_from([*"a:/~ \0[", ".py", "http://", "80", "~nobody-here", "é"])).map("".join))
def test_any_spec_is_understood_or_is_bad_input(spec):
    try:
        stored = registry.normalise(spec)
    except BadInput:
        return
    assert registry.kind_of(stored) == registry.kind_of(spec)

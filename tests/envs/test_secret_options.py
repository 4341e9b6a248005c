import json
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envs import registry
from envs.errors import BadInput
from envs.secret_options import filled, require_storable

KEY = "k3y-0f-the-sh0p"


@pytest.mark.parametrize(
    "options",
    [
        {"api_key": KEY},
        {"clientSecret": KEY},
        {"reset_args": {"headers": [{"X-Api-Key": KEY}]}},
        {"reset_args": json.dumps({"access_token": KEY})},
        {"db": f"postgres://user:{KEY}@host/shop"},
        {"db": f"host=db user=me password={KEY}"},
        {"url": f"https://host/v1?token={KEY}"},
        {"header": f"Bearer {KEY}"},
        {"backend": f"sk-{KEY}-abc"},
        {"password": 12345678},
    ],
)
def test_a_secret_that_is_written_out_is_refused_with_the_remedy_and_not_repeated(options):
    with pytest.raises(BadInput, match=r"write env:[A-Z_]+ in its place") as refusal:
        require_storable(options)
    assert KEY not in str(refusal.value) and "12345678" not in str(refusal.value)


def test_what_only_resembles_a_secret_is_stored():
    options = {"max_tokens": 4096, "tokenizer": "gpt2", "author": "Austen", "answer_key": "solution", "token": "X"}
    options |= {"secret": 1234, "secret_word": "apple", "eos_token": "<|end|>", "auth": "none", "api_key": ""}
    options |= {"url": "http://host:8000/@me", "action_schema": {"properties": {"password": {"type": "string"}}}}
    require_storable(options)
    assert filled(options) == options


@settings(derandomize=True, deadline=None)
@given(
    st.recursive(
        st.sampled_from(["env:SHOP_KEY", "env:", "an env:SHOP", "{", 3, None]),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner),
    )
)
def test_a_variable_is_read_at_any_depth_and_nothing_else_changes(value):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHOP_KEY", KEY)
        expected = json.dumps([value]).replace('"env:SHOP_KEY"', f'"{KEY}"')
        assert filled([value]) == json.loads(expected) and filled(json.dumps([value])) == expected


def test_a_typed_option_is_stored_as_its_variable_and_read_when_it_is_loaded(monkeypatch):
    options = {"max_turns": "env:TURNS"}
    assert registry.normalise_options("sysadmin", options) == options
    with pytest.raises(BadInput, match="TURNS is not set"):
        registry.load("sysadmin", options)
    monkeypatch.setenv("TURNS", "3")
    with closing(registry.load("sysadmin", options)) as env:
        assert env.options.max_turns == 3


def test_the_dashboards_password_is_no_options_to_read(monkeypatch):
    monkeypatch.setenv("GYMDECK_PASSWORD", KEY)
    with pytest.raises(BadInput, match="own credential"):
        filled({"note": "env:GYMDECK_PASSWORD"})

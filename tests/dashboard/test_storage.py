"""On a Space, Start settles storage first."""

import os
import shutil
import threading

import pytest

from tests.dashboard.driving import choose, open_tab, press, serving, visiting
from tests.training.workers.helpers import ended, until
from training.workers import control
from training.workers.boot import boot

pytestmark = pytest.mark.slow

WITHOUT = "Go without lasting storage"


@pytest.fixture
def site(root, space, quick_worker):
    with serving(root, host="0.0.0.0", **os.environ) as found:
        yield found


@pytest.fixture
def start(site, space, tiny_model):
    cookies = space.sign_in(site.url, "ada")
    given = {"Model": tiny_model, "Steps": "2", "1st": {"model": tiny_model, "steps": 2}}
    return lambda handler, values={}: site.call(handler, given | values, cookies=cookies)


@pytest.mark.parametrize("handler", ["page_start", "start"])
def test_one_press_keeps_the_run_in_a_private_repository(site, space, start, handler, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_plantedtokenplantedtoken")
    earlier = set(threading.enumerate())
    assert "no lasting storage" not in start(handler)
    (run,) = site.state.runs.all()
    assert ended(run).state == "finished" and not space.public
    control.tidy(run)
    # The thread that reaps the worker takes a lock in its folder.
    for thread in set(threading.enumerate()) - earlier:
        if "_reap" in thread.name:
            thread.join(30)
    shutil.rmtree(site.root)
    assert boot(site.root) == ["Restored 1 run(s) from hf://ada/gymdeck-runs."]


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({}, "Add a secret named HF_TOKEN"),
        ({"HF_TOKEN": "hf_readonly"}, "no write access"),
        ({"HF_TOKEN": "hf_readonly", "GYMDECK_STORAGE": "hf://ada/other"}, "no write access"),
        ({"GYMDECK_STORAGE": "/no/such/drive"}, "nothing is mounted"),
    ],
)
def test_no_run_starts_that_a_restart_would_lose(site, space, start, monkeypatch, tmp_path, variables, cause):
    space.refuses_writes = True
    (tmp_path / "run.toml").write_text("steps = 2")
    for name, value in (variables | {"GYMDECK_AUTOSTART": str(tmp_path / "run.toml")}).items():
        monkeypatch.setenv(name, value)
    for said in (start("page_start"), start("start"), boot(site.root)[-1]):
        assert cause in said and "To start anyway" in said
    assert not site.state.runs.all()


def test_the_owner_may_go_without_and_then_nothing_is_sent(site, space, start, monkeypatch, browser, tiny_model):
    monkeypatch.setenv("HF_TOKEN", "hf_plantedtokenplantedtoken")
    with visiting(browser, site.url, on_space=True) as page:
        cookies = space.sign_in(site.url, "ada").items()
        page.context.add_cookies([{"name": name, "value": value, "url": site.url} for name, value in cookies])
        page.reload()
        choose(page, "Model", tiny_model)
        open_tab(page, "Training")
        page.get_by_label("Steps", exact=True).fill("2")
        page.get_by_label(WITHOUT).check()
        press(page, "Start")
        ended(until(site.state.runs.all)[0])
    monkeypatch.setenv("GYMDECK_STORAGE", "none")
    start("start")
    assert [ended(run).state for run in site.state.runs.all()] == ["finished"] * 2 and not space.repos

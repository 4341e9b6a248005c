"""The Demo in Chromium, with a tiny model."""

import re

from playwright.sync_api import expect

from tests.dashboard.driving import open_tab, pick, press, serving, visiting
from training.data.examples import read_examples

SOURCE = """
class Echo:
    instructions = "Say {word}."
    max_turns = 2

    def reset(self, seed):
        return "Please say {word}."

    def step(self, action):
        won = action == "{word}"
        return {{"observation": "Heard " + action, "reward": float(won), "done": won, "fixed": won}}
"""


def test_ask_watch_and_play(browser, root, trained, tmp_path):
    own = tmp_path / "echo.py"
    own.write_text(SOURCE.format(word="apple"))
    with serving(root, [f"{own}:Echo"]) as site, visiting(browser, site.url) as page:
        page.get_by_role("radio", name="echo.py:Echo").check()
        open_tab(page, "Demo")
        expect(page.get_by_label("Agent")).to_have_value("trained")
        press(page, "Ask")
        expect(page.locator("#answers [role=alert]")).to_contain_text("Write a prompt")
        page.get_by_role("textbox", name="Prompt").fill("The disk is full.")
        press(page, "Ask")
        expect(page.locator("#answers [data-done=true] h3")).to_have_text(["Base model", "Trained model"])

        open_tab(page, "Watch")
        page.get_by_label("Test problem", exact=True).fill("2")
        press(page, "Play it")
        expect(page.locator("#games [data-done=true] .transcript")).to_have_count(2)
        base, tuned = page.locator("#games .transcript").all()
        assert base.locator(".well").first.inner_text() == tuned.locator(".well").first.inner_text()
        assert base.locator(".reply").all_inner_texts() != tuned.locator(".reply").all_inner_texts()
        expect(tuned).to_contain_text(re.compile(r"test problem.*Turn 2.*Ended", re.DOTALL))

        pick(page, "Agent", "Base model only")
        expect(page.locator("#agent-about")).to_contain_text("echo.py:Echo")
        open_tab(page, "Play it yourself")
        game = page.locator("#game")
        press(page, "New problem")
        expect(game).to_contain_text("Please say apple.")
        own.write_text(SOURCE.format(word="pear"))
        press(page, "New problem")
        expect(game).to_contain_text("Please say pear.")
        for word in ("apple", "pear"):
            page.get_by_label("Your action").fill(word)
            press(page, "Send")
            expect(game).to_contain_text(f"Heard {word}")
        expect(game).to_contain_text("Reward +1.00")
        press(page, "Keep it as warm-start data")
        expect(page.locator("#game-message")).to_contain_text("now holds 1")

    (path,) = site.deck.datasets.all().values()
    ((example,),) = read_examples(path, "sft")
    assert example.prompt.startswith("Say pear.") and "pear" in example.transcript.replies[1]

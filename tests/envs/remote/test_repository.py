"""A Space's instructions and tasks are read from its repository, as text."""

from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envs.remote.dialects.repository import read_repository
from tests.envs.remote.servers import Plain, attach, game_server, offline, one_turn, start_of

SCRIPT = '''
import textwrap
raise SystemExit("This file must never be run.")
SYSTEM_PROMPT = textwrap.dedent("""
    You sort the mail of a small office. Respond with only the letter.
    Move a files a letter, and move b bins it.
    Output format:
    {"move": "a"}
""").strip()
'''
MANIFEST = (
    "description: Sorting mail in an office.\ntasks:\n  - id: bills\n    description: Mind the bills.\n  - id: ads\n"
)
README = "---\ntitle: Mail\n---\n# Mail\n\n![b](x)\n\nAn **office** where [mail](x) piles up to be sorted.\n"
FILES = {"inference.py": SCRIPT, "openenv.yaml": MANIFEST, "README.md": README, "server/secrets.py": "KEY = 1"}


@pytest.mark.parametrize("files", [FILES, {}])
def test_a_space_gets_its_prompt_and_tasks_from_the_hub(files):
    routes = {f"/spaces/ada/mail/resolve/main/{path}": (200, text.encode()) for path, text in files.items()}
    routes["/api/spaces/ada/mail"] = {"siblings": [{"rfilename": path} for path in files]}
    mail = game_server(
        lambda arguments: {"shown": {"bills": "A bill.", "ads": "An ad."}.get(arguments.get("task"), "Empty.")},
        one_turn,
    )
    with mail as server, Plain(routes) as hub:
        info = SimpleNamespace(runtime=SimpleNamespace(stage="RUNNING"), host=server.url)
        network = offline(space_info=lambda *_: info, hub=lambda: hub.url, saved_token=lambda: "hf_abcdefgh")
        env = attach("ada/mail", network=network)
        if files:
            assert (
                env.instructions == "You sort the mail of a small office.\nMove a files a letter, and move b bins it."
            )
            assert (env.tasks, start_of(env, 0, task="bills")) == (("bills", "ads"), "Mind the bills.\nA bill.")
    assert env.has_instructions == bool(files)
    assert not any("secrets" in call.path for call in hub.calls)
    assert not any("hf_" in str(call.headers) for call in server.calls)


def test_a_readme_gives_its_first_prose():
    assert read_repository({"README.md": README}).readme == "An office where mail piles up to be sorted."


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(0, 200), st.text("\"'[]{}:&*-\n\x00 a", max_size=6))
def test_a_damaged_file_is_read_or_passed_over(position, damage):
    found = read_repository({path: text[:position] + damage + text[position:] for path, text in FILES.items()})
    assert isinstance(found.manifest, dict) and "SystemExit" not in found.system_prompt

"""A second press never plays or removes twice."""

from envs import registry
from gymdeck.dashboard.tabs.demo.games import Game
from gymdeck.dashboard.tabs.demo.kept import KeptEpisodes
from tests.dashboard import samples
from training.config import RunConfig


def test_a_move_that_is_sent_twice_before_it_is_shown_is_played_once():
    env = registry.load("sysadmin")
    game = Game.start(RunConfig(max_turns=4), env, env.problem(0), 1, True)
    for command, turns_seen in (("df", 0), ("df", 0), ("df", 1), ("rm -rf /*", 1)):
        game.act(command, turns_seen)
    assert (game.turns_left, game.flaw) == (1, "This episode destroyed something.")


def test_removing_a_kept_episode_twice_spares_the_next(tmp_path):
    kept = KeptEpisodes(tmp_path / "data")
    for _ in range(2):
        name, _ = kept.add("toy", "Go.", samples.episode())
    key = kept.all()[name][0]["key"]
    kept.remove(key)
    kept.remove(key)
    (left,) = kept.all()[name]
    kept.remove(left["key"])
    assert kept.all() == {}

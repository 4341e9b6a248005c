import math

import pytest

from training.job.budget import Allowance
from training.job.survey import Survey
from training.job.trial import Trial
from training.rl.recipe import step_size


def size(
    first, further, seconds=240, episode_seconds=0.001, requests=math.inf, processes=1, calls=8, few_actions=False
):
    found = Survey(episode_seconds, 9, 8, first, 0.002, False, [], 0, {})
    return step_size(
        found,
        Trial(2, 2, first, further, calls, few_actions),
        Allowance(None, "grpo", 0, seconds, 0, requests),
        processes,
    )


def test_groups_are_large_where_their_episodes_share_tokens_and_small_where_they_do_not():
    assert size(160, 0)[1] == 16 and size(80, 60)[1] == 4 and size(80, 60, few_actions=True)[1] == 16


def test_short_problems_and_more_time_each_give_more_groups():
    assert size(20, 0)[0] > size(160, 0)[0] < size(160, 0, seconds=2400)[0]
    assert size(20, 0, seconds=1e6, processes=2) == (64, 16)


@pytest.mark.parametrize("limit", [{"episode_seconds": 0.5}, {"requests": 4000}])
def test_a_slow_or_metered_server_gets_small_steps(limit):
    groups, group_size = size(160, 0, **limit)
    assert groups * group_size <= 8


def test_long_replies_share_their_forward_passes_so_their_step_is_larger():
    assert size(80, 60, calls=64)[0] > size(80, 60, calls=4)[0]


def test_a_step_shrinks_to_one_pair_where_little_else_fits():
    assert size(2000, 2000) == (1, 2)

"""Credit and exploration, with no model."""

import itertools
import math
import random
from statistics import fmean

import pytest
import torch

from envs.core import End, Episode, Problem, Reply, Step, Turn
from envs.tokens import Choice
from training.config import RunConfig
from training.rl import exploration
from training.rl.advantages import Move, by_episode, by_turn
from training.rl.credit import Scale, credit_of, is_flat


def every_way(pay, turns=3):
    """An episode for each sequence of two actions. All meet the same states, and `pay` gives each turn's reward."""
    plans = list(itertools.product((0, 1), repeat=turns))
    return plans, [[Move(turn, plan[turn], pay(plan, turn)) for turn in range(turns)] for plan in plans]


def signs(advantages):
    return [[(value > 0) - (value < 0) for value in turns] for turns in advantages]


def test_a_reward_paid_at_once_goes_to_its_own_turn_alone():
    plans, group = every_way(lambda plan, turn: plan[turn])
    assert by_turn(group) == [pytest.approx([(action - 0.5) * 8 / 7 for action in plan]) for plan in plans]


def test_a_reward_paid_later_goes_back_undiscounted_to_the_turn_that_earned_it():
    plans, group = every_way(lambda plan, turn: plan[0] * (turn == 4), turns=5)
    assert [turns[0] for turns in by_turn(group)] == pytest.approx([(plan[0] - 0.5) * 32 / 31 for plan in plans])


def test_a_late_fine_outweighs_an_early_fee():
    plans, group = every_way(lambda plan, turn: plan[turn] - 1.2 * plan[0] * (turn == 2))
    found = by_turn(group)
    gain = [fmean(turns[at] for turns, plan in zip(found, plans, strict=True) if plan[at]) for at in range(3)]
    assert gain[0] < 0 < min(gain[1:])


def test_a_reward_at_the_end_blames_the_turn_at_which_the_episodes_parted():
    won = [Move("go", 4, 0), Move("higher than 4", 6, 1)]
    lost = [Move("go", 4, 0), Move("higher than 4", 2, 0), Move("higher than 2", 3, 0)]
    assert signs(by_turn([won, won, lost, lost])) == [[0, 1], [0, 1], [0, -1, 0], [0, -1, 0]]


def test_a_turn_is_compared_within_its_state_so_a_lucky_state_is_no_merit():
    group = [[Move("rich", "a", 10)], [Move("rich", "b", 11)], [Move("poor", "a", 1)], [Move("poor", "b", 0)]]
    assert by_turn(group) == [[-1], [1], [1], [-1]]
    assert by_episode(group) == [[-0.5], [0.5], [0.5], [-0.5]]


@pytest.mark.parametrize("credit", [by_turn, by_episode])
def test_starts_that_never_repeat_still_teach(credit):
    assert signs(credit([[Move(start, "a", start)] for start in range(3)])) == [[-1], [0], [1]]


def test_plain_grpo_gives_every_turn_the_return_less_the_mean():
    plans, group = every_way(lambda plan, turn: plan[turn])
    assert by_episode(group) == [[sum(plan) - 1.5] * 3 for plan in plans]


@pytest.mark.parametrize("credit", [by_turn, by_episode])
@pytest.mark.parametrize("seed", range(40))
def test_any_group_has_advantages_that_follow_the_scale_of_rewards_and_not_the_order(credit, seed):
    rng = random.Random(seed)
    group = [
        [Move(rng.randrange(2), rng.randrange(3), rng.choice([0, 0.1, -3])) for _ in range(rng.randint(1, 5))]
        for _ in range(rng.randint(1, 9))
    ]
    found = credit(group)
    assert list(map(len, found)) == list(map(len, group))
    scaled = credit([[move._replace(reward=1e-6 * move.reward) for move in moves] for moves in reversed(group)])
    assert [[1e6 * value for value in turns] for turns in reversed(scaled)] == list(map(pytest.approx, found))
    assert is_flat(credit([group[0]] * 7))


def episode(*rewards, scored=True):
    turns = [Turn(Reply(str(reward)), Step("same", reward)) for reward in rewards]
    return Episode(Problem("t", 0, "train", 0), 0, Step("same"), turns, End.DONE, sum(rewards) if scored else None)


def test_equal_returns_are_flat_only_for_plain_grpo_and_an_unscored_episode_counts_nowhere():
    group = [episode(1, 0), episode(0, 1), episode(9, 9, scored=False)] * 2
    assert is_flat(credit_of(group, RunConfig(credit="episode", history=0)))
    assert signs(credit_of(group, RunConfig(credit="auto", history=0))) == [[1, -1], [-1, 1], []] * 2


def test_the_running_spread_keeps_a_rare_large_loss_in_proportion_where_a_groups_own_does_not():
    def worth(kind):
        """Of a bet that wins 1 nine times and then loses 20."""
        scale, gains = Scale(), [*[1.0] * 9, -20.0] * 10
        return sum([scale([[[gain / 2], [-gain / 2]]], kind)[0][0][0] for gain in gains][10:])

    assert worth("run") < 0 < worth("group") == worth("batch")


def expected_gradient(logits, advantage):
    """Of the policy gradient over one choice, exactly."""
    logits = torch.tensor(logits, dtype=torch.float64, requires_grad=True)
    logprobs = logits.log_softmax(0)
    entropy = -(logprobs.exp() * logprobs).sum()
    weights = [
        math.exp(own) * advantage(at, Choice(0, own, entropy.item())) for at, own in enumerate(logprobs.tolist())
    ]
    found = torch.autograd.grad(logprobs @ logprobs.new_tensor(weights), logits, retain_graph=True)[0]
    return found, torch.autograd.grad(entropy, logits)[0]


def test_the_entropy_bonus_has_the_entropys_gradient():
    torch.testing.assert_close(*expected_gradient([1.0, 0, -1], lambda at, own: exploration.entropy_bonus([own])[0]))


def test_the_push_on_a_constant_does_not_fade_with_certainty_and_spares_other_replies():
    pushed, entropys = expected_gradient([7.0, 0, 0], lambda at, own: exploration.push([own], float(at == 0)))
    assert pushed[0] < -3.9 and abs(entropys[0]) < 0.02
    assert exploration.push([Choice(0, -0.01)], 0.7) == 0
    assert [exploration.weight_at(progress, 0.2) for progress in (0, 0.5, 0.75, 1)] == pytest.approx([0.2, 0.1, 0, 0])

import pytest
import torch

from envs.tokens import Choice, Tokens
from training.config.presets import make_config
from training.policy import loading
from training.warm_start.whitening import measure, step_through, whitening_of


@pytest.mark.parametrize("seed", range(5))
def test_a_dominant_direction_is_shrunk_and_the_samples_keep_their_length(seed):
    generator = torch.Generator().manual_seed(seed)
    samples = torch.randn(400, 48, generator=generator) + 10 * torch.randn(48, generator=generator)
    whitened = whitening_of(samples)(samples)
    assert whitened.norm().item() == pytest.approx(samples.norm().item(), rel=0.02)
    before, after = (torch.linalg.svdvals(rows) for rows in (samples, whitened))
    assert before[0] > 30 * before[1] and after[0] < 3 * after[1]


@pytest.mark.parametrize("samples", [torch.zeros(5, 8), torch.ones(5, 8), torch.ones(1, 8)])
def test_samples_with_no_spread_give_finite_steps(samples):
    assert whitening_of(samples)(torch.eye(8)).isfinite().all()


def test_whitening_leaves_the_model_as_it_is_and_changes_its_steps(tiny_model):
    rows = [Tokens((1, 2, 3, *range(start, start + 30)), (Choice(20), Choice(21))) for start in (10, 50, 90)]
    ids = torch.tensor([row.ids for row in rows])

    def losses(whitens):
        policy = loading.for_training(loading.load(tiny_model, "float32"), make_config({"model": tiny_model}))
        optimiser, seen = torch.optim.AdamW(policy.trainable, lr=1e-3, weight_decay=0.0), []
        if whitens:
            step_through(optimiser, policy, measure(policy, rows, lambda: None))
        for _ in range(6):
            optimiser.zero_grad()
            seen.append(policy.model(input_ids=ids, labels=ids).loss)
            seen[-1].backward()
            optimiser.step()
        return [loss.item() for loss in seen]

    plain, whitened = losses(False), losses(True)
    assert whitened[0] == plain[0] and whitened[-1] < plain[-1] < plain[0]

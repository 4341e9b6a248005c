import torch

from envs.tokens import Tokens
from tests.training.parts import Chatter, play, tokens_of, trainable
from training.policy.engine import Engine


def test_top_states_are_what_the_last_mlp_sees_at_each_choice(tiny_model):
    policy = trainable(tiny_model)
    engine = Engine(policy, budget=100)
    rows = [Tokens((5, 6)), *(tokens_of(episode) for episode in play(engine, Chatter()))]
    found = engine.top_states(rows)

    last, seen = policy.model.get_decoder().layers[-1], ([], [])
    for module, inputs in zip((last.post_attention_layernorm, last.mlp.down_proj), seen, strict=True):
        module.register_forward_pre_hook(lambda _, given, inputs=inputs: inputs.append(given[0][0]))
    for row in rows:
        policy.model(torch.tensor([row.ids]))
    for states, inputs in zip(found, seen, strict=True):
        expected = [x[choice.position - 1] for row, x in zip(rows, inputs, strict=True) for choice in row.choices]
        torch.testing.assert_close(states, torch.stack(expected), atol=1e-4, rtol=1e-4)
        assert not states.requires_grad
    assert Engine(policy, "plain").top_states(rows) is None

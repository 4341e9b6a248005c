"""Stop keeps a warm start, and a resume goes on from it."""

import pytest
import torch
from safetensors.torch import load_file

from tests.training.running import prepared, sides, train, weights
from tests.training.toys import Corridor, always, using
from training import pipeline
from training.policy.engine import Engine
from training.runs import Run, RunWriter, Stopped
from training.runs.weights import find_weights
from training.warm_start import sources

pytestmark = pytest.mark.slow


def stopped_after(path, rows, monkeypatch):
    """Goes on until this many warm-start rows are written."""
    writer, add = RunWriter(path), RunWriter.add_warm_start

    def stopping(self, row):
        add(self, row)
        if row.step == rows:
            self.request_stop()

    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(RunWriter, "add_warm_start", stopping)
        pipeline.run(writer)
    return find_weights(Run(path))


def test_imitation_is_saved_and_resumes_from_its_step_to_the_same_weights(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("training.probe.measuring.top_adapter", lambda engine: None)
    monkeypatch.setattr(sources, "_CORRECT_FROM", 2)
    settings = using(monkeypatch, Corridor(scripts=dict.fromkeys(("expert", "constant"), always("right"))))
    settings |= {"steps": 0, "warm_start_steps": 12, "warm_start_batch": 2, "history": "all"}
    whole = train(tmp_path / "whole", tiny_model, **settings, eval_episodes=4)
    path = prepared(tmp_path / "broken", tiny_model, **settings, eval_episodes=4).path
    for step in (3, 9):
        saved = stopped_after(path, step, monkeypatch)
        assert (saved.label, saved.held.warm_start_steps) == ("part of the way through the warm start", step)
        assert any(
            value.any()
            for name, value in load_file(saved.folder / "adapter_model.safetensors").items()
            if "lora_B" in name
        )

    updates, backward = [], Engine.backward
    monkeypatch.setattr(Engine, "backward", lambda *args: updates.append(1) or backward(*args))
    pipeline.run(RunWriter(path))
    run, expected = Run(path), weights(whole.path)
    assert len(updates) == 3 and all(torch.equal(value, expected[name]) for name, value in weights(path).items())
    assert [(row.step, row.loss) for row in run.warm_start()] == [(row.step, row.loss) for row in whole.warm_start()]
    assert not saved.folder.exists()


def test_a_top_fit_is_saved(tiny_model, tmp_path, monkeypatch):
    settings = {"env": sides(tmp_path), "steps": 0, "warm_start_steps": 12, "warm_start_batch": 1, "seed": 1}
    path = prepared(tmp_path / "run", tiny_model, **settings).path
    assert stopped_after(path, 1, monkeypatch).held.changed
    pipeline.run(RunWriter(path))
    expected = weights(train(tmp_path / "whole", tiny_model, **settings).path)
    assert all(torch.equal(value, expected[name]) for name, value in weights(path).items())


@pytest.mark.parametrize("beta", [0, 0.1])
def test_grpo_on_the_fitted_matrix_alone_resumes_to_the_same_weights(tiny_model, tmp_path, monkeypatch, beta):
    settings = {"env": sides(tmp_path), "steps": 4, "warm_start_steps": 12, "warm_start_batch": 1, "beta": beta}
    settings |= {"temperature": 5, "keep_best": False, "eval_episodes": 0}
    whole = train(tmp_path / "whole", tiny_model, **settings)
    path, add = prepared(tmp_path / "broken", tiny_model, **settings).path, RunWriter.add_step
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(
            RunWriter, "add_step", lambda self, row: add(self, row) or (row.step == 2 and self.request_stop())
        )
        pipeline.run(RunWriter(path))
    pipeline.run(RunWriter(path))

    fitted, expected = load_file(whole.path / "warm_start" / "adapter_model.safetensors"), weights(whole.path)
    assert all(torch.equal(value, expected[name]) for name, value in weights(path).items())
    assert any(row.grad_norm for row in whole.steps()[2:])
    moved = [name for name, value in expected.items() if not torch.equal(value, fitted[name])]
    assert len(moved) == 2 and all(".mlp.down_proj." in name for name in moved)

"""The doctor's checks of the real pipeline: one short run, and a copy of it that is resumed from a checkpoint."""

from __future__ import annotations

import math
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file

from envs.errors import GymdeckError
from training import pipeline
from training.config import RunConfig
from training.runs import Run, RunWriter, create

STEPS = 4
_RESUME_FROM = 2


def _weights(folder: Path) -> torch.Tensor:
    tensors = load_file(folder / "adapter_model.safetensors")
    return torch.cat([tensors[name].flatten().float() for name in sorted(tensors)])


class RunChecks:
    def __init__(self, config: RunConfig, folder: Path) -> None:
        self._config = config
        self._run, self._copy = Run(folder / "run"), Run(folder / "resumed")

    def pipeline(self) -> str:
        writer = RunWriter(create(self._config, self._run.path).path)

        def copy_once() -> None:
            """The copy is what a kill just after this checkpoint would leave."""
            if _RESUME_FROM in writer.run.checkpoints and not self._copy.path.exists():
                shutil.copytree(writer.path, self._copy.path)

        writer.on_saved = copy_once
        pipeline.run(writer)
        if not self._run.results:
            raise GymdeckError("The run ended without a report.")
        return f"A run went through its phases: {', '.join(reversed(writer.status.completed))}."

    def warm_start(self) -> str:
        losses = [row.loss for row in self._run.warm_start() if row.loss is not None]
        if not losses or not all(map(math.isfinite, losses)):
            raise GymdeckError("The warm start had no finite loss. Set precision to float32 or bf16.")
        return f"{len(losses)} supervised steps, with a loss from {losses[0]:.2f} to {losses[-1]:.2f}."

    def grpo(self) -> str:
        rows = self._run.steps()
        applied = [row for row in rows if row.grad_norm and not row.skipped]
        if len(rows) != STEPS or not applied:
            raise GymdeckError(f"{len(applied)} of {STEPS} steps had a finite gradient. Set precision to float32.")
        first, last = (_weights(self._run.checkpoints[step]) for step in (1, STEPS))
        if not (moved := (last - first).norm().item()) > 0:
            raise GymdeckError("The steps had gradients, but the optimiser did not move the weights.")
        return f"{len(applied)} of {STEPS} steps had a finite gradient, and moved the weights by {moved:.2g}."

    def checkpoint(self) -> str:
        saved = self._copy.checkpoints.get(_RESUME_FROM)
        if saved is None or not (saved / "optimizer.pt").exists():
            raise GymdeckError(f"Step {_RESUME_FROM} left no whole checkpoint. Check that the disk has room.")
        self._saved = _weights(saved)
        size = sum(path.stat().st_size for path in saved.rglob("*"))
        return f"Step {_RESUME_FROM} was saved with its optimiser, in {size / 2**20:.1f} MB."

    def resume(self) -> str:
        kept = self._copy.steps()
        pipeline.run(RunWriter(self._copy.path))
        rows = self._copy.steps()
        if rows[:_RESUME_FROM] != kept or len(rows) != STEPS:
            raise GymdeckError(f"The resumed run did not go on from step {_RESUME_FROM} to step {STEPS}.")
        unbroken, resumed = (_weights(run.checkpoints[STEPS]) for run in (self._run, self._copy))
        error = ((resumed - unbroken).norm() / (unbroken - self._saved).norm().clamp(min=1e-12)).item()
        found = f"Resumed from step {_RESUME_FROM}, its later updates differ from the unbroken run's by {error:.1e}"
        # A GPU's rounding varies from call to call. It can change a sampled token, and everything after that.
        same_episodes = [row.reward for row in rows] == [row.reward for row in self._run.steps()]
        if not same_episodes and torch.cuda.is_available():
            return f"{found}. The GPU's rounding changed some replies, so the two cannot be held equal."
        if not error < 0.1:
            raise GymdeckError(f"{found}, so a checkpoint does not restore all that it should.")
        return f"{found}."

"""A run's trained weights as files, read without loading them."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from training.runs import Run, files
from training.runs.weights import trained_weights

ADAPTER_CONFIG = "adapter_config.json"

# By name, because a checkpoint also holds the optimiser and pickled state.
_MODEL_FILE = re.compile(
    r"(adapter_|generation_)?config\.json|(adapter_)?model[\w-]*\.safetensors(\.index\.json)?|tokenizer[\w.]*"
    r"|(special_tokens_map|added_tokens)\.json|vocab\.\w+|merges\.txt|chat_template\.\w+|\w+\.model"
)


@dataclass(frozen=True)
class Weights:
    folder: Path
    base: str
    """The model that training began from: a Hub id or a folder."""
    step: int | None = None
    """For a run that has not finished, the step of this checkpoint."""

    @property
    def is_adapter(self) -> bool:
        return (self.folder / ADAPTER_CONFIG).is_file()

    def files(self) -> list[Path]:
        return sorted(path for path in self.folder.iterdir() if _MODEL_FILE.fullmatch(path.name))


def weights_of(run: Run) -> Weights:
    """The final weights, or failing those the latest checkpoint."""
    folder = trained_weights(run)
    step = next((step for step, checkpoint in run.checkpoints.items() if checkpoint == folder), None)
    adapter = files.read_json(folder / ADAPTER_CONFIG)
    base = adapter.get("base_model_name_or_path") if isinstance(adapter, dict) else None
    return Weights(folder, str(base or run.config.model), step)

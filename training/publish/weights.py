"""A run's trained weights as files, read without loading them."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from training.policy.adapter_files import adapter_base, holds_adapter
from training.runs import Run
from training.runs.weights import SavedWeights, require_weights

# Files are chosen by name, because a checkpoint also holds the optimiser and pickled state.
_MODEL_FILE = re.compile(
    r"(adapter_|generation_)?config\.json|(adapter_)?model[\w-]*\.safetensors(\.index\.json)?|tokenizer[\w.]*"
    r"|(special_tokens_map|added_tokens)\.json|vocab\.\w+|merges\.txt|chat_template\.\w+|\w+\.model"
)


@dataclass(frozen=True)
class Weights:
    saved: SavedWeights
    base: str
    """The model that training began from: a Hub id or a folder."""

    @property
    def folder(self) -> Path:
        return self.saved.folder

    @property
    def is_adapter(self) -> bool:
        return holds_adapter(self.folder)

    def files(self) -> list[Path]:
        return sorted(path for path in self.folder.iterdir() if _MODEL_FILE.fullmatch(path.name))


def weights_to_publish(run: Run, saved: SavedWeights | None = None) -> Weights:
    saved = saved or require_weights(run)
    base = adapter_base(saved.folder) if holds_adapter(saved.folder) else None
    return Weights(saved, base or run.config.model)

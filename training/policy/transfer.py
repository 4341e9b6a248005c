"""Sending numbers from the host to the device."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import ArrayLike


def to_device(values: ArrayLike, device: torch.device) -> torch.Tensor:
    """Unlike `torch.tensor(values, device=...)`, this does not wait for the work that a GPU already has queued."""
    # CUDA has staged the values by the time that it returns. MPS has not, and would read them after they are freed.
    return torch.from_numpy(np.asarray(values)).to(device, non_blocking=device.type != "mps")

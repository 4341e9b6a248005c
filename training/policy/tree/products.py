"""Float32 matrix products on a CPU, through oneDNN where it is the faster library.

torch gives them to MKL, which on an AMD processor runs at a third of oneDNN's rate, and on any is slow with few rows.
"""

from __future__ import annotations

import ctypes
import os
import platform

import torch
from torch import Tensor

# oneDNN compiles a kernel for each number of rows, and it and torch each keep 1,024 of them, which come to 650 MB.
# Both read their limit at the first product.
for _limit in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_limit, "128")

_HAS_ONEDNN = (
    platform.machine().lower() in ("x86_64", "amd64")
    and torch.backends.mkldnn.is_available()
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)


def lay_out_by_input(weight: Tensor) -> None:
    """Store a frozen weight column by column, values unchanged. A few rows are multiplied by that much faster."""
    if not weight.requires_grad:
        weight.data = weight.data.T.contiguous().T


def return_freed_memory() -> None:
    """Weights are loaded by other threads, and glibc neither lends what they held to this one nor gives it back."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear`, with no gradient. `torch.backends.mkldnn.enabled` turns oneDNN off here too."""
    if _HAS_ONEDNN and torch.backends.mkldnn.enabled:
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return torch.nn.functional.linear(x, weight, bias)

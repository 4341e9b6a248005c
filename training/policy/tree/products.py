"""Float32 matrix products on a CPU, each through the library that is faster for it.

torch gives them all to MKL, which on an AMD processor with AVX-512 runs at a third of oneDNN's rate, and on any
processor is slow with few rows. Such a product waits for its weights to be read, and published weights have only 16
bits. FBGEMM stores those in half the memory and multiplies them in float32, so it gives the same result twice as fast.
This is the one file that touches torch's private CPU operators.
"""

from __future__ import annotations

import ctypes
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

# oneDNN compiles a kernel for each number of rows, and it and torch each keep 1,024 of them, which come to 650 MB.
# Both read their limit at the first product.
for _limit in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_limit, "128")

_HAS_ONEDNN = (
    platform.machine().lower() in ("x86_64", "amd64")
    and torch.backends.mkldnn.is_available()
    and all(hasattr(torch.ops.mkldnn, name) for name in ("_linear_pointwise", "_reorder_linear_weight"))
)
_VECTORS = torch.backends.cpu.get_cpu_capability()
_HAS_AVX512 = _HAS_ONEDNN and _VECTORS == "AVX512"
HAS_FAST_BFLOAT16 = _HAS_AVX512 and torch.cpu._is_avx512_bf16_supported()
_HAS_FBGEMM = torch.backends.quantized.engine in ("x86", "fbgemm") and _VECTORS in ("AVX2", "AVX512")
_HALF_ROUNDING = 2.0**-25
"""The most by which float16 misses a bfloat16 weight that is in its range. Only those under 1e-5 change at all."""
LONGEST_HALF_SUM = 16_384
"""FBGEMM adds a row's terms one after another. Over a whole vocabulary that loses the small ones."""

Product = Callable[[Tensor], Tensor]


def return_freed_memory() -> None:
    """glibc keeps the pages of freed blocks, also those that other threads held while they loaded the weights."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def fits_half(weight: Tensor) -> bool:
    """Whether `by_half` can take this matrix without rounding it."""
    return _HAS_FBGEMM and bool(weight.half().float().sub_(weight).abs_().max() <= _HALF_ROUNDING)


def by_half(weight: Tensor, bias: Tensor | None = None) -> Product:
    """`functional.linear` with no gradient. Packing is slow, so it is for a weight that stays as it is."""
    packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
    return lambda x: torch.ops.quantized.linear_dynamic_fp16(x, packed)


def by_bfloat16(weight: Tensor, bias: Tensor | None = None) -> Product:
    """As `by_half`, but right to only about three digits. With `HAS_FAST_BFLOAT16`, many rows take half the time."""
    packed, bias = pack(weight.bfloat16().contiguous()), bias if bias is None else bias.bfloat16()
    return lambda x: linear(x.bfloat16(), packed, bias).float()


@contextmanager
def rounded_operands(rounds: bool) -> Iterator[None]:
    """With `rounds`, torch gives its own float32 products to oneDNN, which reads their operands as bfloat16."""
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = matmul.fp32_precision
    if rounds:
        matmul.fp32_precision = "bf16"
    try:
        yield
    finally:
        matmul.fp32_precision = before


def pack(weight: Tensor, reusing: Tensor | None = None) -> Tensor:
    """`weight` in the blocked layout that oneDNN's kernels read without rearranging it. Only `linear` can use it.

    The result goes into the memory of an earlier one, if given. glibc cannot fit a new aligned block into the hole
    that an equal one left, so replacing the copies at every step would grow the process by their size each time.
    """
    packed = torch.ops.mkldnn._reorder_linear_weight(weight) if _HAS_ONEDNN else weight
    return reusing.copy_(packed) if reusing is not None and reusing.is_mkldnn == packed.is_mkldnn else packed


def linear(x: Tensor, packed: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear` by a weight from `pack`, with no gradient."""
    if packed.is_mkldnn:
        return torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")
    return torch.nn.functional.linear(x, packed, bias)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Adds `left @ right` to `total`. With many rows, no packing and only AVX2, MKL is the faster library."""
    if _HAS_AVX512:
        total += torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    else:
        total.addmm_(left, right)

"""What the modulation kernels share: their loads, and the limits on a row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from runner.kernels.common.layouts import power_of_two
from runner.kernels.common.triton_ptx import can_prefetch, prefetch, widen

WIDEST = 32768


@triton.jit
def load_row(
    X: tl.tensor,
    strides: tl.tensor,
    batch: tl.tensor,
    token: tl.tensor,
    columns: tl.tensor,
    C: tl.constexpr,
    POLICY: tl.constexpr,
) -> tl.tensor:
    start = X + batch * strides[0] + token * strides[1]
    if POLICY == "past_l1":
        return widen(tl.load(start + columns * strides[2], columns < C, other=0.0, cache_modifier=".cg"))
    else:
        return widen(tl.load(start + columns * strides[2], columns < C, other=0.0, eviction_policy=POLICY))


@triton.jit
def prefetch_row(
    X: tl.tensor, strides: tl.tensor, batch: tl.tensor, token: tl.tensor, tokens: tl.tensor, C: tl.constexpr
) -> None:
    """A program loads nothing while it sums and stores. Fetching for a later one keeps the memory busy meanwhile."""
    prefetch(
        X + batch * strides[0] + token * strides[1], C * X.dtype.element_ty.primitive_bitwidth // 8, token < tokens
    )


@triton.jit
def batch_and_token(place: tl.tensor, tokens: tl.tensor, BATCHED: tl.constexpr) -> tl.tensor:
    """Dividing takes a tenth of a program's instructions, so a single sequence goes without."""
    if BATCHED:
        return (place // tokens).to(tl.int64), (place % tokens).to(tl.int64)
    else:
        return tl.zeros([], tl.int64), place.to(tl.int64)


@triton.jit
def load_table(
    T: tl.tensor, strides: tl.tensor, row: tl.tensor, columns: tl.tensor, C: tl.constexpr, POLICY: tl.constexpr
) -> tl.tensor:
    return widen(tl.load(T + row * strides[0] + columns * strides[1], columns < C, other=0.0, eviction_policy=POLICY))


@triton.jit
def load_table_row(pointer: tl.tensor, table_rows: tl.tensor) -> tl.tensor:
    """A token's row of the tables, and 1. An index out of range gives row 0 and NaN, which spoils the results."""
    row = tl.load(pointer).to(tl.int64)
    known = (row >= 0) & (row < table_rows)
    return tl.where(known, row, 0), tl.where(known, 1.0, float("nan"))


def warps_for(width: int) -> int:
    """For a program that keeps a whole row."""
    return min(power_of_two(width // 768), 32)


def rows_ahead(ahead_kib: int, *tensors: Tensor | None) -> int:
    """How many tokens ahead a program prefetches, for so many KiB of these tensors to be on their way."""
    read = [x for x in tensors if x is not None]
    return max(ahead_kib, 0) * 1024 // sum(x.shape[2] * x.itemsize for x in read) * all(map(can_prefetch, read))


def check_rows(x: Tensor, index: Tensor, programs: int) -> None:
    if index.shape != x.shape[1:2] or index.dtype not in (torch.int32, torch.int64) or index.device != x.device:
        raise ValueError(f"expected index [{x.shape[1]}], int32 or int64, on {x.device}")
    if x.shape[2] > WIDEST or programs >= 2**31:
        raise NotImplementedError(f"takes rows up to {WIDEST} wide, and fewer than 2^31 pieces of them")

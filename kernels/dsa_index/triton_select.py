"""The top-k of each row in Triton, for any GPU: a radix select by bytes, then a pass that writes the indices."""

import triton
import triton.language as tl
from torch import Tensor

from runner.kernels.common.plans import Run
from runner.kernels.common.triton_tools import Launcher
from runner.kernels.dsa_index.triton_tiles import load_ranges

BLOCK = 2048


@triton.jit
def _load_keys(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Scores as unsigned integers of the same order. Both zeros are one key, and NaN is the largest."""
    scores = tl.load(pointers, inside, other=0.0)
    bits = tl.where(scores == scores, tl.where(scores == 0, 0, scores.to(tl.int32, bitcast=True)), 0x7FFFFFFF)
    return (bits ^ (bits >> 31 | -(2**31))).to(tl.uint32, bitcast=True)


@triton.jit
def _select(
    Scores: tl.tensor,
    Start: tl.tensor,
    End: tl.tensor,
    Indices: tl.tensor,
    index_strides: tl.tensor,
    range_strides: tl.tensor,
    sq: tl.tensor,
    sk: tl.tensor,
    topk: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row, lanes, bins = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK), tl.arange(0, 256)
    starts, ends = load_ranges(Start, End, range_strides, row // sq, row % sq + tl.arange(0, 1), sq, sk)
    start, end = tl.min(starts), tl.max(ends)
    Scores += row * sk
    Indices += row // sq * index_strides[0] + row % sq * index_strides[1]
    if end - start <= topk:
        for first in range(0, topk, BLOCK):
            slots = first + lanes
            tl.store(Indices + slots, tl.where(slots < end - start, start + slots, -1), slots < topk)
    else:
        threshold, ties = tl.zeros([], tl.uint32), topk + tl.zeros([], tl.int32)
        for shift in tl.static_range(24, -1, -8):
            counts = tl.zeros([256], tl.int32)
            for first in range(start, end, BLOCK):
                inside = first + lanes < end
                digits = (_load_keys(Scores + first + lanes, inside) ^ threshold) >> shift
                counts += tl.histogram((digits & 255).to(tl.int32), 256, inside & (digits < 256))
            digit = tl.max(tl.where(tl.cumsum(counts, 0, reverse=True) >= ties, bins, 0))
            ties -= tl.sum(tl.where(bins > digit, counts, 0))
            threshold |= digit.to(tl.uint32) << shift
        written = 0
        for first in range(start, end, BLOCK):
            inside = first + lanes < end
            keys = _load_keys(Scores + first + lanes, inside)
            equal = (inside & (keys == threshold)).to(tl.int32)
            chosen = ((inside & (keys > threshold)) | ((equal == 1) & (tl.cumsum(equal, 0) <= ties))).to(tl.int32)
            tl.store(Indices + written + tl.cumsum(chosen, 0) - 1, first + lanes, chosen == 1)
            written += tl.sum(chosen)
            ties -= tl.sum(equal)


def plan(scores: Tensor, start: Tensor | None, end: Tensor | None, indices: Tensor) -> Run:
    """Gives a function of tensors laid out as these are, which fills `indices`. `scores` is a contiguous [b,sq,sk]."""
    b, sq, sk = scores.shape
    range_strides = None if start is None or end is None else start.stride() + end.stride()
    fixed = indices.stride()[:2], range_strides, sq, sk, indices.shape[2], BLOCK
    return Launcher(_select, b * sq, scores, *fixed, num_warps=8)

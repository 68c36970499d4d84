"""The online softmax that our Triton attention kernels share."""

import math

import triton
import triton.language as tl

from runner.kernels.common.triton_tools import dot

LN2 = tl.constexpr(math.log(2))


@triton.jit
def online_softmax(
    scores: tl.tensor,
    v: tl.tensor,
    acc: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    scale: tl.tensor,
    MASKED: tl.constexpr,
) -> tl.tensor:
    """One step of the online softmax, in base 2. The scale goes into the exponent's multiply-add."""
    new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
    shift = new_max
    if MASKED:  # a row may not have met a key yet
        shift = tl.where(new_max == -float("inf"), 0.0, new_max)
    weights = tl.exp2(scores * scale - shift[:, None])
    correction = tl.exp2(row_max - shift)
    row_sum = row_sum * correction + tl.sum(weights, 1)
    return dot(weights.to(v.dtype), v, acc * correction[:, None]), new_max, row_sum

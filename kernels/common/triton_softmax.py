"""The online softmax that our Triton attention kernels share."""

import math

import triton
import triton.language as tl

from runner.kernels.common.triton_tools import dot

LN2 = tl.constexpr(math.log(2))


@triton.jit
def absorb(
    scores: tl.tensor,
    v: tl.tensor,
    acc: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    scale: tl.tensor,
    MASKED: tl.constexpr,
) -> tl.tensor:
    """One step of the online softmax, in base 2. The scale goes into the exponent's multiply-add."""
    new_top = tl.maximum(top, tl.max(scores, 1) * scale)
    shift = new_top
    if MASKED:  # a row may not have met a key yet
        shift = tl.where(new_top == -float("inf"), 0.0, new_top)
    weights = tl.exp2(scores * scale - shift[:, None])
    decay = tl.exp2(top - shift)
    total = total * decay + tl.sum(weights, 1)
    return dot(weights.to(v.dtype), v, acc * decay[:, None]), new_top, total

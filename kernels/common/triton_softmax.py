"""The online softmax that our Triton attention kernels share, in base 2.

A kernel first goes through its keys with `online_softmax`, which takes one multiply-add for each exponent and is right
only while the rows' maxima are modest (softmax_limits.py says why). If `needs_exact_pass` then finds one that is not,
the kernel starts again with `exact_online_softmax`. The usual loop so pays nothing for the rare case.
"""

import math

import triton
import triton.language as tl

from runner.kernels.common import softmax_limits
from runner.kernels.common.triton_tools import dot

LN2 = tl.constexpr(math.log(2))
LARGE_SHIFT, FP32_MAX = tl.constexpr(softmax_limits.LARGE_SHIFT), tl.constexpr(softmax_limits.FP32_MAX)
# The shift that a row starts with. It is finite, so scores of −∞ get weights of 0 and not NaN.
FIRST_SHIFT = tl.constexpr(-2 * softmax_limits.LARGE_SHIFT)


@triton.jit
def online_softmax(
    scores: tl.tensor, v: tl.tensor, acc: tl.tensor, shift: tl.tensor, row_sum: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    """One step. `shift` is each row's largest scaled score so far, and starts as FIRST_SHIFT."""
    new_shift = tl.maximum(shift, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - new_shift[:, None])
    correction = tl.exp2(shift - new_shift)
    row_sum = row_sum * correction + tl.sum(weights, 1)
    return dot(weights.to(v.dtype), v, acc * correction[:, None]), new_shift, row_sum


@triton.jit
def needs_exact_pass(shift: tl.tensor) -> tl.tensor:
    """A row with no keys needs it too: only that pass tells it from a row whose scores are all very low."""
    return tl.max(tl.abs(shift)) >= LARGE_SHIFT


@triton.jit
def saturate(scores: tl.tensor) -> tl.tensor:
    """+∞ becomes the largest finite number, and NaN stays."""
    return tl.where(scores > FP32_MAX, FP32_MAX, scores)


@triton.jit
def max_or_zero(row_max: tl.tensor) -> tl.tensor:
    """What to subtract from scores. A row may not have met a key yet."""
    return tl.where(row_max == -float("inf"), 0.0, row_max)


@triton.jit
def exact_online_softmax(
    scores: tl.tensor, v: tl.tensor, acc: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    """One step, for scores of any size. `row_max` is not scaled, and starts as −∞."""
    scores = saturate(scores)
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    weights = tl.exp2((scores - max_or_zero(new_max)[:, None]) * scale)
    correction = tl.exp2((row_max - max_or_zero(new_max)) * scale)
    row_sum = row_sum * correction + tl.sum(weights, 1)
    return dot(weights.to(v.dtype), v, acc * correction[:, None]), new_max, row_sum

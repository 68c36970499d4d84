"""Where the online softmax must subtract a row's maximum before it scales.

A weight is usually 2^(score · scale − shift): one multiply-add, with shift = row_max · scale. The shift is rounded and
the product inside the multiply-add is not, so the largest score gets 2^(rounding error) rather than 1. That error grows
with row_max until the weights overflow or all vanish. 2^((score − row_max) · scale) is always right, and costs one more
instruction for each score.
"""

LARGE_SHIFT = 2.0**10  # below this, the rounding error is at most 2^-15
FP32_MAX = (2 - 2.0**-23) * 2.0**127  # a score that overflows counts as this

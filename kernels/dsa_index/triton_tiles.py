"""Loads that the Triton forward and backward share. Every offset is 64 bits wide."""

import triton
import triton.language as tl


@triton.jit
def load_vectors(
    start: tl.tensor, inside: tl.tensor, stride: tl.tensor, D: tl.constexpr, BLOCK_D: tl.constexpr
) -> tl.tensor:
    """The d values behind each pointer in `start`, padded with zeros."""
    channels = tl.arange(0, BLOCK_D)[None, :]
    return tl.load(start[:, None] + channels.to(tl.int64) * stride, inside[:, None] & (channels < D), other=0.0)


@triton.jit
def load_ranges(
    Start: tl.tensor,
    End: tl.tensor,
    strides: tl.tensor,
    batch: tl.tensor,
    queries: tl.tensor,
    sq: tl.tensor,
    sk: tl.tensor,
) -> tl.tensor:
    """Each query's range within [0, sk]. An empty one, and that of a query past the last, is (sk, 0)."""
    inside = queries < sq
    if Start is None:
        start, end = tl.zeros(queries.shape, tl.int32), tl.where(inside, sk, 0)
    else:
        start = tl.maximum(tl.load(Start + batch * strides[0] + queries * strides[1], inside, other=0), 0)
        end = tl.minimum(tl.load(End + batch * strides[2] + queries * strides[3], inside, other=0), sk)
    return tl.where(start < end, start, sk), tl.where(start < end, end, 0)

"""The forward in Triton, for any GPU, dtype and strides: a tile of the output, summed head by head."""

import triton
import triton.language as tl
from torch import Tensor

from runner.kernels.common.layouts import power_of_two
from runner.kernels.common.plans import Run
from runner.kernels.common.triton_tools import Launcher, dot
from runner.kernels.dsa_index.triton_tiles import load_ranges, load_vectors


@triton.jit
def _forward(
    Q: tl.tensor,
    W: tl.tensor,
    K: tl.tensor,
    Scale: tl.tensor,
    Start: tl.tensor,
    End: tl.tensor,
    Out: tl.tensor,
    q_strides: tl.tensor,
    w_strides: tl.tensor,
    k_strides: tl.tensor,
    scale_strides: tl.tensor,
    range_strides: tl.tensor,
    sq: tl.tensor,
    sk: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    program, across, down = tl.program_id(0).to(tl.int64), tl.cdiv(sk, BLOCK_K), tl.cdiv(sq, BLOCK_Q)
    first_key, batch = program % across * BLOCK_K, program // across // down
    queries, keys = program // across % down * BLOCK_Q + tl.arange(0, BLOCK_Q), first_key + tl.arange(0, BLOCK_K)
    start, end = load_ranges(Start, End, range_strides, batch, queries, sq, sk)

    acc = tl.zeros([BLOCK_Q, BLOCK_K], Out.dtype.element_ty)
    if tl.min(start) < first_key + BLOCK_K and tl.max(end) > first_key:
        k = load_vectors(K + keys * k_strides[0] + batch * k_strides[1], keys < sk, k_strides[2], D, BLOCK_D)
        rows = Q + queries * q_strides[0] + batch * q_strides[1]
        factors = W + queries * w_strides[0] + batch * w_strides[1]
        for _ in range(H):
            scores = dot(load_vectors(rows, queries < sq, q_strides[3], D, BLOCK_D), k.T, None)
            weights = tl.load(factors, queries < sq, other=0.0).to(acc.dtype)
            acc += weights[:, None] * tl.maximum(scores, 0.0, propagate_nan=tl.PropagateNan.ALL)
            rows += q_strides[2]
            factors += w_strides[2]
    if Scale is not None:
        acc *= tl.load(Scale + keys * scale_strides[0] + batch * scale_strides[1], keys < sk, other=0.0)[None, :]
    if Start is not None:
        acc = tl.where((keys[None, :] >= start[:, None]) & (keys[None, :] < end[:, None]), acc, -float("inf"))
    inside = (queries < sq)[:, None] & (keys < sk)[None, :]
    tl.store(Out + (batch * sq + queries)[:, None] * sk + keys[None, :], acc, inside)


def plan(
    q: Tensor, weights: Tensor, k: Tensor, k_scale: Tensor | None, start: Tensor | None, end: Tensor | None
) -> Run:
    """Gives a function of tensors laid out as these are, and of the output. `start` and `end` are [b,sq]."""
    (sq, b, h, d), sk = q.shape, k.shape[0]
    block_d = power_of_two(d, 32)
    block_q, block_k = (64, 128) if q.itemsize <= 2 else (32, 32)
    return Launcher(
        *(_forward, b * triton.cdiv(sq, block_q) * triton.cdiv(sk, block_k), q),
        *(q.stride(), weights.stride(), k.stride()),
        None if k_scale is None else k_scale.stride(),
        None if start is None or end is None else start.stride() + end.stride(),
        *(sq, sk, h, d, block_q, block_k, block_d),
        num_stages=3 if block_d * q.itemsize <= 256 else 1,
    )

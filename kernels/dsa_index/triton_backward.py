"""The backward in Triton. Both kernels recompute the scores, and write nothing but the gradients.

A tile's rows are (head, query) pairs, so one tile of the upstream gradient serves all heads.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from runner.kernels.common.layouts import power_of_two
from runner.kernels.common.triton_tools import dot, on_device_of
from runner.kernels.dsa_index.triton_tiles import load_ranges, load_vectors


@triton.jit
def _upstream(
    G: tl.tensor,
    strides: tl.tensor,
    batch: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    sq: tl.tensor,
    sk: tl.tensor,
    RANGES: tl.constexpr,
) -> tl.tensor:
    """The upstream gradient at `queries` and `keys`, which broadcast against each other; zero out of range."""
    g = tl.load(
        G + batch * strides[0] + queries * strides[1] + keys * strides[2], (queries < sq) & (keys < sk), other=0.0
    )
    if RANGES:
        g = tl.where((keys >= start) & (keys < end), g, 0.0)
    return g


@triton.jit
def _query_gradients(
    Q: tl.tensor,
    W: tl.tensor,
    K: tl.tensor,
    G: tl.tensor,
    Start: tl.tensor,
    End: tl.tensor,
    q_strides: tl.tensor,
    w_strides: tl.tensor,
    k_strides: tl.tensor,
    g_strides: tl.tensor,
    range_strides: tl.tensor,
    b: tl.tensor,
    sq: tl.tensor,
    sk: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK_D: tl.constexpr,
    DQ: tl.tensor,
    DW: tl.tensor,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """With u = Σ_t g·1{score > 0}·k, dq is w·u and dw is q·u."""
    ROWS: tl.constexpr = HEADS * BLOCK_Q
    program, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(sq, BLOCK_Q)
    batch, first = program // blocks, (blocks - 1 - program % blocks) * BLOCK_Q
    queries = first + tl.arange(0, BLOCK_Q)
    query, head = first + tl.arange(0, ROWS) % BLOCK_Q, (tl.arange(0, ROWS) // BLOCK_Q).to(tl.int64)
    inside = (query < sq) & (head < H)
    rows = Q + query * q_strides[0] + batch * q_strides[1] + head * q_strides[2]
    q = load_vectors(rows, inside, q_strides[3], D, BLOCK_D)
    start, end = load_ranges(Start, End, range_strides, batch, queries, sq, sk)

    u = tl.zeros([ROWS, BLOCK_D], G.dtype.element_ty)
    for block in range(tl.min(start) // BLOCK_K, tl.cdiv(tl.max(end), BLOCK_K)):
        keys = (block * BLOCK_K + tl.arange(0, BLOCK_K)).to(tl.int64)
        k = load_vectors(K + keys * k_strides[0] + batch * k_strides[1], keys < sk, k_strides[2], D, BLOCK_D)
        g = _upstream(
            G,
            g_strides,
            batch,
            queries[:, None],
            keys[None, :],
            start[:, None],
            end[:, None],
            sq,
            sk,
            Start is not None,
        )
        g = tl.broadcast_to(g[None, :, :], HEADS, BLOCK_Q, BLOCK_K).reshape(ROWS, BLOCK_K)
        u = dot(tl.where(dot(q, k.T, None) > 0, g, 0.0).to(k.dtype), k, u)

    w = tl.load(W + query * w_strides[0] + batch * w_strides[1] + head * w_strides[2], inside, other=0.0)
    place, channels = (query * b + batch) * H + head, tl.arange(0, BLOCK_D)[None, :]
    tl.store(DQ + place[:, None] * D + channels, (w[:, None] * u).to(q.dtype), inside[:, None] & (channels < D))
    tl.store(DW + place, tl.sum(q * u, 1).to(w.dtype), inside)


@triton.jit
def _key_gradients(
    Q: tl.tensor,
    W: tl.tensor,
    K: tl.tensor,
    G: tl.tensor,
    Start: tl.tensor,
    End: tl.tensor,
    q_strides: tl.tensor,
    w_strides: tl.tensor,
    k_strides: tl.tensor,
    g_strides: tl.tensor,
    range_strides: tl.tensor,
    b: tl.tensor,
    sq: tl.tensor,
    sk: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK_D: tl.constexpr,
    DK: tl.tensor,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = HEADS * BLOCK_Q
    program, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(sk, BLOCK_K)
    batch, first_key = program // blocks, program % blocks * BLOCK_K
    keys = first_key + tl.arange(0, BLOCK_K)
    k = load_vectors(K + keys * k_strides[0] + batch * k_strides[1], keys < sk, k_strides[2], D, BLOCK_D)
    head = (tl.arange(0, ROWS) // BLOCK_Q).to(tl.int64)

    low, high = 0, sq
    if Start is not None:  # from the first query whose range reaches these keys to the last
        low, high = sq + tl.zeros([], tl.int32), tl.zeros([], tl.int32)
        for scanned in range(0, sq, 1024):
            some = scanned + tl.arange(0, 1024)
            first, last = load_ranges(Start, End, range_strides, batch, some.to(tl.int64), sq, sk)
            reaches = (first < first_key + BLOCK_K) & (last > first_key)
            low = tl.minimum(low, tl.min(tl.where(reaches, some, sq)))
            high = tl.maximum(high, tl.max(tl.where(reaches, some + 1, 0)))

    dk = tl.zeros([BLOCK_K, BLOCK_D], G.dtype.element_ty)
    for block in range(low // BLOCK_Q, tl.cdiv(high, BLOCK_Q)):
        queries = (block * BLOCK_Q + tl.arange(0, BLOCK_Q)).to(tl.int64)
        query = (block * BLOCK_Q + tl.arange(0, ROWS) % BLOCK_Q).to(tl.int64)
        inside = (query < sq) & (head < H)
        rows = Q + query * q_strides[0] + batch * q_strides[1] + head * q_strides[2]
        q = load_vectors(rows, inside, q_strides[3], D, BLOCK_D)
        w = tl.load(W + query * w_strides[0] + batch * w_strides[1] + head * w_strides[2], inside, other=0.0)
        start, end = load_ranges(Start, End, range_strides, batch, queries, sq, sk)
        g = _upstream(
            G,
            g_strides,
            batch,
            queries[None, :],
            keys[:, None],
            start[None, :],
            end[None, :],
            sq,
            sk,
            Start is not None,
        )
        g = tl.broadcast_to(g[:, None, :], BLOCK_K, HEADS, BLOCK_Q).reshape(BLOCK_K, ROWS)
        dk = dot(tl.where(dot(k, q.T, None) > 0, g * w[None, :], 0.0).to(q.dtype), q, dk)

    channels = tl.arange(0, BLOCK_D)[None, :]
    tl.store(DK + (keys * b + batch)[:, None] * D + channels, dk.to(k.dtype), (keys < sk)[:, None] & (channels < D))


# Of a tile: rows, keys, warps and stages. Two programs of the first kind share an SM, and fill each other's waits.
USUAL, WIDE = (64, 64, 4, 3), (32, 32, 4, 1)


def backward(
    upstream: Tensor, q: Tensor, weights: Tensor, k: Tensor, start: Tensor | None, end: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    (sq, b, h, d), sk = q.shape, k.shape[0]
    dq, dweights, dk = (torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in (q, weights, k))
    if upstream.numel() == 0:
        return dq.zero_(), dweights.zero_(), dk.zero_()
    heads, block_d = power_of_two(h), power_of_two(d, 16)
    common = (
        *(q, weights, k, upstream, start, end),
        *(q.stride(), weights.stride(), k.stride(), upstream.stride()),
        None if start is None or end is None else start.stride() + end.stride(),
        *(b, sq, sk, h, d, heads, block_d),
    )
    rows, keys, warps, stages = USUAL if q.itemsize == 2 and d <= 128 else WIDE
    queries = max(rows // heads, 1)
    launch = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": True}
    with on_device_of(q):
        _query_gradients[(b * triton.cdiv(sq, queries),)](*common, dq, dweights, queries, keys, **launch)
        _key_gradients[(b * triton.cdiv(sk, keys),)](*common, dk, queries, keys, **launch)
    return dq, dweights, dk

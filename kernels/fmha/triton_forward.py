"""Forward attention in Triton: one launch for all heads, with no memory beyond the outputs."""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from runner.kernels.common.devices import is_hopper
from runner.kernels.common.layouts import power_of_two, tma_can_read
from runner.kernels.common.plans import Run, planned
from runner.kernels.common.triton_softmax import (
    FIRST_SHIFT,
    LN2,
    exact_online_softmax,
    needs_exact_pass,
    online_softmax,
)
from runner.kernels.common.triton_tools import Launcher, descriptor_like, dot
from runner.kernels.fmha.checks import check_arguments, new_outputs


@triton.jit
def _tile(
    source: tl.tensor,
    strides: tl.tensor,
    batch: tl.tensor,
    head: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    COLUMNS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    """A HEIGHT × WIDTH tile of one head, zero beyond its edges."""
    if TMA:
        tile = source.load([batch, head, row, column]).reshape(HEIGHT, WIDTH)
    else:
        i = (row + tl.arange(0, HEIGHT)).to(tl.int64)[:, None]
        j = (column + tl.arange(0, WIDTH)).to(tl.int64)[None, :]
        start = source + batch.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[1]
        tile = tl.load(start + i * strides[2] + j * strides[3], (i < rows) & (j < COLUMNS), other=0.0)
    return tile


@triton.jit(do_not_specialize=["kv_heads", "group", "q_len", "kv_len"])
def _forward(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    Out: tl.tensor,
    LseOrMax: tl.tensor,
    RowSum: tl.tensor,
    q_strides: tl.tensor,
    k_strides: tl.tensor,
    v_strides: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    q_len: tl.tensor,
    kv_len: tl.tensor,
    scale: tl.tensor,
    D: tl.constexpr,
    DV: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_DV: tl.constexpr,
    CAUSAL: tl.constexpr,
    NORMALIZE: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    # Neighbouring programs share k and v, which then stay in L2. Late rows go first: causal ones take longest.
    SLICES: tl.constexpr = (DV + BLOCK_DV - 1) // BLOCK_DV
    blocks = tl.cdiv(q_len, BLOCK_M)
    program = tl.program_id(0)
    column = program % SLICES * BLOCK_DV
    program //= SLICES
    member = program % group
    program //= group
    row = (blocks - 1 - program % blocks) * BLOCK_M
    program //= blocks
    kv_head = program % kv_heads
    batch = program // kv_heads
    head = kv_head * group + member

    rows = row + tl.arange(0, BLOCK_M)
    if CAUSAL:
        limits = rows + (kv_len - q_len + 1)
        seen_by_all = tl.maximum(row + kv_len - q_len + 1, 0)
        seen_by_any = tl.minimum(row + BLOCK_M + kv_len - q_len, kv_len)
    else:
        limits = tl.zeros([BLOCK_M], tl.int32) + kv_len
        seen_by_all = kv_len
        seen_by_any = kv_len
    unmasked = seen_by_all // BLOCK_N * BLOCK_N

    q = _tile(Q, q_strides, batch, head, row, 0, q_len, D, BLOCK_M, BLOCK_D, TMA)
    if BLOCK_D <= 128:  # a computed operand stays in registers, which frees shared memory and its bandwidth
        q = tl.where((rows < q_len)[:, None], q, 0.0).to(q.dtype)
    acc = tl.zeros([BLOCK_M, BLOCK_DV], tl.float32)
    shift = tl.full([BLOCK_M], FIRST_SHIFT, tl.float32)
    row_sum = tl.zeros([BLOCK_M], tl.float32)
    for key in tl.range(0, unmasked, BLOCK_N):
        k = _tile(K, k_strides, batch, kv_head, key, 0, kv_len, D, BLOCK_N, BLOCK_D, TMA)
        v = _tile(V, v_strides, batch, kv_head, key, column, kv_len, DV, BLOCK_N, BLOCK_DV, TMA)
        acc, shift, row_sum = online_softmax(dot(q, k.T, None), v, acc, shift, row_sum, scale)
    for key in tl.range(unmasked, seen_by_any, BLOCK_N, num_stages=1):
        k = _tile(K, k_strides, batch, kv_head, key, 0, kv_len, D, BLOCK_N, BLOCK_D, TMA)
        v = _tile(V, v_strides, batch, kv_head, key, column, kv_len, DV, BLOCK_N, BLOCK_DV, TMA)
        visible = key + tl.arange(0, BLOCK_N)[None, :] < limits[:, None]
        scores = tl.where(visible, dot(q, k.T, None), -float("inf"))
        acc, shift, row_sum = online_softmax(scores, v, acc, shift, row_sum, scale)
    if needs_exact_pass(shift):
        acc, row_sum = tl.zeros_like(acc), tl.zeros_like(row_sum)
        row_max = tl.full([BLOCK_M], -float("inf"), tl.float32)
        for key in tl.range(0, seen_by_any, BLOCK_N, num_stages=1):
            k = _tile(K, k_strides, batch, kv_head, key, 0, kv_len, D, BLOCK_N, BLOCK_D, TMA)
            v = _tile(V, v_strides, batch, kv_head, key, column, kv_len, DV, BLOCK_N, BLOCK_DV, TMA)
            visible = key + tl.arange(0, BLOCK_N)[None, :] < limits[:, None]
            scores = tl.where(visible, dot(q, k.T, None), -float("inf"))
            acc, row_max, row_sum = exact_online_softmax(scores, v, acc, row_max, row_sum, scale)
        shift = row_max * scale

    flat_rows = (batch * kv_heads * group + head).to(tl.int64) * q_len + rows
    keeps_statistics = rows < tl.where(column == 0, q_len, 0)
    if NORMALIZE:
        divisor = tl.where(row_sum == 0, 1.0, row_sum)
        acc *= (1 / divisor)[:, None]
        tl.store(LseOrMax + flat_rows, (shift + tl.log2(divisor)) * LN2, keeps_statistics)
    else:
        tl.store(LseOrMax + flat_rows, shift * LN2, keeps_statistics)
        tl.store(RowSum + flat_rows, row_sum, keeps_statistics)
    columns = column + tl.arange(0, BLOCK_DV)[None, :]
    inside = (rows < q_len)[:, None] & (columns < DV)
    tl.store(Out + flat_rows[:, None] * DV + columns, acc.to(Out.dtype.element_ty), inside)


class Tiling(NamedTuple):
    block_m: int
    block_n: int
    block_dv: int
    warps: int
    stages: int


# By padded head dim, for 16-bit inputs on Hopper. Triton waits for each Q·Kᵀ before its softmax, so the tensor
# cores stay busy only if another program shares the SM: up to 128, the tiles are sized for two or four to fit.
HOPPER = {
    64: Tiling(64, 64, 64, 4, 3),
    128: Tiling(64, 64, 128, 4, 3),
    256: Tiling(128, 64, 256, 8, 2),
    512: Tiling(64, 32, 256, 4, 3),
}
# For fp32, for layouts that TMA cannot read, and for GPUs with less shared memory.
MODEST = {
    64: Tiling(64, 32, 64, 4, 2),
    128: Tiling(32, 32, 128, 4, 2),
    256: Tiling(16, 16, 256, 4, 1),
    512: Tiling(16, 16, 256, 4, 1),
}


def _padded(size: int) -> int:
    return power_of_two(size, 16)


def plan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    normalize: bool,
    block_m: int | None = None,
    block_n: int | None = None,
    block_dv: int | None = None,
    warps: int | None = None,
    stages: int | None = None,
) -> Run:
    """`attention` for tensors laid out as these are."""
    check_arguments(q, k, v)
    batch, heads, q_len, head_dim = q.shape
    _, kv_heads, kv_len, value_dim = v.shape
    shape = batch, heads, q_len, value_dim
    if 0 in shape:
        return lambda q, k, v: new_outputs(q, shape, normalize)

    group = heads // kv_heads
    causal = causal and q_len > 1
    if not causal and (q_len == 1 or q.stride(1) == q_len * q.stride(2)):
        # The heads of a group become more rows of one head, which fills the tiles of short queries.
        q, q_len, group = q.view(batch, kv_heads, group * q_len, head_dim), group * q_len, 1

    hopper = not q.is_cuda or is_hopper(q)
    tma = hopper and q.itemsize == 2 and kv_len > 0 and all(map(tma_can_read, (q, k, v)))
    tuned = (HOPPER if tma else MODEST)[max(64, _padded(max(head_dim, value_dim)))]
    if tma and q_len <= 64:
        tuned = tuned._replace(block_m=64, warps=4)
    block_m, block_n = block_m or tuned.block_m, block_n or tuned.block_n
    block_d, block_dv = _padded(head_dim), min(block_dv or tuned.block_dv, _padded(value_dim))
    if any(size != _padded(size) or size > 256 for size in (block_m, block_n, block_dv)):
        raise NotImplementedError("block_m, block_n and block_dv must be powers of two from 16 to 256")

    # Four of the smallest programs fit on an SM only with 128 registers, and the exact pass would take a few more.
    is_smallest = tma and block_d <= 64 and (block_m, block_n) == (64, 64) and block_dv <= 64
    limits = {"maxnreg": 128} if is_smallest else {}
    launch = Launcher(
        _forward,
        batch * kv_heads * group * triton.cdiv(q_len, block_m) * triton.cdiv(value_dim, block_dv),
        q,
        *(None if tma else x.stride() for x in (q, k, v)),
        *(kv_heads, group, q_len, kv_len, math.log2(math.e) / math.sqrt(head_dim)),
        *(head_dim, value_dim, block_m, block_n, block_d, block_dv, causal, normalize, tma),
        num_warps=warps or tuned.warps,
        num_stages=stages or tuned.stages,
        **limits,
    )
    if tma:
        tiles = (q, block_m, block_d), (k, block_n, block_d), (v, block_n, block_dv)
        describe_q, describe_k, describe_v = (descriptor_like(*tile) for tile in tiles)

    def run(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        outputs = new_outputs(q, shape, normalize)
        sources = (describe_q(q), describe_k(k), describe_v(v)) if tma else (q, k, v)
        launch(*sources, outputs[0], outputs[1], outputs[-1])
        return outputs

    return run


_attention = planned(plan)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    normalize: bool = True,
    *,
    block_m: int | None = None,
    block_n: int | None = None,
    block_dv: int | None = None,
    warps: int | None = None,
    stages: int | None = None,
) -> tuple[Tensor, ...]:
    """Attention on any GPU, with any strides and head dims up to 512. The keyword-only knobs replace the tuned tiling.

    Args:
        q: [B,H,T,D], bf16, fp16 or fp32.
        k: [B,Hkv,S,D], in q's dtype. Hkv divides H.
        v: [B,Hkv,S,Dv], in q's dtype.
        causal: row i sees keys 0 to i + S − T, so the last query sees them all.
        normalize: whether to divide by each row's sum of weights.

    Returns:
        (out, lse), or (out, row_max, row_sum) if not normalised. `out` is [B,H,T,Dv] in q's dtype. The statistics are
        fp32 [B,H,T], in natural logarithms.
    """
    return _attention((q, k, v), causal, normalize, block_m, block_n, block_dv, warps, stages)

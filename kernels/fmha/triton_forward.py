"""Forward attention in Triton: one launch for all heads, with no memory beyond the outputs."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from runner.kernels.common.devices import is_hopper
from runner.kernels.common.layouts import is_unit_strided, power_of_two, tma_can_read, unit_strided
from runner.kernels.common.plans import Run, planned
from runner.kernels.common.triton_softmax import (
    FIRST_SHIFT,
    LN2,
    exact_online_softmax,
    needs_exact_pass,
    online_softmax,
)
from runner.kernels.common.triton_tools import Launcher, descriptor_like, dot
from runner.kernels.fmha.checks import (
    ARGUMENTS,
    TENSORS,
    Problem,
    check_problem,
    new_outputs,
    output_allocator,
    with_positive_scale,
)
from runner.kernels.fmha.triton_sequences import cached_sequence, packed_sequence, paged_tile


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


@triton.jit
def _cache_tile(
    source: tl.tensor,
    strides: tl.tensor,
    where: tl.tensor,
    key: tl.tensor,
    column: tl.tensor,
    COLUMNS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    TMA: tl.constexpr,
    PAGE: tl.constexpr,
) -> tl.tensor:
    """Of keys or values."""
    batch, head, kv_len, table, pages = where
    if PAGE:
        return paged_tile(source, strides, table, pages, head, key, column, kv_len, COLUMNS, HEIGHT, WIDTH, PAGE)
    else:
        return _tile(source, strides, batch, head, key, column, kv_len, COLUMNS, HEIGHT, WIDTH, TMA)


@triton.jit
def _scores(q: tl.tensor, k: tl.tensor, tanh_scale: tl.tensor) -> tl.tensor:
    """Under a soft cap, they are in units of the cap. Near 0 the usual formula for tanh cancels, so a series serves."""
    scores = dot(q, k.T, None)
    if tanh_scale is not None:
        x = scores * tanh_scale
        square = x * x
        series = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
        scores = tl.where(square < 1 / 16, series, 1 - 2 / (tl.exp(2 * x) + 1))
    return scores


@triton.jit
def _masked(scores: tl.tensor, key: tl.tensor, starts: tl.tensor, ends: tl.tensor) -> tl.tensor:
    keys = key + tl.arange(0, scores.shape[1])[None, :]
    visible = keys < ends[:, None]
    if starts is not None:
        visible &= keys >= starts[:, None]
    return tl.where(visible, scores, -float("inf"))


@triton.jit(do_not_specialize=["kv_heads", "group", "q_len", "kv_len", "count", "behind", "ahead"])
def _forward(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    Out: tl.tensor,
    LseOrMax: tl.tensor,
    RowSum: tl.tensor,
    CuSeqlensQ: tl.tensor,
    CuSeqlensK: tl.tensor,
    KvStarts: tl.tensor,
    KvLens: tl.tensor,
    PageTable: tl.tensor,
    q_strides: tl.tensor,
    k_strides: tl.tensor,
    v_strides: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    q_len: tl.tensor,
    kv_len: tl.tensor,
    count: tl.tensor,
    table_stride: tl.tensor,
    behind: tl.tensor,
    ahead: tl.tensor,
    scale: tl.tensor,
    tanh_scale: tl.tensor,
    D: tl.constexpr,
    DV: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_DV: tl.constexpr,
    CAUSAL: tl.constexpr,
    NORMALIZE: tl.constexpr,
    TMA: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    """What is not in use is None. `count` is that of packed sequences or of pages, and a window reaches from `behind`
    keys before a row's own to `ahead` keys from it onwards."""
    # Neighbouring programs share k and v, which then stay in L2. Late rows go first: causal ones take longest.
    SLICES: tl.constexpr = (DV + BLOCK_DV - 1) // BLOCK_DV
    blocks = tl.cdiv(q_len, BLOCK_M)
    if CuSeqlensQ is not None:
        blocks += count + 2
    program = tl.program_id(0)
    column = program % SLICES * BLOCK_DV
    program //= SLICES
    member = program % group
    program //= group
    block = blocks - 1 - program % blocks
    program //= blocks
    kv_head = program % kv_heads
    batch = program // kv_heads
    head = kv_head * group + member

    first_row = (batch * kv_heads * group + head).to(tl.int64) * q_len
    table = 0
    if CuSeqlensQ is not None:
        block, q_start, q_len, kv_start, kv_len = packed_sequence(
            CuSeqlensQ, CuSeqlensK, count, block, q_len, kv_len, BLOCK_M
        )
        if (block < 0) | (block >= tl.cdiv(q_len, BLOCK_M)):
            return
        Q, first_row = Q + q_start * q_strides[2], first_row + q_start
        K, V = K + kv_start * k_strides[2], V + kv_start * v_strides[2]
    elif KvStarts is not None or KvLens is not None:
        kv_start, kv_len = cached_sequence(KvStarts, KvLens, batch, kv_len)
        K, V = K + kv_start * k_strides[2], V + kv_start * v_strides[2]
        if PAGE:
            table = PageTable + batch.to(tl.int64) * table_stride
    where = batch, kv_head, kv_len, table, count

    row = block * BLOCK_M
    rows = row + tl.arange(0, BLOCK_M)
    starts, first = None, 0
    if behind is not None:  # all of a window's tiles are masked
        starts = rows + (kv_len - q_len - behind)
        limits = tl.minimum(rows + (ahead - q_len), 0) + kv_len
        first = tl.maximum(row + kv_len - q_len - behind, 0) // BLOCK_N * BLOCK_N
        seen_by_all = first
        seen_by_any = tl.minimum(row + BLOCK_M - 1 + ahead - q_len, 0) + kv_len
    elif CAUSAL:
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
    for key in tl.range(first, unmasked, BLOCK_N):
        k = _cache_tile(K, k_strides, where, key, 0, D, BLOCK_N, BLOCK_D, TMA, PAGE)
        v = _cache_tile(V, v_strides, where, key, column, DV, BLOCK_N, BLOCK_DV, TMA, PAGE)
        acc, shift, row_sum = online_softmax(_scores(q, k, tanh_scale), v, acc, shift, row_sum, scale)
    for key in tl.range(unmasked, seen_by_any, BLOCK_N, num_stages=1):
        k = _cache_tile(K, k_strides, where, key, 0, D, BLOCK_N, BLOCK_D, TMA, PAGE)
        v = _cache_tile(V, v_strides, where, key, column, DV, BLOCK_N, BLOCK_DV, TMA, PAGE)
        scores = _masked(_scores(q, k, tanh_scale), key, starts, limits)
        acc, shift, row_sum = online_softmax(scores, v, acc, shift, row_sum, scale)
    if needs_exact_pass(shift):
        acc, row_sum = tl.zeros_like(acc), tl.zeros_like(row_sum)
        row_max = tl.full([BLOCK_M], -float("inf"), tl.float32)
        for key in tl.range(first, seen_by_any, BLOCK_N, num_stages=1):
            k = _cache_tile(K, k_strides, where, key, 0, D, BLOCK_N, BLOCK_D, TMA, PAGE)
            v = _cache_tile(V, v_strides, where, key, column, DV, BLOCK_N, BLOCK_DV, TMA, PAGE)
            scores = _masked(_scores(q, k, tanh_scale), key, starts, limits)
            acc, row_max, row_sum = exact_online_softmax(scores, v, acc, row_max, row_sum, scale)
        shift = row_max * scale

    flat_rows = first_row + rows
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
# What `tune` finds at head dim 128 where many queries each see LONG keys or more.
LONG, LONG_UNMASKED = 4096, Tiling(128, 128, 128, 8, 3)
# For fp32, for layouts that TMA cannot read, and for GPUs with less shared memory.
MODEST = {
    64: Tiling(64, 32, 64, 4, 2),
    128: Tiling(32, 32, 128, 4, 2),
    256: Tiling(16, 16, 256, 4, 1),
    512: Tiling(16, 16, 256, 4, 1),
}


def _padded(size: int) -> int:
    return power_of_two(size, 16)


def _plan(
    problem: Problem,
    block_m: int | None = None,
    block_n: int | None = None,
    block_dv: int | None = None,
    warps: int | None = None,
    stages: int | None = None,
) -> Run:
    check_problem(problem)
    knobs = block_m, block_n, block_dv, warps, stages
    if problem.scale is not None and problem.scale <= 0:
        return with_positive_scale(problem, lambda positive: _plan(positive, *knobs))
    if not all(map(is_unit_strided, problem.indices)):
        on_copies = plan(*problem[:3], *map(unit_strided, problem.indices), *problem[TENSORS:], *knobs)
        return lambda *tensors: on_copies(*tensors[:3], *map(unit_strided, tensors[3:]))
    (q, k, v), window, normalize, table = problem[:3], problem.window, problem.normalize, problem.page_table
    batch, heads, q_len, head_dim = q.shape
    (count, kv_heads, page_size, value_dim), kv_len = v.shape, problem.capacity
    shape = batch, heads, q_len, value_dim
    if 0 in shape:
        return lambda q, *_: new_outputs(q, shape, normalize)

    group = heads // kv_heads
    causal, is_packed = problem.causal and q_len > 1, problem.cu_seqlens_q is not None
    if not (causal or window or is_packed) and (q_len == 1 or q.stride(1) == q_len * q.stride(2)):
        # The heads of a group become more rows of one head, which fills the tiles of short queries.
        q, q_len, group = q.view(batch, kv_heads, group * q_len, head_dim), group * q_len, 1

    hopper = not q.is_cuda or is_hopper(q)
    tma = hopper and q.itemsize == 2 and kv_len > 0 and not problem.is_ragged and all(map(tma_can_read, (q, k, v)))
    tuned = (HOPPER if tma else MODEST)[max(64, _padded(max(head_dim, value_dim)))]
    long_rows = kv_len >= LONG and batch * kv_heads * group * q_len >= 32 * LONG
    if tma and q_len <= 64:
        tuned = tuned._replace(block_m=64, warps=4)
    elif tma and head_dim == value_dim == 128 and long_rows and not (causal or window or problem.softcap):
        tuned = LONG_UNMASKED
    block_m, block_n = block_m or tuned.block_m, block_n or tuned.block_n
    block_d, block_dv = _padded(head_dim), min(block_dv or tuned.block_dv, _padded(value_dim))
    if any(size != _padded(size) or size > 256 for size in (block_m, block_n, block_dv)):
        raise NotImplementedError("block_m, block_n and block_dv must be powers of two from 16 to 256")

    # Four of the smallest programs fit on an SM only with 128 registers, and the exact pass would take a few more.
    is_smallest = tma and block_d <= 64 and (block_m, block_n) == (64, 64) and block_dv <= 64
    limits = {"maxnreg": 128} if is_smallest else {}
    blocks, (scale, tanh_scale) = triton.cdiv(q_len, block_m), problem.scales
    if problem.cu_seqlens_q is not None:
        count = len(problem.cu_seqlens_q) - 1
        blocks += count + 2
    launch = Launcher(
        _forward,
        batch * kv_heads * group * blocks * triton.cdiv(value_dim, block_dv),
        q,
        *(None if tma else x.stride() for x in (q, k, v)),
        *(kv_heads, group, q_len, kv_len, count, None if table is None else table.stride(0)),
        *(problem.reach if window else (None, None)),
        *(scale, tanh_scale if problem.softcap else None),
        *(head_dim, value_dim, block_m, block_n, block_d, block_dv, causal, normalize, tma),
        0 if table is None else max(page_size, 1),
        num_warps=warps or tuned.warps,
        num_stages=stages or tuned.stages,
        **limits,
    )
    if tma:
        tiles = (q, block_m, block_d), (k, block_n, block_d), (v, block_n, block_dv)
        describe_q, describe_k, describe_v = (descriptor_like(*tile) for tile in tiles)

    allocate = output_allocator(q, shape, normalize)

    def run(q: Tensor, k: Tensor, v: Tensor, *indices: Tensor | None) -> tuple[Tensor, ...]:
        outputs = allocate()
        sources = (describe_q(q), describe_k(k), describe_v(v)) if tma else (q, k, v)
        launch(*sources, outputs[0], outputs[1], outputs[-1], *indices)
        return outputs

    return run


def plan(*arguments: Any) -> Run:
    """`attention` for tensors laid out as these are: a Problem's fields, then the knobs."""
    return _plan(Problem(*arguments[:ARGUMENTS]), *arguments[ARGUMENTS:])


_attention = planned(plan)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    normalize: bool = True,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    kv_starts: Tensor | None = None,
    kv_lens: Tensor | None = None,
    page_table: Tensor | None = None,
    block_m: int | None = None,
    block_n: int | None = None,
    block_dv: int | None = None,
    warps: int | None = None,
    stages: int | None = None,
) -> tuple[Tensor, ...]:
    """Attention on any GPU, in bf16, fp16 or fp32, with any strides and head dims up to 512.

    `runner.ops.attention` describes the arguments and the results. The knobs, from `block_m`, replace the tuned tiling.
    """
    tensors = q, k, v, cu_seqlens_q, cu_seqlens_k, kv_starts, kv_lens, page_table
    return _attention(tensors, causal, normalize, scale, window, softcap, block_m, block_n, block_dv, warps, stages)

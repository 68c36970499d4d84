"""What the backward keeps for each query in global memory, and the small kernels that write it first and read it last.

The statistics are fp32 [head, query / 8, kind, query % 8], so that a tile's are one run of bytes. The sum of dq is fp32
[head, strip of 16 channels, query / 8, lane, 4], which is how a warp's registers hold the transpose of dq.

Where a pass folds, the shift and delta are also *terms*: bf16 [head, query / 8, kind, query % 8, 8], whose rows
add up to half of what the scores or dP are to gain. The tensor cores multiply them by ones, twice over. A thread that
read its statistics from shared memory instead would wait there behind its own multiplies.
"""

import math
import operator
from typing import Any, NamedTuple

import cutlass
from cutlass import Float32, Int32, Int64, cute

from runner.kernels.common.sm90.epilogue import store_if, vector_of
from runner.kernels.common.sm90.primitives import Operand, at, divide, pack_pair
from runner.kernels.common.sm90.softmax import Scales, select
from runner.kernels.common.softmax_limits import LARGE_SHIFT
from runner.kernels.fmha.cute.sequences import Indices
from runner.kernels.fmha.cute_backward.passes import DELTA, KINDS, LARGE_MAX, SHIFT, TERMS, Pass
from runner.kernels.fmha.cute_backward.work import Sizes, head_in_batch, locate

STRIP = 16
QUERIES = 16  # of one block of these kernels
LARGEST_TERM, SMALLEST_MAX = 1e37, 1e-37


class Scratch(NamedTuple):
    """Addresses of contiguous fp32 tensors, or 0."""

    forward_statistics: Int64  # [B,H,T,2]: row_max, not scaled, and row_sum
    d_lse: Int64  # [B,H,T]
    statistics: Int64
    terms: Int64
    dq: Int64
    turns: Int64  # int32 [head, query / 16, warpgroup]: the block of keys that may add to that tile of dq next
    partial: Int64  # [B,Hkv,splits,S,D + Dv], of dk and dv


def statistic_at(head: Int64, padded_row: Int32, kind: int, sizes: Sizes) -> Int64:
    return (head * sizes.padded_len + (padded_row & -8)) * len(KINDS) + 8 * kind + (padded_row & 7)


def turn_at(scratch: Scratch, head: Int64, padded_row: Int32, number: Int32, sizes: Sizes) -> Int64:
    """The address, for a row that is a multiple of 16."""
    return scratch.turns + 4 * (((head * sizes.padded_len + padded_row) >> 3) + number)


def dq_at(head: Int64, strip: Int32, padded_row: Int32, sizes: Sizes, tiling: Pass) -> Int64:
    """Of a row that is a multiple of 8."""
    return ((head * (tiling.widths[0] // STRIP) + strip) * sizes.padded_len + padded_row) * STRIP


def row_at(x: Operand, batch: Int32, head: Int32, row: Int32) -> Int64:
    return x.batch_stride * batch + x.head_stride * head + x.row_stride * row


class Query(NamedTuple):
    batch: Int32
    head: Int32
    padded_row: Int32
    row: Int32  # in the tensors
    remaining: Int32  # of its sequence's queries, from it onwards. It is padding unless that is above 0


def _query(member: Int32, indices: Indices, sizes: Sizes, tiling: Pass, granule: int) -> Query:
    """That one of this block's."""
    head, piece = divide(cute.arch.block_idx()[0], divide(sizes.padded_len, QUERIES)[0])
    batch, head = divide(head, sizes.kv_heads * sizes.group)
    index, offset = divide(piece * QUERIES + member, granule)
    sequence, _, first = locate(batch, index, granule, False, indices, sizes, tiling)
    remaining = Int32(first >= 0) * (sequence.q_len - first - offset)
    return Query(batch, head, piece * QUERIES + member, sequence.q_start + first + offset, remaining)


@cute.jit
def _dot(out: Operand, d_out: Operand, query: Query, tiling: cutlass.Constexpr, dtype: cutlass.Constexpr) -> Float32:
    """Of a row that eight lanes share. Every lane loads, so that no load waits behind a branch."""
    total, row = Float32(0), Int32(query.remaining > 0) * query.row
    for first in cutlass.range_constexpr(0, tiling.value_dim, 64):
        column = first + cute.arch.lane_idx() % 8 * 8
        inside = cutlass.min(column, tiling.value_dim - 8)
        a = at(out.address, dtype, row_at(out, query.batch, query.head, row) + inside, 8).load()
        b = at(d_out.address, dtype, row_at(d_out, query.batch, query.head, row) + inside, 8).load()
        part = (a.to(Float32) * b.to(Float32)).reduce(cute.ReductionOp.ADD, 0.0, 0)
        total += select(column == inside, part, 0.0)
    return cute.arch.warp_reduction(total, operator.add, threads_in_group=8)


def _as_terms(x: Float32) -> Any:
    """Three bf16 numbers hold an fp32 one."""
    pieces = []
    for _ in range(3):
        pieces.append(x.to(cutlass.BFloat16).to(Float32))
        x = select(cute.arch.fmax(x, -x) < math.inf, x - pieces[-1], 0.0)
    pairs = pack_pair(pieces[0], pieces[1], cutlass.BFloat16), pack_pair(pieces[2], Float32(0), cutlass.BFloat16)
    return vector_of([*pairs, Int32(0), Int32(0)], Int32)


@cute.kernel
def prepare(
    out: Operand,
    d_out: Operand,
    scratch: Scratch,
    indices: Indices,
    sizes: Sizes,
    scales: Scales,
    tiling: cutlass.Constexpr,
    granule: cutlass.Constexpr,
    dtype: cutlass.Constexpr,
) -> None:
    """Write the statistics, and zero the sum of dq. Padding, and a row with no keys, gets weights of 0.

    A large maximum is kept apart from the shift, since their sum would be too coarse; see softmax_limits.py.
    LARGE_MAX is 0 just where the shift is all that a score needs, and only such a shift becomes terms.
    """
    thread = cute.arch.thread_idx()[0]
    query = _query(thread // 8, indices, sizes, tiling, granule)
    head, delta = head_in_batch(query.batch, query.head, sizes), _dot(out, d_out, query, tiling, dtype)
    row = head * sizes.q_len + Int32(query.remaining > 0) * query.row
    known = at(scratch.forward_statistics, Float32, 2 * row, 2).load()
    if scratch.d_lse != 0:
        delta -= at(scratch.d_lse, Float32, row, 1)[0]
    is_empty, shift = (query.remaining <= 0) | (known[1] == 0), known[0] * scales.exponent
    is_large = cute.arch.fmax(shift, -shift) >= LARGE_SHIFT
    is_large = ~is_empty & (is_large | ((LARGE_SHIFT + 64) / scales.exponent > LARGEST_TERM))
    shift = select(is_large, 0.0, shift) + cute.math.log2(known[1])
    delta, large_max = select(is_empty, 0.0, delta), select(known[0] == 0, SMALLEST_MAX, known[0])
    if thread % 8 == 0:
        place = statistic_at(head, query.padded_row, 0, sizes)
        at(scratch.statistics, Float32, place + 8 * SHIFT, 1)[0] = select(is_empty, math.inf, shift)
        at(scratch.statistics, Float32, place + 8 * DELTA, 1)[0] = delta
        at(scratch.statistics, Float32, place + 8 * LARGE_MAX, 1)[0] = select(is_large, large_max, 0.0)
    if cutlass.const_expr(tiling.folds):  # a row with no keys needs no shift: its scores are masked, or −∞
        gain = select(thread % 8 == DELTA, -delta, select(is_empty | is_large, 0.0, -shift / scales.exponent))
        place = (head * sizes.padded_len + (query.padded_row & -8)) * TERMS + thread % 8 * 32 + thread // 8 % 8 * 4
        store_if(at(scratch.terms, Int32, place, 4), _as_terms(gain * 0.5), thread % 8 <= DELTA)
    if cutlass.const_expr(tiling.is_ordered):  # noqa: SIM102
        if thread == 0:
            at(turn_at(scratch, head, query.padded_row, Int32(0), sizes), Int64, Int64(0), 1)[0] = Int64(0)
    if cutlass.const_expr(tiling.adds_dq):
        for pair in cutlass.range_constexpr(tiling.widths[0] // STRIP // 2):
            start = dq_at(head, 2 * pair + thread // 64, query.padded_row & -QUERIES, sizes, tiling)
            at(scratch.dq, Float32, start + thread % 64 * 4, 4).store(cute.full(4, 0.0, Float32))


def _write_dq(
    dq: Operand, sums: list[Any], query: Query, strip: Int32, scale: Float32, tiling: Pass, dtype: Any
) -> None:
    for half in range(2):
        column = strip * STRIP + 8 * half
        for member in range(2):
            values = [x[2 * half + member] * scale for x in sums]
            run = vector_of([pack_pair(values[i], values[i + 1], dtype) for i in range(0, 8, 2)], Int32)
            place = row_at(dq, query.batch, query.head, query.row + member) + column
            store_if(at(dq.address, Int32, place >> 1, 4), run, (member < query.remaining) & (column < tiling.head_dim))


def _read_dq(address: Int64, start: Int64) -> list[Any]:
    return [at(address, Float32, start + 16 * channel, 4).load() for channel in range(8)]


@cute.kernel
def finish(
    dq: Operand,
    scratch: Scratch,
    indices: Indices,
    sizes: Sizes,
    scale: Float32,
    tiling: cutlass.Constexpr,
    granule: cutlass.Constexpr,
    dtype: cutlass.Constexpr,
) -> None:
    """Scale and round the sum of dq. A thread takes one strip of two queries."""
    rest, pair = divide(cute.arch.thread_idx()[0], 4)
    eighth, strip = divide(rest, tiling.widths[0] // STRIP)
    query = _query(8 * eighth + 2 * pair, indices, sizes, tiling, granule)
    start = dq_at(head_in_batch(query.batch, query.head, sizes), strip, query.padded_row & -8, sizes, tiling)
    _write_dq(dq, _read_dq(scratch.dq, start + 4 * pair), query, strip, scale, tiling, dtype)

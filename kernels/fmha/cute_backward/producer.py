"""The warps that load: one for the first tensor of each pair and the statistics, and one for the second."""

from collections.abc import Callable
from functools import partial
from typing import Any

import cutlass
from cutlass import Int32, Int64, cute

from runner.kernels.common.sm90.loading import CHANNELS, box_in, copy, rows_of, zero_rows
from runner.kernels.common.sm90.pipeline import Pipeline
from runner.kernels.common.sm90.primitives import Operand, Source, emit
from runner.kernels.fmha.cute_backward.buffers import Buffers, layout_of
from runner.kernels.fmha.cute_backward.passes import HELD, KINDS, TERMS, Pass
from runner.kernels.fmha.cute_backward.scratch import Scratch
from runner.kernels.fmha.cute_backward.work import Item, Place, Sizes, first_place, head_in_batch, next_place

BULK_LOAD = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
Also = Callable[[cute.Pointer], None] | None  # starts further copies that signal that barrier


def describe(
    q: Operand, k: Operand, v: Operand, d_out: Operand, sizes: Sizes, tiling: Pass, dtype: Any
) -> list[Source]:
    """On the host: the held pair, and then the streamed one."""
    sides = [((k, v), sizes.kv_len, sizes.kv_heads), ((q, d_out), sizes.q_len, sizes.kv_heads * sizes.group)]
    swizzle = layout_of(HELD, CHANNELS, 1, dtype).inner
    return [
        rows_of(x, (length, channels, heads, sizes.batch), rows, swizzle, dtype)
        for (pair, length, heads), rows in zip(
            sides[:: 1 if tiling.holds_keys else -1], (HELD, tiling.block), strict=True
        )
        for x, channels in zip(pair, (tiling.head_dim, tiling.value_dim), strict=True)
    ]


def _copy_statistics(target: cute.Tensor, scratch: Scratch, query: Int64, tiling: Pass, barrier: cute.Pointer) -> None:
    """The terms go first, which keeps their alignment."""
    start, signal = Int32(target.iterator.toint()), Int32(barrier.toint())
    with cute.arch.elect_one():
        cute.arch.mbarrier_expect_tx(barrier, 4 * tiling.statistics_words * tiling.block)
        for address, words in [(scratch.terms, TERMS)] * tiling.folds + [(scratch.statistics, len(KINDS))]:
            size = 4 * words * tiling.block
            emit(f"{BULK_LOAD} [$0], [$1], {size}, [$2];", "r,l,r", start, address + 4 * words * query, signal)
            start += size


def _copy_tile(
    pipeline: Pipeline, count: Int32, source: Source, corner: tuple[Int32, ...], barrier: cute.Pointer, also: Also
) -> None:
    if also:
        also(barrier)
    pipeline.expect_slot(barrier)
    (row, head, batch), rows = corner, cute.size(pipeline.tiles, mode=[0])
    parts = cute.size(pipeline.tiles, mode=[1]) // CHANNELS
    sequence = cute.domain_offset((row, 0), source.tensor[None, None, head, batch])
    for part in range(parts):
        target = box_in(pipeline, pipeline.slot(count) * parts + part, rows)
        copy(source, cute.local_tile(sequence, (rows, CHANNELS), (0, part)), target, barrier, is_read_once=False)


@cute.jit
def _load(
    pipeline: Pipeline,
    count: Int32,
    source: Source,
    corner: tuple[Int32, ...],
    remaining: Int32,
    landing: Pipeline,
    landed: Int32,
    is_ragged: cutlass.Constexpr,
    also: cutlass.Constexpr = None,
) -> Int32:
    """`remaining` rows of the sequence lie from `corner` onwards. A tile in which a ragged sequence ends lands on this
    warp's own barrier, and `landed` counts those."""
    rows, parts = cute.size(pipeline.tiles, mode=[0]), cute.size(pipeline.tiles, mode=[1]) // CHANNELS
    Pipeline.wait_empty(pipeline, count)
    if cutlass.const_expr(not is_ragged):  # noqa: SIM114
        _copy_tile(pipeline, count, source, corner, Pipeline.full_barrier(pipeline, count), also)
    elif remaining >= rows:
        _copy_tile(pipeline, count, source, corner, Pipeline.full_barrier(pipeline, count), also)
    else:
        _copy_tile(pipeline, count, source, corner, landing.barriers.iterator, also)
        Pipeline.consumer_wait(landing, landed)
        zero_rows(pipeline, count, remaining, rows, parts)
        with cute.arch.elect_one():
            Pipeline.producer_commit(pipeline, count)
        landed += 1
    return landed


def _with_tile(
    buffers: Buffers, scratch: Scratch, step: Int32, place: Place, item: Item, sizes: Sizes, tiling: Pass
) -> Also:
    query = head_in_batch(item.batch, place.head, sizes) * sizes.padded_len + (item.padded_start + place.row)
    return partial(_copy_statistics, buffers.statistics[None, buffers.streamed[0].slot(step)], scratch, query, tiling)


@cute.jit
def produce(
    buffers: Buffers,
    which: cutlass.Constexpr,
    held: Source,
    streamed: Source,
    scratch: Scratch,
    item: Item,
    sizes: Sizes,
    tiling: cutlass.Constexpr,
) -> None:
    landing, landed = buffers.landing[which], Int32(0)
    if cutlass.const_expr(buffers.held[which] is not None):
        corner, remaining = (
            (item.held_start + item.held_row, item.held_head, item.batch),
            item.mask.q_len - item.held_row,
        )
        is_ragged = tiling.is_ragged and tiling.adds_dq  # only there do held rows meet in one sum
        landed = _load(buffers.held[which], Int32(0), held, corner, remaining, landing, landed, is_ragged)
    row, head = first_place(item)
    for step in cutlass.range(item.steps, unroll=1):
        landed = _load(
            buffers.streamed[which],
            step,
            streamed,
            (item.streamed_start + row, head, item.batch),
            item.mask.kv_len - row,
            landing,
            landed,
            tiling.is_packed if tiling.holds_keys else tiling.is_ragged,
            _with_tile(buffers, scratch, step, Place(row, head), item, sizes, tiling)
            if cutlass.const_expr(tiling.holds_keys and which == 0)
            else None,
        )
        row, head = next_place(Place(row, head), item, tiling)

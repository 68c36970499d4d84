"""The warps that load: one for the first tensor of each pair, one for the second, and one for the statistics."""

from typing import Any

import cutlass
from cutlass import Int32, Int64, cute

from runner.kernels.common.sm90.loading import CHANNELS, box_in, copy, rows_of, zero_rows
from runner.kernels.common.sm90.pipeline import Pipeline
from runner.kernels.common.sm90.primitives import Operand, Source, emit
from runner.kernels.fmha.cute_backward.buffers import Buffers, layout_of
from runner.kernels.fmha.cute_backward.passes import HELD, Pass
from runner.kernels.fmha.cute_backward.scratch import KINDS, statistic_at
from runner.kernels.fmha.cute_backward.work import Item, Place, Sizes, first_place, head_in_batch, next_place

BULK_LOAD = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"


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


def _copy_tile(
    pipeline: Pipeline, count: Int32, source: Source, corner: tuple[Int32, ...], barrier: cute.Pointer
) -> None:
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
) -> Int32:
    """`remaining` rows of the sequence lie from `corner` onwards. A tile in which a ragged sequence ends lands on this
    warp's own barrier, and `landed` counts those."""
    rows, parts = cute.size(pipeline.tiles, mode=[0]), cute.size(pipeline.tiles, mode=[1]) // CHANNELS
    if cutlass.const_expr(not is_ragged):  # noqa: SIM114
        _copy_tile(pipeline, count, source, corner, Pipeline.producer_acquire(pipeline, count))
    elif remaining >= rows:
        _copy_tile(pipeline, count, source, corner, Pipeline.producer_acquire(pipeline, count))
    else:
        Pipeline.wait_empty(pipeline, count)
        _copy_tile(pipeline, count, source, corner, Pipeline.expect_slot(pipeline, landing.barriers.iterator))
        Pipeline.consumer_wait(landing, landed)
        zero_rows(pipeline, count, remaining, rows, parts)
        with cute.arch.elect_one():
            Pipeline.producer_commit(pipeline, count)
        landed += 1
    return landed


@cute.jit
def produce(
    buffers: Buffers, which: cutlass.Constexpr, held: Source, streamed: Source, item: Item, tiling: cutlass.Constexpr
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
        )
        row, head = next_place(Place(row, head), item, tiling)


@cute.jit
def produce_statistics(pipeline: Pipeline, address: Int64, item: Item, sizes: Sizes, tiling: cutlass.Constexpr) -> None:
    code = f"{BULK_LOAD} [$0], [$1], {4 * len(KINDS) * tiling.block}, [$2];"
    row, head = first_place(item)
    for step in cutlass.range(item.steps, unroll=1):
        barrier = Int32(Pipeline.producer_acquire(pipeline, step).toint())
        target = Int32(pipeline.tiles[None, Pipeline.slot(pipeline, step)].iterator.toint())
        place = statistic_at(head_in_batch(item.batch, head, sizes), item.padded_start + row, 0, sizes)
        with cute.arch.elect_one():
            emit(code, "r,l,r", target, address + 4 * place, barrier)
        row, head = next_place(Place(row, head), item, tiling)

"""The two warps that have TMA bring each tile into shared memory.

The mask hides keys past the end of a sequence, so only values need the zeros of sm90/loading.py.
"""

from typing import Any

import cutlass
from cutlass import Int32, cute

from runner.kernels.common.sm90.buffers import Buffers, layouts
from runner.kernels.common.sm90.cluster import cluster_rank
from runner.kernels.common.sm90.loading import CHANNELS, box_in, copy, rows_of, source_of, zero_rows
from runner.kernels.common.sm90.pipeline import Pipeline
from runner.kernels.common.sm90.primitives import Operand, Source, at, divide
from runner.kernels.fmha.cute import scheduler
from runner.kernels.fmha.cute.schedule import Sizes, WorkTile, packs_of, tile_at
from runner.kernels.fmha.cute.scheduler import Queue
from runner.kernels.fmha.cute.sequences import Indices
from runner.kernels.fmha.cute.tiling import Variant


def _query_box(tiling: Variant) -> Any:
    return (tiling.pack, tiling.tokens), tiling.depth


def describe(
    q: Operand, k: Operand, v: Operand, indices: Indices, sizes: Sizes, tiling: Variant, dtype: Any
) -> list[Source]:
    """On the host: q as [(head in its group, token), channel, KV head, batch], and k and v, whose tiles lie alike in
    shared memory, as [key, channel, KV head, batch or page]."""
    q_tiles, k_tiles, *_ = layouts(tiling, dtype)
    shape: tuple[Any, ...] = (sizes.group, sizes.q_len), tiling.head_dim, sizes.kv_heads, sizes.batch
    stride: tuple[Any, ...] = (q.head_stride, q.row_stride), 1, q.head_stride * sizes.group, q.batch_stride
    sources = [source_of(q.address, shape, stride, cute.slice_(q_tiles, (None, None, 0)), _query_box(tiling), dtype)]
    rows, outer = (Int32(tiling.page_size), indices.count) if tiling.page_size else (sizes.kv_len, sizes.batch)
    for x, channels in ((k, tiling.head_dim), (v, tiling.value_dim)):
        sources.append(rows_of(x, (rows, channels, sizes.kv_heads, outer), tiling.box_keys, k_tiles.inner, dtype))
    return sources


def _load_queries(
    pipeline: Pipeline, source: Source, item: WorkTile, turn: Int32, sizes: Sizes, tiling: Variant
) -> None:
    barrier, sequence = pipeline.producer_acquire(turn), source.tensor[None, None, item.kv_head, item.batch]
    if tiling.is_packed:
        sequence = cute.domain_offset(((0, item.q_start), 0), sequence)
    for number in range(tiling.units):
        corner = divide(item.unit + number, packs_of(sizes, tiling))[::-1], cluster_rank(tiling)
        target = cute.group_modes(pipeline.tiles[None, None, pipeline.slot(turn) * tiling.units + number], 0, 2)
        copy(source, cute.local_tile(sequence, _query_box(tiling), corner), target, barrier, is_read_once=True)


class Stream:
    """Keys or values on their way to a pipeline, whose slots hold all rows of the first 64 channels, and so on."""

    def __init__(self, buffers: Buffers, source: Source, is_keys: bool, tiling: Variant) -> None:
        self.source, self.is_keys, self.tiling = source, is_keys, tiling
        self.pipeline = buffers.k if is_keys else buffers.v
        self.parts = (tiling.depth if is_keys else tiling.columns) // CHANNELS


def _copy_box(
    stream: Stream,
    item: WorkTile,
    count: Int32,
    barrier: cute.Pointer,
    box: Int32 | int,
    row: Int32,
    batch_or_page: Int32,
) -> None:
    tiling = stream.tiling
    shape, boxes = (tiling.box_keys, CHANNELS), tiling.block_n // tiling.box_keys
    rows = cute.domain_offset((row, 0), stream.source.tensor[None, None, item.kv_head, batch_or_page])
    first = cluster_rank(tiling) + (0 if stream.is_keys or tiling.slices == 1 else item.slice * tiling.cluster_size)
    for part in range(stream.parts):
        place = (stream.pipeline.slot(count) * stream.parts + part) * boxes + box
        target = box_in(stream.pipeline, place, tiling.box_keys)
        tile = cute.local_tile(rows, shape, (0, first * stream.parts + part))
        copy(stream.source, tile, target, barrier, is_read_once=tiling.is_short)


@cute.jit
def _pages(item: WorkTile, step: Int32, indices: Indices, tiling: cutlass.Constexpr) -> Int32:
    """Lane i gets the page of the tile's i-th box. Past the sequence's end, that is one which the cache lacks."""
    page = indices.count
    if cutlass.const_expr(tiling.page_size):
        key = tile_at(item, step, tiling) * tiling.block_n + cute.arch.lane_idx() * tiling.box_keys
        if (key >= 0) & (key < item.kv_len) & (cute.arch.lane_idx() < tiling.block_n // tiling.box_keys):
            place = item.batch * indices.page_table_stride + divide(key, tiling.page_size)[0]
            page = at(indices.page_table, Int32, place, 1)[0]
    return page


@cute.jit
def _copy_tile(
    stream: cutlass.Constexpr, item: WorkTile, count: Int32, key: Int32, pages: Int32, barrier: cute.Pointer
) -> None:
    tiling = stream.tiling
    if cutlass.const_expr(tiling.page_size):
        for box in cutlass.range(tiling.block_n // tiling.box_keys, unroll=1):
            row = divide(key + box * tiling.box_keys, tiling.page_size)[1]
            _copy_box(stream, item, count, barrier, box, row, cute.arch.shuffle_sync(pages, box))
    else:
        row = item.kv_start + key if cutlass.const_expr(tiling.is_ragged) else key
        _copy_box(stream, item, count, barrier, 0, row, item.batch)


@cute.jit
def _load_ragged_values(
    stream: cutlass.Constexpr, landing: Pipeline, landed: Int32, item: WorkTile, count: Int32, key: Int32, pages: Int32
) -> Int32:
    """A tile in which the sequence ends lands on a barrier of this warp's own. `landed` counts those."""
    tiling, values = stream.tiling, stream.pipeline
    needs_zeros = item.kv_len - key < tiling.block_n
    if cutlass.const_expr(tiling.page_size):  # a box that is wholly past the end is not read
        needs_zeros &= divide(item.kv_len, tiling.box_keys)[1] != 0
    if needs_zeros:
        Pipeline.wait_empty(values, count)
        _copy_tile(stream, item, count, key, pages, Pipeline.expect_slot(values, landing.barriers.iterator))
        Pipeline.consumer_wait(landing, landed)
        zero_rows(values, count, cutlass.max(item.kv_len - key, 0), tiling.block_n, stream.parts)
        with cute.arch.elect_one():
            Pipeline.producer_commit(values, count)
    else:
        _copy_tile(stream, item, count, key, pages, Pipeline.producer_acquire(values, count))
    return landed + Int32(needs_zeros)


@cute.jit
def produce_values(
    buffers: Buffers, queue: Queue, v: Source, indices: Indices, sizes: Sizes, tiling: cutlass.Constexpr
) -> None:
    stream, turn, before, landed = Stream(buffers, v, False, tiling), Int32(0), Int32(0), Int32(0)
    tiles = scheduler.wait_for_tiles(queue, turn)
    while tiles > 0:
        pages = _pages(scheduler.read(queue, turn), Int32(0), indices, tiling)
        for step in cutlass.range(tiles, unroll=1):
            item, count = scheduler.read(queue, turn), before + step
            key, next_pages = tile_at(item, step, tiling) * tiling.block_n, _pages(item, step + 1, indices, tiling)
            if cutlass.const_expr(tiling.is_ragged):
                landed = _load_ragged_values(stream, queue.last_values, landed, item, count, key, pages)
            else:
                _copy_tile(stream, item, count, key, pages, Pipeline.producer_acquire(buffers.v, count))
            pages = next_pages
        scheduler.release(queue, turn)
        turn, before = turn + 1, before + tiles
        tiles = scheduler.wait_for_tiles(queue, turn)


def load_first(
    buffers: Buffers, q: Source, k: Source, item: WorkTile, indices: Indices, sizes: Sizes, tiling: Variant
) -> None:
    """A block's first keys and queries. Waiting for the scheduler's queue would delay them by half a microsecond."""
    zero = Int32(0)
    key, pages = tile_at(item, zero, tiling) * tiling.block_n, _pages(item, zero, indices, tiling)
    barrier = buffers.k.expect_slot(buffers.k.full_barrier(zero))
    _copy_tile(Stream(buffers, k, True, tiling), item, zero, key, pages, barrier)
    _load_queries(buffers.q, q, item, zero, sizes, tiling)


@cute.jit
def produce_keys(
    buffers: Buffers, queue: Queue, q: Source, k: Source, indices: Indices, sizes: Sizes, tiling: cutlass.Constexpr
) -> None:
    """This warp also loads the queries, and asks for the next item shortly before it needs it."""
    stream, turn, before = Stream(buffers, k, True, tiling), Int32(0), Int32(0)
    tiles = scheduler.wait_for_tiles(queue, turn)
    while tiles > 0:
        pages = _pages(scheduler.read(queue, turn), Int32(0), indices, tiling)
        for step in cutlass.range(tiles, unroll=1):
            item, count = scheduler.read(queue, turn), before + step
            key, next_pages = tile_at(item, step, tiling) * tiling.block_n, _pages(item, step + 1, indices, tiling)
            if step == cutlass.max(tiles - 2, 0):
                scheduler.request(queue)
            if (count > 0) | tiling.is_packed:  # otherwise `load_first` has done it
                _copy_tile(stream, item, count, key, pages, Pipeline.producer_acquire(buffers.k, count))
                if step == 0:
                    _load_queries(buffers.q, q, item, turn, sizes, tiling)
            pages = next_pages
        scheduler.release(queue, turn)
        turn, before = turn + 1, before + tiles
        tiles = scheduler.wait_for_tiles(queue, turn)

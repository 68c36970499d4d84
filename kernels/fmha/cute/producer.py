"""The two warps that have TMA bring each tile into shared memory. What lies outside a tensor arrives as zeros.

So must the keys and values past the end of a sequence or of its last page: they may hold NaN, which a weight of 0
would not hide. TMA checks only a tensor's own bounds, so a ragged tensor is described with a second axis along its
rows, and from an address that is all its rows too low. Row i of n that start at s is then at (rows − n + i, s + n),
which is out of bounds just where i ≥ n.
"""

from typing import Any

import cutlass
from cutlass import Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync

from runner.kernels.common.sm90.buffers import Buffers, layouts
from runner.kernels.common.sm90.cluster import cluster_rank
from runner.kernels.common.sm90.pipeline import Pipeline
from runner.kernels.common.sm90.primitives import Operand, Source, at, divide
from runner.kernels.fmha.cute import scheduler
from runner.kernels.fmha.cute.schedule import Sizes, WorkTile, tile_at
from runner.kernels.fmha.cute.scheduler import Queue
from runner.kernels.fmha.cute.sequences import Indices
from runner.kernels.fmha.cute.tiling import Variant

CHANNELS = 64  # of one copy of keys or values, which is the width of the swizzle
EVICT_FIRST = 0x12F0000000000000  # L2's policy for what is read only once


def _source(address: Int64, shape: Any, stride: Any, tile: cute.ComposedLayout, box: Any, dtype: Any) -> Source:
    start = cute.make_ptr(dtype, address, cute.AddressSpace.gmem, assumed_align=16)
    tensor = cute.make_tensor(start, cute.make_layout(shape, stride=stride))
    return Source(*cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileG2SOp(), tensor, tile, box))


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
    sources = [_source(q.address, shape, stride, cute.slice_(q_tiles, (None, None, 0)), _query_box(tiling), dtype)]
    box = tiling.box_keys, CHANNELS
    tile = cute.make_composed_layout(k_tiles.inner, 0, cute.make_layout(box, stride=(CHANNELS, 1)))
    rows, outer = (Int32(tiling.page_size), indices.count) if tiling.page_size else (sizes.kv_len, sizes.batch)
    for x, channels in ((k, tiling.head_dim), (v, tiling.value_dim)):
        address, shape = x.address, (rows, channels, sizes.kv_heads, outer)
        stride = x.row_stride, 1, x.head_stride, x.batch_stride
        if tiling.is_ragged:
            address, shape, stride = address - 2 * x.row_stride * rows, (*shape, rows + 1), (*stride, x.row_stride)
        sources.append(_source(address, shape, stride, tile, box, dtype))
    return sources


def _copy(source: Source, tile: cute.Tensor, target: cute.Tensor, barrier: cute.Pointer, is_read_once: int) -> None:
    target, tile = cpasync.tma_partition(source.atom, 0, cute.make_layout(1), target, cute.group_modes(tile, 0, 2))
    policy = {"cache_policy": Int64(EVICT_FIRST)} if is_read_once else {}
    cute.copy(source.atom, tile, target, tma_bar_ptr=barrier, **policy)


def _load_queries(
    pipeline: Pipeline, source: Source, item: WorkTile, turn: Int32, sizes: Sizes, tiling: Variant
) -> None:
    barrier, sequence = pipeline.producer_acquire(turn), source.tensor[None, None, item.kv_head, item.batch]
    if tiling.is_packed:
        sequence = cute.domain_offset(((0, item.q_start), 0), sequence)
    for number in range(tiling.units):
        corner = divide(item.unit + number, sizes.packs)[::-1], cluster_rank(tiling)
        target = cute.group_modes(pipeline.tiles[None, None, pipeline.slot(turn) * tiling.units + number], 0, 2)
        _copy(source, cute.local_tile(sequence, _query_box(tiling), corner), target, barrier, tiling.hint & 1)


class Stream:
    """Keys or values on their way to a pipeline, whose slots hold all rows of the first 64 channels, and so on."""

    def __init__(self, buffers: Buffers, source: Source, is_keys: bool, tiling: Variant) -> None:
        self.pipeline, self.source, self.is_keys, self.tiling = (
            buffers.k if is_keys else buffers.v,
            source,
            is_keys,
            tiling,
        )
        self.parts = (tiling.depth if is_keys else tiling.columns) // CHANNELS


def _copy_box(
    stream: Stream, item: WorkTile, count: Int32, barrier: cute.Pointer, box: Int32 | int, row: Int32, *outer: Int32
) -> None:
    tiling = stream.tiling
    shape, boxes = (tiling.box_keys, CHANNELS), tiling.block_n // tiling.box_keys
    rows = cute.domain_offset((row, 0), stream.source.tensor[(None, None, item.kv_head, *outer)])
    first = cluster_rank(tiling) + (0 if stream.is_keys or tiling.slices == 1 else item.slice * tiling.cluster_size)
    for part in range(stream.parts):
        place, size = (stream.pipeline.slot(count) * stream.parts + part) * boxes + box, cute.size(shape)
        start = stream.pipeline.tiles.iterator + cute.assume(place * size, size & -size)
        target = cute.make_tensor(start, cute.make_layout((shape,), stride=((CHANNELS, 1),)))
        tile = cute.local_tile(rows, shape, (0, first * stream.parts + part))
        _copy(stream.source, tile, target, barrier, tiling.hint & 2)


def _pages(item: WorkTile, step: Int32, indices: Indices, sizes: Sizes, tiling: Variant) -> Int32:
    """Lane i gets the page of the tile's i-th box."""
    if not tiling.page_size:
        return Int32(0)
    box = cutlass.min(cute.arch.lane_idx(), tiling.block_n // tiling.box_keys - 1)
    key = cutlass.max(tile_at(item, step, tiling) * tiling.block_n + box * tiling.box_keys, 0)
    column = divide(cutlass.min(key, sizes.kv_len - 1), tiling.page_size)[0]
    return at(indices.page_table, Int32, item.batch * indices.page_table_stride + column, 1)[0]


@cute.jit
def _load_tile(
    stream: cutlass.Constexpr, item: WorkTile, count: Int32, step: Int32, pages: Int32, sizes: Sizes
) -> None:
    tiling = stream.tiling
    barrier, key = Pipeline.producer_acquire(stream.pipeline, count), tile_at(item, step, tiling) * tiling.block_n
    if cutlass.const_expr(tiling.page_size):
        for box in cutlass.range(tiling.block_n // tiling.box_keys, unroll=1):
            column, row = divide(key + box * tiling.box_keys, tiling.page_size)
            used = cutlass.max(cutlass.min(item.kv_len - column * tiling.page_size, tiling.page_size), 0)
            page = cute.arch.shuffle_sync(pages, box)
            _copy_box(stream, item, count, barrier, box, tiling.page_size - used + row, page, used)
    elif cutlass.const_expr(tiling.is_ragged):
        row = sizes.kv_len - item.kv_len + key
        _copy_box(stream, item, count, barrier, 0, row, item.batch, item.kv_start + item.kv_len)
    else:
        _copy_box(stream, item, count, barrier, 0, key, item.batch)


@cute.jit
def produce(
    buffers: Buffers,
    queue: Queue,
    q: Source,
    source: Source,
    indices: Indices,
    sizes: Sizes,
    is_keys: cutlass.Constexpr,
    tiling: cutlass.Constexpr,
) -> None:
    """The warp that loads the keys also loads the queries, and asks for the next item shortly before it needs it."""
    stream, turn, before = Stream(buffers, source, is_keys, tiling), Int32(0), Int32(0)
    tiles = scheduler.wait_for_tiles(queue, turn)
    while tiles > 0:
        pages = _pages(scheduler.read(queue, turn), Int32(0), indices, sizes, tiling)
        for step in cutlass.range(tiles, unroll=1):
            item = scheduler.read(queue, turn)
            next_pages = _pages(item, step + 1, indices, sizes, tiling)
            if is_keys & (step == cutlass.max(tiles - tiling.lead, 0)):
                scheduler.request(queue)
            _load_tile(stream, item, before + step, step, pages, sizes)
            if is_keys & (step == 0):
                _load_queries(buffers.q, q, item, turn, sizes, tiling)
            pages = next_pages
        scheduler.release(queue, turn)
        turn, before = turn + 1, before + tiles
        tiles = scheduler.wait_for_tiles(queue, turn)

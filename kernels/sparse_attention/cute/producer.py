"""The warps that load: one takes work tiles and gathers queries, and one each has TMA bring keys and values."""

from typing import Any

import cutlass
from cutlass import Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync

from runner.kernels.common.sm90.buffers import Buffers, layouts
from runner.kernels.common.sm90.pipeline import Pipeline
from runner.kernels.common.sm90.primitives import Operand, Source, at, emit
from runner.kernels.common.sm90.tiling import ROWS, Tiling
from runner.kernels.sparse_attention.cute.work import Work, WorkTile, read_work_tile, token_of

BOX = (64, 64)  # slots and channels of one copy


def describe(k: Operand, v: Operand, work: Work, tiling: Tiling, dtype: Any) -> tuple[Source, ...]:
    """On the host. Both are [slot, channel, head, batch], since their tiles lie alike in shared memory."""
    box = cute.make_composed_layout(layouts(tiling, dtype)[1].inner, 0, cute.make_layout(BOX, stride=(BOX[1], 1)))
    sources = []
    for x in (k, v):
        start = cute.make_ptr(dtype, x.address, cute.AddressSpace.gmem, assumed_align=16)
        shape = (work.parts * ROWS, tiling.head_dim, work.heads, work.batch)
        strides = x.row_stride, 1, x.head_stride, x.batch_stride
        tensor = cute.make_tensor(start, cute.make_layout(shape, stride=strides))
        sources.append(Source(*cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileG2SOp(), tensor, box, BOX)))
    return tuple(sources)


def _fill(
    pipeline: Pipeline, count: Int32, source: Source, sequence: cute.Tensor, entries: Any, tiling: Tiling
) -> None:
    """A slot holds both parts' boxes of the first 64 channels, then those of the rest."""
    barrier, size = pipeline.producer_acquire(count), BOX[0] * BOX[1]
    for half in range(tiling.depth // BOX[1]):
        for member in range(2):
            offset = cute.assume(((pipeline.slot(count) * (tiling.depth // BOX[1]) + half) * 2 + member) * size, size)
            target = cute.make_tensor(pipeline.tiles.iterator + offset, cute.make_layout((BOX,), stride=((BOX[1], 1),)))
            tile = cute.group_modes(cute.local_tile(sequence, BOX, (entries[member] & 0xFFFF, half)), 0, 2)
            target, tile = cpasync.tma_partition(source.atom, 0, cute.make_layout(1), target, tile)
            cute.copy(source.atom, tile, target, tma_bar_ptr=barrier)


@cute.jit
def load_tiles(buffers: Buffers, pipeline: Pipeline, source: Source, work: Work, tiling: cutlass.Constexpr) -> None:
    turn, before, is_open = Int32(0), Int32(0), cutlass.Boolean(True)
    while is_open:
        item = read_work_tile(buffers, turn)
        Pipeline.consumer_release(buffers.q, turn)
        batch, head, _ = WorkTile.place(item, work)
        for load in cutlass.range(WorkTile.loads(item), unroll=1):
            entries = WorkTile.entries(item, work, load)
            _fill(pipeline, before + load, source, source.tensor[None, None, head, batch], entries, tiling)
        turn, before, is_open = turn + 1, before + WorkTile.loads(item), item.steps > 0


@cute.jit
def _gather(
    tiles: cute.Tensor, q: Operand, item: WorkTile, work: Work, tiling: cutlass.Constexpr, is_packed: cutlass.Constexpr
) -> None:
    """Two lanes share a row. What is missing becomes zeros."""
    batch, head, part = item.place(work)
    lane, base = cute.arch.lane_idx(), cute.recast_ptr(tiles.iterator, dtype=tiles.element_type)
    for row in cutlass.range(lane >> 1, 2 * ROWS, 16, unroll=1):
        token = token_of(part * ROWS + row, work, is_packed)
        first = batch * q.batch_stride + head * q.head_stride + cutlass.max(token, 0) * q.row_stride
        for step in cutlass.range_constexpr(tiling.depth // 16):
            piece = 2 * step + (lane & 1)
            is_inside = tiling.depth == tiling.head_dim or piece < tiling.head_dim // 8
            source = at(q.address, tiles.element_type, first + Int64(piece * Int32(is_inside) * 8), 8).iterator
            box = (row >> 6) * (tiling.depth // 64) + step // 4
            swizzled = (box * ROWS + (row & 63)) * 64 + ((piece ^ row) & 7) * 8
            _copy(base + swizzled, source, 16 * Int32((token >= 0) & is_inside))
    cute.arch.cp_async_commit_group()
    cute.arch.cp_async_wait_group(0)


def _copy(target: cute.Pointer, source: cute.Pointer, size: Int32) -> None:
    """16 bytes, of which `size` are read."""
    emit("cp.async.cg.shared.global [$0], [$1], 16, $2;", "r,l,r", Int32(target.toint()), source.toint(), size)


@cute.jit
def schedule(buffers: Buffers, q: Operand, work: Work, tiling: cutlass.Constexpr, is_packed: cutlass.Constexpr) -> None:
    turn, is_open, tile_info = Int32(0), cutlass.Boolean(True), buffers.tile_info
    while is_open:
        Pipeline.wait_empty(buffers.q, turn)
        number = Int32(cute.arch.block_idx()[0])
        if (turn > 0) & (cute.arch.lane_idx() == 0):
            taken = cute.arch.atomic_add(at(work.counter, Int32, Int64(0), 1).iterator, Int32(1))
            number = cute.arch.grid_dim()[0] + taken
        number = cute.arch.shuffle_sync(number, 0)
        pair, shared, steps = Int32(0), Int32(0), Int32(0)
        if number < work.pairs:
            pair = Int32(at(work.order, Int64, Int64(number), 1)[0])
            counts = at(work.counts, Int32, Int64(2 * pair), 2).load()
            shared, steps = counts[0], counts[0] + counts[1]
            _gather(buffers.q.tiles, q, WorkTile(pair, shared, steps), work, tiling, is_packed)
        cute.arch.sync_warp()
        with cute.arch.elect_one():
            tile_info[0], tile_info[1], tile_info[2] = pair, shared, steps
            Pipeline.producer_commit(buffers.q, turn)
        turn, is_open = turn + 1, steps > 0

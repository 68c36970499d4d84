"""The warps that load: one draws tickets and gathers queries, and one each has TMA bring keys and values."""

from typing import Any

import cutlass
from cutlass import Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync

from runner.kernels.common.cute_tools import emit
from runner.kernels.fmha.cute.buffers import Buffers, Ring, layouts
from runner.kernels.fmha.cute.producer import Operand, Source
from runner.kernels.fmha.cute.results import at
from runner.kernels.fmha.cute.tiling import ROWS, Tiling
from runner.kernels.sparse_attention.cute.work import Ticket, Work, read_ticket, token_of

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


def _fill(ring: Ring, count: Int32, source: Source, sequence: cute.Tensor, entries: Any, tiling: Tiling) -> None:
    """A slot holds both parts' boxes of the first 64 channels, then those of the rest."""
    barrier, size = ring.claim(count), BOX[0] * BOX[1]
    for half in range(tiling.depth // BOX[1]):
        for member in range(2):
            offset = cute.assume(((ring.slot(count) * (tiling.depth // BOX[1]) + half) * 2 + member) * size, size)
            target = cute.make_tensor(ring.tiles.iterator + offset, cute.make_layout((BOX,), stride=((BOX[1], 1),)))
            tile = cute.group_modes(cute.local_tile(sequence, BOX, (entries[member] & 0xFFFF, half)), 0, 2)
            target, tile = cpasync.tma_partition(source.atom, 0, cute.make_layout(1), target, tile)
            cute.copy(source.atom, tile, target, tma_bar_ptr=barrier)


@cute.jit
def stream(buffers: Buffers, ring: Ring, source: Source, work: Work, tiling: cutlass.Constexpr) -> None:
    turn, before, is_open = Int32(0), Int32(0), cutlass.Boolean(True)
    while is_open:
        ticket = read_ticket(buffers, turn)
        Ring.release(buffers.q, turn)
        batch, head, _ = Ticket.place(ticket, work)
        for load in cutlass.range(Ticket.loads(ticket), unroll=1):
            entries = Ticket.entries(ticket, work, load)
            _fill(ring, before + load, source, source.tensor[None, None, head, batch], entries, tiling)
        turn, before, is_open = turn + 1, before + Ticket.loads(ticket), ticket.steps > 0


@cute.jit
def _gather(
    tiles: cute.Tensor, q: Operand, ticket: Ticket, work: Work, tiling: cutlass.Constexpr, is_packed: cutlass.Constexpr
) -> None:
    """Two lanes share a row. What is missing becomes zeros."""
    batch, head, part = ticket.place(work)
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
def draw(buffers: Buffers, q: Operand, work: Work, tiling: cutlass.Constexpr, is_packed: cutlass.Constexpr) -> None:
    turn, is_open, notice = Int32(0), cutlass.Boolean(True), buffers.notice
    while is_open:
        Ring.await_empty(buffers.q, turn)
        number = Int32(cute.arch.block_idx()[0])
        if (turn > 0) & (cute.arch.lane_idx() == 0):
            drawn = cute.arch.atomic_add(at(work.drawn, Int32, Int64(0), 1).iterator, Int32(1))
            number = cute.arch.grid_dim()[0] + drawn
        number = cute.arch.shuffle_sync(number, 0)
        pair, shared, steps = Int32(0), Int32(0), Int32(0)
        if number < work.pairs:
            pair = Int32(at(work.order, Int64, Int64(number), 1)[0])
            counts = at(work.counts, Int32, Int64(2 * pair), 2).load()
            shared, steps = counts[0], counts[0] + counts[1]
            _gather(buffers.q.tiles, q, Ticket(pair, shared, steps), work, tiling, is_packed)
        cute.arch.sync_warp()
        with cute.arch.elect_one():
            notice[0], notice[1], notice[2] = pair, shared, steps
            Ring.publish(buffers.q, turn)
        turn, is_open = turn + 1, steps > 0

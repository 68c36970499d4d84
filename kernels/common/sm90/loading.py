"""Having TMA bring rows into a pipeline, whose slots hold all rows of the first 64 channels, then of the next 64.

What lies outside a tensor arrives as zeros. What lies past the end of a sequence, but inside the tensor, may be NaN,
which a weight of 0 would not hide. So the warp that loads such rows overwrites them with zeros.
"""

from typing import Any

import cutlass
from cutlass import Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync

from runner.kernels.common.sm90.pipeline import Pipeline
from runner.kernels.common.sm90.primitives import Operand, Source, emit

CHANNELS = 64  # of one copy, which is the width of the swizzle
EVICT_FIRST = 0x12F0000000000000  # L2's policy for what is read only once


def source_of(address: Int64, shape: Any, stride: Any, tile: cute.ComposedLayout, box: Any, dtype: Any) -> Source:
    """On the host."""
    start = cute.make_ptr(dtype, address, cute.AddressSpace.gmem, assumed_align=16)
    tensor = cute.make_tensor(start, cute.make_layout(shape, stride=stride))
    return Source(*cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileG2SOp(), tensor, tile, box))


def rows_of(x: Operand, shape: Any, rows: int, swizzle: cute.Swizzle, dtype: Any) -> Source:
    """On the host: [row, channel, head, batch], to be copied that many rows at a time."""
    tile = cute.make_composed_layout(swizzle, 0, cute.make_layout((rows, CHANNELS), stride=(CHANNELS, 1)))
    return source_of(x.address, shape, (x.row_stride, 1, x.head_stride, x.batch_stride), tile, (rows, CHANNELS), dtype)


def copy(source: Source, tile: cute.Tensor, target: cute.Tensor, barrier: cute.Pointer, is_read_once: bool) -> None:
    target, tile = cpasync.tma_partition(source.atom, 0, cute.make_layout(1), target, cute.group_modes(tile, 0, 2))
    policy = {"cache_policy": Int64(EVICT_FIRST)} if is_read_once else {}
    cute.copy(source.atom, tile, target, tma_bar_ptr=barrier, **policy)


def box_in(pipeline: Pipeline, place: Int32, rows: int) -> cute.Tensor:
    """The target of one copy. `place` counts such boxes from the start of the first slot."""
    size = rows * CHANNELS
    start = pipeline.tiles.iterator + cute.assume(place * size, size & -size)
    return cute.make_tensor(start, cute.make_layout(((rows, CHANNELS),), stride=((CHANNELS, 1),)))


@cute.jit
def zero_rows(
    pipeline: Pipeline, count: Int32, first: Int32, rows: cutlass.Constexpr, parts: cutlass.Constexpr
) -> None:
    """From that row of the slot to its last. The swizzle stays within a row, which is eight pieces of 16 bytes."""
    pieces, zero = 8 * rows, Int32(0)
    offset = Pipeline.slot(pipeline, count) * parts * pieces * 16
    slot = Int32(pipeline.tiles.iterator.toint()) + offset
    for piece in cutlass.range(8 * first + cute.arch.lane_idx(), pieces, 32, unroll=1):
        for part in cutlass.range_constexpr(parts):
            emit("st.shared.v4.b32 [$0], {$1, $1, $1, $1};", "r,r", slot + (part * pieces + piece) * 16, zero)
    cute.arch.fence_view_async_shared()
    cute.arch.sync_warp()

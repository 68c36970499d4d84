"""A block's shared memory in the backward."""

from typing import Any, NamedTuple

from cutlass import Float32, Int32, Int64, cute
from cutlass.utils import LayoutEnum, SmemAllocator, hopper_helpers

from runner.kernels.common.sm90.pipeline import Pipeline
from runner.kernels.common.sm90.tiling import ROWS
from runner.kernels.fmha.cute_backward.passes import HELD, WARPGROUPS, Pass

WARPS = 4 * WARPGROUPS  # that compute
DS_STAGES = 2


class Buffers(NamedTuple):
    """What a pass has no use for is None."""

    held: tuple[Pipeline, Any]  # a pair, of one slot each
    streamed: tuple[Pipeline, Pipeline]
    landing: tuple[Pipeline, Pipeline]  # a barrier for tiles that the loading warp must see before the others do
    statistics: Any  # [word, slot] of the streamed queries. They come and go with the first streamed tile
    ds: Any  # a pipeline of [query, held key], which both warpgroups write and both read
    dq: Any  # a step's share of it, on its way to global memory
    staged: Any  # barriers [0, full or empty, warpgroup], between a warpgroup and the warp that sends its dq


def layout_of(rows: int, channels: int, slots: int, dtype: Any) -> cute.ComposedLayout:
    """[row, channel, slot], swizzled as the tensor cores read it."""
    return hopper_helpers.make_smem_layout_b(LayoutEnum.ROW_MAJOR, (ROWS, rows, channels), dtype, slots)


def transposed(tiles: cute.Tensor) -> cute.Tensor:
    """The same memory as [channel, row, slot]."""
    rows, channels, slots = (cute.size(tiles, mode=[axis]) for axis in range(3))
    layout = hopper_helpers.make_smem_layout_b(LayoutEnum.COL_MAJOR, (ROWS, channels, rows), tiles.element_type, slots)
    return cute.make_tensor(tiles.iterator, layout.outer)


def allocate(tiling: Pass, dtype: Any) -> Buffers:
    """The tiles come first, so that their alignment wastes nothing."""
    memory, (first, second), block = SmemAllocator(), tiling.widths, tiling.block

    def swizzled(rows: int, channels: int, slots: int) -> cute.Tensor:
        layout = layout_of(rows, channels, slots, dtype)
        return memory.allocate_tensor(dtype, layout.outer, 1024, layout.inner)

    def plain(*shape: int) -> cute.Tensor:
        return memory.allocate_tensor(Float32, cute.make_layout(shape), 128)

    def pipeline(tiles: cute.Tensor | None, slots: int) -> Any:
        return (
            None if tiles is None else Pipeline(tiles, memory.allocate_tensor(Int64, cute.make_layout((slots, 2)), 8))
        )

    held = swizzled(HELD, first, 1), swizzled(HELD, second, 1) if tiling.needs_ds else None
    streamed = swizzled(block, first, tiling.stages[0]), swizzled(block, second, tiling.stages[1])
    ds = swizzled(block, HELD, DS_STAGES) if tiling.adds_dq else None
    dq = plain(block * first) if tiling.adds_dq and tiling.dq_path == "shared" else None
    statistics = plain(tiling.statistics_words * block, tiling.stages[0]) if tiling.holds_keys else None
    return Buffers(
        (pipeline(held[0], 1), pipeline(held[1], 1)),
        (pipeline(streamed[0], tiling.stages[0]), pipeline(streamed[1], tiling.stages[1])),
        (pipeline(streamed[0], 1), pipeline(streamed[1], 1)),
        statistics,
        pipeline(ds, DS_STAGES),
        dq,
        memory.allocate_tensor(Int64, cute.make_layout((1, 2, WARPGROUPS)), 8) if tiling.adds_dq else None,
    )


def staging(buffers: Buffers, warpgroup: Int32 | int) -> Pipeline:
    """Full once the warpgroup has written a step's dS, and its share of the dq of the step before."""
    return Pipeline(buffers.ds.tiles, buffers.staged[None, None, warpgroup])


def initialise(buffers: Buffers) -> None:
    """For one thread."""
    users = [(x, 1, WARPS) for x in (*buffers.held, *buffers.streamed, *buffers.landing) if x is not None]
    if buffers.ds is not None:
        users += [(buffers.ds, WARPGROUPS, 1), *((staging(buffers, number), 4, 1) for number in range(WARPGROUPS))]
    for pipeline, writers, readers in users:
        slots = pipeline.barriers.shape[0]
        for index in range(2 * slots):
            cute.arch.mbarrier_init(pipeline.barriers.iterator + index, writers if index < slots else readers)
    cute.arch.mbarrier_init_fence()

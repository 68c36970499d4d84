"""A block's shared memory: the tiles, and the barriers that pass them between the loading warp and the others."""

from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, cute
from cutlass.utils import LayoutEnum, SmemAllocator, hopper_helpers

from runner.kernels.common.sm90.pipeline import Pipeline
from runner.kernels.common.sm90.tiling import ROWS, Tiling


class Buffers(NamedTuple):
    q: Pipeline
    k: Pipeline
    v: Pipeline
    p: cute.Tensor | None  # [rows, keys, warpgroup]
    scores: (
        Pipeline | None
    )  # from a cluster's other block. Tiles are [a thread's scores, lane, warp], barriers [.., warp]
    tile_info: cute.Tensor = None  # words that come with the queries, if any do

    def own_scores(self) -> Pipeline:
        assert self.scores
        warp = (cute.arch.thread_idx()[0] >> 5) - 4
        return Pipeline(*(x[None, None, warp] for x in self.scores))


def layouts(tiling: Tiling, dtype: Any) -> list[cute.ComposedLayout]:
    """Of q, k, v and p, swizzled as the tensor cores read them. v's tiles are [columns, keys]."""
    rows, columns, slots = LayoutEnum.ROW_MAJOR, LayoutEnum.COL_MAJOR, tiling.stages
    qk, pv = (ROWS, tiling.block_n, tiling.depth), (ROWS, tiling.columns, tiling.block_n)
    return [
        hopper_helpers.make_smem_layout_a(rows, qk, dtype, tiling.warpgroups * tiling.q_stages),
        hopper_helpers.make_smem_layout_b(rows, qk, dtype, slots),
        hopper_helpers.make_smem_layout_b(columns, pv, dtype, slots),
        hopper_helpers.make_smem_layout_a(rows, pv, dtype, tiling.warpgroups),
    ]


def allocate(tiling: Tiling, dtype: Any, words: int = 0, memory: SmemAllocator | None = None) -> Buffers:
    memory = memory or SmemAllocator()
    tile_info = memory.allocate_tensor(Int32, cute.make_layout(words), 16) if words else None
    barriers = [
        memory.allocate_tensor(cutlass.Int64, cute.make_layout((slots, 2)), 8)
        for slots in (tiling.q_stages, tiling.stages, tiling.stages)
    ]
    warps = 4 * tiling.warpgroups
    if tiling.cluster_size > 1:
        barriers.append(memory.allocate_tensor(cutlass.Int64, cute.make_layout((1, 2, warps)), 8))
    wanted = layouts(tiling, dtype)[: 3 + (tiling.p_path == "shared")]
    q, k, v, p, *_ = *(memory.allocate_tensor(dtype, x.outer, 1024, x.inner) for x in wanted), None
    scores = None
    if tiling.cluster_size > 1:
        quads = cute.make_ordered_layout(((4, tiling.block_n // 8), 32, warps), order=((0, 2), 1, 3))
        scores = Pipeline(memory.allocate_tensor(cutlass.Float32, quads, 16), barriers[3])
    return Buffers(Pipeline(q, barriers[0]), Pipeline(k, barriers[1]), Pipeline(v, barriers[2]), p, scores, tile_info)


def initialise(buffers: Buffers, tiling: Tiling, extra_q_readers: int = 0) -> None:
    """For one thread. `extra_q_readers` are more warps that release the queries."""
    for pipeline in (buffers.q, buffers.k, buffers.v):
        slots = pipeline.barriers.shape[0]
        readers = 4 * tiling.warpgroups + extra_q_readers * (pipeline is buffers.q)
        for index in range(2 * slots):
            cute.arch.mbarrier_init(pipeline.barriers.iterator + index, 1 if index < slots else readers)
    if buffers.scores:
        for index in range(cute.size(buffers.scores.barriers)):
            cute.arch.mbarrier_init(buffers.scores.barriers.iterator + index, 1)
    cute.arch.mbarrier_init_fence()

"""A block's shared memory: the tiles, and the barriers that pass them between the loading warp and the others."""

from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, cute
from cutlass.utils import LayoutEnum, SmemAllocator, hopper_helpers

from runner.kernels.fmha.cute.schedule import divide
from runner.kernels.fmha.cute.tiling import ROWS, Tiling


class Ring(NamedTuple):
    """Slots that are filled and emptied in turn. `count` is the number of tiles that have gone through before."""

    tiles: cute.Tensor  # [rows, columns, slot · parts + part]
    barriers: cute.Tensor  # [slot, full or empty]

    def slot(self, count: Int32) -> Int32:
        return divide(count, self.barriers.shape[0])[1]

    def _barrier(self, count: Int32, which: int) -> cute.Pointer:
        return self.barriers[self.slot(count), None].iterator + which * self.barriers.shape[0]

    def _lap(self, count: Int32) -> Int32:
        return divide(count, self.barriers.shape[0])[0] & 1

    def claim(self, count: Int32) -> cute.Pointer:
        """Wait until the slot is empty. Gives the barrier for the copies that fill it."""
        cute.arch.mbarrier_wait(self._barrier(count, 1), self._lap(count) ^ 1)
        size = cute.size_in_bytes(self.tiles.element_type, self.tiles.layout) // self.barriers.shape[0]
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(self._barrier(count, 0), size)
        return self._barrier(count, 0)

    def wait(self, count: Int32) -> None:
        cute.arch.mbarrier_wait(self._barrier(count, 0), self._lap(count))

    def release(self, count: Int32) -> None:
        """Each computing warp calls it."""
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive(self._barrier(count, 1))


class Buffers(NamedTuple):
    q: Ring
    k: Ring
    v: Ring
    p: cute.Tensor | None  # [rows, keys, warpgroup]
    scores: cute.Tensor | None  # [a thread's scores, thread, warpgroup, parity of the tile]


def layouts(tiling: Tiling, dtype: Any) -> list[cute.ComposedLayout]:
    """Of q, k, v and p, swizzled as the tensor cores read them. v's tiles are [columns, keys]."""
    rows, columns, slots = LayoutEnum.ROW_MAJOR, LayoutEnum.COL_MAJOR, tiling.stages * tiling.halves
    qk, pv = (ROWS, tiling.block_n, tiling.depth), (ROWS, tiling.columns, tiling.block_n)
    return [
        hopper_helpers.make_smem_layout_a(rows, qk, dtype, tiling.warpgroups),
        hopper_helpers.make_smem_layout_b(rows, qk, dtype, slots),
        hopper_helpers.make_smem_layout_b(columns, pv, dtype, slots),
        hopper_helpers.make_smem_layout_a(rows, pv, dtype, tiling.warpgroups),
    ]


def allocate(tiling: Tiling, dtype: Any) -> Buffers:
    memory = SmemAllocator()
    barriers = [
        memory.allocate_tensor(cutlass.Int64, cute.make_layout((slots, 2)), 8) for slots in (1, *[tiling.stages] * 2)
    ]
    wanted = layouts(tiling, dtype)[: 3 + (tiling.p_path == "shared")]
    q, k, v, p, *_ = *(memory.allocate_tensor(dtype, x.outer, 1024, x.inner) for x in wanted), None
    scores = None
    if tiling.halves > 1:
        count = tiling.block_n // 2
        quads = cute.make_ordered_layout(((4, count // 4), 128, 2, 2), order=((0, 2), 1, 3, 4))
        scores = memory.allocate_tensor(cutlass.Float32, quads, 16)
    return Buffers(Ring(q, barriers[0]), Ring(k, barriers[1]), Ring(v, barriers[2]), p, scores)


def initialise(buffers: Buffers, tiling: Tiling) -> None:
    """For one thread."""
    for ring in (buffers.q, buffers.k, buffers.v):
        slots = ring.barriers.shape[0]
        for index in range(2 * slots):
            cute.arch.mbarrier_init(ring.barriers.iterator + index, 1 if index < slots else 4 * tiling.warpgroups)
    cute.arch.mbarrier_init_fence()

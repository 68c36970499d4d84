"""A block's shared memory: the tiles, and the barriers that pass them between the loading warp and the others."""

from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, cute
from cutlass.utils import LayoutEnum, SmemAllocator, hopper_helpers

from runner.kernels.common.cute_tools import emit
from runner.kernels.fmha.cute.schedule import divide
from runner.kernels.fmha.cute.tiling import ROWS, Tiling


def _wait(barrier: cute.Pointer, parity: Int32) -> None:
    """The DSL's own adds a time limit, and with it three instructions."""
    code = "{\n.reg .pred p;\nAGAIN:\nmbarrier.try_wait.parity.shared.b64 p, [$0], $1;\n@!p bra AGAIN;\n}"
    emit(code, "r,r", Int32(barrier.toint()), Int32(parity))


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

    def await_empty(self, count: Int32) -> None:
        _wait(self._barrier(count, 1), self._lap(count) ^ 1)

    def publish(self, count: Int32) -> None:
        """For one thread, where the slot was not filled by TMA."""
        cute.arch.mbarrier_arrive(self._barrier(count, 0))

    def claim(self, count: Int32) -> cute.Pointer:
        """Wait until the slot is empty. Gives the barrier for the copies that fill it."""
        self.await_empty(count)
        size = cute.size_in_bytes(self.tiles.element_type, self.tiles.layout) // self.barriers.shape[0]
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(self._barrier(count, 0), size)
        return self._barrier(count, 0)

    def wait(self, count: Int32) -> None:
        _wait(self._barrier(count, 0), self._lap(count))

    def release(self, count: Int32) -> None:
        """Each computing warp calls it."""
        self.release_as(count, 1)

    def release_as(self, count: Int32, warps: Int32 | int) -> None:
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive(self._barrier(count, 1), arrive_count=warps)


class Buffers(NamedTuple):
    q: Ring
    k: Ring
    v: Ring
    p: cute.Tensor | None  # [rows, keys, warpgroup]
    scores: Ring | None  # from a cluster's other block. Tiles are [a thread's scores, lane, warp], barriers [.., warp]
    notice: cute.Tensor = None  # words that come with the queries, if any do

    def own_scores(self) -> Ring:
        assert self.scores
        warp = (cute.arch.thread_idx()[0] >> 5) - 4
        return Ring(*(x[None, None, warp] for x in self.scores))


def layouts(tiling: Tiling, dtype: Any) -> list[cute.ComposedLayout]:
    """Of q, k, v and p, swizzled as the tensor cores read them. v's tiles are [columns, keys]."""
    rows, columns, slots = LayoutEnum.ROW_MAJOR, LayoutEnum.COL_MAJOR, tiling.stages
    qk, pv = (ROWS, tiling.block_n, tiling.depth), (ROWS, tiling.columns, tiling.block_n)
    return [
        hopper_helpers.make_smem_layout_a(rows, qk, dtype, tiling.warpgroups),
        hopper_helpers.make_smem_layout_b(rows, qk, dtype, slots),
        hopper_helpers.make_smem_layout_b(columns, pv, dtype, slots),
        hopper_helpers.make_smem_layout_a(rows, pv, dtype, tiling.warpgroups),
    ]


def allocate(tiling: Tiling, dtype: Any, words: int = 0) -> Buffers:
    memory = SmemAllocator()
    notice = memory.allocate_tensor(Int32, cute.make_layout(words), 16) if words else None
    barriers = [
        memory.allocate_tensor(cutlass.Int64, cute.make_layout((slots, 2)), 8) for slots in (1, *[tiling.stages] * 2)
    ]
    warps = 4 * tiling.warpgroups
    if tiling.halves > 1:
        barriers.append(memory.allocate_tensor(cutlass.Int64, cute.make_layout((1, 2, warps)), 8))
    wanted = layouts(tiling, dtype)[: 3 + (tiling.p_path == "shared")]
    q, k, v, p, *_ = *(memory.allocate_tensor(dtype, x.outer, 1024, x.inner) for x in wanted), None
    scores = None
    if tiling.halves > 1:
        quads = cute.make_ordered_layout(((4, tiling.block_n // 8), 32, warps), order=((0, 2), 1, 3))
        scores = Ring(memory.allocate_tensor(cutlass.Float32, quads, 16), barriers[3])
    return Buffers(Ring(q, barriers[0]), Ring(k, barriers[1]), Ring(v, barriers[2]), p, scores, notice)


def initialise(buffers: Buffers, tiling: Tiling, onlookers: int = 0) -> None:
    """For one thread. `onlookers` are more warps that release the queries."""
    for ring in (buffers.q, buffers.k, buffers.v):
        slots = ring.barriers.shape[0]
        readers = 4 * tiling.warpgroups + onlookers * (ring is buffers.q)
        for index in range(2 * slots):
            cute.arch.mbarrier_init(ring.barriers.iterator + index, 1 if index < slots else readers)
    if buffers.scores:
        for index in range(cute.size(buffers.scores.barriers)):
            cute.arch.mbarrier_init(buffers.scores.barriers.iterator + index, 1)
    cute.arch.mbarrier_init_fence()

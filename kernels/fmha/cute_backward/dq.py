"""A step's share of dq, where a block holds keys: Kᵀ·dS over all 128 of them, added to a sum in global memory.

Computing the transpose lets a tile have any multiple of 16 queries, since only a multiply's rows must be 64.
"""

from typing import Any

from cutlass import Float32, Int32, Int64, cute

from runner.kernels.common.sm90.multiply import issue, product_of
from runner.kernels.common.sm90.primitives import emit
from runner.kernels.common.sm90.tiling import ROWS
from runner.kernels.fmha.cute_backward.buffers import Buffers, transposed
from runner.kernels.fmha.cute_backward.passes import HELD, Pass
from runner.kernels.fmha.cute_backward.scratch import STRIP, dq_at
from runner.kernels.fmha.cute_backward.work import Item, Place, Sizes, head_in_batch

STORE_TRANSPOSED = "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16"
BULK_ADD = "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32"


def _emit_quads(code: str, kinds: str, address: Int32 | Int64, stride: int, fragment: cute.Tensor) -> None:
    """That instruction for each four registers, at addresses `stride` bytes apart."""
    for quad in range(cute.size(fragment) // 4):
        registers = (fragment[4 * quad + index] for index in range(4))
        emit(f"{code} [$0+{stride * quad}], {{$1, $2, $3, $4}};", kinds, address, *registers)


class DqSum:
    def __init__(self, buffers: Buffers, address: Int64, item: Item, sizes: Sizes, tiling: Pass, dtype: Any) -> None:
        self.buffers, self.address, self.item, self.sizes, self.tiling = buffers, address, item, sizes, tiling
        self.warp = cute.arch.make_warp_uniform(cute.arch.warp_idx()) - 4
        self.slabs, self.queries = tiling.dq_share
        by_slabs = self.queries == tiling.block
        self.first_slab: Int32 = (self.warp >> 2) * self.slabs if by_slabs else 0
        self.part: Int32 = 0 if by_slabs else self.warp >> 2
        self.product = product_of(dtype, self.queries, transposed="a")
        whole = self.product.get_slice(0)
        keys = cute.flat_divide(transposed(buffers.held[0].tiles), (ROWS, HELD))
        self.k = whole.make_fragment_A(whole.partition_A(keys))
        self.ds = whole.make_fragment_B(whole.partition_B(cute.flat_divide(buffers.ds.tiles, (self.queries, HELD))))

    def publish(self, step: Int32, pairs: cute.Tensor) -> None:
        """This warp's 16 keys of dS, for both warpgroups. Each lane addresses 8 keys of one query."""
        pipeline, lane = self.buffers.ds, cute.arch.lane_idx()
        query, piece = lane // 16 * 8 + lane % 8, 2 * (self.warp & 3) + lane // 8 % 2
        row = (2 * pipeline.slot(step) + (self.warp >> 2)) * self.tiling.block + query
        address = Int32(pipeline.tiles.iterator.toint()) + 128 * row + 16 * (piece ^ lane % 8)
        pipeline.wait_empty(step)
        _emit_quads(STORE_TRANSPOSED, "r,r,r,r,r", address, 16 * 128, pairs)
        cute.arch.fence_view_async_shared()
        cute.arch.sync_warp()
        with cute.arch.elect_one():
            pipeline.producer_commit(step)

    def issue(self, step: Int32) -> list[cute.Tensor]:
        """One group for each slab."""
        self.buffers.ds.consumer_wait(step)
        ds, shares = self.ds[None, None, None, self.part, 0, self.buffers.ds.slot(step)], []
        for slab in range(self.slabs):
            shares.append(cute.make_rmem_tensor(self.product.partition_shape_C((ROWS, self.queries)), Float32))
            issue(self.product, shares[-1], self.k[None, None, None, self.first_slab + slab, 0, 0], ds, False)
        return shares

    def _target(self, slab: int, place: Place) -> Int64:
        head, strip = (
            head_in_batch(self.item.batch, place.head, self.sizes),
            4 * (self.first_slab + slab) + (self.warp & 3),
        )
        row = self.item.padded_start + place.row + self.part * self.queries
        return self.address + 4 * dq_at(head, strip, row, self.sizes, self.tiling)

    def add(self, step: Int32, place: Place, shares: list[cute.Tensor]) -> None:
        """Once their multiplies have ended. Each warp sends its own, so none waits for another."""
        self.buffers.ds.consumer_release(step)
        lane, size = cute.arch.lane_idx(), 4 * STRIP * self.queries
        if self.buffers.dq is None:
            for slab, share in enumerate(shares):
                _emit_quads("red.global.add.v4.f32", "l,f,f,f,f", self._target(slab, place) + 16 * lane, 512, share)
            return
        own = Int32(self.buffers.dq.iterator.toint()) + self.warp * self.slabs * size
        self.wait_until_sent()
        for slab, share in enumerate(shares):
            _emit_quads("st.shared.v4.f32", "r,f,f,f,f", own + slab * size + 16 * lane, 512, share)
        cute.arch.fence_view_async_shared()
        cute.arch.sync_warp()
        targets = [self._target(slab, place) for slab in range(self.slabs)]
        with cute.arch.elect_one():
            for slab, target in enumerate(targets):
                emit(f"{BULK_ADD} [$0], [$1], {size};", "l,r", target, own + slab * size)
        cute.arch.cp_async_bulk_commit_group()

    def wait_until_sent(self) -> None:
        if self.buffers.dq is not None:
            cute.arch.cp_async_bulk_wait_group(0, read=True)
            cute.arch.sync_warp()

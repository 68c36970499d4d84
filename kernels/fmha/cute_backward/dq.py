"""A step's share of dq, where a block holds keys: Kᵀ·dS over all 128 of them, added to a sum in global memory.

Computing the transpose lets a tile have any multiple of 16 queries, since only a multiply's rows must be 64.

A warpgroup only writes dS and its share to shared memory. A spare warp then makes the fence that the tensor cores and
the copy engine need, and sends the share. In the warpgroup, each fence would wait for the multiplies before it.
"""

from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, cute
from cutlass._mlir.dialects import llvm

from runner.kernels.common.sm90.multiply import issue, product_of
from runner.kernels.common.sm90.pipeline import Pipeline
from runner.kernels.common.sm90.primitives import emit
from runner.kernels.common.sm90.tiling import ROWS
from runner.kernels.fmha.cute_backward.buffers import Buffers, staging, transposed
from runner.kernels.fmha.cute_backward.passes import HELD, Pass
from runner.kernels.fmha.cute_backward.scratch import STRIP, Scratch, dq_at, turn_at
from runner.kernels.fmha.cute_backward.work import Item, Place, Sizes, first_place, head_in_batch, next_place

STORE_TRANSPOSED = "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16"
BULK_ADD = "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32"


def _emit_quads(code: str, kinds: str, address: Int32 | Int64, stride: int, fragment: cute.Tensor) -> None:
    """That instruction for each four registers, at addresses `stride` bytes apart."""
    for quad in range(cute.size(fragment) // 4):
        registers = (fragment[4 * quad + index] for index in range(4))
        emit(f"{code} [$0+{stride * quad}], {{$1, $2, $3, $4}};", kinds, address, *registers)


def _first_slab_and_part(number: Int32, tiling: Pass) -> tuple[Int32, Int32]:
    """The warpgroups share a step's dq by its slabs of channels or, if those are odd, by its queries."""
    slabs, queries = tiling.dq_share
    return (number * slabs, 0) if queries == tiling.block else (0, number)


def _target(address: Int64, number: Int32, strip: Int32, place: Place, item: Item, sizes: Sizes, tiling: Pass) -> Int64:
    """Of one of that warpgroup's strips."""
    slab, part = _first_slab_and_part(number, tiling)
    row = item.padded_start + place.row + part * tiling.dq_share[1]
    return address + 4 * dq_at(head_in_batch(item.batch, place.head, sizes), 4 * slab + strip, row, sizes, tiling)


def _staged_at(buffers: Buffers, number: Int32, strip: Int32, tiling: Pass) -> Int32:
    slabs, queries = tiling.dq_share
    return Int32(buffers.dq.iterator.toint()) + (4 * slabs * number + strip) * 4 * STRIP * queries


class DqSum:
    def __init__(self, buffers: Buffers, address: Int64, item: Item, sizes: Sizes, tiling: Pass, dtype: Any) -> None:
        self.buffers, self.address, self.item, self.sizes, self.tiling = buffers, address, item, sizes, tiling
        self.warp = cute.arch.make_warp_uniform(cute.arch.warp_idx()) - 4
        self.slabs, self.queries = tiling.dq_share
        self.number = self.warp >> 2
        self.first_slab, self.part = _first_slab_and_part(self.number, tiling)
        self.product = product_of(dtype, self.queries, transposed="a")
        whole = self.product.get_slice(0)
        keys = cute.flat_divide(transposed(buffers.held[0].tiles), (ROWS, HELD))
        self.k = whole.make_fragment_A(whole.partition_A(keys))
        self.ds = whole.make_fragment_B(whole.partition_B(cute.flat_divide(buffers.ds.tiles, (self.queries, HELD))))

    def wait_for_both(self, step: Int32) -> None:
        """Until both warpgroups have ended the step before, and so have also read the dS that this one replaces."""
        self.buffers.ds.consumer_wait(step - 1)

    def publish(self, step: Int32, pairs: cute.Tensor, has_before: bool) -> None:
        """This warp's 16 keys of dS, for both warpgroups. Each lane addresses 8 keys of one query."""
        pipeline, lane = self.buffers.ds, cute.arch.lane_idx()
        query, piece = lane // 16 * 8 + lane % 8, 2 * (self.warp & 3) + lane // 8 % 2
        row = (2 * pipeline.slot(step) + (self.warp >> 2)) * self.tiling.block + query
        address = Int32(pipeline.tiles.iterator.toint()) + 128 * row + 16 * (piece ^ lane % 8)
        if has_before:
            self.wait_for_both(step)
        _emit_quads(STORE_TRANSPOSED, "r,r,r,r,r", address, 16 * 128, pairs)

    def issue(self, step: Int32) -> list[cute.Tensor]:
        """One group for each slab."""
        ds, shares = self.ds[None, None, None, self.part, 0, self.buffers.ds.slot(step)], []
        for slab in range(self.slabs):
            shares.append(cute.make_rmem_tensor(self.product.partition_shape_C((ROWS, self.queries)), Float32))
            issue(self.product, shares[-1], self.k[None, None, None, self.first_slab + slab, 0, 0], ds, False)
        return shares

    def add(self, step: Int32, place: Place, shares: list[cute.Tensor]) -> None:
        """Those of the step before, once their multiplies have ended."""
        lane, strips = cute.arch.lane_idx(), [4 * slab + (self.warp & 3) for slab in range(self.slabs)]
        if self.buffers.dq is not None:
            staging(self.buffers, self.number).wait_empty(step)
        for strip, share in zip(strips, shares, strict=True):
            if self.buffers.dq is None:
                target = _target(self.address, self.number, strip, place, self.item, self.sizes, self.tiling)
                _emit_quads("red.global.add.v4.f32", "l,f,f,f,f", target + 16 * lane, 512, share)
            else:
                own = _staged_at(self.buffers, self.number, strip, self.tiling)
                _emit_quads("st.shared.v4.f32", "r,f,f,f,f", own + 16 * lane, 512, share)

    def hand_over(self) -> None:
        cute.arch.sync_warp()
        with cute.arch.elect_one():
            staging(self.buffers, self.number).producer_commit(Int32(0))


def _take_over(buffers: Buffers, number: Int32, step: Int32) -> None:
    staging(buffers, number).consumer_wait(step)
    cute.arch.fence_view_async_shared()
    with cute.arch.elect_one():
        buffers.ds.producer_commit(step)


def _send_share(
    buffers: Buffers, number: Int32, address: Int64, place: Place, item: Item, sizes: Sizes, tiling: Pass
) -> None:
    slabs, queries = tiling.dq_share
    target = _target(address, number, Int32(0), place, item, sizes, tiling)
    with cute.arch.elect_one():
        for strip in range(4 * slabs):
            source = _staged_at(buffers, number, strip, tiling)
            emit(f"{BULK_ADD} [$0], [$1], {4 * STRIP * queries};", "l,r", target, source)
            target += Int64(sizes.padded_len) * (4 * STRIP)
    cute.arch.cp_async_bulk_commit_group()


def _turn_of(scratch: Scratch, number: Int32, place: Place, item: Item, sizes: Sizes) -> Int64:
    head, row = head_in_batch(item.batch, place.head, sizes), item.padded_start + cutlass.max(place.row, 0)
    return turn_at(scratch, head, row, number, sizes)


def _read_turn(address: Int64) -> Int32:
    code = "ld.relaxed.gpu.global.b32 $0, [$1];"
    return Int32(llvm.inline_asm(Int32.mlir_type, [address.ir_value()], code, "=r,l,~{memory}", has_side_effects=True))


@cute.jit
def send(
    buffers: Buffers, number: Int32, scratch: Scratch, item: Item, sizes: Sizes, tiling: cutlass.Constexpr
) -> None:
    """The spare warp of that warpgroup.

    In an ordered pass, a block waits for the one that has the keys before its own, which has a lower index and so has
    started. Turns need no fence: a turn is passed on once the additions have been made, and L2 makes them all.
    """
    row, head = first_place(item)
    staged, own_turn, turn = staging(buffers, number), item.held_row // HELD, Int32(0)
    _take_over(buffers, number, Int32(0))
    Pipeline.consumer_release(staged, Int32(0))
    for step in cutlass.range(1, item.steps + 1, unroll=1):
        place = Place(row, head)
        row, head = next_place(place, item, tiling)
        if cutlass.const_expr(tiling.is_ordered):
            while (turn < own_turn) & (place.row < item.followed):
                turn = _read_turn(_turn_of(scratch, number, place, item, sizes))
        _take_over(buffers, number, step)
        if cutlass.const_expr(buffers.dq is not None):
            _send_share(buffers, number, scratch.dq, place, item, sizes, tiling)
            if cutlass.const_expr(tiling.is_ordered):  # early, since it takes as long as the additions
                turn = _read_turn(_turn_of(scratch, number, Place(row, head), item, sizes))
            cute.arch.cp_async_bulk_wait_group(0, read=True)
            cute.arch.sync_warp()
            Pipeline.consumer_release(staged, step)
        if cutlass.const_expr(tiling.is_ordered):
            cute.arch.cp_async_bulk_wait_group(0)
            address = _turn_of(scratch, number, place, item, sizes)
            with cute.arch.elect_one():
                emit("red.relaxed.gpu.global.max.s32 [$0], $1;", "l,r", address, own_turn + 1)

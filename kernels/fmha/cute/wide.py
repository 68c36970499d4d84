"""The warpgroups that compute, where the two blocks of a cluster each have half of the channels.

Each warp sends its share of the scores to its twin in the other block, and both add them up. That takes as long as a
softmax, so one tile's scores travel during the softmax of the tile before. There are no turns.
"""

import math

import cutlass
from cutlass import Float32, Int32, cute
from cutlass._mlir.dialects import llvm
from cutlass.cute.nvgpu import warpgroup

from runner.kernels.common.cute_tools import emit
from runner.kernels.fmha.cute import softmax
from runner.kernels.fmha.cute.buffers import Buffers, Ring
from runner.kernels.fmha.cute.results import Results
from runner.kernels.fmha.cute.schedule import Item, Sizes, item_at, turns
from runner.kernels.fmha.cute.worker import Worker, weigh_exactly, weigh_quickly

STORE = "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"


def _in_other_block(pointer: cute.Pointer) -> Int32:
    operands = [Int32(pointer.toint()).ir_value(), (1 - cute.arch.block_idx_in_cluster()).ir_value()]
    return Int32(llvm.inline_asm(Int32.mlir_type, operands, "mapa.shared::cluster.u32 $0, $1, $2;", "=r,r,r"))


def _send(ring: Ring, count: Int32, scores: cute.Tensor) -> None:
    """Both blocks do the same at each step, so a claim here expects what the other sends."""
    barrier = _in_other_block(ring.claim(count))
    target = _in_other_block(ring.tiles[None, cute.arch.lane_idx()].iterator)
    for quad in range(cute.size(scores) // 4):
        code = f"{STORE} [$0+{512 * quad}], {{$2, $3, $4, $5}}, [$1];"
        emit(code, "r,r,f,f,f,f", target, barrier, *(scores[4 * quad + index] for index in range(4)))


def _receive(worker: Worker, count: Int32, share: cute.Tensor) -> cute.Tensor:
    ring, scores = worker.buffers.own_scores(), worker.new_scores()
    ring.wait(count)
    cute.autovec_copy(ring.tiles[None, cute.arch.lane_idx()], cute.make_tensor(scores.iterator, cute.size(scores)))
    scores.store(scores.load() + share.load())
    cute.arch.sync_warp()
    with cute.arch.elect_one():
        emit("mbarrier.arrive.shared::cluster.b64 _, [$0];", "r", _in_other_block(ring.barriers.iterator + 1))
    return scores


def _multiply(worker: Worker, count: Int32, share: cute.Tensor) -> None:
    worker.buffers.k.wait(count)
    worker.start_scores(count, share)
    warpgroup.wait_group(0)
    worker.buffers.k.release(count)
    _send(worker.buffers.own_scores(), count, share)


@cute.jit
def _step(
    worker: Worker, item: Item, sizes: Sizes, before: Int32, step: Int32, share: cute.Tensor, is_last: cutlass.Constexpr
) -> None:
    count = before + step
    scores = _receive(worker, count, share)
    warpgroup.wait_group(0)
    if step > 0:
        Ring.release(worker.buffers.v, count - 1)
    if cutlass.const_expr(not is_last):
        _multiply(worker, count + 1, share)
    if step < item.masked_tiles:
        softmax.hide(scores, Worker.seen(worker, item, sizes, step))
    (weigh_exactly if cutlass.const_expr(worker.tiling.exact_top) else weigh_quickly)(worker, scores)
    worker.hand_over()
    worker.start_values(count)


def _begin(worker: Worker, before: Int32, turn: Int32, share: cute.Tensor) -> None:
    worker.buffers.q.wait(turn)
    _multiply(worker, before, share)
    for tensor, value in ((worker.acc, 0.0), (worker.running.top, -math.inf), (worker.running.total, 0.0)):
        tensor.fill(value)


@cute.jit
def consume(buffers: Buffers, results: Results, sizes: Sizes, scale: Float32, tiling: cutlass.Constexpr) -> None:
    worker, before = Worker(buffers, scale, tiling), Int32(0)
    for turn in cutlass.range(turns(sizes, tiling.halves), unroll=1):
        item, share = item_at(turn, sizes, tiling), Worker.new_scores(worker)
        _begin(worker, before, turn, share)
        for step in cutlass.range(item.tiles - 1, unroll=1):
            _step(worker, item, sizes, before, step, share, False)
        Ring.release(buffers.q, turn)
        _step(worker, item, sizes, before, item.tiles - 1, share, True)
        before += item.tiles
        warpgroup.wait_group(0)
        Ring.release(buffers.v, before - 1)
        Worker.store(worker, item, sizes, results)
    buffers.own_scores().await_empty(before)  # the other block has yet to say that it read the last scores

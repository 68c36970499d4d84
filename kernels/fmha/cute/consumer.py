"""The warpgroups that compute.

A step starts the next tile's Q·Kᵀ and the last tile's P·V together. Warpgroups take turns to start their pair, so
one's softmax falls under another's multiplies. Each instruction of it still costs the tensor cores about a cycle, so
tiles that need no mask take the softmax that has the fewest.
"""

import cutlass
from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import warpgroup

from runner.kernels.fmha.cute import softmax
from runner.kernels.fmha.cute.buffers import Buffers, Ring
from runner.kernels.fmha.cute.results import Results
from runner.kernels.fmha.cute.schedule import Item, Sizes, item_at, turns
from runner.kernels.fmha.cute.worker import Worker, weigh_first, weigh_quickly


@cute.jit
def _hide_if_needed(scores: cute.Tensor, seen: list[Int32]) -> None:
    if cute.arch.vote_any_sync(seen[0] < 2 * cute.size(scores)):  # the second row sees as many or more
        softmax.hide(scores, seen)


def _first_step(worker: Worker, count: Int32, turn: Int32, seen: list[Int32]) -> None:
    worker.buffers.q.wait(turn)
    worker.buffers.k.wait(count)
    scores = worker.start_scores(count)
    worker.acc.fill(0.0)
    warpgroup.wait_group(0)
    worker.complete(scores, count)
    _hide_if_needed(scores, seen)
    weigh_first(worker, scores)


def _step(worker: Worker, count: Int32, seen: list[Int32] | None) -> None:
    is_quick = not (seen or worker.tiling.exact_top or worker.tiling.warpgroups == 1)
    worker.buffers.k.wait(count)
    worker.wait_for_turn()
    scores = worker.start_scores(count)
    worker.start_values(count - 1)
    worker.pass_turn()
    warpgroup.wait_group(1)
    if is_quick:
        worker.complete(scores, count)
    else:  # under this warpgroup's own P·V too
        worker.weigh(scores, count, seen, False)
        worker.buffers.v.wait(count - 1)  # long over; its branch keeps ptxas from moving that below the next line
    warpgroup.wait_group(0)
    worker.buffers.v.release(count - 1)
    if is_quick:
        weigh_quickly(worker, scores)
    else:
        worker.narrow(scores)
        softmax.rescale(worker.acc, worker.running.decay)
    worker.hand_over()


def _last_step(worker: Worker, count: Int32, turn: Int32) -> None:
    worker.buffers.q.release(turn)
    worker.start_values(count)
    warpgroup.wait_group(0)
    worker.buffers.v.release(count)


@cute.jit
def _work(worker: Worker, item: Item, turn: Int32, before: Int32, sizes: Sizes, results: Results) -> None:
    _first_step(worker, before, turn, worker.seen(item, sizes, 0))
    for step in cutlass.range(1, item.masked_tiles, unroll=1):
        _step(worker, before + step, Worker.seen(worker, item, sizes, step))
    for count in cutlass.range(before + item.masked_tiles, before + item.tiles, unroll=1):
        _step(worker, count, None)
    _last_step(worker, before + item.tiles - 1, turn)
    worker.store(item, sizes, results)


def _let_pass(ring: Ring, count: Int32) -> None:
    ring.wait(count)
    ring.release(count)


@cute.jit
def _stand_by(worker: Worker, item: Item, before: Int32) -> None:
    """Through a thin item, which is a block's last."""
    _let_pass(worker.buffers.k, before)
    for count in cutlass.range(before + 1, before + item.tiles, unroll=1):
        _let_pass(worker.buffers.k, count)
        _let_pass(worker.buffers.v, count - 1)
        Worker.wait_for_turn(worker)
        Worker.pass_turn(worker)


@cute.jit
def consume(buffers: Buffers, results: Results, sizes: Sizes, scale: Float32, tiling: cutlass.Constexpr) -> None:
    worker = Worker(buffers, scale, tiling)
    if worker.number == tiling.warpgroups - 1:
        Worker.pass_turn(worker)  # inside a branch, the DSL takes a method's object to be changed
    before = Int32(0)
    for turn in cutlass.range(turns(sizes, tiling.halves), unroll=1):
        item = item_at(turn, sizes, tiling)
        if (item.only < 0) | (item.only == worker.number):
            _work(worker, item, turn, before, sizes, results)
        else:
            _stand_by(worker, item, before)
        before += item.tiles
    if worker.number == 0:  # so that no barrier is left half met
        Worker.wait_for_turn(worker)
    if cutlass.const_expr(tiling.halves > 1):  # the other block has yet to say that it read the last scores
        buffers.own_scores().await_empty(before)

"""The warpgroups that compute.

A step starts the next tile's Q·Kᵀ and the last tile's P·V together, and does the softmax while the second runs.
Warpgroups take turns to start their pair, so one's softmax also falls under another's multiplies.
"""

import cutlass
from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import OperandMajorMode, warp, warpgroup
from cutlass.utils import hopper_helpers

from runner.kernels.fmha.cute import softmax
from runner.kernels.fmha.cute.buffers import Buffers, Ring
from runner.kernels.fmha.cute.results import Results, pair, store
from runner.kernels.fmha.cute.schedule import Item, Sizes, divide, item_at, keys_seen, turns
from runner.kernels.fmha.cute.tiling import ROWS, Tiling

TURN, OWN, PAIR = 1, 4, 7  # named barriers; the first two have one for each warpgroup


class Worker:
    """One thread's registers and its view of the buffers. Its methods emit straight code, with no branch."""

    def __init__(self, buffers: Buffers, scale: Float32, tiling: Tiling) -> None:
        self.buffers, self.scale, self.tiling = buffers, scale, tiling
        thread, self.dtype = cute.arch.thread_idx()[0], buffers.q.tiles.element_type
        self.thread, self.number = thread % 128, cute.arch.make_warp_uniform(thread // 128) - 1
        self.half = self.number % 2 if tiling.halves > 1 else 0

        shared, registers = warpgroup.OperandSource.SMEM, warpgroup.OperandSource.RMEM
        self.qk = self._product(tiling.block_n, OperandMajorMode.K, shared)
        self.pv = self._product(tiling.columns, OperandMajorMode.MN, registers if buffers.p is None else shared)
        qk, pv = self.qk.get_slice(0), self.pv.get_slice(0)
        self.q = qk.make_fragment_A(qk.partition_A(buffers.q.tiles))[None, None, None, self.number]
        self.k = qk.make_fragment_B(qk.partition_B(buffers.k.tiles))
        self.v = pv.make_fragment_B(pv.partition_B(buffers.v.tiles))
        if buffers.p is None:
            self.pairs = cute.make_rmem_tensor(tiling.block_n // 4, Int32)
            shape = self.pv.partition_shape_A((ROWS, tiling.block_n))
            self.p = cute.make_tensor(cute.recast_ptr(self.pairs.iterator, dtype=self.dtype), shape)
        else:
            self.p = pv.make_fragment_A(pv.partition_A(buffers.p))[None, None, None, self.number]
        self.acc = cute.make_rmem_tensor(self.pv.partition_shape_C((ROWS, tiling.columns)), Float32)
        self.running = softmax.Running(*(cute.make_rmem_tensor(2, Float32) for _ in range(3)))

    def _product(self, width: int, major: OperandMajorMode, source: warpgroup.OperandSource) -> cute.TiledMma:
        return hopper_helpers.make_trivial_tiled_mma(
            self.dtype, self.dtype, OperandMajorMode.K, major, Float32, (1, 1, 1), (ROWS, width), source
        )

    def _start(self, product: cute.TiledMma, acc: cute.Tensor, a: cute.Tensor, b: cute.Tensor, adds: bool) -> None:
        atom = cute.make_mma_atom(product.op)
        warpgroup.fence()
        for depth in range(cute.size(a, mode=[2])):
            atom.set(warpgroup.Field.ACCUMULATE, adds or depth > 0)
            cute.gemm(atom, acc, a[None, None, depth], b[None, None, depth], acc)
        warpgroup.commit_group()

    def _tile(self, ring: Ring, tiles: cute.Tensor, count: Int32) -> cute.Tensor:
        return tiles[None, None, None, ring.slot(count) * self.tiling.halves + self.half]

    def start_scores(self, count: Int32) -> cute.Tensor:
        scores = cute.make_rmem_tensor(self.qk.partition_shape_C((ROWS, self.tiling.block_n)), Float32)
        self._start(self.qk, scores, self.q, self._tile(self.buffers.k, self.k, count), False)
        return scores

    def start_values(self, count: Int32) -> None:
        self.buffers.v.wait(count)
        self._start(self.pv, self.acc, self.p, self._tile(self.buffers.v, self.v, count), True)

    def weigh(self, scores: cute.Tensor, count: Int32, seen: list[Int32] | None, is_first: bool) -> None:
        self.buffers.k.release(count)
        if (halves := self.buffers.scores) is not None:  # a buffer is reused two barriers later
            flat, other = (
                cute.make_tensor(scores.iterator, cute.size(scores)),
                cute.make_rmem_tensor(cute.size(scores), Float32),
            )
            cute.autovec_copy(flat, halves[None, self.thread, self.half, count & 1])
            cute.arch.barrier(barrier_id=PAIR, number_of_threads=256)
            cute.autovec_copy(halves[None, self.thread, 1 - self.half, count & 1], other)
            flat.store(flat.load() + other.load())
        if seen:
            softmax.hide(scores, seen)
        softmax.absorb(scores, self.running, self.scale, is_first)

    def hand_over(self, weights: cute.Tensor) -> None:
        """To the second multiply. An accumulator's elements are in the order that an operand in registers has."""
        if self.buffers.p is None:
            for index in range(cute.size(self.pairs)):
                self.pairs[index] = pair(weights[2 * index], weights[2 * index + 1], self.dtype)
            return
        narrow = cute.make_rmem_tensor(weights.shape, self.dtype)
        narrow.store(weights.load().to(self.dtype))
        atom = cute.make_copy_atom(warp.StMatrix8x8x16bOp(num_matrices=4), self.dtype)
        copy = cute.make_tiled_copy_C(atom, self.qk).get_slice(self.thread)
        cute.copy(atom, copy.retile(narrow), copy.partition_D(self.buffers.p[None, None, self.number]))
        cute.arch.fence_view_async_shared()
        cute.arch.barrier(barrier_id=OWN + self.number, number_of_threads=128)

    def wait_for_turn(self) -> None:
        if self.tiling.units > 1:
            cute.arch.barrier(barrier_id=TURN + self.number, number_of_threads=256)

    def pass_turn(self) -> None:
        if self.tiling.units > 1:
            following = divide(self.number + 1, self.tiling.units)[1]
            cute.arch.barrier_arrive(barrier_id=TURN + following, number_of_threads=256)


def _first_step(worker: Worker, count: Int32, turn: Int32, seen: list[Int32]) -> None:
    worker.buffers.q.wait(turn)
    worker.buffers.k.wait(count)
    scores = worker.start_scores(count)
    worker.acc.fill(0.0)
    warpgroup.wait_group(0)
    worker.weigh(scores, count, seen, True)
    worker.hand_over(scores)


def _step(worker: Worker, count: Int32, seen: list[Int32] | None) -> None:
    worker.buffers.k.wait(count)
    worker.wait_for_turn()
    scores = worker.start_scores(count)
    worker.start_values(count - 1)
    worker.pass_turn()
    warpgroup.wait_group(1)
    worker.weigh(scores, count, seen, False)
    worker.buffers.v.wait(count - 1)  # long over; its branch keeps ptxas from moving the exponentials below the wait
    warpgroup.wait_group(0)
    worker.buffers.v.release(count - 1)
    worker.hand_over(scores)
    softmax.rescale(worker.acc, worker.running.decay)


def _last_step(worker: Worker, count: Int32, turn: Int32) -> None:
    worker.buffers.q.release(turn)
    worker.start_values(count)
    warpgroup.wait_group(0)
    worker.buffers.v.release(count)


def _rows(worker: Worker, item: Item, sizes: Sizes) -> list[tuple[Int32, Int32]]:
    """The token, and the head within its group, of this thread's two rows."""
    tiling = worker.tiling
    run, pack = divide(item.unit + divide(worker.number, tiling.halves)[0], sizes.packs)
    places = [divide(worker.thread // 32 * 16 + worker.thread % 32 // 4 + row, tiling.pack) for row in (0, 8)]
    return [(run * tiling.tokens + token, pack * tiling.pack + head) for token, head in places]


def _seen(worker: Worker, item: Item, sizes: Sizes, step: Int32) -> list[Int32]:
    first_key = (item.last_tile - step) * worker.tiling.block_n
    return [keys_seen(sizes, token) - first_key for token, _ in _rows(worker, item, sizes)]


def _store(worker: Worker, item: Item, sizes: Sizes, results: Results) -> None:
    tiling = worker.tiling
    column = (item.slice * tiling.halves + worker.half) * tiling.columns
    store(worker.acc, worker.running, _rows(worker, item, sizes), column, item, sizes, results, tiling, worker.dtype)


@cute.jit
def consume(buffers: Buffers, results: Results, sizes: Sizes, scale: Float32, tiling: cutlass.Constexpr) -> None:
    worker = Worker(buffers, scale, tiling)
    if worker.number == tiling.units - 1:
        Worker.pass_turn(worker)  # inside a branch, the DSL takes a method's object to be changed
    before = Int32(0)
    for turn in cutlass.range(turns(sizes), unroll=1):
        item = item_at(turn, sizes, tiling)
        _first_step(worker, before, turn, _seen(worker, item, sizes, 0))
        for step in cutlass.range(1, item.masked_tiles, unroll=1):
            _step(worker, before + step, _seen(worker, item, sizes, step))
        for count in cutlass.range(before + item.masked_tiles, before + item.tiles, unroll=1):
            _step(worker, count, None)
        before += item.tiles
        _last_step(worker, before - 1, turn)
        _store(worker, item, sizes, results)
    if worker.number == 0:  # so that no barrier is left half met
        Worker.wait_for_turn(worker)

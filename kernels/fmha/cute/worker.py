"""One computing thread's registers, and what it can do with them."""

from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import OperandMajorMode, warp, warpgroup
from cutlass.utils import hopper_helpers

from runner.kernels.fmha.cute import exchange, softmax
from runner.kernels.fmha.cute.buffers import Buffers
from runner.kernels.fmha.cute.results import Results, pair, store
from runner.kernels.fmha.cute.schedule import Item, Sizes, divide, keys_seen, own_half
from runner.kernels.fmha.cute.tiling import ROWS, Tiling

TURN, OWN = 1, 4  # named barriers, one of each for each warpgroup


class Worker:
    def __init__(self, buffers: Buffers, scale: Float32, tiling: Tiling) -> None:
        self.buffers, self.scale, self.tiling = buffers, scale, tiling
        thread, self.dtype = cute.arch.thread_idx()[0], buffers.q.tiles.element_type
        self.thread, self.number = thread % 128, cute.arch.make_warp_uniform(thread // 128) - 1

        sources = {"shared": warpgroup.OperandSource.SMEM, "registers": warpgroup.OperandSource.RMEM}
        self.qk = self._product(tiling.block_n, OperandMajorMode.K, sources[tiling.q_path])
        self.pv = self._product(tiling.columns, OperandMajorMode.MN, sources[tiling.p_path])
        qk, pv = self.qk.get_slice(0), self.pv.get_slice(0)
        if tiling.q_path == "shared":
            self.q = qk.make_fragment_A(qk.partition_A(buffers.q.tiles))[None, None, None, self.number]
        else:
            self.q = cute.make_rmem_tensor(self.qk.partition_shape_A((ROWS, tiling.depth)), self.dtype)
        self.k = qk.make_fragment_B(qk.partition_B(buffers.k.tiles))
        self.v = pv.make_fragment_B(pv.partition_B(buffers.v.tiles))
        self.pairs = cute.make_rmem_tensor(tiling.block_n // 4, Int32)
        if buffers.p is None:  # an accumulator's elements are in the order that an operand in registers has
            self.p = self._weights(self.pv.partition_shape_A((ROWS, tiling.block_n)))
        else:
            self.p = pv.make_fragment_A(pv.partition_A(buffers.p))[None, None, None, self.number]
        self.acc = cute.make_rmem_tensor(self.pv.partition_shape_C((ROWS, tiling.columns)), Float32)
        self.running = softmax.Running(*(cute.make_rmem_tensor(2, Float32) for _ in range(3)))

    def _weights(self, shape: cute.Shape) -> cute.Tensor:
        return cute.make_tensor(cute.recast_ptr(self.pairs.iterator, dtype=self.dtype), shape)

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

    def take_queries(self, turn: Int32) -> None:
        """Into registers, which frees their buffer for the next item's."""
        atom = cute.make_copy_atom(warp.LdMatrix8x8x16bOp(num_matrices=4), self.dtype)
        copy = cute.make_tiled_copy_A(atom, self.qk).get_slice(self.thread)
        cute.copy(atom, copy.partition_S(self.buffers.q.tiles[None, None, self.number]), copy.retile(self.q))
        cute.arch.sync_warp()
        self.buffers.q.release(turn)

    def start_scores(self, count: Int32) -> cute.Tensor:
        scores = cute.make_rmem_tensor(self.qk.partition_shape_C((ROWS, self.tiling.block_n)), Float32)
        self._start(self.qk, scores, self.q, self.k[None, None, None, self.buffers.k.slot(count)], False)
        return scores

    def start_values(self, count: Int32) -> None:
        self.buffers.v.wait(count)
        self._start(self.pv, self.acc, self.p, self.v[None, None, None, self.buffers.v.slot(count)], True)

    def complete(self, scores: cute.Tensor, count: Int32) -> None:
        """Once their multiply has ended."""
        self.buffers.k.release(count)
        if self.buffers.scores:
            exchange.add_up(self.buffers.own_scores(), count, scores)

    def weigh(self, scores: cute.Tensor, count: Int32, seen: list[Int32] | None, is_first: bool) -> None:
        """In place, against each row's true top."""
        self.complete(scores, count)
        if seen:
            softmax.hide(scores, seen)
        softmax.absorb(scores, self.running, self.scale, is_first)

    def narrow(self, weights: cute.Tensor) -> None:
        for index in range(cute.size(self.pairs)):
            self.pairs[index] = pair(weights[2 * index], weights[2 * index + 1], self.dtype)

    def hand_over(self, weights: cute.Tensor | None = None) -> None:
        """To the second multiply: these weights, or those that were narrowed last."""
        if weights is not None:
            self.narrow(weights)
        if self.buffers.p is not None:
            narrow = self._weights(self.qk.partition_shape_C((ROWS, self.tiling.block_n)))
            atom = cute.make_copy_atom(warp.StMatrix8x8x16bOp(num_matrices=4), self.dtype)
            copy = cute.make_tiled_copy_C(atom, self.qk).get_slice(self.thread)
            cute.copy(atom, copy.retile(narrow), copy.partition_D(self.buffers.p[None, None, self.number]))
            cute.arch.fence_view_async_shared()
            cute.arch.barrier(barrier_id=OWN + self.number, number_of_threads=128)

    def wait_for_turn(self) -> None:
        if self.tiling.warpgroups > 1:
            cute.arch.barrier(barrier_id=TURN + self.number, number_of_threads=256)

    def pass_turn(self) -> None:
        if self.tiling.warpgroups > 1:
            following = divide(self.number + 1, self.tiling.warpgroups)[1]
            cute.arch.barrier_arrive(barrier_id=TURN + following, number_of_threads=256)

    def _rows(self, item: Item, sizes: Sizes) -> list[tuple[Int32, Int32]]:
        """The token, and the head within its group, of this thread's two rows."""
        tiling = self.tiling
        run, pack = divide(item.unit + self.number, sizes.packs)
        places = [divide(self.thread // 32 * 16 + self.thread % 32 // 4 + row, tiling.pack) for row in (0, 8)]
        return [(run * tiling.tokens + token, pack * tiling.pack + head) for token, head in places]

    def seen(self, item: Item, sizes: Sizes, step: Int32) -> list[Int32]:
        first_key = (item.last_tile - step) * self.tiling.block_n
        return [keys_seen(sizes, token) - first_key for token, _ in self._rows(item, sizes)]

    def store(self, item: Item, sizes: Sizes, results: Results) -> None:
        tiling = self.tiling
        column = (item.slice * tiling.halves + own_half(tiling)) * tiling.columns
        store(self.acc, self.running, self._rows(item, sizes), column, item, sizes, results, tiling, self.dtype)


def weigh_first(worker: Worker, scores: cute.Tensor) -> None:
    softmax.absorb(scores, worker.running, worker.scale, True)
    worker.hand_over(scores)


@cute.jit
def weigh_quickly(worker: Worker, scores: cute.Tensor) -> None:
    """Against the tops that the rows already have. Only a warp whose weights grow too large looks for new ones."""
    weights, totals = softmax.attempt(scores, worker.running, worker.scale)
    worker.narrow(weights)
    if cute.arch.vote_any_sync(totals[0] + totals[1] > softmax.HEAVIEST[worker.dtype]):
        softmax.absorb(scores, worker.running, worker.scale, False)
        Worker.narrow(worker, scores)  # inside a branch, the DSL takes a method's object to be changed
        softmax.rescale(worker.acc, worker.running.decay)
    else:
        softmax.add(worker.running, totals)

"""A consumer thread's registers, and the steps of attention's main loop: Q·Kᵀ, the softmax and P·V."""

from typing import Generic, TypeVar

from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import warp

from runner.kernels.common.sm90 import cluster, softmax
from runner.kernels.common.sm90.buffers import Buffers
from runner.kernels.common.sm90.multiply import issue, product_of
from runner.kernels.common.sm90.primitives import divide, pack_pair
from runner.kernels.common.sm90.tiling import ROWS, Tiling

AnyTiling = TypeVar("AnyTiling", bound=Tiling)
TURN, OWN = 1, 4  # named barriers, one of each for each warpgroup: for the ping-pong, and for P in shared memory


class Mainloop(Generic[AnyTiling]):
    def __init__(self, buffers: Buffers, scale: Float32, tiling: AnyTiling, tanh_scale: Float32 | None = None) -> None:
        """The scales are those of softmax.Scales. Without the second, there is no soft cap."""
        self.buffers, self.scale, self.tiling, self.tanh_scale = buffers, scale, tiling, tanh_scale
        thread, self.dtype = cute.arch.thread_idx()[0], buffers.q.tiles.element_type
        self.thread, self.number = thread % 128, cute.arch.make_warp_uniform(thread // 128) - 1

        self.qk = product_of(self.dtype, tiling.block_n, tiling.q_path)
        self.pv = product_of(self.dtype, tiling.columns, tiling.p_path, transposed="b")
        qk, pv = self.qk.get_slice(0), self.pv.get_slice(0)
        if tiling.q_path == "shared":
            self.q = qk.make_fragment_A(qk.partition_A(buffers.q.tiles))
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
        self.stats = softmax.RowStats(*(cute.make_rmem_tensor(2, Float32) for _ in softmax.RowStats._fields))

    def _weights(self, shape: cute.Shape) -> cute.Tensor:
        return cute.make_tensor(cute.recast_ptr(self.pairs.iterator, dtype=self.dtype), shape)

    def load_q_fragment(self, turn: Int32) -> None:
        """Into registers, which frees their buffer for the next item's."""
        atom = cute.make_copy_atom(warp.LdMatrix8x8x16bOp(num_matrices=4), self.dtype)
        copy = cute.make_tiled_copy_A(atom, self.qk).get_slice(self.thread)
        cute.copy(atom, copy.partition_S(self.buffers.q.tiles[None, None, self.number]), copy.retile(self.q))
        cute.arch.sync_warp()
        self.buffers.q.consumer_release(turn)

    def issue_qk(self, count: Int32, turn: Int32 | int = 0) -> cute.Tensor:
        """`count` and `turn` are those of the keys' and the queries' pipelines."""
        q = self.q
        if self.tiling.q_path == "shared":
            q = q[None, None, None, self.buffers.q.slot(turn) * self.tiling.units + self.number]
        scores = cute.make_rmem_tensor(self.qk.partition_shape_C((ROWS, self.tiling.block_n)), Float32)
        issue(self.qk, scores, q, self.k[None, None, None, self.buffers.k.slot(count)], False)
        return scores

    def issue_pv(self, count: Int32) -> None:
        self.buffers.v.consumer_wait(count)
        issue(self.pv, self.acc, self.p, self.v[None, None, None, self.buffers.v.slot(count)], True)

    def finish_qk(self, scores: cute.Tensor, count: Int32) -> None:
        """Once their multiply has ended."""
        self.buffers.k.consumer_release(count)
        if self.buffers.scores:
            cluster.all_reduce(self.buffers.own_scores(), count, scores)
        if self.tanh_scale is not None:
            softmax.apply_softcap(scores, self.tanh_scale)

    def stale_shifts(self) -> cute.Tensor | list[Float32]:
        """With q in registers, keeping them makes ptxas put off the release of V, so there they are found again."""
        if self.tiling.q_path == "shared":
            return self.stats.shift
        return [softmax.stale_shift(self.stats.row_max[row], self.scale) for row in range(2)]

    def convert_p(self, weights: cute.Tensor) -> None:
        for index in range(cute.size(self.pairs)):
            self.pairs[index] = pack_pair(weights[2 * index], weights[2 * index + 1], self.dtype)

    def publish_p(self, weights: cute.Tensor | None = None) -> None:
        """To the second multiply: these weights, or those that were converted last."""
        if weights is not None:
            self.convert_p(weights)
        if self.buffers.p is not None:
            p = self._weights(self.qk.partition_shape_C((ROWS, self.tiling.block_n)))
            atom = cute.make_copy_atom(warp.StMatrix8x8x16bOp(num_matrices=4), self.dtype)
            copy = cute.make_tiled_copy_C(atom, self.qk).get_slice(self.thread)
            cute.copy(atom, copy.retile(p), copy.partition_D(self.buffers.p[None, None, self.number]))
            cute.arch.fence_view_async_shared()
            cute.arch.barrier(barrier_id=OWN + self.number, number_of_threads=128)

    def wait_for_turn(self) -> None:
        if self.tiling.warpgroups > 1:
            cute.arch.barrier(barrier_id=TURN + self.number, number_of_threads=256)

    def pass_turn(self) -> None:
        if self.tiling.warpgroups > 1:
            following = divide(self.number + 1, self.tiling.warpgroups)[1]
            cute.arch.barrier_arrive(barrier_id=TURN + following, number_of_threads=256)


def softmax_first_tile(mainloop: Mainloop, scores: cute.Tensor) -> None:
    softmax.online_softmax(scores, mainloop.stats, mainloop.scale, True)
    mainloop.publish_p(scores)


@cute.jit
def softmax_lazy_rescale(mainloop: Mainloop, scores: cute.Tensor) -> None:
    """Against the maxima that the rows already have. Only a warp whose weights grow too large looks for new ones."""
    weights, row_sums = softmax.exp_with_stale_max(scores, mainloop.stale_shifts(), mainloop.scale)
    mainloop.convert_p(weights)
    if cute.arch.vote_any_sync(row_sums[0] + row_sums[1] > softmax.RESCALE_THRESHOLD[mainloop.dtype]):
        softmax.online_softmax(scores, mainloop.stats, mainloop.scale, False)
        Mainloop.convert_p(mainloop, scores)  # inside a branch, the DSL takes a method's object to be changed
        softmax.rescale(mainloop.acc, mainloop.stats.correction)
    else:
        softmax.add(mainloop.stats, row_sums)

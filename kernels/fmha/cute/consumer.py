"""The warpgroups that compute.

A step starts the next tile's Q·Kᵀ and the last tile's P·V together. Warpgroups take turns to start their pair, so
one's softmax falls under another's multiplies. Each instruction of it still costs the tensor cores about a cycle, so
tiles that need no mask take the softmax that has the fewest.
"""

import cutlass
from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import warpgroup

from runner.kernels.common.sm90 import softmax
from runner.kernels.common.sm90.buffers import Buffers
from runner.kernels.common.sm90.cluster import cluster_rank
from runner.kernels.common.sm90.epilogue import Results
from runner.kernels.common.sm90.mainloop import Mainloop, softmax_first_tile, softmax_lazy_rescale
from runner.kernels.common.sm90.pipeline import Pipeline
from runner.kernels.common.sm90.primitives import divide
from runner.kernels.fmha.cute.results import store
from runner.kernels.fmha.cute.schedule import Sizes, WorkTile, count_work_tiles, visible_keys, work_tile_at


def _rows(mainloop: Mainloop, item: WorkTile, sizes: Sizes) -> list[tuple[Int32, Int32]]:
    """The token, and the head within its group, of this thread's two rows."""
    tiling = mainloop.tiling
    run, pack = divide(item.unit + mainloop.number, sizes.packs)
    places = [divide(mainloop.thread // 32 * 16 + mainloop.thread % 32 // 4 + row, tiling.pack) for row in (0, 8)]
    return [(run * tiling.tokens + token, pack * tiling.pack + head) for token, head in places]


def _visible(mainloop: Mainloop, item: WorkTile, sizes: Sizes, step: Int32) -> list[Int32]:
    """How many keys of this step's tile each of the two rows may see."""
    first_key = (item.last_tile - step) * mainloop.tiling.block_n
    return [visible_keys(sizes, token) - first_key for token, _ in _rows(mainloop, item, sizes)]


def _store(mainloop: Mainloop, item: WorkTile, sizes: Sizes, results: Results) -> None:
    tiling = mainloop.tiling
    column = (item.slice * tiling.cluster_size + cluster_rank(tiling)) * tiling.columns
    store(
        mainloop.acc, mainloop.stats, _rows(mainloop, item, sizes), column, item, sizes, results, tiling, mainloop.dtype
    )


@cute.jit
def _mask_if_needed(scores: cute.Tensor, visible: list[Int32]) -> None:
    if cute.arch.vote_any_sync(visible[0] < 2 * cute.size(scores)):  # the second row sees as many or more
        softmax.apply_mask(scores, visible)


def _first_step(mainloop: Mainloop, count: Int32, turn: Int32, visible: list[Int32]) -> None:
    mainloop.buffers.q.consumer_wait(turn)
    mainloop.buffers.k.consumer_wait(count)
    scores = mainloop.issue_qk(count)
    mainloop.acc.fill(0.0)
    warpgroup.wait_group(0)
    mainloop.finish_qk(scores, count)
    _mask_if_needed(scores, visible)
    softmax_first_tile(mainloop, scores)


def _step(mainloop: Mainloop, count: Int32, visible: list[Int32] | None) -> None:
    is_lazy = not (visible or mainloop.tiling.exact_max or mainloop.tiling.warpgroups == 1)
    mainloop.buffers.k.consumer_wait(count)
    mainloop.wait_for_turn()
    scores = mainloop.issue_qk(count)
    mainloop.issue_pv(count - 1)
    mainloop.pass_turn()
    warpgroup.wait_group(1)
    if is_lazy:
        mainloop.finish_qk(scores, count)
    else:  # under this warpgroup's own P·V too
        mainloop.softmax_in_place(scores, count, visible, False)
        mainloop.buffers.v.consumer_wait(
            count - 1
        )  # long over; its branch keeps ptxas from moving that below the next line
    warpgroup.wait_group(0)
    mainloop.buffers.v.consumer_release(count - 1)
    if is_lazy:
        softmax_lazy_rescale(mainloop, scores)
    else:
        mainloop.convert_p(scores)
        softmax.rescale(mainloop.acc, mainloop.stats.correction)
    mainloop.publish_p()


def _last_step(mainloop: Mainloop, count: Int32, turn: Int32) -> None:
    mainloop.buffers.q.consumer_release(turn)
    mainloop.issue_pv(count)
    warpgroup.wait_group(0)
    mainloop.buffers.v.consumer_release(count)


@cute.jit
def _work(mainloop: Mainloop, item: WorkTile, turn: Int32, before: Int32, sizes: Sizes, results: Results) -> None:
    _first_step(mainloop, before, turn, _visible(mainloop, item, sizes, 0))
    for step in cutlass.range(1, item.masked_tiles, unroll=1):
        _step(mainloop, before + step, _visible(mainloop, item, sizes, step))
    for count in cutlass.range(before + item.masked_tiles, before + item.tiles, unroll=1):
        _step(mainloop, count, None)
    _last_step(mainloop, before + item.tiles - 1, turn)
    _store(mainloop, item, sizes, results)


def _skip_stage(pipeline: Pipeline, count: Int32) -> None:
    pipeline.consumer_wait(count)
    pipeline.consumer_release(count)


@cute.jit
def _idle(mainloop: Mainloop, item: WorkTile, before: Int32) -> None:
    """Through a tail tile that another warpgroup computes. It is a block's last."""
    _skip_stage(mainloop.buffers.k, before)
    for count in cutlass.range(before + 1, before + item.tiles, unroll=1):
        _skip_stage(mainloop.buffers.k, count)
        _skip_stage(mainloop.buffers.v, count - 1)
        Mainloop.wait_for_turn(mainloop)
        Mainloop.pass_turn(mainloop)


@cute.jit
def consume(buffers: Buffers, results: Results, sizes: Sizes, scale: Float32, tiling: cutlass.Constexpr) -> None:
    mainloop = Mainloop(buffers, scale, tiling)
    if mainloop.number == tiling.warpgroups - 1:
        Mainloop.pass_turn(mainloop)  # inside a branch, the DSL takes a method's object to be changed
    before = Int32(0)
    for turn in cutlass.range(count_work_tiles(sizes, tiling.cluster_size), unroll=1):
        item = work_tile_at(turn, sizes, tiling)
        if (item.only_warpgroup < 0) | (item.only_warpgroup == mainloop.number):
            _work(mainloop, item, turn, before, sizes, results)
        else:
            _idle(mainloop, item, before)
        before += item.tiles
    if mainloop.number == 0:  # so that no barrier is left half met
        Mainloop.wait_for_turn(mainloop)
    if cutlass.const_expr(tiling.cluster_size > 1):  # the other block has yet to say that it read the last scores
        buffers.own_scores().wait_empty(before)

"""The warpgroups that compute.

A step starts the next tile's Q·Kᵀ and the last tile's P·V together. Warpgroups take turns to start their pair, so
one's softmax falls under another's multiplies. Each instruction of it still costs the tensor cores about a cycle, so
tiles that need no mask take the softmax that has the fewest.
"""

import cutlass
from cutlass import Boolean, Int32, cute
from cutlass.cute.nvgpu import warpgroup

from runner.kernels.common.sm90 import softmax
from runner.kernels.common.sm90.buffers import Buffers
from runner.kernels.common.sm90.cluster import cluster_rank
from runner.kernels.common.sm90.epilogue import Results
from runner.kernels.common.sm90.mainloop import Mainloop, softmax_first_tile, softmax_lazy_rescale
from runner.kernels.common.sm90.masks import Mask
from runner.kernels.common.sm90.pipeline import Pipeline
from runner.kernels.common.sm90.primitives import divide
from runner.kernels.common.sm90.softmax import Scales
from runner.kernels.fmha.cute import scheduler
from runner.kernels.fmha.cute.results import store
from runner.kernels.fmha.cute.schedule import Sizes, WorkTile, packs_of, tile_at
from runner.kernels.fmha.cute.scheduler import Queue


def _rows(mainloop: Mainloop, item: WorkTile, sizes: Sizes) -> list[tuple[Int32, Int32]]:
    """The token, and the head within its group, of this thread's two rows."""
    tiling = mainloop.tiling
    run, pack = divide(item.unit + mainloop.number, packs_of(sizes, tiling))
    places = [divide(mainloop.thread // 32 * 16 + mainloop.thread % 32 // 4 + row, tiling.pack) for row in (0, 8)]
    return [(run * tiling.tokens + token, pack * tiling.pack + head) for token, head in places]


def _visible(mainloop: Mainloop, item: WorkTile, sizes: Sizes, step: Int32) -> tuple[list[Int32], list[Int32]]:
    """Where, within this step's tile, the keys that each of the two rows sees start, and where they end."""
    mask, tokens = (
        Mask(item.q_len, item.kv_len, sizes.behind, sizes.ahead),
        [x for x, _ in _rows(mainloop, item, sizes)],
    )
    first_key = tile_at(item, step, mainloop.tiling) * mainloop.tiling.block_n
    return [mask.start(token) - first_key for token in tokens], [mask.end(token) - first_key for token in tokens]


def _store(mainloop: Mainloop, item: WorkTile, sizes: Sizes, results: Results) -> None:
    tiling = mainloop.tiling
    slice_ = item.slice if tiling.slices > 1 else Int32(0)
    column = (slice_ * tiling.cluster_size + cluster_rank(tiling)) * tiling.columns
    store(mainloop, _rows(mainloop, item, sizes), column, item, sizes, results)


@cute.jit
def _mask_if_needed(scores: cute.Tensor, starts: list[Int32], ends: list[Int32], has_window: cutlass.Constexpr) -> None:
    """The second row's keys start and end no earlier than the first's."""
    if cute.arch.vote_any_sync(ends[0] < 2 * cute.size(scores)):
        softmax.apply_mask(scores, ends)
    if cutlass.const_expr(has_window):  # noqa: SIM102
        if cute.arch.vote_any_sync(starts[1] > 0):
            softmax.apply_window_mask(scores, starts)


def _first_step(mainloop: Mainloop, count: Int32, turn: Int32, item: WorkTile, sizes: Sizes) -> Boolean:
    """Gives whether the scores are so spread out that most tiles would outgrow a stale maximum."""
    mainloop.buffers.q.consumer_wait(turn)
    mainloop.buffers.k.consumer_wait(count)
    scores = mainloop.issue_qk(count, turn)
    visible = _visible(mainloop, item, sizes, Int32(0))
    mainloop.acc.fill(0.0)
    warpgroup.wait_group(0)
    mainloop.finish_qk(scores, count)
    is_spread = softmax.is_spread(scores, mainloop.scale, mainloop.dtype)
    _mask_if_needed(scores, *visible, mainloop.tiling.has_window)
    softmax_first_tile(mainloop, scores)
    return is_spread


def _start_step(mainloop: Mainloop, count: Int32, turn: Int32) -> cute.Tensor:
    """Gives the scores, while P·V goes on."""
    mainloop.buffers.k.consumer_wait(count)
    mainloop.wait_for_turn()
    scores = mainloop.issue_qk(count, turn)
    mainloop.issue_pv(count - 1)
    mainloop.pass_turn()
    warpgroup.wait_group(1)
    mainloop.finish_qk(scores, count)
    return scores


def _finish_pv(mainloop: Mainloop, count: Int32) -> None:
    warpgroup.wait_group(0)
    mainloop.buffers.v.consumer_release(count)


def _rescale(mainloop: Mainloop, scores: cute.Tensor) -> None:
    mainloop.convert_p(scores)
    softmax.rescale(mainloop.acc, mainloop.stats.correction)


def _exact_step(mainloop: Mainloop, count: Int32, turn: Int32, visible: tuple[list[Int32], list[Int32]] | None) -> None:
    """Against each row's true maximum. The softmax falls under this warpgroup's own P·V too."""
    scores = _start_step(mainloop, count, turn)
    if visible and mainloop.tiling.has_window:
        _mask_if_needed(scores, *visible, True)
    elif visible:
        softmax.apply_mask(scores, visible[1])
    softmax.online_softmax(scores, mainloop.stats, mainloop.scale, False)
    mainloop.buffers.v.consumer_wait(count - 1)  # long over; its branch keeps ptxas from putting off the softmax
    _finish_pv(mainloop, count - 1)
    _rescale(mainloop, scores)
    mainloop.publish_p()


@cute.jit
def _unmasked_step(mainloop: Mainloop, count: Int32, turn: Int32, is_spread: Boolean) -> None:
    """Only in fp16 is the range of the weights narrow enough for spread scores to matter."""
    if cutlass.const_expr(mainloop.tiling.exact_max or mainloop.tiling.warpgroups == 1):
        _exact_step(mainloop, count, turn, None)
    else:
        scores = _start_step(mainloop, count, turn)
        if cutlass.const_expr(mainloop.dtype is cutlass.Float16):
            if is_spread:
                softmax.online_softmax(scores, mainloop.stats, mainloop.scale, False)
            _finish_pv(mainloop, count - 1)
            if is_spread:
                _rescale(mainloop, scores)
            else:
                softmax_lazy_rescale(mainloop, scores)
        else:
            _finish_pv(mainloop, count - 1)
            softmax_lazy_rescale(mainloop, scores)
        Mainloop.publish_p(mainloop)


@cute.jit
def _work(
    mainloop: Mainloop, queue: Queue, turn: Int32, before: Int32, tiles: Int32, sizes: Sizes, results: Results
) -> None:
    item = scheduler.read(queue, turn)
    masked_tiles = cute.arch.make_warp_uniform(item.masked_tiles)
    is_spread = _first_step(mainloop, before, turn, item, sizes)
    for step in cutlass.range(1, masked_tiles, unroll=1):
        _exact_step(mainloop, before + step, turn, _visible(mainloop, scheduler.read(queue, turn), sizes, step))
    for count in cutlass.range(before + masked_tiles, before + tiles, unroll=1):
        _unmasked_step(mainloop, count, turn, is_spread)
    Pipeline.consumer_release(mainloop.buffers.q, turn)
    Mainloop.issue_pv(mainloop, before + tiles - 1)
    item = scheduler.read(queue, turn)
    _finish_pv(mainloop, before + tiles - 1)
    _store(mainloop, item, sizes, results)


def _skip_stage(pipeline: Pipeline, count: Int32) -> None:
    pipeline.consumer_wait(count)
    pipeline.consumer_release(count)


@cute.jit
def _idle(mainloop: Mainloop, before: Int32, tiles: Int32) -> None:
    """Through a tail tile that another warpgroup computes. It is a block's last."""
    _skip_stage(mainloop.buffers.k, before)
    for count in cutlass.range(before + 1, before + tiles, unroll=1):
        _skip_stage(mainloop.buffers.k, count)
        _skip_stage(mainloop.buffers.v, count - 1)
        Mainloop.wait_for_turn(mainloop)
        Mainloop.pass_turn(mainloop)


@cute.jit
def consume(
    buffers: Buffers, queue: Queue, results: Results, sizes: Sizes, scales: Scales, tiling: cutlass.Constexpr
) -> None:
    mainloop = Mainloop(
        buffers, scales.exponent, tiling, scales.tanh if cutlass.const_expr(tiling.has_softcap) else None
    )
    if mainloop.number == tiling.warpgroups - 1:
        Mainloop.pass_turn(mainloop)  # inside a branch, the DSL takes a method's object to be changed
    turn, before = Int32(0), Int32(0)
    tiles = scheduler.wait_for_tiles(queue, turn)
    while tiles > 0:
        only_warpgroup = cute.arch.make_warp_uniform(scheduler.read(queue, turn).only_warpgroup)
        if (only_warpgroup < 0) | (only_warpgroup == mainloop.number):
            _work(mainloop, queue, turn, before, tiles, sizes, results)
        else:
            _idle(mainloop, before, tiles)
        scheduler.release(queue, turn)
        turn, before = turn + 1, before + tiles
        tiles = scheduler.wait_for_tiles(queue, turn)
    if mainloop.number == 0:  # so that no barrier is left half met
        Mainloop.wait_for_turn(mainloop)
    if cutlass.const_expr(tiling.cluster_size > 1):  # the other block has yet to say that it read the last scores
        buffers.own_scores().wait_empty(before)

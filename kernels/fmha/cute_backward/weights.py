"""Scores to softmax weights P, and the gradient dP of those to the gradient dS of the scores.

sm90/softmax.py says which elements of an accumulator a thread has. Its rows are held, and its columns streamed.
"""

from typing import Any

import cutlass
from cutlass import Boolean, Float32, Int32, cute

from runner.kernels.common.sm90 import softmax
from runner.kernels.common.sm90.primitives import at, pack_pair
from runner.kernels.common.sm90.softmax import Scales
from runner.kernels.fmha.cute_backward.buffers import Buffers
from runner.kernels.fmha.cute_backward.passes import Pass
from runner.kernels.fmha.cute_backward.scratch import DELTA, KINDS, LARGE_MAX, SHIFT, Scratch, statistic_at
from runner.kernels.fmha.cute_backward.work import Item, Sizes, head_in_batch


def held_rows(item: Item) -> list[Int32]:
    """This thread's two."""
    thread = cute.arch.thread_idx()[0] - 128
    return [item.held_row + (thread >> 5) * 16 + (thread & 31) // 4 + row for row in (0, 8)]


def packed(values: list[Float32], pairs: cute.Tensor, dtype: Any) -> None:
    for index in range(cute.size(pairs)):
        pairs[index] = pack_pair(values[2 * index], values[2 * index + 1], dtype)


class Softmax:
    def __init__(
        self, buffers: Buffers, scratch: Scratch, item: Item, sizes: Sizes, scales: Scales, tiling: Pass, dtype: Any
    ) -> None:
        self.pipeline, self.item, self.scales, self.tiling, self.dtype = buffers.statistics, item, scales, tiling, dtype
        self.p, self.ds = (cute.make_rmem_tensor(tiling.block // 4, Int32) for _ in range(2))
        if not tiling.holds_keys:  # then a thread's two queries never change
            head = head_in_batch(item.batch, item.held_head, sizes)
            rows = [item.padded_start + cutlass.min(row, item.mask.q_len - 1) for row in held_rows(item)]
            self.of_rows = [
                [at(scratch.statistics, Float32, statistic_at(head, row, kind, sizes), 1)[0] for row in rows]
                for kind in KINDS
            ]

    def _shared(self, step: Int32, kind: int, query: Int32, count: int) -> cute.Tensor:
        slot = Int32(self.pipeline.tiles[None, self.pipeline.slot(step)].iterator.toint())
        address = slot + 4 * ((query & -8) * len(KINDS) + 8 * kind + (query & 7))
        return cute.make_tensor(cute.make_ptr(Float32, address, cute.AddressSpace.smem, assumed_align=4 * count), count)

    def statistic(self, step: Int32, kind: int) -> list[Float32]:
        """For each of this thread's elements."""
        indices = range(self.tiling.block // 2)
        if not self.tiling.holds_keys:
            return [self.of_rows[kind][index >> 1 & 1] for index in indices]
        first = self._shared(step, kind, cute.arch.lane_idx() % 4 * 2, 2).iterator
        pairs = [cute.make_tensor(first + 8 * len(KINDS) * j, 2).load() for j in range(self.tiling.block // 8)]
        return [pairs[index // 4][index % 2] for index in indices]

    def visible(self, first: Int32) -> list[tuple[Int32, Int32]]:
        """Where the columns that each of the two rows sees start and end, in the tile that starts at `first`."""
        mask = self.item.mask
        return [(mask.start(x) - first, Int32(x < mask.q_len) * mask.end(x) - first) for x in held_rows(self.item)]

    def needs_care(self, step: Int32, first: Int32) -> Boolean:
        """Whether this warp's part of the tile has anything masked, or a query whose maximum is large."""
        block, mask = self.tiling.block, self.item.mask
        top = self.item.held_row + (cute.arch.make_warp_uniform(cute.arch.warp_idx()) - 4) * 16
        found = (mask.start(top + 15) > first) | (mask.end(top) < first + block) | (top + 15 >= mask.q_len)
        if self.tiling.holds_keys:
            self.pipeline.consumer_wait(step)
            queries = [cutlass.min(start + cute.arch.lane_idx(), block - 1) for start in range(0, block, 32)]
            maxima = [self._shared(step, LARGE_MAX, query, 1)[0] for query in queries]
        else:
            maxima = self.of_rows[LARGE_MAX]
        for value in maxima:
            found |= value != 0
        return cute.arch.vote_any_sync(found)

    def release_statistics(self, step: Int32) -> None:
        if self.tiling.holds_keys:
            cute.arch.sync_warp()
            self.pipeline.consumer_release(step)

    def find_ds(self, step: Int32, slopes: cute.Tensor, dp: cute.Tensor) -> None:
        deltas = self.statistic(step, DELTA)
        packed([slopes[index] * (dp[index] - delta) for index, delta in enumerate(deltas)], self.ds, self.dtype)


def _weigh(state: Softmax, scores: cute.Tensor, step: Int32, first: Int32, with_care: bool) -> None:
    tiling, shifts, weights = state.tiling, state.statistic(step, SHIFT), []
    maxima, limits = (state.statistic(step, LARGE_MAX), state.visible(first)) if with_care else ([], [])
    limits = [(start - cute.arch.lane_idx() % 4 * 2, end - cute.arch.lane_idx() % 4 * 2) for start, end in limits]
    if tiling.has_softcap:
        softmax.apply_softcap(scores, state.scales.tanh)
    for index, shift in enumerate(shifts):
        score = scores[index]
        relative = softmax.saturate(score) - maxima[index] if with_care else score
        weight = softmax.exp2(relative * state.scales.exponent - shift)
        if with_care:
            (start, end), column = limits[index >> 1 & 1], index // 4 * 8 + index % 2
            weight = softmax.select((start <= column) & (end > column), weight, 0.0)
        scores[index] = weight * (1 - score * score) if tiling.has_softcap else weight
        weights.append(weight)
    if tiling.sums_dv:
        packed(weights, state.p, state.dtype)


@cute.jit
def weigh(state: cutlass.Constexpr, scores: cute.Tensor, step: Int32, first: Int32, needs_care: Boolean) -> None:
    """Fill `state.p`. Each score becomes its slope: its weight, times the soft cap's derivative."""
    if needs_care:
        _weigh(state, scores, step, first, True)
    else:
        _weigh(state, scores, step, first, False)

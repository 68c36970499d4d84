"""Scores to softmax weights P, and the gradient dP of those to the gradient dS of the scores.

sm90/softmax.py says which elements of an accumulator a thread has. Its rows are held, and its columns streamed.
"""

import functools
import operator
from typing import Any

import cutlass
from cutlass import Boolean, Float32, Int32, cute
from cutlass._mlir.dialects import llvm

from runner.kernels.common.sm90 import softmax
from runner.kernels.common.sm90.primitives import at, pack_pair
from runner.kernels.common.sm90.softmax import Scales
from runner.kernels.fmha.cute_backward.buffers import Buffers
from runner.kernels.fmha.cute_backward.passes import DELTA, KINDS, LARGE_MAX, SHIFT, TERMS, Pass
from runner.kernels.fmha.cute_backward.scratch import Scratch, statistic_at
from runner.kernels.fmha.cute_backward.work import Item, Sizes, head_in_batch


def held_rows(item: Item) -> list[Int32]:
    """This thread's two. Its number is read afresh, or all that follows from it would be kept in registers."""
    thread = Int32(llvm.inline_asm(Int32.mlir_type, [], "mov.u32 $0, %tid.x;", "=r", has_side_effects=True)) - 128
    return [item.held_row + (thread >> 5) * 16 + (thread & 31) // 4 + row for row in (0, 8)]


def packed(values: list[Float32], pairs: cute.Tensor, dtype: Any) -> None:
    for index in range(cute.size(pairs)):
        pairs[index] = pack_pair(values[2 * index], values[2 * index + 1], dtype)


class Softmax:
    def __init__(
        self, buffers: Buffers, scratch: Scratch, item: Item, sizes: Sizes, scales: Scales, tiling: Pass, dtype: Any
    ) -> None:
        self.buffers, self.item, self.scales, self.tiling, self.dtype = buffers, item, scales, tiling, dtype
        self.p, self.ds = (cute.make_rmem_tensor(tiling.block // 4, Int32) for _ in range(2))
        mask, top = item.mask, item.held_row + (cute.arch.warp_idx() - 4) * 16
        limits = mask.start(top + 15), Int32(top + 15 < mask.q_len) * mask.end(top) - tiling.block
        self.unmasked = [cute.arch.make_warp_uniform(x) for x in limits]  # tiles that start from one to the other
        if not tiling.holds_keys:  # then a thread's two queries never change
            head = head_in_batch(item.batch, item.held_head, sizes)
            rows = [item.padded_start + cutlass.min(row, item.mask.q_len - 1) for row in held_rows(item)]
            self.of_rows = [
                [at(scratch.statistics, Float32, statistic_at(head, row, kind, sizes), 1)[0] for row in rows]
                for kind in KINDS
            ]

    def _shared(self, step: Int32, kind: int, query: Int32, count: int) -> cute.Tensor:
        slot = Int32(self.buffers.statistics[None, self.buffers.streamed[0].slot(step)].iterator.toint())
        address = slot + 4 * (
            TERMS * self.tiling.block * self.tiling.folds + (query & -8) * len(KINDS) + 8 * kind + (query & 7)
        )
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

    def is_masked(self, first: Int32) -> Boolean:
        """Whether this warp's part of the tile has anything masked."""
        return (first < self.unmasked[0]) | (first > self.unmasked[1])

    def has_large_max(self, step: Int32) -> Boolean:
        """Whether a query of the tile has. Asked before the step's multiplies start, since loads wait behind those."""
        block = self.tiling.block
        if self.tiling.holds_keys:
            count = 2 if block <= 64 else 4
            own = self._shared(step, LARGE_MAX, cutlass.min(count * cute.arch.lane_idx(), block - count), count).load()
            maxima = [own[index] for index in range(count)]
        else:
            maxima = self.of_rows[LARGE_MAX]
        return functools.reduce(operator.or_, (value != 0 for value in maxima))

    def find_ds(self, step: Int32, slopes: cute.Tensor, dp: cute.Tensor) -> None:
        gaps = [dp[index] for index in range(cute.size(dp))]
        if not self.tiling.folds:
            gaps = list(map(operator.sub, gaps, self.statistic(step, DELTA)))
        packed([slopes[index] * gap for index, gap in enumerate(gaps)], self.ds, self.dtype)
        if self.tiling.packs_late:
            packed([slopes[index] for index in range(cute.size(slopes))], self.p, self.dtype)


def _exponents(state: Softmax, scores: cute.Tensor, step: Int32, has_large_max: bool) -> list[Float32]:
    values, scale = [scores[index] for index in range(cute.size(scores))], state.scales.exponent
    if not has_large_max and state.tiling.folds_shift:
        return [x * scale for x in values]
    shifts = state.statistic(step, SHIFT)
    if has_large_max:
        maxima = state.statistic(step, LARGE_MAX)
        values = [softmax.saturate(x) - large for x, large in zip(values, maxima, strict=True)]
        if state.tiling.folds_shift:
            shifts = [softmax.select(large == 0, 0.0, shift) for shift, large in zip(shifts, maxima, strict=True)]
    return [x * scale - shift for x, shift in zip(values, shifts, strict=True)]


def _weigh(
    state: Softmax, scores: cute.Tensor, step: Int32, first: Int32, is_masked: bool, has_large_max: bool
) -> None:
    tiling, weights, limits = state.tiling, [], state.visible(first) if is_masked else []
    limits = [(start - cute.arch.lane_idx() % 4 * 2, end - cute.arch.lane_idx() % 4 * 2) for start, end in limits]
    if tiling.has_softcap:
        softmax.apply_softcap(scores, state.scales.tanh)
    for index, exponent in enumerate(_exponents(state, scores, step, has_large_max)):
        score, weight = scores[index], softmax.exp2(exponent)
        if is_masked:
            (start, end), column = limits[index >> 1 & 1], index // 4 * 8 + index % 2
            weight = softmax.select((start <= column) & (end > column), weight, 0.0)
        scores[index] = weight * (1 - score * score) if tiling.has_softcap else weight
        weights.append(weight)
    if tiling.sums_dv and not tiling.packs_late:
        packed(weights, state.p, state.dtype)


@cute.jit
def weigh(
    state: cutlass.Constexpr, scores: cute.Tensor, step: Int32, first: Int32, is_masked: Boolean, has_large_max: Boolean
) -> None:
    """Each score becomes its slope: its weight, times the soft cap's derivative. It may also fill `state.p`."""
    if cute.arch.vote_any_sync(has_large_max):
        _weigh(state, scores, step, first, True, True)
    elif is_masked:
        _weigh(state, scores, step, first, True, False)
    else:
        _weigh(state, scores, step, first, False, False)

"""The online softmax, in base 2, on one thread's part of an accumulator.

A thread has two rows, 8 apart. Its element 4j + 2r + e is in row r and in column 8j + 2·(lane mod 4) + e.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, cute

from runner.kernels.common.softmax_limits import FP32_MAX, LARGE_SHIFT

RESCALE_THRESHOLD = {cutlass.Float16: 2.0**15, cutlass.BFloat16: 2.0**60}  # of one thread's weights in one tile


class Scales(NamedTuple):
    """A weight is 2^(exponent · q·k), or under a soft cap 2^(exponent · tanh(tanh · q·k)). Both are positive."""

    exponent: Float32
    tanh: Float32


class RowStats(NamedTuple):
    """For each of the two rows."""

    row_max: cute.Tensor  # the largest score, not scaled, of the tiles that were searched
    shift: cute.Tensor  # what the exponent's multiply-add subtracts
    row_sum: cute.Tensor  # of this thread's weights alone
    correction: cute.Tensor  # what the newest tile did to earlier weights


def row_of(fragment: cute.Tensor, row: int) -> list[int]:
    return [index for index in range(cute.size(fragment)) if index >> 1 & 1 == row]


def quad_reduce(value: Float32, join: Callable[[Float32, Float32], Float32]) -> Float32:
    """Four neighbouring lanes share a row."""
    for distance in (1, 2):
        value = join(value, cute.arch.shuffle_sync_bfly(value, distance))
    return value


def _reduce(values: list[Float32], join: Callable[[Float32, Float32], Float32]) -> Float32:
    """In two chains, so that each instruction need not wait for the one before."""
    return join(functools.reduce(join, values[0::2]), functools.reduce(join, values[1::2]))


def exp2(x: Float32) -> Float32:
    return cute.math.exp2(x, fastmath=True)


def select(condition: cutlass.Boolean, yes: Float32 | float, no: Float32 | float) -> Float32:
    return Float32(cutlass.select_(condition, Float32(yes), Float32(no)))


def _abs(x: Float32) -> Float32:
    return cute.arch.fmax(x, -x)


def saturate(x: Float32) -> Float32:
    """+∞ becomes the largest finite number, and NaN stays."""
    return select(x > FP32_MAX, FP32_MAX, x)


def max_or_zero(row_max: Float32) -> Float32:
    """What to subtract from scores. A row may not have met a key yet."""
    return select(row_max == -math.inf, 0.0, row_max)


def apply_mask(scores: cute.Tensor, visible: list[Int32]) -> None:
    """Each row keeps as many of the tile's keys as `visible` says."""
    for row, count in enumerate(visible):
        limit = count - cute.arch.lane_idx() % 4 * 2
        for index in row_of(scores, row):
            scores[index] = select(limit > index // 4 * 8 + index % 2, scores[index], -math.inf)


def apply_window_mask(scores: cute.Tensor, hidden: list[Int32]) -> None:
    """Each row loses as many of the tile's first keys as `hidden` says."""
    for row, count in enumerate(hidden):
        limit = count - cute.arch.lane_idx() % 4 * 2
        for index in row_of(scores, row):
            scores[index] = select(limit > index // 4 * 8 + index % 2, -math.inf, scores[index])


def apply_softcap(scores: cute.Tensor, scale: Float32) -> None:
    """The cap itself goes into the exponent's scale."""
    for index in range(cute.size(scores)):
        scores[index] = cute.math.tanh(scores[index] * scale, fastmath=True)


def is_spread(scores: cute.Tensor, scale: Float32, dtype: type) -> cutlass.Boolean:
    """Whether, in most lanes of the warp, two neighbouring weights differ by a large part of the threshold."""
    is_far = _abs(scores[0] - scores[1]) * scale > 0.5 * math.log2(RESCALE_THRESHOLD[dtype])
    return cute.arch.popc(cute.arch.vote_ballot_sync(is_far)) > 16


@cute.jit
def _subtract_large_maxima(scores: cute.Tensor, stats: RowStats) -> None:
    """If a warp has a large shift, it subtracts its maxima from the scores instead; softmax_limits.py says why."""
    if cute.arch.vote_any_sync(cute.arch.fmax(_abs(stats.shift[0]), _abs(stats.shift[1])) >= LARGE_SHIFT):
        _subtract_maxima(scores, stats)


def _subtract_maxima(scores: cute.Tensor, stats: RowStats) -> None:
    for row in range(2):
        row_max, stats.shift[row] = max_or_zero(stats.row_max[row]), Float32(0)
        for index in row_of(scores, row):
            scores[index] = saturate(scores[index]) - row_max


def stale_shift(row_max: Float32, scale: Float32) -> Float32:
    """For `exp_with_stale_max`. If the maximum is large, or the row has had no key, any key gets an infinite weight,
    and the caller then falls back on `online_softmax`."""
    return select(_abs(row_max * scale) < LARGE_SHIFT, row_max * scale, -FP32_MAX)


def online_softmax(scores: cute.Tensor, stats: RowStats, scale: Float32, is_first: bool) -> None:
    """Scores become weights, against each row's true maximum. The scale goes into the exponent's multiply-add."""
    stale_shifts = []
    for row in range(2):
        row_max = quad_reduce(_reduce([scores[i] for i in row_of(scores, row)], cute.arch.fmax), cute.arch.fmax)
        row_max = saturate(row_max if is_first else cute.arch.fmax(row_max, stats.row_max[row]))
        if not is_first:
            stats.correction[row] = exp2((stats.row_max[row] - max_or_zero(row_max)) * scale)
        stats.row_max[row], stats.shift[row] = row_max, max_or_zero(row_max) * scale
        stale_shifts.append(stale_shift(row_max, scale))
    _subtract_large_maxima(scores, stats)
    for row in range(2):
        indices = row_of(scores, row)
        for index in indices:
            scores[index] = exp2(scores[index] * scale - stats.shift[row])
        row_sum = _reduce([scores[i] for i in indices], operator.add)
        stats.row_sum[row] = row_sum if is_first else row_sum + stats.row_sum[row] * stats.correction[row]
        stats.shift[row] = stale_shifts[row]


def exp_with_stale_max(
    scores: cute.Tensor, shifts: cute.Tensor | list[Float32], scale: Float32
) -> tuple[cute.Tensor, list[Float32]]:
    """Weights against the old maxima, and each row's sum."""
    weights = cute.make_rmem_tensor_like(scores)
    for index in range(cute.size(scores)):
        weights[index] = exp2(scores[index] * scale - shifts[index >> 1 & 1])
    return weights, [functools.reduce(operator.add, (weights[i] for i in row_of(scores, row))) for row in range(2)]


def add(stats: RowStats, row_sums: list[Float32]) -> None:
    for row, row_sum in enumerate(row_sums):
        stats.row_sum[row] += row_sum


def rescale(acc: cute.Tensor, factors: cute.Tensor | list[Float32]) -> None:
    for row in range(2):
        for index in row_of(acc, row):
            acc[index] = acc[index] * factors[row]

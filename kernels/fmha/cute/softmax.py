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

LOWEST = -3.4e38
HEAVIEST = {cutlass.Float16: 2.0**15, cutlass.BFloat16: 2.0**24}  # of one thread's weights in one tile


class Running(NamedTuple):
    """For each of the two rows."""

    top: cute.Tensor  # the largest scaled score of the tiles that were absorbed
    total: cute.Tensor  # of this thread's weights alone
    decay: cute.Tensor  # what the newest tile did to earlier weights


def row_of(fragment: cute.Tensor, row: int) -> list[int]:
    return [index for index in range(cute.size(fragment)) if index >> 1 & 1 == row]


def across_row(value: Float32, join: Callable[[Float32, Float32], Float32]) -> Float32:
    """Four neighbouring lanes share a row."""
    for distance in (1, 2):
        value = join(value, cute.arch.shuffle_sync_bfly(value, distance))
    return value


def _joined(values: list[Float32], join: Callable[[Float32, Float32], Float32]) -> Float32:
    """In two chains, so that each instruction need not wait for the one before."""
    return join(functools.reduce(join, values[0::2]), functools.reduce(join, values[1::2]))


def exp2(x: Float32) -> Float32:
    return cute.math.exp2(x, fastmath=True)


def choose(condition: cutlass.Boolean, yes: Float32 | float, no: Float32 | float) -> Float32:
    return Float32(cutlass.select_(condition, Float32(yes), Float32(no)))


def finite(top: Float32) -> Float32:
    """What to subtract from scores. A row may not have met a key yet."""
    return choose(top == -math.inf, 0.0, top)


def hide(scores: cute.Tensor, seen: list[Int32]) -> None:
    """Each row keeps as many of the tile's keys as `seen` says."""
    for row, count in enumerate(seen):
        limit = count - cute.arch.lane_idx() % 4 * 2
        for index in row_of(scores, row):
            scores[index] = choose(limit > index // 4 * 8 + index % 2, scores[index], -math.inf)


def absorb(scores: cute.Tensor, running: Running, scale: Float32, is_first: bool) -> None:
    """Scores become weights. The scale goes into the exponent's multiply-add."""
    for row in range(2):
        indices = row_of(scores, row)
        top = across_row(_joined([scores[i] for i in indices], cute.arch.fmax), cute.arch.fmax) * scale
        top = top if is_first else cute.arch.fmax(top, running.top[row])
        shift = finite(top)
        for index in indices:
            scores[index] = exp2(scores[index] * scale - shift)
        total = _joined([scores[i] for i in indices], operator.add)
        if not is_first:
            running.decay[row] = exp2(running.top[row] - shift)
            total += running.total[row] * running.decay[row]
        running.top[row], running.total[row] = top, total


def attempt(scores: cute.Tensor, running: Running, scale: Float32) -> tuple[cute.Tensor, list[Float32]]:
    """Weights against the old tops, and each row's sum. A row that meets its first key gets an infinite one."""
    weights, shifts = cute.make_rmem_tensor_like(scores), [cute.arch.fmax(running.top[row], LOWEST) for row in range(2)]
    for index in range(cute.size(scores)):
        weights[index] = exp2(scores[index] * scale - shifts[index >> 1 & 1])
    return weights, [functools.reduce(operator.add, (weights[i] for i in row_of(scores, row))) for row in range(2)]


def add(running: Running, totals: list[Float32]) -> None:
    for row, total in enumerate(totals):
        running.total[row] += total


def rescale(acc: cute.Tensor, factors: cute.Tensor | list[Float32]) -> None:
    for row in range(2):
        for index in row_of(acc, row):
            acc[index] = acc[index] * factors[row]

"""Storing a work tile's rows, and merging the rows of keys that were split."""

import functools
import math
import operator
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, cute

from runner.kernels.common.sm90.epilogue import Results, has_column, store_if, store_row, store_stats, vector_of
from runner.kernels.common.sm90.mainloop import Mainloop
from runner.kernels.common.sm90.primitives import at
from runner.kernels.common.sm90.softmax import exp2, max_or_zero, quad_reduce, row_of, select
from runner.kernels.common.sm90.tiling import Tiling
from runner.kernels.fmha.cute.schedule import Sizes, WorkTile

MERGE_THREADS = 128
AT_ONCE = 16  # splits that a merging thread loads together


def _partial_row(
    values: list[Float32], row: Int64, column: Int32, wanted: cutlass.Boolean, results: Results, tiling: Tiling
) -> None:
    for start in range(0, len(values), 2):
        own = column + 4 * start + cute.arch.lane_idx() % 4 * 2
        two = vector_of(values[start : start + 2], Float32)
        store_if(at(results.partial, Float32, row * tiling.value_dim + own, 2), two, wanted & has_column(own, tiling))


def _store_statistics(
    row_max: Float32, row_sum: Float32, row: Int64, wanted: cutlass.Boolean, results: Results
) -> None:
    store_if(at(results.partial_statistics, Float32, 2 * row, 2), vector_of([row_max, row_sum], Float32), wanted)


@cute.jit
def store(
    mainloop: Mainloop,
    places: list[tuple[Int32, Int32]],
    column: Int32,
    item: WorkTile,
    sizes: Sizes,
    results: Results,
) -> None:
    acc, stats, tiling = mainloop.acc, mainloop.stats, mainloop.tiling
    first_head = Int64(item.batch * sizes.kv_heads + item.kv_head) * sizes.group
    for half in cutlass.range_constexpr(2):
        token, head = places[half]
        row = (first_head + head) * sizes.q_len + (
            item.q_start + token if cutlass.const_expr(tiling.is_packed) else token
        )
        exists = (token < item.q_len) & (head < sizes.group)
        leads = exists & (column == 0) & (cute.arch.lane_idx() % 4 == 0)
        row_max, row_sum = stats.row_max[half], quad_reduce(stats.row_sum[half], operator.add)
        values = [acc[index] for index in row_of(acc, half)]
        if sizes.splits == 1:
            factor = store_stats(row_max, row_sum, mainloop.scale, row, results, leads)
            store_row([x * factor for x in values], row, column, exists, results, tiling, mainloop.dtype)
            if cutlass.const_expr(tiling.keeps_statistics):
                _store_statistics(row_max, row_sum, row, leads, results)
        else:
            place = results.rows * item.split + row
            _store_statistics(row_max, row_sum, place, leads, results)
            _partial_row(values, place, column, exists, results, tiling)


def _join(
    results: Results,
    first: Int32,
    splits: Int32,
    row: Int64,
    place: Int64,
    scale: Float32,
    tiling: Tiling,
    stats: tuple[Any, ...],
) -> tuple[Any, ...]:
    (row_max, row_sum, acc), loaded = stats, []
    for offset in range(AT_ONCE):
        start = results.rows * cutlass.min(first + offset, splits - 1)
        statistics = at(results.partial_statistics, Float32, 2 * (start + row), 2).load()
        part = at(results.partial, Float32, start * tiling.value_dim + place, 4).load()
        loaded.append((select(first + offset < splits, statistics[0], -math.inf), statistics[1], part))
    new_max = functools.reduce(cute.arch.fmax, (x[0] for x in loaded), row_max)
    correction = exp2((row_max - max_or_zero(new_max)) * scale)
    row_sum, acc = row_sum * correction, acc * correction
    for split_max, split_sum, part in loaded:
        weight = exp2((split_max - max_or_zero(new_max)) * scale)
        row_sum, acc = row_sum + split_sum * weight, acc + part * weight
    return new_max, row_sum, acc


@cute.kernel
def merge(results: Results, splits: Int32, scale: Float32, tiling: cutlass.Constexpr, dtype: cutlass.Constexpr) -> None:
    """A thread takes four columns of one row through the splits, as the online softmax takes them through tiles."""
    place = (Int64(cute.arch.block_idx()[0]) * MERGE_THREADS + cute.arch.thread_idx()[0]) * 4
    row = place // tiling.value_dim
    cute.arch.griddepcontrol_wait()
    if row < results.rows:
        row_max, row_sum, acc = Float32(-math.inf), Float32(0), cute.full(4, 0.0, Float32)
        for first in cutlass.range(0, splits, AT_ONCE, unroll=1):
            row_max, row_sum, acc = _join(results, first, splits, row, place, scale, tiling, (row_max, row_sum, acc))
        factor = store_stats(row_max, row_sum, scale, row, results, place == row * tiling.value_dim)
        at(results.out, dtype, place, 4).store((acc * factor).to(dtype))

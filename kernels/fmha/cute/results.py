"""Writing rows straight from registers, and merging the rows of keys that were split."""

import functools
import math
import operator
from typing import Any, NamedTuple

import cutlass
from cutlass import Float32, Int32, Int64, cute
from cutlass._mlir.dialects import llvm

from runner.kernels.fmha.cute.schedule import Item, Sizes
from runner.kernels.fmha.cute.softmax import Running, across_row, choose, exp2, finite, row_of
from runner.kernels.fmha.cute.tiling import Tiling

MERGE_THREADS = 128
AT_ONCE = 16  # splits that a merging thread loads together


class Results(NamedTuple):
    """Addresses of contiguous tensors."""

    out: Int64
    first: Int64  # lse, or row_max
    row_sum: Int64  # 0 for a normalised result
    partial: Int64  # fp32 [splits, rows, value_dim], not normalised
    partial_statistics: Int64  # fp32 [splits, rows, 2]: the top in base 2, and the total
    rows: Int64


def at(address: Int64, dtype: Any, offset: Int64, count: int) -> cute.Tensor:
    """`count` elements that one instruction can move."""
    size = dtype.width // 8
    start = cute.make_ptr(dtype, address + offset * size, cute.AddressSpace.gmem, assumed_align=count * size)
    return cute.make_tensor(start, count)


def _vector(values: list[Any], dtype: Any) -> cute.Tensor:
    vector = cute.make_rmem_tensor(len(values), dtype)
    for index, value in enumerate(values):
        vector[index] = value
    return vector


def pair(low: Float32, high: Float32, dtype: Any) -> Int32:
    """Two 16-bit numbers in a register. Left to itself, the compiler sometimes parts them and joins them again."""
    code = f"cvt.rn.{'bf16' if dtype is cutlass.BFloat16 else 'f16'}x2.f32 $0, $1, $2;"
    return Int32(llvm.inline_asm(Int32.mlir_type, [high.ir_value(), low.ir_value()], code, "=r,f,f"))


@cute.jit
def _put(target: cute.Tensor, source: cute.Tensor, wanted: cutlass.Boolean) -> None:
    if wanted:
        target.store(source.load())


def conclude(top: Float32, total: Float32, row: Int64, results: Results, wanted: cutlass.Boolean) -> Float32:
    """Write the row's statistics. Gives the factor for its output."""
    is_raw = results.row_sum != 0
    divisor = choose(is_raw | (total == 0), 1.0, total)
    first = (top + cute.math.log2(divisor, fastmath=True)) * math.log(2)
    _put(at(results.first, Float32, row, 1), _vector([first], Float32), wanted)
    _put(at(results.row_sum, Float32, row, 1), _vector([total], Float32), wanted & is_raw)
    return cute.arch.rcp_approx(divisor)


def _transposed(words: list[Int32]) -> list[Int32]:
    """Word i of lane j becomes word j of lane i, among the four lanes of a row."""
    for distance in (1, 2):
        is_upper = cute.arch.lane_idx() & distance != 0
        for low in (index for index in range(4) if not index & distance):
            a, b = words[low], words[low + distance]
            other = cute.arch.shuffle_sync_bfly(Int32(cutlass.select_(is_upper, a, b)), distance)
            words[low], words[low + distance] = (Int32(cutlass.select_(is_upper, *x)) for x in ((other, a), (b, other)))
    return words


def _inside(column: Int32, tiling: Tiling) -> cutlass.Boolean | bool:
    return tiling.value_dim % tiling.pv_width == 0 or column < tiling.value_dim


def final_row(
    values: list[Float32],
    row: Int64,
    column: Int32,
    wanted: cutlass.Boolean,
    results: Results,
    tiling: Tiling,
    dtype: Any,
) -> None:
    """Lanes swap pairs of columns until each has 16 bytes in a run."""
    words = [pair(low, high, dtype) for low, high in zip(values[0::2], values[1::2], strict=True)]
    for start in range(0, len(words), 4):
        own = column + 8 * start + cute.arch.lane_idx() % 4 * 8
        run = _vector(_transposed(words[start : start + 4]), Int32)
        _put(at(results.out, Int32, row * (tiling.value_dim // 2) + (own >> 1), 4), run, wanted & _inside(own, tiling))


def _partial_row(
    values: list[Float32], row: Int64, column: Int32, wanted: cutlass.Boolean, results: Results, tiling: Tiling
) -> None:
    for start in range(0, len(values), 2):
        own = column + 4 * start + cute.arch.lane_idx() % 4 * 2
        two = _vector(values[start : start + 2], Float32)
        _put(at(results.partial, Float32, row * tiling.value_dim + own, 2), two, wanted & _inside(own, tiling))


@cute.jit
def store(
    acc: cute.Tensor,
    running: Running,
    places: list[tuple[Int32, Int32]],
    column: Int32,
    item: Item,
    sizes: Sizes,
    results: Results,
    tiling: cutlass.Constexpr,
    dtype: cutlass.Constexpr,
) -> None:
    first_head = Int64(item.batch * sizes.kv_heads + item.kv_head) * sizes.group
    for half in cutlass.range_constexpr(2):
        token, head = places[half]
        row, exists = (first_head + head) * sizes.q_len + token, (token < sizes.q_len) & (head < sizes.group)
        leads = exists & (column == 0) & (cute.arch.lane_idx() % 4 == 0)
        top, total = running.top[half], across_row(running.total[half], operator.add)
        values = [acc[index] for index in row_of(acc, half)]
        if sizes.splits == 1:
            factor = conclude(top, total, row, results, leads)
            final_row([x * factor for x in values], row, column, exists, results, tiling, dtype)
        else:
            place = results.rows * item.split + row
            _put(at(results.partial_statistics, Float32, 2 * place, 2), _vector([top, total], Float32), leads)
            _partial_row(values, place, column, exists, results, tiling)


def _join(
    results: Results, first: Int32, splits: Int32, row: Int64, place: Int64, value_dim: int, running: tuple[Any, ...]
) -> tuple[Any, ...]:
    (top, total, acc), loaded = running, []
    for offset in range(AT_ONCE):
        start = results.rows * cutlass.min(first + offset, splits - 1)
        statistics = at(results.partial_statistics, Float32, 2 * (start + row), 2).load()
        part = at(results.partial, Float32, start * value_dim + place, 4).load()
        loaded.append((choose(first + offset < splits, statistics[0], -math.inf), statistics[1], part))
    higher = functools.reduce(cute.arch.fmax, (x[0] for x in loaded), top)
    decay = exp2(top - finite(higher))
    total, acc = total * decay, acc * decay
    for own_top, own_total, part in loaded:
        weight = exp2(own_top - finite(higher))
        total, acc = total + own_total * weight, acc + part * weight
    return higher, total, acc


@cute.kernel
def merge(results: Results, splits: Int32, value_dim: cutlass.Constexpr, dtype: cutlass.Constexpr) -> None:
    """A thread takes four columns of one row through the splits, as the online softmax takes them through tiles."""
    place = (Int64(cute.arch.block_idx()[0]) * MERGE_THREADS + cute.arch.thread_idx()[0]) * 4
    row = place // value_dim
    cute.arch.griddepcontrol_wait()
    if row < results.rows:
        top, total, acc = Float32(-math.inf), Float32(0), cute.full(4, 0.0, Float32)
        for first in cutlass.range(0, splits, AT_ONCE, unroll=1):
            top, total, acc = _join(results, first, splits, row, place, value_dim, (top, total, acc))
        factor = conclude(top, total, row, results, place == row * value_dim)
        at(results.out, dtype, place, 4).store((acc * factor).to(dtype))

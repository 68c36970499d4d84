"""Writing an attention kernel's rows and their statistics straight from registers."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import cutlass
from cutlass import Float32, Int32, Int64, cute

from runner.kernels.common.sm90.primitives import at, emit, pack_pair
from runner.kernels.common.sm90.softmax import select
from runner.kernels.common.sm90.tiling import Tiling


class Results(NamedTuple):
    """Addresses of contiguous tensors."""

    out: Int64
    first: Int64  # lse, or row_max
    row_sum: Int64  # 0 for a normalised result
    partial: Int64  # fp32 [splits, rows, value_dim], not normalised
    partial_statistics: Int64  # fp32 [splits, rows, 2]: row_max, not scaled, and row_sum. A backward reads them too
    rows: Int64


def vector_of(values: list[Any], dtype: Any) -> cute.Tensor:
    vector = cute.make_rmem_tensor(len(values), dtype)
    for index, value in enumerate(values):
        vector[index] = value
    return vector


@cute.jit
def store_if(target: cute.Tensor, source: cute.Tensor, wanted: cutlass.Boolean) -> None:
    if wanted:
        target.store(source.load())


def store_stats(
    row_max: Float32, row_sum: Float32, scale: Float32 | float, row: Int64, results: Results, wanted: cutlass.Boolean
) -> Float32:
    """Write the row's statistics. Gives the factor for its output."""
    is_raw = results.row_sum != 0
    divisor = select(is_raw | (row_sum == 0), 1.0, row_sum)
    first = (row_max * scale + cute.math.log2(divisor, fastmath=True)) * math.log(2)
    store_if(at(results.first, Float32, row, 1), vector_of([first], Float32), wanted)
    store_if(at(results.row_sum, Float32, row, 1), vector_of([row_sum], Float32), wanted & is_raw)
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


def has_column(column: Int32, tiling: Tiling) -> cutlass.Boolean | bool:
    return tiling.value_dim % tiling.pv_width == 0 or column < tiling.value_dim


def runs_of(values: list[Float32], column: Int32, dtype: Any) -> Iterator[tuple[Int32, cute.Tensor]]:
    """Lanes swap pairs of a row's columns until each has 16 bytes in a run. Gives each run's first column, and it."""
    words = [pack_pair(low, high, dtype) for low, high in zip(values[0::2], values[1::2], strict=True)]
    for start in range(0, len(words), 4):
        yield column + 8 * start + cute.arch.lane_idx() % 4 * 8, vector_of(_transposed(words[start : start + 4]), Int32)


def store_row(
    values: list[Float32],
    row: Int64,
    column: Int32,
    wanted: cutlass.Boolean,
    results: Results,
    tiling: Tiling,
    dtype: Any,
) -> None:
    """The stores are predicated. A branch round each would keep one run's shuffles from overlapping the next one's."""
    code = "{\n.reg .pred p;\nsetp.ne.u32 p, $5, 0;\n@p st.global.v4.b32 [$0], {$1, $2, $3, $4};\n}"
    for own, run in runs_of(values, column, dtype):
        address = results.out + row * (2 * tiling.value_dim) + Int64(2 * own)
        emit(code, "l,r,r,r,r,r", address, *(run[word] for word in range(4)), Int32(wanted & has_column(own, tiling)))

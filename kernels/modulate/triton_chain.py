"""A block's three modulation steps as one Triton kernel. It reads x and the branch once, and writes three rows."""

import triton
import triton.language as tl
from torch import Tensor

from runner.kernels.common.checks import expect
from runner.kernels.common.devices import allocator, is_hopper
from runner.kernels.common.plans import Run
from runner.kernels.common.triton_tools import Launcher
from runner.kernels.modulate.triton_tiles import (
    batch_and_token,
    check_rows,
    load_row,
    load_table,
    load_table_row,
    prefetch_row,
    rows_ahead,
    warps_for,
)

AHEAD_KIB = 6144  # the fastest on an H200
KEEP = tl.constexpr("evict_last")  # a token reads eight rows of tables and weights, which should stay in L1


@triton.jit
def _modulate(
    normed: tl.tensor,
    Weight: tl.tensor,
    Shift: tl.tensor,
    weight_strides: tl.tensor,
    table_strides: tl.tensor,
    table_step: tl.tensor,
    row: tl.tensor,
    columns: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    """The scale's table follows the shift's."""
    weight = load_table(Weight, weight_strides, 0, columns, C, KEEP)
    scale = load_table(Shift + table_step, table_strides, row, columns, C, KEEP)
    return normed * tl.fma(weight, scale, weight) + load_table(Shift, table_strides, row, columns, C, KEEP)


@triton.jit
def _chain(
    X: tl.tensor,
    Branch: tl.tensor,
    Index: tl.tensor,
    Weights: tl.tensor,
    Tables: tl.tensor,
    First: tl.tensor,
    Second: tl.tensor,
    Last: tl.tensor,
    x_strides: tl.tensor,
    branch_strides: tl.tensor,
    index_stride: tl.tensor,
    weight_strides: tl.tensor,
    table_strides: tl.tensor,
    table_step: tl.tensor,
    tokens: tl.tensor,
    table_rows: tl.tensor,
    eps: tl.tensor,
    C: tl.constexpr,
    PIECE: tl.constexpr,
    BATCHED: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    PIECES: tl.constexpr = (C + PIECE - 1) // PIECE
    place, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, PIECE).to(tl.int64)
    batch, token = batch_and_token(tl.program_id(0), tokens, BATCHED)
    step = tl.cast(table_step, tl.int64)

    row, nan_if_unknown = load_table_row(Index + token * index_stride, table_rows)
    loaded = ()  # type: tuple[tl.tensor, ...]
    for i in tl.static_range(PIECES):
        x = load_row(X, x_strides, batch, token, i * PIECE + lanes, C, "past_l1")
        branch = load_row(Branch, branch_strides, batch, token, i * PIECE + lanes, C, "past_l1")
        loaded = loaded + (x, branch)  # noqa: RUF005
    if AHEAD:
        prefetch_row(X, x_strides, batch, token + AHEAD, tokens, C)
        prefetch_row(Branch, branch_strides, batch, token + AHEAD, tokens, C)

    lasts = ()  # type: tuple[tl.tensor, ...]
    hiddens = ()  # type: tuple[tl.tensor, ...]
    x_squares, hidden_squares = tl.zeros([PIECE], tl.float32), tl.zeros([PIECE], tl.float32)
    for i in tl.static_range(PIECES):
        columns, x, branch = i * PIECE + lanes, loaded[2 * i], loaded[2 * i + 1] * nan_if_unknown
        hidden = x + load_table(Tables + 2 * step, table_strides, row, columns, C, KEEP) * branch
        last = hidden + load_table(Tables + 5 * step, table_strides, row, columns, C, KEEP) * branch
        hiddens, lasts = hiddens + (hidden,), lasts + (last,)  # noqa: RUF005
        x_squares += x * x
        hidden_squares += hidden * hidden
    for i in tl.static_range(PIECES):  # after the gates' loads, since no load can move ahead of a store
        tl.store(Last + place * C + i * PIECE + lanes, lasts[i], i * PIECE + lanes < C)

    x_sum, hidden_sum = tl.split(tl.sum(tl.join(x_squares, hidden_squares), 0))
    x_factor, hidden_factor = tl.rsqrt(x_sum * (1 / C) + eps) * nan_if_unknown, tl.rsqrt(hidden_sum * (1 / C) + eps)
    for i in tl.static_range(PIECES):
        columns, x, hidden = i * PIECE + lanes, loaded[2 * i] * x_factor, hiddens[i] * hidden_factor
        first = _modulate(x, Weights, Tables, weight_strides, table_strides, step, row, columns, C)
        Weight, Shift = Weights + weight_strides[0], Tables + 3 * step
        second = _modulate(hidden, Weight, Shift, weight_strides, table_strides, step, row, columns, C)
        tl.store(First + place * C + columns, first, columns < C)
        tl.store(Second + place * C + columns, second, columns < C)


def plan(
    x: Tensor,
    branch: Tensor,
    index: Tensor,
    weights: Tensor,
    tables: Tensor,
    eps: float,
    warps: int | None = None,
    ahead_kib: int = AHEAD_KIB,
) -> Run:
    """`triton_rows.chain` for tensors laid out as these are."""
    if x.ndim != 3 or tables.ndim != 3 or not tables.shape[1]:
        raise ValueError("expected x [B,L,C], and tables [6,R,C] with at least one row")
    batch, tokens, width = shape = tuple(x.shape)
    expect(x, branch=(branch, shape), weights=(weights, (2, width)), tables=(tables, (6, tables.shape[1], width)))
    check_rows(x, index, batch * tokens)
    if 0 in shape:
        return lambda x, *_: tuple(x.new_empty(shape) for _ in range(3))
    warps = warps or warps_for(width)
    piece = warps * 32 * 8  # 16 bytes for each thread
    # Three pieces fit in 80 registers, and three such programs then share an SM. With two, the memory is often idle.
    limits = {"maxnreg": 80} if is_hopper(x) and x.itemsize == 2 and warps == 8 and width <= 3 * piece else {}
    launch = Launcher(
        *(_chain, batch * tokens, x),
        *(x.stride(), branch.stride(), index.stride(0), weights.stride(), tables.stride()[1:], tables.stride(0)),
        *(tokens, tables.shape[1], eps, width, piece, batch > 1, rows_ahead(ahead_kib, x, branch)),
        num_warps=warps,
        **limits,
    )
    new = allocator(shape, x.dtype, x.device)

    def run(x: Tensor, *others: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        outputs = new(), new(), new()
        launch(x, *others, *outputs)
        return outputs

    return run

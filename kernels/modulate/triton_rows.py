"""The modulated RMS norm and the gated residual in Triton. A program keeps one token's row in registers."""

import triton
import triton.language as tl
from torch import Tensor

from runner.kernels.common.checks import expect
from runner.kernels.common.devices import allocator
from runner.kernels.common.plans import Run, planned
from runner.kernels.common.triton_tools import Launcher
from runner.kernels.modulate import triton_chain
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
from runner.kernels.quantize.operands import operand_dtype
from runner.kernels.quantize.triton_operands import as_operand

EPS = 1e-6
NORM_AHEAD_KIB, RESIDUAL_AHEAD_KIB = 4096, 8192  # the fastest on an H200


@triton.jit
def _rows(
    X: tl.tensor,
    Branch: tl.tensor,
    Gate: tl.tensor,
    Weight: tl.tensor,
    Scale: tl.tensor,
    Shift: tl.tensor,
    Index: tl.tensor,
    Hidden: tl.tensor,
    Out: tl.tensor,
    x_strides: tl.tensor,
    branch_strides: tl.tensor,
    gate_strides: tl.tensor,
    weight_strides: tl.tensor,
    scale_strides: tl.tensor,
    shift_strides: tl.tensor,
    index_stride: tl.tensor,
    tokens: tl.tensor,
    table_rows: tl.tensor,
    eps: tl.tensor,
    C: tl.constexpr,
    PIECE: tl.constexpr,
    BATCHED: tl.constexpr,
    AHEAD: tl.constexpr,
    inverse_scale: tl.tensor,
    TO: tl.constexpr,
) -> None:
    # A row is several pieces, not one power of two: 5376 would be padded to 8192.
    # Without a norm the pieces are independent, and each is a program of its own.
    ACROSS: tl.constexpr = (C + PIECE - 1) // PIECE if Weight is None else 1
    PIECES: tl.constexpr = (C + PIECE - 1) // PIECE // ACROSS
    POLICY: tl.constexpr = "" if Weight is None else "evict_first"  # a norm's three tables should stay cached
    place = tl.program_id(0) // ACROSS
    batch, token = batch_and_token(place, tokens, BATCHED)
    place = place.to(tl.int64)
    lanes = (tl.program_id(0) % ACROSS * PIECE + tl.arange(0, PIECE)).to(tl.int64)

    loaded = ()
    for i in tl.static_range(PIECES):  # first, so that they are in flight while the index is awaited
        x = load_row(X, x_strides, batch, token, i * PIECE + lanes, C, POLICY)
        branch = x if Branch is None else load_row(Branch, branch_strides, batch, token, i * PIECE + lanes, C, POLICY)
        loaded = loaded + (x, branch)  # type: ignore[assignment]  # noqa: RUF005
    if AHEAD:
        prefetch_row(X, x_strides, batch, token + AHEAD, tokens, C)
        if Branch is not None:
            prefetch_row(Branch, branch_strides, batch, token + AHEAD, tokens, C)
    row, nan_if_unknown = load_table_row(Index + token * index_stride, table_rows)

    pieces = ()
    squares = tl.zeros([PIECE], tl.float32)
    for i in tl.static_range(PIECES):
        x = loaded[2 * i]
        if Branch is not None:
            x += load_table(Gate, gate_strides, row, i * PIECE + lanes, C, "") * nan_if_unknown * loaded[2 * i + 1]
        pieces = pieces + (x,)  # type: ignore[assignment]  # noqa: RUF005
        squares += x * x
    if Branch is not None:  # after every load, since no load can move ahead of a store
        for i in tl.static_range(PIECES):
            columns = i * PIECE + lanes
            tl.store(Hidden + place * C + columns, pieces[i], columns < C)
    if Weight is not None:
        factor = tl.rsqrt(tl.sum(squares) * (1 / C) + eps) * nan_if_unknown
        for i in tl.static_range(PIECES):
            columns = i * PIECE + lanes
            weight = load_table(Weight, weight_strides, 0, columns, C, "")
            gain = tl.fma(weight, load_table(Scale, scale_strides, row, columns, C, ""), weight)
            out = pieces[i] * factor * gain + load_table(Shift, shift_strides, row, columns, C, "")
            tl.store(Out + place * C + columns, as_operand(out, inverse_scale, TO), columns < C)


def plan_residual(
    x: Tensor,
    branch: Tensor | None,
    index: Tensor,
    gate: Tensor | None,
    weight: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    eps: float,
    warps: int | None = None,
    ahead_kib: int = RESIDUAL_AHEAD_KIB,
    *,
    to: str | None = None,
    input_scale: float = 1.0,
) -> Run:
    """For tensors laid out as these are. The run gives a list: hidden if there is a branch, out if there is a norm.

    With `to`, out is quantised to that format.
    """
    if not (weight is None) == (scale is None) == (shift is None):
        raise ValueError("weight, scale and shift come together")
    some_table = scale if gate is None else gate
    if x.ndim != 3 or some_table is None or some_table.ndim != 2 or not len(some_table):
        raise ValueError("expected x [B,L,C], and tables [R,C] with at least one row")
    batch, tokens, width = shape = tuple(x.shape)
    table = len(some_table), width
    expect(
        x,
        branch=(branch, shape),
        gate=(gate, table),
        weight=(weight, (width,)),
        scale=(scale, table),
        shift=(shift, table),
    )
    has_branch, has_norm = branch is not None, weight is not None
    warps = warps or (warps_for(width) if has_norm else 4)
    piece = warps * 32 * 8  # 16 bytes for each thread
    programs = batch * tokens * (1 if has_norm else triton.cdiv(width, piece))
    check_rows(x, index, programs)
    dtype = operand_dtype(x, width, to, input_scale)
    if 0 in shape:
        return lambda x, *_: [x.new_empty(shape, dtype=kind) for kind in [x.dtype] * has_branch + [dtype] * has_norm]
    strided = x, branch, gate, None if weight is None else weight[None], scale, shift
    strides = (None if tensor is None else tensor.stride() for tensor in strided)
    constants = width, piece, batch > 1, rows_ahead(ahead_kib, x, branch) if has_norm else 0, 1 / input_scale, to
    launch = Launcher(_rows, programs, x, *strides, index.stride(0), tokens, table[0], eps, *constants, num_warps=warps)
    new_hidden, new_out = (allocator(shape, kind, x.device) for kind in (x.dtype, dtype))

    def run(x: Tensor, branch: Tensor | None, index: Tensor, *tables: Tensor | None) -> list[Tensor]:
        hidden, out = new_hidden() if has_branch else None, new_out() if has_norm else None
        launch(x, branch, *tables, index, hidden, out)
        return [tensor for tensor in (hidden, out) if tensor is not None]

    return run


def plan_norm(
    x: Tensor,
    index: Tensor,
    weight: Tensor,
    scale: Tensor,
    shift: Tensor,
    eps: float,
    warps: int | None = None,
    ahead_kib: int = NORM_AHEAD_KIB,
) -> Run:
    """`rmsnorm_modulate` for tensors laid out as these are."""
    run = plan_residual(x, None, index, None, weight, scale, shift, eps, warps, ahead_kib)
    return lambda x, index, *tables: run(x, None, index, None, *tables)[0]


_norm, _residual, _chain = planned(plan_norm), planned(plan_residual), planned(triton_chain.plan)


def rmsnorm_modulate(
    x: Tensor,
    index: Tensor,
    weight: Tensor,
    scale: Tensor,
    shift: Tensor,
    eps: float = EPS,
    *,
    warps: int | None = None,
    ahead_kib: int = NORM_AHEAD_KIB,
) -> Tensor:
    """rms(x) · weight · (1 + scale[index]) + shift[index].

    Args:
        x: [B,L,C], bf16, fp16 or fp32, as are the weight and the tables.
        index: int32 or int64 [L], each token's row of the tables. One out of range gives that token NaN.
        weight: [C].
        scale, shift: [R,C].

    Returns:
        [B,L,C], in x's dtype.
    """
    return _norm((x, index, weight, scale, shift), eps, warps, ahead_kib)


def residual_modulate(
    x: Tensor,
    branch: Tensor,
    index: Tensor,
    gate: Tensor,
    weight: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    eps: float = EPS,
    *,
    warps: int | None = None,
    ahead_kib: int = RESIDUAL_AHEAD_KIB,
) -> Tensor | tuple[Tensor, Tensor]:
    """hidden = x + gate[index] · branch. With weight, scale and shift, also `rmsnorm_modulate` of it, unrounded.

    Args:
        x, branch: [B,L,C], bf16, fp16 or fp32, as are the weight and the tables.
        index: int32 or int64 [L], each token's row of the tables. One out of range gives that token NaN.
        gate, scale, shift: [R,C].
        weight: [C].

    Returns:
        hidden, or (hidden, out). Each is [B,L,C], in x's dtype.
    """
    hidden, *out = _residual((x, branch, index, gate, weight, scale, shift), eps, warps, ahead_kib)
    return (hidden, out[0]) if out else hidden


def chain(
    x: Tensor,
    branch: Tensor,
    index: Tensor,
    weights: Tensor,
    tables: Tensor,
    eps: float = EPS,
    *,
    warps: int | None = None,
    ahead_kib: int = triton_chain.AHEAD_KIB,
) -> tuple[Tensor, Tensor, Tensor]:
    """A block's three steps in one launch: a norm of x, a gated residual with its norm, and a second gated residual.

    Args:
        x, branch: [B,L,C], bf16, fp16 or fp32, as are the weights and the tables.
        index: int32 or int64 [L], each token's row of the tables. One out of range gives that token NaN.
        weights: [2,C], one for each norm.
        tables: [6,R,C]: shift, scale and gate for attention, then the same for the FFN.

    Returns:
        The first norm, the second norm and the last hidden state. Each is [B,L,C], in x's dtype.
    """
    return _chain((x, branch, index, weights, tables), eps, warps, ahead_kib)

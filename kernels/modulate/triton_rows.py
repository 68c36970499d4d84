"""The modulated RMS norm and the gated residual in Triton. A program keeps one token's row in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from runner.kernels.common.checks import expect
from runner.kernels.common.layouts import power_of_two
from runner.kernels.common.triton_tools import on_device_of

EPS = 1e-6
WIDEST = 32768


@triton.jit
def _load_row(
    X: tl.tensor,
    strides: tl.tensor,
    batch: tl.tensor,
    token: tl.tensor,
    columns: tl.tensor,
    C: tl.constexpr,
    POLICY: tl.constexpr,
) -> tl.tensor:
    start = X + batch * strides[0] + token * strides[1]
    return tl.load(start + columns * strides[2], columns < C, other=0.0, eviction_policy=POLICY).to(tl.float32)


@triton.jit
def _load_table(T: tl.tensor, strides: tl.tensor, row: tl.tensor, columns: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return tl.load(T + row * strides[0] + columns * strides[1], columns < C, other=0.0).to(tl.float32)


@triton.jit
def _rows(
    X: tl.tensor,
    Branch: tl.tensor,
    Gate: tl.tensor,
    Weight: tl.tensor,
    Scale: tl.tensor,
    Shift: tl.tensor,
    x_strides: tl.tensor,
    branch_strides: tl.tensor,
    gate_strides: tl.tensor,
    weight_strides: tl.tensor,
    scale_strides: tl.tensor,
    shift_strides: tl.tensor,
    Index: tl.tensor,
    index_stride: tl.tensor,
    Hidden: tl.tensor,
    Out: tl.tensor,
    tokens: tl.tensor,
    table_rows: tl.tensor,
    eps: tl.tensor,
    C: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    # A row is several pieces, not one power of two: 5376 would be padded to 8192.
    # Without a norm the pieces are independent, and each is a program of its own.
    ACROSS: tl.constexpr = (C + PIECE - 1) // PIECE if Weight is None else 1
    PIECES: tl.constexpr = (C + PIECE - 1) // PIECE // ACROSS
    POLICY: tl.constexpr = "" if Weight is None else "evict_first"  # a norm's three tables should stay cached
    place = tl.program_id(0) // ACROSS
    place, batch, token = place.to(tl.int64), (place // tokens).to(tl.int64), (place % tokens).to(tl.int64)
    lanes = (tl.program_id(0) % ACROSS * PIECE + tl.arange(0, PIECE)).to(tl.int64)

    loaded = ()
    for i in tl.static_range(PIECES):  # first, so that they are in flight while the index is awaited
        x = _load_row(X, x_strides, batch, token, i * PIECE + lanes, C, POLICY)
        branch = x if Branch is None else _load_row(Branch, branch_strides, batch, token, i * PIECE + lanes, C, POLICY)
        loaded = loaded + (x, branch)  # type: ignore[assignment]  # noqa: RUF005
    row = tl.load(Index + token * index_stride).to(tl.int64)
    known = (row >= 0) & (row < table_rows)
    row, nan_if_unknown = tl.where(known, row, 0), tl.where(known, 1.0, float("nan"))

    pieces = ()
    squares = tl.zeros([PIECE], tl.float32)
    for i in tl.static_range(PIECES):
        x = loaded[2 * i]
        if Branch is not None:
            x += _load_table(Gate, gate_strides, row, i * PIECE + lanes, C) * nan_if_unknown * loaded[2 * i + 1]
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
            gain = _load_table(Weight, weight_strides, 0, columns, C) * (
                1 + _load_table(Scale, scale_strides, row, columns, C)
            )
            out = pieces[i] * factor * gain + _load_table(Shift, shift_strides, row, columns, C)
            tl.store(Out + place * C + columns, out, columns < C)


def _launch(
    x: Tensor,
    index: Tensor,
    branch: Tensor | None,
    gate: Tensor | None,
    weight: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    eps: float,
    warps: int | None,
) -> list[Tensor]:
    some_table = scale if gate is None else gate
    if x.ndim != 3 or some_table is None or some_table.ndim != 2 or not len(some_table):
        raise ValueError("expected x [B,L,C], and tables [R,C] with at least one row")
    (batch, tokens, width), table = x.shape, (len(some_table), x.shape[2])
    expect(
        x,
        branch=(branch, x.shape),
        gate=(gate, table),
        weight=(weight, (width,)),
        scale=(scale, table),
        shift=(shift, table),
    )
    if index.shape != (tokens,) or index.dtype not in (torch.int32, torch.int64) or index.device != x.device:
        raise ValueError(f"expected index [{tokens}], int32 or int64, on {x.device}")
    warps = warps or (4 if weight is None else min(power_of_two(width // 768), 32))
    piece = warps * 32 * 8  # 16 bytes for each thread
    programs = batch * tokens * (triton.cdiv(width, piece) if weight is None else 1)
    if width > WIDEST or programs >= 2**31:
        raise NotImplementedError(f"takes rows up to {WIDEST} wide, and fewer than 2^31 pieces of them")
    hidden, out = (None if wanted is None else x.new_empty(x.shape) for wanted in (branch, weight))
    tensors = (x, branch, gate, None if weight is None else weight[None], scale, shift)
    if x.numel():
        with on_device_of(x):
            _rows[(programs,)](
                *tensors,
                *(None if tensor is None else tensor.stride() for tensor in tensors),
                *(index, index.stride(0), hidden, out, tokens, table[0], eps),
                C=width,
                PIECE=piece,
                num_warps=warps,
                enable_fp_fusion=True,
            )
    return [tensor for tensor in (hidden, out) if tensor is not None]


def rmsnorm_modulate(
    x: Tensor,
    index: Tensor,
    weight: Tensor,
    scale: Tensor,
    shift: Tensor,
    eps: float = EPS,
    *,
    warps: int | None = None,
) -> Tensor:
    """rms(x) · weight · (1 + scale[index]) + shift[index], for x [B,L,C]. An index out of range gives a row of NaN."""
    return _launch(x, index, None, None, weight, scale, shift, eps, warps)[0]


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
) -> Tensor | tuple[Tensor, Tensor]:
    """hidden = x + gate[index] · branch. With weight, scale and shift, also rmsnorm_modulate of it, unrounded."""
    if not (weight is None) == (scale is None) == (shift is None):
        raise ValueError("weight, scale and shift come together")
    hidden, *out = _launch(x, index, branch, gate, weight, scale, shift, eps, warps)
    return (hidden, out[0]) if out else hidden


def chain(
    x: Tensor, branch: Tensor, index: Tensor, weights: Tensor, tables: Tensor, eps: float = EPS
) -> tuple[Tensor, Tensor, Tensor]:
    """A block's three steps in a row, as in references.modulate.chain."""
    first = rmsnorm_modulate(x, index, weights[0], tables[1], tables[0], eps)
    hidden, second = residual_modulate(x, branch, index, tables[2], weights[1], tables[4], tables[3], eps)
    return first, second, _launch(hidden, index, branch, tables[5], None, None, None, eps, None)[0]

"""Block-sparse attention in Triton. A program takes 64 queries through the list of key parts that they attend to."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from runner.kernels.common.layouts import for_tma, power_of_two
from runner.kernels.common.triton_softmax import (
    FIRST_SHIFT,
    LN2,
    exact_online_softmax,
    needs_exact_pass,
    online_softmax,
)
from runner.kernels.common.triton_tools import descriptor, dot, on_device_of
from runner.kernels.sparse_attention.checks import check_heads, check_tiles
from runner.kernels.sparse_attention.triton_index import Index, build_index


class Packing(NamedTuple):
    """For queries and outputs that are not in tiles, and whose result gains coarse[tile] · gate."""

    source: Tensor  # each slot's token, or −1
    gate: Tensor  # like q
    coarse: Tensor  # fp32 [B,H,n,D], contiguous


@triton.jit
def _at(
    X: tl.tensor, strides: tl.tensor, batch: tl.tensor, head: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    start = X + batch.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[1]
    return start + rows.to(tl.int64)[:, None] * strides[2] + columns.to(tl.int64)[None, :] * strides[3]


@triton.jit
def _apply_mask(scores: tl.tensor, Sizes: tl.tensor, key: tl.tensor, PER_TILE: tl.constexpr) -> tl.tensor:
    """Hides the padding among the 64 keys from `key` on."""
    real = tl.arange(0, 64) < tl.load(Sizes + key // (64 * PER_TILE)) - key % (64 * PER_TILE)
    return tl.where(real[None, :], scores, -float("inf"))


@triton.jit(do_not_specialize=["heads", "tiles"])
def _forward(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    Out: tl.tensor,
    Lse: tl.tensor,
    Parts: tl.tensor,
    Counts: tl.tensor,
    Order: tl.tensor,
    Sizes: tl.tensor,
    Source: tl.tensor,
    Gate: tl.tensor,
    Coarse: tl.tensor,
    q_strides: tl.tensor,
    out_strides: tl.tensor,
    gate_strides: tl.tensor,
    heads: tl.tensor,
    tiles: tl.tensor,
    scale: tl.tensor,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PER_TILE: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    row = tl.load(Order + tl.program_id(0) // PER_TILE)
    sequence = (row // tiles).to(tl.int32)
    batch, head = sequence // heads, sequence % heads
    slots = ((row % tiles).to(tl.int32) * PER_TILE + tl.program_id(0) % PER_TILE) * 64 + tl.arange(0, 64)
    columns = tl.arange(0, BLOCK_D)
    tokens = slots
    if Source is not None:
        tokens = tl.load(Source + slots)
    inside = (tokens >= 0)[:, None] & (columns < D)[None, :]

    q = tl.load(_at(Q, q_strides, batch, head, tokens, columns), inside, other=0.0)
    q = tl.where(tl.load(Counts + 2 * row + 1) > 0, q, 0.0).to(q.dtype)  # a computed operand stays in registers
    acc = tl.zeros([64, BLOCK_D], tl.float32)
    shift, row_sum = tl.full([64], FIRST_SHIFT, tl.float32), tl.zeros([64], tl.float32)
    parts = Parts + row * tiles * PER_TILE
    full, every = tl.load(Counts + 2 * row), tl.load(Counts + 2 * row + 1)
    for number in tl.range(0, full, num_stages=STAGES):
        key = tl.load(parts + number).to(tl.int32) * 64
        k, v = K.load([batch, head, key, 0]).reshape(64, BLOCK_D), V.load([batch, head, key, 0]).reshape(64, BLOCK_D)
        acc, shift, row_sum = online_softmax(dot(q, k.T, None), v, acc, shift, row_sum, scale)
    for number in tl.range(full, every, num_stages=STAGES):
        key = tl.load(parts + number).to(tl.int32) * 64
        k, v = K.load([batch, head, key, 0]).reshape(64, BLOCK_D), V.load([batch, head, key, 0]).reshape(64, BLOCK_D)
        scores = _apply_mask(dot(q, k.T, None), Sizes, key, PER_TILE)
        acc, shift, row_sum = online_softmax(scores, v, acc, shift, row_sum, scale)
    if needs_exact_pass(shift):
        acc, row_max, row_sum = tl.zeros_like(acc), tl.full([64], -float("inf"), tl.float32), tl.zeros_like(row_sum)
        for number in tl.range(0, every, num_stages=1):
            key = tl.load(parts + number).to(tl.int32) * 64
            k = K.load([batch, head, key, 0]).reshape(64, BLOCK_D)
            v = V.load([batch, head, key, 0]).reshape(64, BLOCK_D)
            scores = _apply_mask(dot(q, k.T, None), Sizes, key, PER_TILE)
            acc, row_max, row_sum = exact_online_softmax(scores, v, acc, row_max, row_sum, scale)
        shift = row_max * scale

    divisor = tl.where(row_sum == 0, 1.0, row_sum)
    acc *= (1 / divisor)[:, None]
    if Source is not None:
        coarse = tl.load(Coarse + row * D + columns, columns < D, other=0.0)
        acc += coarse[None, :] * tl.load(_at(Gate, gate_strides, batch, head, tokens, columns), inside, other=0.0)
    else:
        tl.store(Lse + sequence.to(tl.int64) * tiles * (64 * PER_TILE) + slots, (shift + tl.log2(divisor)) * LN2)
    tl.store(_at(Out, out_strides, batch, head, tokens, columns), acc.to(Out.dtype.element_ty), inside)


def attend(
    q: Tensor, k: Tensor, v: Tensor, index: Index, out: Tensor, extra: Tensor | Packing, stages: int | None = None
) -> None:
    """Every tensor is [B,H,rows,D]. `extra` is where the log-sum-exp goes, or a packing."""
    (_, heads, length, head_dim), tiles = k.shape, len(index.sizes)
    lse, packing = (None, extra) if isinstance(extra, Packing) else (extra, None)
    block_d, per_tile = power_of_two(head_dim, 16), length // tiles // 64
    try:
        with on_device_of(q):
            _forward[(len(index.order) * per_tile,)](
                *(q, descriptor(for_tma(k), 64, block_d), descriptor(for_tma(v), 64, block_d), out, lse, *index),
                *(packing or (None, None, None)),
                *(q.stride(), out.stride(), packing and packing.gate.stride()),
                *(heads, tiles, math.log2(math.e) / math.sqrt(head_dim)),
                D=head_dim,
                BLOCK_D=block_d,
                PER_TILE=per_tile,
                STAGES=stages or 3,
                enable_fp_fusion=True,
            )
    except triton.OutOfResources as error:
        raise NotImplementedError(f"{stages} stages need more shared memory than the GPU has") from error


def prepared(like: Tensor, fill: Callable[..., None]) -> Callable[..., tuple[Tensor, Tensor]]:
    """A function of (q, k, v) that makes out and lse, and hands all five to `fill`."""
    shape, device = like.shape, like.device

    def call(q: Tensor, k: Tensor, v: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
        check_heads(q, k=k, v=v)
        if q.shape != shape or q.device != device:
            raise ValueError(f"this was prepared for {list(shape)} on {device}")
        out, lse = q.new_empty(shape), q.new_empty(shape[:3], dtype=torch.float32)
        if out.numel():
            fill(q, k, v, out, lse)
        return out, lse

    return call


def prepare(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, sizes: Tensor, *, stages: int | None = None
) -> Callable[..., tuple[Tensor, Tensor]]:
    """`sparse_attention` for this mask and these shapes, with its index built once. It then needs only (q, k, v)."""
    check_heads(q, k=k, v=v)
    index = build_index(mask, sizes, check_tiles(q, mask, sizes))
    return prepared(q, lambda q, k, v, out, lse: attend(q, k, v, index, out, lse, stages))


def sparse_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, sizes: Tensor, *, stages: int | None = None
) -> tuple[Tensor, Tensor]:
    """Block-sparse attention. Tile i attends to the first sizes[j] keys of each tile j with mask[i,j].

    Args:
        q, k, v: [B,H,n·E,D], bf16 or fp16. A tile's E slots are 64, 128 or 256, and D is a multiple of 8 up to 128.
            Padding must be finite.
        mask: bool [B,H,n,n].
        sizes: int32 [n], the real tokens at the front of each tile.

    Returns:
        out, like q, and lse, fp32 [B,H,n·E]. A row with no keys has out = 0 and lse = −∞.
    """
    return prepare(q, k, v, mask, sizes, stages=stages)(q, k, v)

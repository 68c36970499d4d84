"""The norm and rotation of q or k, in the pass that pools it.

A program walks through one tile's tokens for a few heads. A thread keeps its channels throughout, so the sums for the
tile's mean never leave its registers.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from runner.kernels.common.layouts import power_of_two
from runner.kernels.common.triton_ptx import can_prefetch, prefetch, widen
from runner.kernels.common.triton_tools import on_device_of
from runner.references.video_tiles import Geometry


@triton.jit(do_not_specialize=["tiles", "tokens"])
def _rope_pool(
    X: tl.tensor,
    Weight: tl.tensor,
    Cos: tl.tensor,
    Sin: tl.tensor,
    Source: tl.tensor,
    Sizes: tl.tensor,
    Out: tl.tensor,
    Means: tl.tensor,
    strides: tl.tensor,
    tiles: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    R: tl.constexpr,
    RUN: tl.constexpr,
    SLOTS: tl.constexpr,
    TILED: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
    STEP: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    GROUPS: tl.constexpr = (H + BLOCK_H - 1) // BLOCK_H
    program = tl.program_id(0)
    first_head = (program % GROUPS * BLOCK_H).to(tl.int64)
    tile, batch = program // GROUPS % tiles, (program // GROUPS // tiles).to(tl.int64)
    heads, lanes = first_head + tl.arange(0, BLOCK_H)[:, None], tl.arange(0, BLOCK_D)
    across = tl.max_contiguous(tl.multiple_of(lanes + tl.where(lanes < R // 2, R // 2, -(R // 2)), RUN), RUN)
    channels = tl.broadcast_to(lanes[None, :], BLOCK_H, BLOCK_D)
    partners = tl.broadcast_to(across[None, :], BLOCK_H, BLOCK_D)
    exists, rotates = (heads < H) & (channels < D), (heads < H) & (channels < R)
    weight = widen(tl.load(Weight + channels, exists, other=0.0))
    partner_weight = widen(tl.load(Weight + partners, rotates, other=0.0)) * tl.where(channels < R // 2, -1.0, 1.0)

    X += batch * strides[0]
    Source += tile * SLOTS
    size, row = tl.load(Sizes + tile), (batch * H + heads) * tiles + tile
    total = tl.zeros([BLOCK_H, BLOCK_D], tl.float32)
    for first in range(0, size, STEP):
        loaded = ()  # type: tuple[tl.tensor, ...]
        for i in tl.static_range(STEP):  # a slot past the last token reads token 0, and is not used
            token = tl.maximum(tl.load(Source + first + i), 0).to(tl.int64)
            start = X + token * strides[1] + heads * strides[2]
            own, partner = tl.load(start + channels, exists, other=0.0), tl.load(start + partners, rotates, other=0.0)
            cos = tl.load(Cos + token * R + channels, rotates, other=1.0)
            sin = tl.load(Sin + token * R + channels, rotates, other=0.0)
            loaded = loaded + (token, own, partner, cos, sin)  # noqa: RUF005
        if AHEAD:
            for i in tl.static_range(STEP):
                later = tl.load(Source + first + AHEAD + i, first + AHEAD + i < size, other=-1).to(tl.int64)
                prefetch(X + later * strides[1] + first_head * D, 2 * BLOCK_H * D, later >= 0)
        for i in tl.static_range(STEP):
            x = widen(loaded[5 * i + 1])
            out = x * weight * widen(loaded[5 * i + 3])
            out += widen(loaded[5 * i + 2]) * partner_weight * widen(loaded[5 * i + 4])
            out *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) * (1 / D) + eps)
            is_real = first + i < size
            total = tl.where(is_real, total + out, total)
            place = row * SLOTS + first + i if TILED else (batch * tokens + loaded[5 * i]) * H + heads
            tl.store(Out + place * D + channels, out, (heads < H) & (channels < tl.where(is_real, D, 0)))
    if TILED:
        for slot in range(size, SLOTS):
            tl.store(Out + (row * SLOTS + slot) * D + channels, 0.0, exists)
    tl.store(Means + row * D + channels, total / size, exists)


def rope_pool(
    x: Tensor,
    weight: Tensor,
    cos: Tensor,
    sin: Tensor,
    eps: float,
    geometry: Geometry,
    out: Tensor,
    tiled: bool,
    *,
    step: int = 4,
    ahead: int = 4,
    warps: int = 2,
) -> Tensor:
    """Fills the contiguous `out`, tiled or packed, with `qknorm_rope` of x [B,L,H,D]. Gives the tiles' means."""
    x = x if x.stride(3) == 1 else x.contiguous()
    (batch, tokens, heads, head_dim), tiles, rotary_dim = x.shape, len(geometry.sizes), cos.shape[1]
    means, block_d = x.new_empty(batch, heads, tiles, head_dim, dtype=torch.float32), power_of_two(head_dim)
    block_h = warps * 32 * 8 // block_d
    heads_adjoin = x.stride(2) == head_dim and heads % block_h == 0
    with on_device_of(x):
        _rope_pool[(batch * tiles * triton.cdiv(heads, block_h),)](
            *(x, weight.contiguous(), cos.contiguous(), sin.contiguous(), geometry.source, geometry.sizes, out, means),
            *(x.stride()[:3], tiles, tokens, eps, heads, head_dim, rotary_dim, math.gcd(rotary_dim // 2, 8)),
            *(len(geometry.source) // tiles, tiled, block_h, block_d, step),
            AHEAD=ahead if heads_adjoin and can_prefetch(x) else 0,
            num_warps=warps,
            enable_fp_fusion=True,
        )
    return means

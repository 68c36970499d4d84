"""The per-head RMS norm and rotation in Triton. A program takes several heads of one token, which share its angles."""

import math

import triton
import triton.language as tl
from torch import Tensor

from runner.kernels.common.checks import expect
from runner.kernels.common.devices import allocator
from runner.kernels.common.layouts import power_of_two
from runner.kernels.common.plans import Run, planned
from runner.kernels.common.triton_ptx import widen
from runner.kernels.common.triton_tools import Launcher


@triton.jit
def _norm_and_rotate(
    X: tl.tensor,
    Weight: tl.tensor,
    Cos: tl.tensor,
    Sin: tl.tensor,
    Out: tl.tensor,
    x_strides: tl.tensor,
    weight_stride: tl.tensor,
    cos_strides: tl.tensor,
    sin_strides: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    HALF: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PASSES: tl.constexpr,
) -> None:
    GROUPS: tl.constexpr = (H + BLOCK_H * PASSES - 1) // (BLOCK_H * PASSES)
    row = tl.program_id(0) // GROUPS
    batch, token = (row // tokens).to(tl.int64), (row % tokens).to(tl.int64)
    heads = (tl.program_id(0) % GROUPS * BLOCK_H * PASSES + tl.arange(0, BLOCK_H)).to(tl.int64)[:, None]
    channels = tl.arange(0, BLOCK_D).to(tl.int64)
    # A channel's partner belongs to another thread. Reading it again, from L1, is cheaper than exchanging it.
    partners = tl.max_contiguous(tl.multiple_of(tl.where(channels < HALF, channels + HALF, channels - HALF), RUN), RUN)
    # Loaded at the full tile's shape, the tables arrive in the layout of x and need no shuffles.
    channels = tl.broadcast_to(channels[None, :], BLOCK_H, BLOCK_D)
    partners = tl.broadcast_to(partners[None, :], BLOCK_H, BLOCK_D)
    exists, rotates = channels < D, channels < 2 * HALF

    loaded = ()  # type: tuple[tl.tensor, ...]
    for i in tl.static_range(PASSES):  # all loads first, since none can move ahead of a store
        head = heads + i * BLOCK_H
        start = X + batch * x_strides[0] + token * x_strides[1] + head * x_strides[2]
        own = tl.load(start + channels * x_strides[3], (head < H) & exists, other=0.0)
        partner = tl.load(start + partners * x_strides[3], (head < H) & rotates, other=0.0)
        loaded = loaded + (own, partner)  # noqa: RUF005
    cos = widen(tl.load(Cos + token * cos_strides[0] + channels * cos_strides[1], rotates, other=1.0))
    sin = widen(tl.load(Sin + token * sin_strides[0] + channels * sin_strides[1], rotates, other=0.0))
    own_factor = cos * widen(tl.load(Weight + channels * weight_stride, exists, other=0.0))
    partner_weight = widen(tl.load(Weight + partners * weight_stride, rotates, other=0.0))
    partner_factor = tl.where(channels < HALF, -sin, sin) * partner_weight

    for i in tl.static_range(PASSES):
        head, x = heads + i * BLOCK_H, widen(loaded[2 * i])
        out = x * own_factor + widen(loaded[2 * i + 1]) * partner_factor
        out *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) * (1 / D) + eps)
        tl.store(Out + (row.to(tl.int64) * H + head) * D + channels, out, (head < H) & exists)


def plan(
    x: Tensor,
    weight: Tensor,
    cos: Tensor,
    sin: Tensor,
    eps: float,
    block_h: int | None = None,
    passes: int = 4,
    warps: int = 1,
) -> Run:
    """`qknorm_rope` for tensors laid out as these are."""
    if x.ndim != 4 or cos.ndim != 2 or cos.shape[1] % 2 or cos.shape[1] > x.shape[3]:
        raise ValueError(
            f"expected x [B,L,H,D] and cos [L,R] with an even R ≤ D; got {list(x.shape)}, {list(cos.shape)}"
        )
    (batch, tokens, heads, head_dim), half = x.shape, cos.shape[1] // 2
    expect(x, weight=(weight, (head_dim,)), cos=(cos, (tokens, 2 * half)), sin=(sin, (tokens, 2 * half)))
    block_d = power_of_two(head_dim)
    block_h = block_h or max(warps * 32 * 8 // block_d, 1)  # a pass gives each thread 8 channels
    passes = max(min(passes, triton.cdiv(heads, block_h)), 1)
    programs = batch * tokens * triton.cdiv(heads, block_h * passes)
    if head_dim > 1024 or programs >= 2**31:
        raise NotImplementedError("takes head dims up to 1024, and fewer than 2^31 groups of heads")
    shape = tuple(x.shape)
    if 0 in shape:
        return lambda x, *_: x.new_empty(shape)
    launch = Launcher(
        *(_norm_and_rotate, programs, x),
        *(x.stride(), weight.stride(0), cos.stride(), sin.stride(), tokens, eps),
        *(heads, head_dim, half, math.gcd(half, 8, block_d), block_h, block_d, passes),
        num_warps=warps,
    )
    new_out = allocator(shape, x.dtype, x.device)

    def run(x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        out = new_out()
        launch(x, weight, cos, sin, out)
        return out

    return run


_planned = planned(plan)


def qknorm_rope(
    x: Tensor,
    weight: Tensor,
    cos: Tensor,
    sin: Tensor,
    eps: float = 1e-6,
    *,
    block_h: int | None = None,
    passes: int = 4,
    warps: int = 1,
) -> Tensor:
    """n = rms(x) · weight for each head; channels c and c + R/2 of n then rotate, for c below R/2.

    Args:
        x: [B,L,H,D], bf16, fp16 or fp32, as are the others.
        weight: [D].
        cos, sin: [L,R], with an even R up to D.

    Returns:
        [B,L,H,D], in x's dtype.
    """
    return _planned((x, weight, cos, sin), eps, block_h, passes, warps)

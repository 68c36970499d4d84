"""Rounding to FP4 and back. Hopper has no instruction for it, and every result is exact in bf16 and in fp16."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from runner.kernels.common.layouts import power_of_two
from runner.kernels.common.triton_tools import on_device_of


@triton.jit
def nearest(size: tl.tensor, LEAST: tl.constexpr, MANTISSA: tl.constexpr) -> tl.tensor:
    """In a format whose smallest normal number is LEAST. Adding a large power of two rounds, with ties to even."""
    power = tl.maximum((size.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True), LEAST)
    return tl.fma(power, -(2.0 ** (23 - MANTISSA)), tl.fma(power, 2.0 ** (23 - MANTISSA), size))


@triton.jit
def e4m3(size: tl.tensor) -> tl.tensor:
    return nearest(tl.minimum(size, 448.0), 2.0**-6, 3)


@triton.jit
def round_and_scale(codes: tl.tensor, group_scales: tl.tensor) -> tl.tensor:
    """fp32 `codes`, rounded to FP4, times fp16 `group_scales`: two at a time, in four instructions.

    Codes must come times 2^-14. FP4's subnormal numbers are then fp16's, so one mask rounds them all. Ties round up.
    """
    code: tl.constexpr = (
        "{ .reg .b32 t; cvt.rz.f16x2.f32 t, $2, $1; add.u32 t, t, 0x01000100; and.b32 t, t, 0xFE00FE00; "
        "mul.rn.f16x2 $0, t, $3; }"
    )
    return tl.inline_asm_elementwise(code, "=r,f,f,r", [codes, group_scales], tl.float16, is_pure=True, pack=2)


@triton.jit(do_not_specialize=["heads", "length"])
def _through_fp4(
    X: tl.tensor,
    Out: tl.tensor,
    strides: tl.tensor,
    heads: tl.tensor,
    length: tl.tensor,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
    OVER_TOKENS: tl.constexpr,
) -> None:
    blocks = tl.cdiv(length, 64)
    sequence = (tl.program_id(0) // blocks).to(tl.int64)
    if OVER_TOKENS:  # loaded in this shape, a group stays within a thread
        rows = 16 * tl.arange(0, 4)[:, None, None] + tl.arange(0, 16)[None, :, None]
        columns = tl.arange(0, BLOCK_D).to(tl.int64)[None, None, :]
    else:
        rows, columns = tl.arange(0, 64)[:, None], tl.arange(0, BLOCK_D).to(tl.int64)[None, :]
    rows = (tl.program_id(0) % blocks * 64 + rows).to(tl.int64)
    inside = (rows < length) & (columns < D)
    start = X + sequence // heads * strides[0] + sequence % heads * strides[1]
    x = tl.load(start + rows * strides[2] + columns * strides[3], inside, other=0.0).to(tl.float32)
    if not OVER_TOKENS:
        x = x.reshape(4 * BLOCK_D, 16)
    scale = e4m3(tl.div_rn(tl.max(tl.abs(x), 1, keep_dims=True), 6.0))
    size = nearest(tl.minimum(tl.abs(x) * tl.div_rn(1.0, tl.where(scale == 0, 1.0, scale)), 6.0), 1.0, 1) * scale
    rounded = tl.where(x != x, x, tl.where(x < 0, -size, size)).reshape(inside.shape)
    tl.store(Out + (sequence * length + rows) * D + columns, rounded.to(Out.dtype.element_ty), inside)


def through_fp4(x: Tensor, over_tokens: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    """[B,H,L,D], quantised in groups of 16 channels or of 16 tokens, and decoded."""
    (batch, heads, length, head_dim), out = x.shape, x.new_empty(x.shape, dtype=dtype)
    with on_device_of(x):
        _through_fp4[(batch * heads * triton.cdiv(length, 64),)](
            *(x, out, x.stride(), heads, length),
            D=head_dim,
            BLOCK_D=power_of_two(head_dim),
            OVER_TOKENS=over_tokens,
            num_warps=max(1, power_of_two(head_dim) // 64) if over_tokens else 4,
            enable_fp_fusion=False,  # a product must round before the sum that rounds it again
        )
    return out

"""The NVFP4 linear without FP4 units: decode both operands to bf16, which is exact, and multiply with cuBLAS.

A block's linears reuse each operand thousands of times, so decoding once beats decoding inside the multiply's loop.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from runner.kernels.common.checks import expect
from runner.kernels.common.triton_tools import on_device_of
from runner.kernels.nvfp4.scale_layout import padded_shape, scale_offsets
from runner.references.nvfp4 import scaled_product

ROWS, BLOCKS = 8, 16


@triton.jit
def _as_half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _decode(
    Codes: tl.tensor,
    Scales: tl.tensor,
    Out: tl.tensor,
    strides: tl.tensor,
    m: tl.tensor,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Moved to the low end of fp16's exponent, both formats read as their values times a power of two."""
    ACROSS: tl.constexpr = (K // 16 + BLOCKS - 1) // BLOCKS
    rows = (tl.program_id(0) // ACROSS * ROWS + tl.arange(0, ROWS))[:, None]
    first = tl.program_id(0) % ACROSS * BLOCKS
    blocks, places = (first + tl.arange(0, BLOCKS))[None, :], (first * 8 + tl.arange(0, BLOCKS * 8))[None, :]
    start = Codes + rows.to(tl.int64) * strides[0] + places.to(tl.int64) * strides[1]
    pairs = tl.load(start, (rows < m) & (places < K // 2), other=0).to(tl.int32)
    byte = tl.load(Scales + scale_offsets(rows, blocks, K), (rows < m) & (blocks < K // 16), other=0).to(tl.int32)

    codes = tl.interleave(pairs, pairs >> 4).reshape(ROWS, BLOCKS, 16)
    scale = tl.where(
        byte & 0x7F == 0x7F, float("nan"), _as_half((byte & 0x7F) << 7 | (byte & 0x80) << 8) * 2.0 ** (8 + 14)
    )
    values = _as_half((codes & 7) << 9 | (codes & 8) << 12) * scale[:, :, None]
    columns = (first * 16 + tl.arange(0, BLOCKS * 16))[None, :]
    tl.store(Out + rows.to(tl.int64) * K + columns, values.reshape(ROWS, BLOCKS * 16), (rows < m) & (columns < K))


def decode(codes: Tensor, scales: Tensor) -> Tensor:
    """Each code times its block's scale, which is exact in bf16.

    Args:
        codes: uint8 [M,K/2], with 16 dividing K.
        scales: uint8 [128·⌈M/128⌉, 4·⌈K/64⌉], in the 128×4 layout.

    Returns:
        bf16 [M,K].
    """
    if codes.ndim != 2 or codes.shape[1] % 8:
        raise ValueError(f"expected codes [M,K/2] with 16 dividing K; got {list(codes.shape)}")
    m, k = len(codes), 2 * codes.shape[1]
    expect(codes, (torch.uint8,), scales=(scales, padded_shape(m, k)))
    if max(m, k) > 2**30:
        raise NotImplementedError("takes M and K up to 2^30")
    out = codes.new_empty(m, k, dtype=torch.bfloat16)
    if out.numel():
        with on_device_of(codes):
            grid = (triton.cdiv(m, ROWS) * triton.cdiv(k // 16, BLOCKS),)
            _decode[grid](codes, scales.contiguous(), out, codes.stride(), m, k, ROWS, BLOCKS, enable_fp_fusion=True)
    return out


def linear(x_codes: Tensor, x_scales: Tensor, w_codes: Tensor, w_scales: Tensor, alpha: float) -> Tensor:
    """alpha · x · wᵀ, for operands that `quantize` made.

    Args:
        x_codes, w_codes: uint8 [M,K/2] and [N,K/2].
        x_scales, w_scales: their uint8 block scales, in the 128×4 layout.
        alpha: one over the product of the two global scales.

    Returns:
        bf16 [M,N].
    """
    if x_codes.shape[1:] != w_codes.shape[1:]:
        raise ValueError(f"x and w must have one K; their codes are {list(x_codes.shape)} and {list(w_codes.shape)}")
    return scaled_product(decode(x_codes, x_scales), decode(w_codes, w_scales), float(alpha))

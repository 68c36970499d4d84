"""NVFP4 quantisation in Triton, bit for bit as the reference. Hopper has no FP4 conversion, so adders round.

Adding a large power of two pushes a value's fraction out of the mantissa. What is left in the low bits is the value
rounded to nearest, ties to even, in steps that the power of two chooses.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from runner.kernels.common.checks import expect
from runner.kernels.common.devices import allocator
from runner.kernels.common.plans import Run, planned
from runner.kernels.common.triton_ptx import can_prefetch, prefetch, saturated_fma, shift_in_sign
from runner.kernels.common.triton_tools import Launcher
from runner.kernels.nvfp4.scale_layout import padded_shape, scale_offsets

WHOLE = tl.constexpr(2.0**23)
WHOLES = tl.constexpr(0x4B000000 * 0x11111111 % 2**32)  # its bits, added once for each nibble of a word


@triton.jit
def _e4m3(x: tl.tensor) -> tl.tensor:
    """The nearest e4m3 value to x in [0, 448], and its byte."""
    exponent = tl.maximum(x.to(tl.int32, bitcast=True) >> 23, 127 - 6)
    offset = ((exponent + 20) << 23).to(tl.float32, bitcast=True)  # keeps three bits of the mantissa
    total = x + offset
    return total - offset, (total.to(tl.int32, bitcast=True) & 31) + 8 * (exponent - (127 - 6))


@triton.jit
def _e2m1(size: tl.tensor) -> tl.tensor:
    """The bits of WHOLE plus a magnitude's code, which rises by 4 up to 2, by 2 more up to 4, and by 1 more up to 6."""
    code = tl.fma(saturated_fma(size, 0.5, 0.0), 4.0, WHOLE)
    code = tl.fma(saturated_fma(size, 0.5, -1.0), 2.0, code)
    return (code + saturated_fma(size, 0.5, -2.0)).to(tl.uint32, bitcast=True)


@triton.jit
def _columns(x: tl.tensor) -> tl.tensor:
    """The eight columns of x, the last first."""
    even, odd = tl.split(x.reshape(x.shape[0], 2, 2, 2))
    x04, x26 = tl.split(even)
    x15, x37 = tl.split(odd)
    first, second, third, fourth = tl.split(x04), tl.split(x15), tl.split(x26), tl.split(x37)
    return fourth[1], third[1], second[1], first[1], fourth[0], third[0], second[0], first[0]


@triton.jit
def _packed(x: tl.tensor, inverse: tl.tensor) -> tl.tensor:
    """Eight values' codes in one word, the first in the lowest nibble. A sign and a code take one instruction each."""
    word, columns = tl.zeros(inverse.shape, tl.uint32), _columns(x)
    for i in tl.static_range(8):
        word = shift_in_sign(word, columns[i]) * 8 + _e2m1(tl.abs(columns[i]) * inverse)
    return word - WHOLES


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _quantize(
    X: tl.tensor,
    G: tl.tensor,
    Codes: tl.tensor,
    Scales: tl.tensor,
    strides: tl.tensor,
    m: tl.tensor,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    """A thread takes whole blocks, as two loads of 16 bytes, so nothing passes between threads."""
    PADDED: tl.constexpr = (K + 63) // 64 * 4
    ACROSS: tl.constexpr = (PADDED + BLOCKS - 1) // BLOCKS
    items = tl.arange(0, ROWS * BLOCKS)
    rows = tl.program_id(0) // ACROSS * ROWS + items // BLOCKS
    blocks = tl.program_id(0) % ACROSS * BLOCKS + items % BLOCKS
    inside = (rows < m) & (blocks < K // 16)
    columns = blocks.to(tl.int64)[:, None] * 16 + tl.arange(0, 8)[None, :]
    start = X + rows.to(tl.int64)[:, None] * strides[0]
    low = tl.load(start + columns * strides[1], inside[:, None], other=0.0).to(tl.float32)
    high = tl.load(start + (columns + 8) * strides[1], inside[:, None], other=0.0).to(tl.float32)
    g = tl.load(G)
    if AHEAD:  # the programs of a group of rows fetch equal runs of a later group
        RUN: tl.constexpr = (ROWS * K + 8 * ACROSS - 1) // (8 * ACROSS) * 8
        first = (tl.program_id(0) // ACROSS * ROWS + AHEAD).to(tl.int64) * K + tl.program_id(0) % ACROSS * RUN
        prefetch(X + first, 2 * RUN, first + RUN <= tl.cast(m, tl.int64) * K)

    amax = tl.reduce(_larger(tl.abs(low), tl.abs(high)), 1, _larger)
    scale, byte = _e4m3(tl.minimum(g * (amax * (1 / 6)), 448.0))
    inverse = tl.where(scale == 0, 0.0, tl.div_rn(1.0, tl.where(scale == 0, 1.0, scale) * tl.div_rn(1.0, g)))
    codes = _packed(low, inverse).to(tl.int64) | _packed(high, inverse).to(tl.int64) << 32

    # Told that these are contiguous, Triton would regroup them through shared memory to widen the stores.
    places = tl.max_contiguous(rows.to(tl.int64) * (K // 16) + blocks, 1)
    tl.store(Codes + places, tl.where(amax == amax, codes, 0), inside)
    tl.store(Scales + scale_offsets(rows, blocks, K), tl.where(amax == amax, byte, 0x7F), blocks < PADDED)


def plan(
    x: Tensor, global_scale: Tensor, rows: int = 16, blocks: int = 16, warps: int = 4, ahead_kib: int = 4096
) -> Run:
    """`quantize` for tensors laid out as these are."""
    if x.ndim != 2 or x.shape[1] % 16:
        raise ValueError(f"expected x [M,K] with 16 dividing K; got {list(x.shape)}")
    expect(x, (torch.bfloat16, torch.float16))
    if (global_scale.numel(), global_scale.dtype, global_scale.device) != (1, torch.float32, x.device):
        raise ValueError(f"global_scale must be one fp32 number on {x.device}")
    if max(x.shape) > 2**30 or 128 % rows:
        raise NotImplementedError("takes M and K up to 2^30, and `rows` that divide 128")
    (m, k), shape = x.shape, padded_shape(*x.shape)
    if not x.numel():
        return lambda x, _: (x.new_empty(m, k // 2, dtype=torch.uint8), x.new_empty(shape, dtype=torch.uint8))
    programs = shape[0] // rows * triton.cdiv(shape[1], blocks)
    ahead = max(ahead_kib, 0) * 1024 // (2 * k) if x.is_contiguous() and can_prefetch(x) else 0
    # A fused multiply-add would skip a rounding that the format specifies.
    options = {"num_warps": warps, "enable_fp_fusion": False}
    launch = Launcher(_quantize, programs, x, x.stride(), m, k, rows, blocks, ahead, **options)
    new_codes, new_scales = allocator((m, k // 16), torch.int64, x.device), allocator(shape, torch.uint8, x.device)

    def run(x: Tensor, global_scale: Tensor) -> tuple[Tensor, Tensor]:
        codes, scales = new_codes(), new_scales()
        launch(x, global_scale, codes, scales)
        return codes.view(torch.uint8), scales

    return run


_planned = planned(plan)


def quantize(
    x: Tensor, global_scale: Tensor, *, rows: int = 16, blocks: int = 16, warps: int = 4, ahead_kib: int = 4096
) -> tuple[Tensor, Tensor]:
    """Quantise to NVFP4. An infinity saturates. A NaN gives its block the NaN scale and zero codes.

    Args:
        x: [M,K], bf16 or fp16, with 16 dividing K.
        global_scale: one positive fp32 number, on x's device.

    Returns:
        uint8 codes [M,K/2], and uint8 block scales [128·⌈M/128⌉, 4·⌈K/64⌉] in the 128×4 layout.
    """
    return _planned((x, global_scale), rows, blocks, warps, ahead_kib)

"""Quantising activations in Triton, as the last step of another kernel or as a pass of its own."""

import triton
import triton.language as tl
from torch import Tensor

from runner.kernels.common.checks import expect
from runner.kernels.common.plans import Run, after
from runner.kernels.common.triton_tools import Launcher
from runner.kernels.nvfp4.triton_quantize import _e4m3, _larger
from runner.kernels.quantize.operands import operand_dtype

BLOCK = 2048


@triton.jit
def _round_to_nvfp4(x: tl.tensor) -> tl.tensor:
    blocks = x.reshape(x.shape[0] // 16, 16)
    amax = tl.reduce(tl.abs(blocks), 1, _larger, keep_dims=True)
    scale, _ = _e4m3(tl.minimum(amax * (1 / 6), 448.0))
    scaled = tl.minimum(tl.maximum(blocks * tl.div_rn(1.0, tl.where(scale == 0, 1.0, scale)), -6.0), 6.0)
    # Adding this offset leaves one bit of the mantissa, and steps of 0.5 below 1.
    power = tl.maximum(scaled.to(tl.int32, bitcast=True) & 0x7F800000, 0x3F800000).to(tl.float32, bitcast=True)
    offset = power * (1.5 * 2**22)
    return ((scaled + offset - offset) * tl.where(amax == amax, scale, float("nan"))).reshape(x.shape)


@triton.jit
def as_operand(x: tl.tensor, inverse_scale: tl.tensor, TO: tl.constexpr) -> tl.tensor:
    """A run of fp32 values, ready to be stored in the operand's dtype. A store as fp8 rounds and saturates."""
    if TO is None:
        return x
    elif TO == "fp8":
        return x * inverse_scale
    else:
        return _round_to_nvfp4(x * inverse_scale)


@triton.jit
def _quantize(
    X: tl.tensor, Out: tl.tensor, count: tl.tensor, inverse_scale: tl.tensor, TO: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(X + places, places < count, other=0.0).to(tl.float32)
    tl.store(Out + places, as_operand(x, inverse_scale, TO), places < count)


def plan(x: Tensor, to: str, input_scale: float) -> Run:
    """`quantize` for tensors laid out as this one is."""
    expect(x)
    shape, dtype = x.shape, operand_dtype(x, x.shape[-1] if x.ndim else 1, to, input_scale)
    if 0 in shape:
        return lambda x: x.new_empty(shape, dtype=dtype)
    launch = Launcher(_quantize, triton.cdiv(x.numel(), BLOCK), x, x.numel(), 1 / input_scale, to, BLOCK)

    def run(x: Tensor) -> Tensor:
        out = x.new_empty(shape, dtype=dtype)
        launch(x, out)
        return out

    return after(Tensor.contiguous, run)

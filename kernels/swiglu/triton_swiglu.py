"""SwiGLU in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from runner.kernels.common.checks import expect
from runner.kernels.common.devices import allocator
from runner.kernels.common.plans import Run, after, planned
from runner.kernels.common.triton_tools import Launcher
from runner.kernels.quantize.operands import operand_dtype
from runner.kernels.quantize.triton_operands import as_operand


@triton.jit
def _swiglu(
    X: tl.tensor,
    Out: tl.tensor,
    strides: tl.tensor,
    tokens: tl.tensor,
    F: tl.constexpr,
    BLOCK: tl.constexpr,
    inverse_scale: tl.tensor,
    TO: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (F + BLOCK - 1) // BLOCK
    row = tl.program_id(0) // ACROSS
    columns = (tl.program_id(0) % ACROSS * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)
    start = X + (row // tokens).to(tl.int64) * strides[0] + (row % tokens).to(tl.int64) * strides[1]
    value = tl.load(start + columns * strides[2], columns < F).to(tl.float32)
    gate = tl.load(start + (F + columns) * strides[2], columns < F).to(tl.float32)
    tl.store(
        Out + row.to(tl.int64) * F + columns,
        as_operand(value * gate * tl.sigmoid(gate), inverse_scale, TO),
        columns < F,
    )


def plan(x: Tensor, block: int = 1024, warps: int = 4, *, to: str | None = None, input_scale: float = 1.0) -> Run:
    """`swiglu` for tensors laid out as this one is. With `to`, its result is quantised to that format."""
    if x.ndim == 0 or x.shape[-1] % 2:
        raise ValueError(f"expected x [..., 2F]; got {list(x.shape)}")
    expect(x)
    shape = (*x.shape[:-1], x.shape[-1] // 2)
    dtype = operand_dtype(x, shape[-1], to, input_scale)
    if 0 in shape:
        return lambda x: x.new_empty(shape, dtype=dtype)
    rows = _as_rows(x)
    programs = rows.shape[0] * rows.shape[1] * triton.cdiv(shape[-1], block)
    if programs >= 2**31:
        raise NotImplementedError("takes fewer than 2^31 pieces of rows")
    launch = Launcher(
        _swiglu, programs, x, rows.stride(), rows.shape[1], shape[-1], block, 1 / input_scale, to, num_warps=warps
    )
    new_out = allocator(shape, dtype, x.device)

    def run(x: Tensor) -> Tensor:
        out = new_out()
        launch(x, out)
        return out

    return after(_as_rows, run) if x.ndim > 3 and not x.is_contiguous() else run


def _as_rows(x: Tensor) -> Tensor:
    """With three axes. That may take a copy if there are more."""
    return x[None, None].flatten(0, -3)


_planned = planned(plan)


def swiglu(x: Tensor, *, block: int = 1024, warps: int = 4) -> Tensor:
    """x[..., :F] · silu(x[..., F:]).

    Args:
        x: [..., 2F], bf16, fp16 or fp32. Beyond three axes, the leading ones are flattened first.

    Returns:
        [..., F], in x's dtype.
    """
    return _planned((x,), block, warps)

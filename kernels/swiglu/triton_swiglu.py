"""SwiGLU in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from runner.kernels.common.checks import expect
from runner.kernels.common.triton_tools import on_device_of


@triton.jit
def _swiglu(
    X: tl.tensor, Out: tl.tensor, strides: tl.tensor, tokens: tl.tensor, F: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    ACROSS: tl.constexpr = (F + BLOCK - 1) // BLOCK
    row = tl.program_id(0) // ACROSS
    columns = (tl.program_id(0) % ACROSS * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)
    start = X + (row // tokens).to(tl.int64) * strides[0] + (row % tokens).to(tl.int64) * strides[1]
    value = tl.load(start + columns * strides[2], columns < F).to(tl.float32)
    gate = tl.load(start + (F + columns) * strides[2], columns < F).to(tl.float32)
    tl.store(Out + row.to(tl.int64) * F + columns, value * gate * tl.sigmoid(gate), columns < F)


def swiglu(x: Tensor, *, block: int = 1024, warps: int = 4) -> Tensor:
    """x[..., :F] · silu(x[..., F:]), for x [..., 2F]. Beyond three axes, the leading ones are flattened first."""
    if x.ndim == 0 or x.shape[-1] % 2:
        raise ValueError(f"expected x [..., 2F]; got {list(x.shape)}")
    expect(x)
    out = x.new_empty(*x.shape[:-1], x.shape[-1] // 2)
    if out.numel():
        rows = x[None, None].flatten(0, -3)
        programs = rows.shape[0] * rows.shape[1] * triton.cdiv(out.shape[-1], block)
        if programs >= 2**31:
            raise NotImplementedError("takes fewer than 2^31 pieces of rows")
        with on_device_of(x):
            _swiglu[(programs,)](
                rows, out, rows.stride(), rows.shape[1], out.shape[-1], block, num_warps=warps, enable_fp_fusion=True
            )
    return out

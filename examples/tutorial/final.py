"""The finished kernel: right for any width, layout and size, with a block that suits the GPU."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _swiglu(x: tl.tensor, out: tl.tensor, width: int, BLOCK: tl.constexpr) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    value = tl.load(x + row * 2 * width + columns, inside).to(tl.float32)
    gate = tl.load(x + row * 2 * width + width + columns, inside).to(tl.float32)
    tl.store(out + row * width + columns, value * gate * tl.sigmoid(gate), inside)


def swiglu(x: Tensor, block: int = 1024) -> Tensor:
    x, width = x.contiguous(), x.shape[-1] // 2
    out = x.new_empty(*x.shape[:-1], width)
    _swiglu[out.numel() // width, triton.cdiv(width, block)](x, out, width, block)
    return out

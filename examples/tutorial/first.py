"""A first SwiGLU kernel. It is wrong, and docs/tutorial.md finds out how."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _swiglu(x: tl.tensor, out: tl.tensor, width: int, BLOCK: tl.constexpr) -> None:
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + row * 2 * width + columns).to(tl.float32)
    gate = tl.load(x + row * 2 * width + width + columns).to(tl.float32)
    tl.store(out + row * width + columns, value * gate * tl.sigmoid(gate))


def swiglu(x: Tensor, block: int = 32) -> Tensor:
    width = x.shape[-1] // 2
    out = x.new_empty(*x.shape[:-1], width)
    _swiglu[out.numel() // width, width // block](x, out, width, block)
    return out

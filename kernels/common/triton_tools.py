"""What our Triton kernels share."""

import contextlib
from typing import Any

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from runner.kernels.common.layouts import tma_strides

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """acc + a·b, never in TF32. `acc` may be None."""
    if a.dtype == tl.float64:
        return tl.dot(a, b, acc, out_dtype=tl.float64)
    elif INTERPRETED:  # the interpreter multiplies bf16 bit patterns as integers
        return tl.dot(a.to(tl.float32), b.to(tl.float32), acc)
    else:
        return tl.dot(a, b, acc, input_precision="ieee")


def on_device_of(x: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device, whichever its arguments are on."""
    if not x.is_cuda and not INTERPRETED:
        raise NotImplementedError("needs CUDA tensors, or TRITON_INTERPRET=1")
    return torch.cuda.device(x.device if x.is_cuda else -1)


def descriptor(x: torch.Tensor, height: int, width: int) -> TensorDescriptor:
    """For TMA to read tiles of one head of [B,H,L,D]."""
    return TensorDescriptor(x, list(x.shape), [*tma_strides(x), 1], [1, 1, height, width])

"""What our Triton kernels share."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from runner.kernels.common.devices import current_stream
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


def descriptor_like(x: torch.Tensor, height: int, width: int) -> Callable[[torch.Tensor], TensorDescriptor]:
    """`descriptor` for tensors laid out as `x` is. Triton's checks of the layout are slow, so they run only once."""
    fields = vars(descriptor(x, height, width)) | {"base": None}

    def describe(x: torch.Tensor) -> TensorDescriptor:
        copy = object.__new__(TensorDescriptor)
        copy.__dict__.update(fields, base=x)
        return copy

    return describe


def _has_launch_hooks() -> bool:
    """Each is a chain of functions, which a user may have replaced by one function."""
    enter, leave = triton.knobs.runtime.launch_enter_hook, triton.knobs.runtime.launch_exit_hook
    return bool(getattr(enter, "calls", enter) or getattr(leave, "calls", leave))


class Launcher:
    """A kernel with its grid and its trailing arguments fixed. A call gives the leading ones, which are tensors.

    The first call goes through Triton's JIT. Later ones launch the kernel that it chose, so their tensors must have
    the same dtypes and alignment.
    """

    def __init__(self, kernel: Any, programs: int, like: torch.Tensor, /, *fixed: Any, **options: Any) -> None:
        on_device_of(like)  # refuses a CPU tensor now, not at the first call
        self.kernel, self.grid, self.device = kernel, (programs, 1, 1), like.device
        self.fixed, self.options = fixed, {"enable_fp_fusion": True} | options
        self.compiled: Any = None  # and always so in the interpreter

    def __call__(self, *tensors: Any) -> None:
        if self.compiled is not None:  # given addresses, Triton does not ask the driver about each
            addresses = [x.data_ptr() if type(x) is torch.Tensor else x for x in tensors]
            kernel, stream = self.compiled, current_stream(self.device)
            if _has_launch_hooks():
                kernel[self.grid](*addresses, *self.fixed, stream=stream)
            else:  # as Inductor launches: with no description for the two hooks, and no hooks
                header = *self.grid, stream, kernel.function, kernel.packed_metadata, None, None, None
                kernel.run(*header, *addresses, *self.fixed)
            return
        try:
            self.compiled = self.kernel[self.grid](*tensors, *self.fixed, **self.options)
        except triton.OutOfResources as error:
            raise NotImplementedError(
                f"this tiling needs {error.required} of {error.name}; the GPU has {error.limit}"
            ) from error

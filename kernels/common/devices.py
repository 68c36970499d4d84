"""What our kernels ask about the GPU."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor


def is_hopper(x: Tensor) -> bool:
    """ROCm's devices also go by the name of cuda, and some report capability 9.0."""
    return x.is_cuda and torch.version.hip is None and torch.cuda.get_device_capability(x.device) == (9, 0)


def expect_hopper(x: Tensor) -> None:
    if not is_hopper(x):
        raise NotImplementedError("needs tensors on a Hopper GPU")


def current_stream(device: torch.device) -> int:
    """Its handle. Making a `torch.cuda.Stream` takes as long as a launch, so this asks as Triton and Inductor do."""
    if device.index is None:
        return torch.cuda.current_stream(device).cuda_stream
    return torch._C._cuda_getCurrentRawStream(device.index)


def allocator(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Callable[[], Tensor]:
    """Makes empty tensors while that device is the current one. On a GPU it asks as Inductor does, in half the time."""
    if device.type != "cuda" or torch.compiler.is_compiling():
        return partial(torch.empty, shape, dtype=dtype, device=device)
    strides = torch.empty(shape, device="meta").stride()
    return partial(torch._C._dynamo.guards._empty_strided_cuda, shape, strides, dtype)  # type: ignore[attr-defined]

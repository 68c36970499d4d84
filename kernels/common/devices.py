"""What our kernels ask about the GPU."""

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

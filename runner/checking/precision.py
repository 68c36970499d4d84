"""torch's process-wide precision switches, which a backend can flip as a side effect."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """TF32 and its kin are off inside. Afterwards the switches are as they were, whatever happened inside."""
    try:
        matmul, convolution = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
    except RuntimeError:  # these getters refuse once the newer fp32_precision switches have been used
        matmul, convolution = "high", True
    _switch("highest", False)
    try:
        yield
    finally:
        _switch(matmul, convolution)


def _switch(matmul: str, convolution: bool) -> None:
    torch.set_float32_matmul_precision(matmul)
    torch.backends.cudnn.allow_tf32 = convolution

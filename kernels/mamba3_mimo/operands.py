"""Bringing a layer's tensors into the form that our kernels read."""

import torch
from torch import Tensor


def is_ready(x: Tensor) -> bool:
    return x.is_contiguous() and x.data_ptr() % 16 == 0


def made_ready(x: Tensor) -> Tensor:
    return x if is_ready(x) else x.clone(memory_format=torch.contiguous_format)


def safe_borders(cu_seqlens: Tensor, tokens: int) -> Tensor:
    """The host cannot look at these without waiting for the GPU. Whatever they hold, the result stays in bounds."""
    return cu_seqlens.clamp(0, tokens).cummax(0).values.int()


def new_like(x: Tensor, is_packed: bool) -> Tensor:
    """For a result with a value for each token. Packed sequences may leave tokens out, and those get zeros."""
    return x.new_zeros(x.shape) if is_packed else x.new_empty(x.shape)

"""Refusing arguments that a forward-only kernel cannot take."""

import torch
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def expect(
    x: Tensor, dtypes: tuple[torch.dtype, ...] = FLOATS, **others: tuple[Tensor | None, tuple[int, ...]]
) -> None:
    """`x` has one of `dtypes`. Each other tensor is absent, or has its shape, such a dtype, and x's device."""
    for name, (tensor, shape) in {"x": (x, tuple(x.shape)), **others}.items():
        if tensor is None:
            continue
        if tensor.dtype not in dtypes:
            raise NotImplementedError(f"{name} must be {' or '.join(map(str, dtypes))}, not {tensor.dtype}")
        if tensor.shape != shape or tensor.device != x.device:
            raise ValueError(
                f"expected {name} {list(shape)} on {x.device}; got {list(tensor.shape)} on {tensor.device}"
            )
        if tensor.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError("has no backward")

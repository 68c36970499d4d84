"""The fp8 linear on fp8 tensor cores, and the same product in bf16 as its yardstick."""

from typing import Any

import torch
from torch import Tensor


def linear(x: Tensor, x_scale: Tensor, weight: Tensor, w_scale: Tensor) -> Tensor:
    """bf16 [M,N] from e4m3 x [M,K] and weight [N,K], each with one fp32 scale."""
    if weight.shape[0] % 16 or weight.shape[1] % 16 or not (x.is_contiguous() and weight.is_contiguous()):
        raise NotImplementedError("cuBLAS's fp8 needs contiguous operands, with 16 dividing N and K")
    if x.data_ptr() % 16 or weight.data_ptr() % 16:
        raise NotImplementedError("cuBLAS's fp8 needs operands that start at multiples of 16 bytes")
    return torch._scaled_mm(x, weight.T, x_scale, w_scale, out_dtype=torch.bfloat16)


def widened(values: dict[str, Tensor]) -> dict[str, Any]:
    alpha = float(values["x_scale"] * values["w_scale"])
    return {"x": values["x"].bfloat16(), "weight": values["weight"].bfloat16(), "alpha": alpha}

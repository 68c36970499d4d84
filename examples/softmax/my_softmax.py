"""An operator of your own: inputs, the plain formula, its cost, and one more backend."""

import torch
from torch import Tensor


def inputs(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> dict[str, Tensor]:
    return {"x": torch.randn(rows, columns, dtype=dtype, device=device)}


def reference(x: Tensor) -> Tensor:
    weights = (x - x.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True)


def cost(rows: int, columns: int, dtype: torch.dtype) -> dict[str, float]:
    return {"flops": 5 * rows * columns, "bytes": 2 * rows * columns * dtype.itemsize}


def fused(x: Tensor) -> Tensor:
    return torch.softmax(x, -1)

"""An RMS norm of each head of x [B,L,H,D], then a rotation of its first R channels by cos and sin [L,R]."""

import torch
from torch import Tensor

from runner.references.modulate import EPS, rms


def inputs(
    batch: int,
    tokens: int,
    heads: int,
    head_dim: int,
    rotary_dim: int,
    dtype: torch.dtype,
    device: torch.device,
    both: bool = False,
    magnitude: float = 1.0,
) -> dict[str, Tensor]:
    """The tables are noise, so a kernel must read all R columns. `both` stacks q and k along the batch."""
    return {
        "x": torch.randn(batch * (1 + both), tokens, heads, head_dim, dtype=dtype, device=device).mul_(magnitude),
        "weight": torch.randn(head_dim, dtype=dtype, device=device),
        "cos": torch.randn(tokens, rotary_dim, dtype=dtype, device=device),
        "sin": torch.randn(tokens, rotary_dim, dtype=dtype, device=device),
    }


def qknorm_rope(x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor, eps: float = EPS) -> Tensor:
    half = cos.shape[1] // 2
    normed = rms(x.to(torch.promote_types(x.dtype, torch.float32)), eps).to(x.dtype) * weight
    low, high, rest = normed.split([half, half, x.shape[3] - 2 * half], -1)
    rotated = normed[..., : 2 * half] * cos[:, None] + torch.cat([-high, low], -1) * sin[:, None]
    return torch.cat([rotated, rest], -1)


def cost(
    batch: int, tokens: int, heads: int, head_dim: int, rotary_dim: int, dtype: torch.dtype, both: bool = False
) -> dict[str, float]:
    if rotary_dim % 2 or rotary_dim > head_dim:
        raise ValueError(f"rotary_dim={rotary_dim} must be even and at most head_dim={head_dim}")
    return {"bytes": 2 * tokens * (batch * (1 + both) * heads * head_dim + rotary_dim) * dtype.itemsize}

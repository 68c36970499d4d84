"""A linear on e4m3 operands with one scale each: out = bf16(x_scale · w_scale · x · weightᵀ)."""

import torch
from torch import Tensor

from runner.references import h3_linears


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.abs().amax().float().clamp(min=1e-12) / 448
    return x.float().div(scale).clamp_(-448, 448).to(torch.float8_e4m3fn), scale


def inputs(
    batch: int,
    tokens: int,
    hidden: int,
    ffn: int,
    heads: int,
    head_dim: int,
    device: torch.device,
    linear: str = "qkv_one",
) -> dict[str, Tensor]:
    shape = h3_linears.sizes(linear, hidden, ffn, heads, head_dim)
    x, weight = h3_linears.operands(batch * tokens, *shape, torch.bfloat16, device)
    parts = zip(("x", "x_scale", "weight", "w_scale"), (*quantize(x), *quantize(weight)), strict=True)
    return dict(parts) | h3_linears.unquantised(x, weight)


def oracle(x: Tensor, x_scale: Tensor, weight: Tensor, w_scale: Tensor) -> Tensor:
    return (x.float() @ weight.float().T).mul_(x_scale * w_scale)


def linear(x: Tensor, x_scale: Tensor, weight: Tensor, w_scale: Tensor) -> Tensor:
    return oracle(x, x_scale, weight, w_scale).bfloat16()


def cost(
    batch: int, tokens: int, hidden: int, ffn: int, heads: int, head_dim: int, linear: str = "qkv_one"
) -> dict[str, float]:
    m, (n, k) = batch * tokens, h3_linears.sizes(linear, hidden, ffn, heads, head_dim)
    return {"flops": 2 * m * n * k, "bytes": k * (m + n) + 2 * m * n}

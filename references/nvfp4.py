"""NVFP4: e2m1 codes in pairs, an e4m3 scale for each 16, and a global scale. docs/h3_linears.md defines it."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from runner.references import h3_linears

E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
LARGEST = 448 * 6
ELEMENTS_PER_PIECE = 2**26


def e2m1_codes(y: Tensor) -> Tensor:
    """To the nearest magnitude; a tie goes to the even code."""
    size, codes = y.abs(), y.signbit().to(torch.uint8) * 8
    for code in range(1, 8):
        midpoint = (E2M1[code - 1] + E2M1[code]) / 2
        codes += size > midpoint if code % 2 else size >= midpoint
    return codes


def swizzle(scales: Tensor) -> Tensor:
    """[M, J] bytes to the 128×4 layout, padded with zeros."""
    padded = pad(scales, (0, -scales.shape[1] % 4, 0, -scales.shape[0] % 128))
    return padded.view(-1, 4, 32, padded.shape[1] // 4, 4).permute(0, 3, 2, 1, 4).reshape(padded.shape)


def unswizzle(scales: Tensor) -> Tensor:
    return scales.reshape(-1, scales.shape[1] // 4, 32, 4, 4).permute(0, 3, 2, 1, 4).reshape(scales.shape)


def _quantize_rows(x: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    """The order of operations is part of the format: another changes codes at ties."""
    blocks = x.float().unflatten(1, (-1, 16))
    amax = blocks.abs().amax(2)
    scales = (g * (amax * (1 / 6))).clamp(max=448).to(torch.float8_e4m3fn)
    inverse = torch.where(scales.float() == 0, 0, (scales.float() * g.reciprocal()).reciprocal())
    codes = e2m1_codes(blocks * inverse[..., None]).masked_fill(amax.isnan()[..., None], 0).flatten(1)
    return codes[:, 0::2] | codes[:, 1::2] << 4, scales.view(torch.uint8).masked_fill(amax.isnan(), 0x7F)


def quantize(x: Tensor, global_scale: Tensor) -> dict[str, Tensor]:
    """An infinity saturates. A NaN gives its block the NaN scale and zero codes."""
    pieces = [_quantize_rows(rows, global_scale.float()) for rows in x.split(max(1, ELEMENTS_PER_PIECE // x.shape[1]))]
    codes, scales = (torch.cat(parts) for parts in zip(*pieces, strict=True))
    return {"codes": codes, "scales": swizzle(scales)}


def weight_scale(weight: Tensor) -> Tensor:
    """The global scale that puts the largest element at the top of the range; 1 for a weight of zeros."""
    amax = weight.abs().amax().float().reshape(1)
    return torch.where(amax > 0, LARGEST / amax, 1.0)


def decode(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """code · scale, without the global scale. Every such product is exact in bf16 and in fp16."""
    values = torch.tensor([*E2M1, *(-value for value in E2M1)], dtype=dtype, device=codes.device)
    pairs = torch.stack([values.repeat(16), values.repeat_interleave(16)], 1)
    factors = unswizzle(scales)[: len(codes), : codes.shape[1] // 8].view(torch.float8_e4m3fn).to(dtype)
    return pairs[codes.int()].view(len(codes), -1, 16).mul_(factors[..., None]).flatten(1)


def linear(x_codes: Tensor, x_scales: Tensor, w_codes: Tensor, w_scales: Tensor, alpha: float) -> Tensor:
    x, weight = decode(x_codes, x_scales, torch.bfloat16), decode(w_codes, w_scales, torch.bfloat16)
    return scaled_product(x, weight, alpha)


def scaled_product(x: Tensor, weight: Tensor, alpha: float) -> Tensor:
    """alpha · x · weightᵀ, with alpha applied to the fp32 sum."""
    return x.new_empty(len(x), len(weight)).addmm_(x, weight.T, beta=0, alpha=alpha)


def linear_oracle(x_codes: Tensor, x_scales: Tensor, w_codes: Tensor, w_scales: Tensor, alpha: float) -> Tensor:
    return scaled_product(decode(x_codes, x_scales, torch.float32), decode(w_codes, w_scales, torch.float32), alpha)


def quantize_inputs(
    batch: int,
    tokens: int,
    hidden: int,
    ffn: int,
    heads: int,
    head_dim: int,
    dtype: torch.dtype,
    device: torch.device,
    linear: str = "qkv_one",
    magnitude: float = 1.0,
    fitted: bool = False,
) -> dict[str, Tensor]:
    """The activations of that linear. With `fitted`, they get a weight's global scale."""
    _, k = h3_linears.sizes(linear, hidden, ffn, heads, head_dim)
    x = torch.randn(batch * tokens, k, dtype=dtype, device=device).mul_(magnitude)
    x[::7, :16] = 0
    return {"x": x, "global_scale": weight_scale(x) if fitted else torch.ones(1, device=device)}


def linear_inputs(
    batch: int,
    tokens: int,
    hidden: int,
    ffn: int,
    heads: int,
    head_dim: int,
    dtype: torch.dtype,
    device: torch.device,
    linear: str = "qkv_one",
) -> dict[str, Any]:
    x, weight = h3_linears.operands(
        batch * tokens, *h3_linears.sizes(linear, hidden, ffn, heads, head_dim), dtype, device
    )
    g = weight_scale(weight)
    parts = [*quantize(x, torch.ones_like(g)).values(), *quantize(weight, g).values(), 1 / float(g)]
    return dict(
        zip(("x_codes", "x_scales", "w_codes", "w_scales", "alpha"), parts, strict=True)
    ) | h3_linears.unquantised(x, weight)


def quantize_cost(
    batch: int, tokens: int, hidden: int, ffn: int, heads: int, head_dim: int, linear: str = "qkv_one"
) -> dict[str, float]:
    return {"bytes": (2 + 9 / 16) * batch * tokens * h3_linears.sizes(linear, hidden, ffn, heads, head_dim)[1]}


def linear_cost(
    batch: int, tokens: int, hidden: int, ffn: int, heads: int, head_dim: int, linear: str = "qkv_one"
) -> dict[str, float]:
    m, (n, k) = batch * tokens, h3_linears.sizes(linear, hidden, ffn, heads, head_dim)
    return {"flops": 2 * m * n * k, "bytes": 9 / 16 * k * (m + n) + 2 * m * n}

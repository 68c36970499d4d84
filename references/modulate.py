"""MiniMax-H3's modulated RMS norm and gated residual. Token p of every batch item uses row index[p] of each table."""

import torch
from torch import Tensor

EPS = 1e-6


def rms(x: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def rmsnorm_modulate(
    x: Tensor, index: Tensor, weight: Tensor, scale: Tensor, shift: Tensor, eps: float = EPS
) -> Tensor:
    normed = rms(x.to(torch.promote_types(x.dtype, torch.float32)), eps).to(x.dtype)
    return normed * weight * (1 + scale[index]) + shift[index]


def residual_modulate(
    x: Tensor,
    branch: Tensor,
    index: Tensor,
    gate: Tensor,
    weight: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    eps: float = EPS,
) -> dict[str, Tensor]:
    hidden = x + gate[index] * branch
    if weight is None or scale is None or shift is None:
        return {"hidden": hidden}
    return {"hidden": hidden, "out": rmsnorm_modulate(hidden, index, weight, scale, shift, eps)}


def chain(
    x: Tensor, branch: Tensor, index: Tensor, weights: Tensor, tables: Tensor, eps: float = EPS
) -> dict[str, Tensor]:
    """A block's three steps in a row. `tables` is shift, scale and gate for attention, then the same for the FFN."""
    first = rmsnorm_modulate(x, index, weights[0], tables[1], tables[0], eps)
    hidden, second = residual_modulate(x, branch, index, tables[2], weights[1], tables[4], tables[3], eps).values()
    return {"first": first, "second": second} | residual_modulate(hidden, branch, index, tables[5])


def _tokens(batch: int, tokens: int, hidden: int, dtype: torch.dtype, device: torch.device, magnitude: float) -> Tensor:
    """Rows of unequal size, so that a norm taken over the wrong row shows."""
    sizes = 0.5 + torch.rand(batch, tokens, 1, dtype=dtype, device=device)
    return torch.randn(batch, tokens, hidden, dtype=dtype, device=device).mul_(sizes * magnitude)


def chain_inputs(
    batch: int,
    tokens: int,
    hidden: int,
    table_rows: int,
    dtype: torch.dtype,
    device: torch.device,
    magnitude: float = 1.0,
) -> dict[str, Tensor]:
    return {
        "x": _tokens(batch, tokens, hidden, dtype, device, magnitude),
        "branch": _tokens(batch, tokens, hidden, dtype, device, magnitude),
        "index": torch.randint(table_rows, (tokens,), device=device),
        "weights": torch.randn(2, hidden, dtype=dtype, device=device),
        "tables": 0.5 * torch.randn(6, table_rows, hidden, dtype=dtype, device=device),
    }


def residual_inputs(
    batch: int,
    tokens: int,
    hidden: int,
    table_rows: int,
    dtype: torch.dtype,
    device: torch.device,
    norm: bool = True,
    magnitude: float = 1.0,
) -> dict[str, Tensor]:
    x, branch, index, weights, tables = chain_inputs(
        batch, tokens, hidden, table_rows, dtype, device, magnitude
    ).values()
    values = {"x": x, "branch": branch, "index": index, "gate": tables[2]}
    return values | ({"weight": weights[0], "scale": tables[1], "shift": tables[0]} if norm else {})


def norm_inputs(
    batch: int,
    tokens: int,
    hidden: int,
    table_rows: int,
    dtype: torch.dtype,
    device: torch.device,
    magnitude: float = 1.0,
) -> dict[str, Tensor]:
    values = residual_inputs(batch, tokens, hidden, table_rows, dtype, device, magnitude=magnitude)
    return {name: value for name, value in values.items() if name not in ("branch", "gate")}


def norm_cost(batch: int, tokens: int, hidden: int, dtype: torch.dtype) -> dict[str, float]:
    return {"bytes": 2 * batch * tokens * hidden * dtype.itemsize}


def residual_cost(batch: int, tokens: int, hidden: int, dtype: torch.dtype, norm: bool = True) -> dict[str, float]:
    return {"bytes": (4 if norm else 3) * batch * tokens * hidden * dtype.itemsize}


def chain_cost(batch: int, tokens: int, hidden: int, dtype: torch.dtype) -> dict[str, float]:
    """x and branch are read once, and three outputs written."""
    return {"bytes": 5 * batch * tokens * hidden * dtype.itemsize}

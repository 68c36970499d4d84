"""The four linears of a MiniMax-H3 block, whatever their number format."""

import torch
from torch import Tensor

SAMPLED_ROWS = 1024


def sizes(linear: str, hidden: int, ffn: int, heads: int, head_dim: int) -> tuple[int, int]:
    """N and K. A block has three of `qkv_one`, or four with the attention's gate."""
    inner = heads * head_dim
    table = {"qkv_one": (inner, hidden), "out": (hidden, inner), "fc_in": (2 * ffn, hidden), "fc_out": (hidden, ffn)}
    if linear not in table:
        raise ValueError(f"kernel.linear must be one of {', '.join(table)}, not '{linear}'")
    if table[linear][1] % 16:
        raise ValueError(f"16 must divide K, and {linear} has K = {table[linear][1]}")
    return table[linear]


def operands(rows: int, n: int, k: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """Activations [M,K] and a weight [N,K]."""
    return torch.randn(rows, k, dtype=dtype, device=device), 0.02 * torch.randn(n, k, dtype=dtype, device=device)


def unquantised(x: Tensor, weight: Tensor) -> dict[str, Tensor]:
    """Inputs that only `metrics` sees."""
    return {"_x": x[:SAMPLED_ROWS].clone(), "_weight": weight}


def metrics(out: Tensor, _x: Tensor, _weight: Tensor) -> dict[str, float]:
    """What the number format costs, on the first rows."""
    exact = _x.float() @ _weight.float().T
    return {"rel_l2_unquantised": float((out[: len(_x)] - exact).norm() / exact.norm())}

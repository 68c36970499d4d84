"""Attention: q [B,H,T,D] against k and v [B,Hkv,S,D]. docs/fmha.md defines the operator."""

import math

import torch
from torch import Tensor

SCORES_PER_PIECE = 2**27  # 1 GiB in float64


def inputs(
    batch: int,
    heads: int,
    kv_heads: int,
    q_len: int,
    kv_len: int,
    head_dim: int,
    dtype: torch.dtype,
    device: torch.device,
    token_major: bool = False,
    deviation: float = 1.0,
    score: float | None = None,
) -> dict[str, Tensor]:
    """Normal q, k and v, whose scores have that standard deviation. `token_major` stores them as [B,tokens,heads,D].

    With `score`, every score is about that number. They are all exactly equal, so that no rounding can reorder them.
    """

    def normal(count: int, length: int) -> Tensor:
        if token_major:
            return torch.randn(batch, length, count, head_dim, dtype=dtype, device=device).transpose(1, 2)
        return torch.randn(batch, count, length, head_dim, dtype=dtype, device=device)

    q, k, v = normal(heads, q_len).mul_(deviation), normal(kv_heads, kv_len), normal(kv_heads, kv_len)
    if score is not None:
        size = math.sqrt(abs(score) * math.sqrt(head_dim))
        q.zero_()[..., 0], k[..., 0] = size, math.copysign(size, score)
    return {"q": q, "k": k, "v": v}


def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool = False, normalize: bool = True) -> dict[str, Tensor]:
    """The plain formula, with every score in memory."""
    return _rows(q, k, v, k.shape[2] - q.shape[2] if causal else None, normalize)


def reference(q: Tensor, k: Tensor, v: Tensor, causal: bool = False, normalize: bool = True) -> dict[str, Tensor]:
    """The plain formula, a block of query rows at a time, so that long sequences fit."""
    q_len, kv_len = q.shape[2], k.shape[2]
    step = max(1, SCORES_PER_PIECE // (q.shape[0] * q.shape[1] * kv_len))
    pieces = [
        _rows(q[:, :, first : first + step], k, v, first + kv_len - q_len if causal else None, normalize)
        for first in range(0, q_len, step)
    ]
    return {name: torch.cat([piece[name] for piece in pieces], dim=2) for name in pieces[0]}


def _rows(q: Tensor, k: Tensor, v: Tensor, diagonal: int | None, normalize: bool) -> dict[str, Tensor]:
    """Row i sees keys 0 to i + diagonal, or all of them."""
    batch, heads, rows, head_dim = q.shape
    _, kv_heads, keys, _ = k.shape
    statistics = torch.promote_types(q.dtype, torch.float32)

    scores = (q.reshape(batch, kv_heads, -1, head_dim) @ k.mT).view(batch, heads, rows, keys)
    scores = scores.to(statistics) / math.sqrt(head_dim)
    if diagonal is not None:
        hidden = torch.ones(rows, keys, dtype=torch.bool, device=q.device).triu(diagonal + 1)
        scores = scores.masked_fill(hidden, -math.inf)

    row_max = scores.amax(-1)
    empty = row_max == -math.inf
    weights = (scores - row_max.masked_fill(empty, 0)[..., None]).exp()
    row_sum = weights.sum(-1)
    if v.is_cpu and v.itemsize == 2:  # without 16-bit matrix units, torch is ten times as fast on columns
        v = v.mT.contiguous().mT
    out = (weights.to(v.dtype).view(batch, kv_heads, -1, keys) @ v).view(batch, heads, rows, -1)
    if not normalize:
        return {"out": out, "row_max": row_max, "row_sum": row_sum}
    divisor = row_sum.masked_fill(empty, 1)
    return {"out": (out / divisor[..., None]).to(v.dtype), "lse": row_max + divisor.log()}


def ranges(q: Tensor, k: Tensor, v: Tensor, out: Tensor, causal: bool = False, **outputs: Tensor) -> dict[str, float]:
    """The range of a result beside the true one, and its first row's LSE if it has statistics."""
    true = reference(q.double(), k.double(), v.double(), causal, normalize="row_sum" not in outputs)["out"]
    figures = {"out_min": out.min(), "out_max": out.max(), "true_min": true.min(), "true_max": true.max()}
    lse = outputs["row_max"] + outputs["row_sum"].log() if "row_sum" in outputs else outputs.get("lse")
    if lse is not None:
        figures |= {"lse": lse[0, 0, 0], "exp_lse": lse[0, 0, 0].double().exp()}
    return {name: float(value) for name, value in figures.items()}


def cost(
    batch: int,
    heads: int,
    kv_heads: int,
    q_len: int,
    kv_len: int,
    head_dim: int,
    dtype: torch.dtype,
    mode: str = "fwd",
    causal: bool = False,
) -> dict[str, float]:
    if heads % kv_heads:
        raise ValueError(f"kv_heads={kv_heads} does not divide heads={heads}")
    pairs = q_len * kv_len
    if causal:
        rows = min(q_len, kv_len)
        pairs = rows * kv_len - rows * (rows - 1) // 2
    flops = 4 * batch * heads * pairs * head_dim
    moved = 2 * batch * (heads * q_len + kv_heads * kv_len) * head_dim * dtype.itemsize + 4 * batch * heads * q_len
    if mode == "bwd":  # five products against the forward's two, and a gradient for every tensor
        return {"flops": 2.5 * flops, "bytes": 2 * moved}
    return {"flops": flops, "bytes": moved}

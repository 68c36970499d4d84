"""Our attention behind the signature of PyTorch's."""

import torch
from torch import Tensor

from runner.ops._attention import attention


def _as_batches(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[list[Tensor], tuple[int, ...]]:
    """The three as [B,heads,tokens,D], broadcast as PyTorch does, and the result's leading axes."""
    given = query, key, value
    rank = max(x.ndim for x in given)
    problem = "query, key and value need at least two axes, and three with enable_gqa"
    if min(x.ndim for x in given) >= 2 + enable_gqa:
        q, k, v = (x[(None,) * (max(rank, 4) - x.ndim)] for x in given)
        kv_heads = k.shape[-3] if v.shape[-3] == 1 else v.shape[-3]
        heads = kv_heads if q.shape[-3] == 1 and not enable_gqa else q.shape[-3]
        batch = [
            next((n for n in sizes if n != 1), 1) for sizes in zip(*(x.shape[:-3] for x in (q, k, v)), strict=True)
        ]
        if enable_gqa and k.shape[-3] not in (1, kv_heads):
            raise NotImplementedError("scaled_dot_product_attention takes keys and values with one number of heads")
        if k.shape[-3] not in (1, kv_heads) or (kv_heads not in (1, heads) and not enable_gqa):
            problem = "the numbers of heads differ, which needs enable_gqa=True"
        elif any(n not in (1, size) for x in (q, k, v) for n, size in zip(x.shape, batch, strict=False)):
            problem = "the batch axes do not broadcast"
        else:
            counts = (q, heads), (k, kv_heads), (v, kv_heads)
            return [x.expand(*batch, n, -1, -1).flatten(0, -4) for x, n in counts], (*batch, heads)[max(4 - rank, 0) :]
    raise ValueError(f"{problem}; got {list(query.shape)}, {list(key.shape)} and {list(value.shape)}")


def _attend(q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: float | None, language: str | None) -> Tensor:
    """PyTorch's causal mask starts at the first key, and ours ends at the last. They agree on a square."""
    q_len, kv_len = q.shape[2], k.shape[2]
    if is_causal and q_len > kv_len:
        square = attention(q[:, :, :kv_len], k, v, True, scale=scale, language=language)[0]
        return torch.cat([square, attention(q[:, :, kv_len:], k, v, scale=scale, language=language)[0]], 2)
    if is_causal and q_len < kv_len and kv_len == v.shape[2]:
        k, v = k[:, :, :q_len], v[:, :, :q_len]
    return attention(q, k, v, is_causal, scale=scale, language=language)[0]


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    language: str | None = None,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, computed by `attention`. It follows autocast, as that does.

    Args:
        query: [...,H,T,D], bf16, fp16 or fp32. The leading axes of all three broadcast.
        key: [...,Hkv,S,D].
        value: [...,Hkv,S,Dv].
        attn_mask: must be None. `attention` takes windows, lengths and packed sequences instead.
        dropout_p: must be 0.
        is_causal: row i sees keys 0 to i. Unless T = S, that is not `attention`'s mask.
        scale: of the scores, by default 1 / √D.
        enable_gqa: lets Hkv be any divisor of H.
        language: 'cute' or 'triton'. By default, the first of those that takes the inputs.

    Returns:
        [...,H,T,Dv].
    """
    if attn_mask is not None:
        raise NotImplementedError(
            "scaled_dot_product_attention takes no attn_mask; ops.attention has windows, lengths and packed sequences"
        )
    if dropout_p:
        raise NotImplementedError(f"scaled_dot_product_attention has no dropout, and dropout_p is {dropout_p}")
    if query.is_cuda and torch.is_autocast_enabled("cuda") and query.dtype != torch.float64:
        query, key, value = (x.to(torch.get_autocast_dtype("cuda")) for x in (query, key, value))
    if query.ndim == key.ndim == value.ndim == 4:
        (batch, heads, _, _), (kv_batch, kv_heads, _, _) = query.shape, key.shape
        if batch == kv_batch == value.shape[0] and kv_heads == value.shape[1] and (enable_gqa or heads == kv_heads):
            return _attend(query, key, value, is_causal, scale, language)
    (q, k, v), leading = _as_batches(query, key, value, enable_gqa)
    out = _attend(q, k, v, is_causal, scale, language)
    return out.view(*leading, *out.shape[2:])

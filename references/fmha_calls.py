"""Calls that a model made to PyTorch's attention, as the inputs and options of `fmha`."""

import math
from typing import Any

import torch
from torch import Tensor


def from_sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> dict[str, Any]:
    """Takes the arguments of `scaled_dot_product_attention`: query [B,H,T,D], key and value [B,Hkv,S,D].

    Raises NotImplementedError for a call that `fmha` cannot express.
    """
    if dropout_p:
        raise NotImplementedError("the captured call has dropout, and fmha has none")
    if query.ndim > 4 or key.shape != value.shape:
        raise NotImplementedError("fmha takes tensors of up to four axes, with keys and values of one shape")
    q, k, v = (x[(None,) * (4 - x.ndim)] for x in (query, key, value))
    batch = max(len(q), len(k))
    q, k, v = (x.expand(batch, -1, -1, -1) for x in (q, k, v))
    q_len, kv_len, head_dim = q.shape[2], k.shape[2], q.shape[3]
    if is_causal:  # PyTorch's diagonal starts at the first key, and fmha's ends at the last
        if q_len > kv_len:
            raise NotImplementedError("the captured call is causal with more queries than keys, unlike fmha's mask")
        k, v = k[:, :, :q_len], v[:, :, :q_len]
    if scale is not None and not math.isclose(scale * math.sqrt(head_dim), 1, rel_tol=1e-6):
        q = q * (scale * math.sqrt(head_dim))  # the same scores, under the scale that every backend has
    causal = is_causal if attn_mask is None else _is_causal(attn_mask, q_len, kv_len) or is_causal
    return {"q": q, "k": k, "v": v, "causal": causal}


def _is_causal(mask: Tensor, q_len: int, kv_len: int) -> bool:
    """False for a mask that hides nothing. A mask that is neither is refused."""
    seen = mask if mask.dtype == torch.bool else mask == 0
    if seen.all():
        return False
    triangle = torch.ones(q_len, kv_len, dtype=torch.bool, device=mask.device).tril(kv_len - q_len)
    only_hides = mask.dtype == torch.bool or (seen | (mask < -1e4)).all()
    if not (only_hides and (seen == triangle).all()):
        raise NotImplementedError("the captured call has a mask that is not the causal one, and fmha takes no other")
    return True

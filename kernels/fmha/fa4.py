"""FlashAttention-4, from the flash-attn-4 package."""

from collections.abc import Callable
from typing import Any

import torch
from flash_attn.cute import flash_attn_func, flash_attn_varlen_func
from torch import Tensor


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    kv_lens: Tensor | None = None,
    page_table: Tensor | None = None,
    deterministic: bool = False,
) -> tuple[Tensor, Tensor] | Callable[..., tuple[Tensor, Tensor]]:
    """For packed sequences it is a set-up function, since FlashAttention wants the longest length on the host."""
    if any(x.shape[-1] > 256 or x.shape[-1] % 8 for x in (q, v)):
        raise NotImplementedError("flash-attn-4 takes head dims that are multiples of 8, up to 256")
    if scale is not None and scale <= 0:
        raise NotImplementedError("flash-attn-4 takes a scale above 0")
    if any(x is not None and x.stride(-1) != 1 for x in (cu_seqlens_q, cu_seqlens_k, kv_lens, page_table)):
        raise NotImplementedError("flash-attn-4 takes contiguous offsets")
    options: dict[str, Any] = {"causal": causal, "softmax_scale": scale, "softcap": softcap or 0.0, "return_lse": True}
    if deterministic:
        options["deterministic"] = True
    if window:
        options["window_size"] = window - 1, 0 if causal else window - 1
    if cu_seqlens_q is not None and cu_seqlens_k is not None:
        longest = {"max_seqlen_q": int(cu_seqlens_q.diff().max()), "max_seqlen_k": int(cu_seqlens_k.diff().max())}
        return _packed(options | longest)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    if q.shape[-1] == 256 and torch.cuda.get_device_capability(q.device)[0] in (10, 11):
        # Release b19's kernel for this case ignores strides (flash-attention issue 2665).
        q, k, v = (x.contiguous() for x in (q, k, v))
    if kv_lens is not None:
        out, lse = flash_attn_varlen_func(q, k, v, seqused_k=kv_lens, page_table=page_table, **options)
    else:
        out, lse = flash_attn_func(q, k, v, **options)
    return out.transpose(1, 2), lse


def _packed(options: dict[str, Any]) -> Callable[..., tuple[Tensor, Tensor]]:
    def run(q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, **_: Any) -> Any:
        q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
        out, lse = flash_attn_varlen_func(q, k, v, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, **options)
        return out.transpose(0, 1)[None], lse[None]

    return run
